"""Recorded episodes: reading Minari sets and D4RL-style HDF5 files, and writing Minari sets."""

from reinforge.control.datasets.dataset import Dataset
from reinforge.control.datasets.minari_sets import write_dataset
from reinforge.control.datasets.sources import environment_of, load_data, read_dataset

__all__ = ["Dataset", "environment_of", "load_data", "read_dataset", "write_dataset"]
