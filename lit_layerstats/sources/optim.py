"""The optimizer's per-parameter tensors, after the step."""

import zlib

import numpy as np
import torch
from numpy.typing import NDArray

from lit_layerstats.layout import legal_name
from lit_layerstats.sources.base import Plan, Readings, Source
from lit_layerstats.summary import summarize
from lit_layerstats.summary.table import upload

NAMES = "optim names"
# A rank that holds no state can't know how many kinds the others have, so all ranks send this many tables.
_SLOTS = 6
_NAME_BYTES = 62
_HEADER = _NAME_BYTES + 2


class Optim(Source):
    """Each kind of state fills a numbered table. Its name travels in the marks, with a count and a checksum."""

    name = "optim"

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        slots = _SLOTS if plan.ranks.world_size > 1 else 0
        return Readings({slot_name(i): plan.empty() for i in range(slots)}, {NAMES: plan.no_marks(slots * _HEADER)})

    def end_step(self) -> None:
        states, plan = self.training.states(), self.plan
        names = sorted(states)
        if plan.ranks.world_size > 1 and len(names) > _SLOTS:
            self.step.notices.warn(
                NAMES, f"on several ranks `optim` has room for {_SLOTS} states, not {names[_SLOTS:]}"
            )
            names = names[:_SLOTS]
        headers = np.zeros((max(len(names), len(self.readings.tables)), _HEADER), np.int32)
        for slot, name in enumerate(names):
            table = summarize(states[name], histograms=plan.histograms, device=plan.device)
            self.readings.tables[slot_name(slot)] = table
            text = legal_name(name).encode()[:_NAME_BYTES]
            headers[slot, : 2 + len(text)] = [1, _checksum(text), *text]
        self.readings.marks[NAMES] = upload(headers.ravel(), plan.device, torch.int32)


def slot_name(slot: int) -> str:
    return f"optim {slot}"


def state_names(marks: NDArray[np.float64]) -> dict[int, str | None]:
    """The name in each slot that is in use; None where ranks filled it with different states."""
    names: dict[int, str | None] = {}
    for slot, (ranks, checksum, *letters) in enumerate(marks.reshape(-1, _HEADER).astype(np.int64).tolist()):
        if ranks:
            text = bytes(letter // ranks for letter in letters).rstrip(b"\0")
            names[slot] = text.decode() if checksum == ranks * _checksum(text) else None
    return names


def _checksum(text: bytes) -> int:
    return zlib.crc32(text) & 0x7FFF
