"""Agents for Gymnasium environments. Nothing here needs a language model."""
