"""Scoring a model or a run on tasks."""
