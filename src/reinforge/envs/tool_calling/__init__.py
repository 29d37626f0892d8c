"""How tools are described to a model, and how its calls are parsed and run."""
