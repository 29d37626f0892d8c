"""Learning from replayed transitions."""

from reinforge.config.settings.base import Table


class ReplaySettings(Table):
    pass
