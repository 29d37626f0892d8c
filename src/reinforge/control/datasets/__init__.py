"""Recorded episodes: reading Minari sets and D4RL-style HDF5 files, and writing Minari sets."""
