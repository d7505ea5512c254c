"""The one boundary at which a failure of ours becomes a warning, so that training goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lit_layerstats._warnings import LayerStatsWarning, Notices


@dataclass
class Outcome:
    failed: bool = False


class Guard:
    """`with guard("writing the history"): ...` warns once for each kind of work that fails."""

    def __init__(self) -> None:
        self._notices = Notices()

    @contextmanager
    def __call__(self, work: str) -> Iterator[Outcome]:
        outcome = Outcome()
        try:
            yield outcome
        except LayerStatsWarning:  # The user has asked for warnings to raise.
            raise
        except Exception as error:  # noqa: BLE001
            outcome.failed = True
            self._notices.warn(
                work, f"{work} failed with {type(error).__name__}: {error}. Training goes on; this is said only once."
            )
