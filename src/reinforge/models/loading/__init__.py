"""Loading and saving weights, with adapters and quantisation."""
