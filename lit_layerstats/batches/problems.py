"""What the checks find, and what they could not check."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lit_layerstats.batches.view import Flags, before

MOST_OF_A_CODE = 25


@dataclass(frozen=True)
class Problem:
    """`row` and `index` are None where it concerns the whole batch or the whole row."""

    code: str
    row: int | None
    index: int | None
    message: str


class Problems:
    """Counts every faulty place, and describes the first few of each code."""

    def __init__(self) -> None:
        self.listed: list[Problem] = []
        self.counts: Counter[str] = Counter()
        self.not_run: dict[str, str] = {}

    def add(self, code: str, row: int | None, index: int | None, text: str, *, count: int = 1) -> None:
        self.counts[code] += count
        if self._room(code):
            place = "The batch" if row is None else f"Row {row}" if index is None else f"Row {row}, index {index}"
            self.listed.append(Problem(code, row, index, f"{place}: {text}"))

    def flag(self, code: str, faulty: Flags, describe: Callable[[int, int], str], *, by_run: bool = False) -> None:
        """With `by_run`, faulty places that follow one another are one problem."""
        if not (count := int(np.count_nonzero(faulty))):
            return
        self.counts[code] += count
        for place in np.flatnonzero(faulty & ~before(faulty) if by_run else faulty)[: self._room(code)].tolist():
            row, index = divmod(place, faulty.shape[1])
            length = int(np.append(faulty[row, index:], False).argmin()) if by_run else 1
            more = f" The same holds up to index {index + length - 1}." if length > 1 else ""
            self.add(code, row, index, describe(row, index) + more, count=0)

    def skip(self, code: str, reason: str) -> None:
        self.not_run.setdefault(code, reason)

    def _room(self, code: str) -> int:
        return MOST_OF_A_CODE - sum(problem.code == code for problem in self.listed)
