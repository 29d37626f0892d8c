"""Recorded episodes to learn from."""

from typing import Annotated

from pydantic import Field

from reinforge.config.settings.base import Table


class ControlDataSettings(Table):
    source: Annotated[str, Field(min_length=1)]
    """A Minari set's folder or id, or a D4RL-style HDF5 file."""
