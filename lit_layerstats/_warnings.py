"""The one warning category of this package, and the error of work whose warning has been given."""

import warnings


class LayerStatsWarning(UserWarning):
    """Something could not be measured or stored, or a check found a fault. Training goes on."""


class FeatureOff(RuntimeError):
    """Some work needs a private part of torch that has changed. The user has been warned of that already."""


def warn(message: str) -> None:
    warnings.warn(f"lit_layerstats: {message}", LayerStatsWarning, stacklevel=2)


class Notices:
    """Warns once per topic, so that a condition that lasts a whole run is reported a single time."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._topics: set[str] = set()

    def warn(self, topic: str, message: str, *, explains: tuple[str, ...] = ()) -> None:
        """`explains` are topics that follow from this one, and so need no warning of their own."""
        if topic not in self._topics:
            self._topics.update((topic, *explains))
            if not self._silent:
                warn(message)
