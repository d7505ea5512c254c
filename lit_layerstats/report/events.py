"""What the page marks on the step axis: skipped steps, resumes, and the steps that a resume has abandoned."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.history.format import SKIPPED
from lit_layerstats.history.frames import Scalars
from lit_layerstats.history.reader import Reader

# Of the steps that were skipped for one reason. With more, the closest ones share a mark.
_MOST_MARKS = 200


@dataclass(frozen=True, kw_only=True)
class _Event:
    kind: Literal["skipped", "resumed", "abandoned"]
    first: int
    last: int
    label: str


def events_of(reader: Reader, scalars: Scalars) -> list[dict[str, Any]]:
    """In the order of their first steps."""
    resumes = reader.resumes()
    events = [_Event(kind="resumed", first=step, last=step, label=f"resumed at step {step}") for step in resumes]
    for each in reader.abandoned():
        label = f"{_were(each.first_step, each.last_step)} abandoned in attempt {each.attempt}"
        events.append(_Event(kind="abandoned", first=each.first_step, last=each.last_step, label=label))
    if SKIPPED in scalars:
        steps, _ = scalars[SKIPPED]
        events += _skips(steps, "skipped, as skip_on asks")
    if "loss_scale" in scalars:
        steps, scales = scalars["loss_scale"]
        # A scaler lowers its scale after a step that it has skipped. A resume may begin with any scale.
        has_fallen = (np.diff(scales) < 0) & (np.diff(steps) == 1) & ~np.isin(steps[1:], resumes)
        events += _skips(steps[:-1][has_fallen], "skipped by the loss scaler")
    return [asdict(event) for event in sorted(events, key=lambda event: event.first)]


def _skips(steps: NDArray[np.int64], how: str) -> Iterator[_Event]:
    gaps = np.diff(steps)
    widest = np.argsort(-gaps, kind="stable")[: _MOST_MARKS - 1]
    for group in filter(len, np.split(steps, np.sort(widest[gaps[widest] > 1]) + 1)):
        first = int(group[0])
        last = int(group[-1])
        some = "" if len(group) == last - first + 1 else f"{len(group)} of "
        yield _Event(kind="skipped", first=first, last=last, label=f"{some}{_were(first, last)} {how}")


def _were(first: int, last: int) -> str:
    return f"step {first} was" if first == last else f"steps {first} to {last} were"
