"""Recorded episodes to learn from."""

from reinforge.config.settings.base import Table


class ControlDataSettings(Table):
    source: str
    """A Minari data set or an HDF5 file."""
