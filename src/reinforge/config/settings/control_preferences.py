"""Learning a reward from comparisons."""

from reinforge.config.settings.base import Table


class PreferenceSettings(Table):
    pass
