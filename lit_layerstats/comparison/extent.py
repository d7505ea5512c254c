"""How far a run got, and which sources it sampled on the way."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.storage.frames import read_scalars
from lit_layerstats.storage.history_format import EVIDENCE_SOURCES, OWN_SCALARS
from lit_layerstats.storage.reader import Reader, Selection, codes

Ints = NDArray[np.int64]
# A finding may add these at a step of which nothing else is kept.
_MAY_BE_EVIDENCE = (*EVIDENCE_SOURCES, "attn", "routing")
# Every sampled step reads these. Where one has no value at all, no gradient came, or no optimizer stepped.
_READ_AT_EVERY_SAMPLE = ("act_grad", "grad", "update")


class Extent:
    """What a history held when it was first looked at. All steps are numbered as run A numbers them."""

    def __init__(self, reader: Reader, shift: int) -> None:
        """`shift` is what the run's own number for a step is over A's."""
        self.reader = reader
        self.shift = shift
        self.about = reader.about()
        self.scalars = {name: (steps - shift, values) for name, (steps, values) in read_scalars(reader).items()}
        self._by_source = {source: steps - shift for source, steps in _steps_by_source(reader).items()}
        self._resumes = np.sort([end - shift for _, end in reader.abouts()])
        self.samples = _union(list(self._by_source.values()))
        self._whole_samples = _union([own for name, own in self._by_source.items() if name not in _MAY_BE_EVIDENCE])
        self._with_scalars = _union([self.scalars[name][0] for name in OWN_SCALARS if name in self.scalars])

    @property
    def has_failed(self) -> bool:
        return self.about.state == "failed"

    @cached_property
    def last_step(self) -> int:
        """The last step that it surely finished. An exception may have cut the last that it stored short."""
        stored = np.union1d(self.samples, self._with_scalars)
        if not len(stored):
            return (self.about.first_step or 0) - self.shift - 1
        last = int(stored[-1])
        has_loss = "loss" in self.scalars and last in self.scalars["loss"][0]
        has_stepped = last not in self.samples or any(last in self._by_source.get(s, ()) for s in ("grad", "update"))
        return last - 1 if self.has_failed and not (has_loss and has_stepped) else last

    @property
    def first_step_not_taken(self) -> float:
        """A history without a scalar for each step shows only that the run ended before its next sample."""
        if len(self._with_scalars) or self.has_failed or not len(self.samples):
            return self.last_step + 1
        return self.last_step + int(np.diff(self.samples).max()) if len(self.samples) > 1 else math.inf

    def has_sampled(self, source: str, steps: Ints) -> NDArray[np.bool_]:
        """Whether it read the source at each of the steps, be it in vain. A resume may have changed its sources."""
        filled = self._by_source.get(source, np.zeros(0, np.int64))
        if source not in _READ_AT_EVERY_SAMPLE:
            return np.isin(steps, filled)
        attempts = np.searchsorted(self._resumes, steps, "right")
        attempts_with_it = np.searchsorted(self._resumes, filled, "right")
        return np.isin(steps, self._whole_samples) & np.isin(attempts, attempts_with_it)


def _steps_by_source(reader: Reader) -> dict[str, Ints]:
    pieces = defaultdict(list)
    for table in reader.tables(Selection(details=("global", "layer"), statistics=())):
        sources, picks = codes(table, "source")
        steps = table["step"].to_numpy()
        for pick, source in enumerate(sources):
            pieces[source].append(np.unique(steps[picks == pick]))
    return {source: _union(own) for source, own in pieces.items()}


def _union(pieces: list[Ints]) -> Ints:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *pieces]))
