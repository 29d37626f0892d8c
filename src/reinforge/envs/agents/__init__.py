"""Episodes that a user's agent leads, through an OpenAI-style server."""
