"""The memory plan: what a run will hold, and the choices that make it fit."""
