"""The learning rate that each step used.

A step that isn't sampled has no hook, so a plain loop shows only the rates at its start and at its end. Where those
differ, the loop has set the rate either before the optimizer's step or after it. Sampled steps show which it does.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# Only so many steps are revised after a sample. The earlier ones keep what was known at their end.
_MOST_PENDING = 20_000


@dataclass(eq=False)
class Rate:
    """Of one step. Until the next sample, `value` may be revised."""

    value: float
    at_start: float = math.nan
    at_end: float = math.nan
    is_seen: bool = False
    """Whether it was read just as an optimizer stepped."""
    is_guess: bool = False
    """Whether nothing has shown for certain which optimizer stepped."""
    has_no_sign: bool = False
    """Whether no known optimizer seems to have stepped at all. An unknown one may have."""
    is_in_ramp: bool = False
    """Whether the rate changed in this step and in one beside it."""

    @property
    def has_changed(self) -> bool:
        return self.at_start != self.at_end and not math.isnan(self.at_end)


class Rates:
    """Owns the rates of the steps since the last sample, and what is known of when the loop sets them."""

    def __init__(self) -> None:
        self.present = Rate(math.nan)
        self._at_start: dict[int, float] = {}
        self._pending: deque[Rate] = deque(maxlen=_MOST_PENDING)
        self._sets_late = False
        self._ramps_late: bool | None = None
        """The same for a rate that changes in every step. None until a sample has shown that."""
        self._late_samples = 0
        self._scheduled_late: bool | None = None

    def start_step(self, optimizers: Sequence[Any]) -> None:
        self._at_start = {id(optimizer): largest_rate([optimizer]) for optimizer in optimizers}
        self.present = Rate(_largest(self._at_start.values()) if optimizers else math.nan)
        self._scheduled_late = None

    def before_step(self, optimizer: Any) -> None:
        rate = self.present
        own = largest_rate([optimizer])
        rate.value = _largest([own, rate.value]) if rate.is_seen else own
        rate.is_seen = True

    def on_scheduler_step(self, optimizer: Any) -> None:
        if id(optimizer) in self._at_start:
            self._scheduled_late = self.present.is_seen

    def end_unseen_step(self, optimizers: Sequence[Any], *, is_guess: bool, has_no_sign: bool) -> None:
        """`optimizers` are those that seem to have stepped."""
        rate = self._with_both_ends(optimizers)
        rate.is_guess = is_guess
        rate.has_no_sign = has_no_sign
        if rate.has_changed and self._pending and self._pending[-1].has_changed:
            rate.is_in_ramp = True
            self._pending[-1].is_in_ramp = True
            self._settle(self._pending[-1], optimizers)
        self._settle(rate, optimizers)
        self._pending.append(rate)

    def _settle(self, rate: Rate, optimizers: Sequence[Any]) -> None:
        """Unless a sample has shown otherwise, a scheduler follows each step, and all else comes before the step."""
        ramps_late = any(map(_has_scheduler, optimizers)) if self._ramps_late is None else self._ramps_late
        is_late = self._sets_late or (rate.is_in_ramp and ramps_late)
        rate.value = rate.at_start if is_late else rate.at_end

    def end_seen_step(self, optimizers: Sequence[Any], *, is_surprise: bool) -> None:
        """`is_surprise` says that other optimizers have stepped than the steps before were taken to use."""
        rate = self._with_both_ends(optimizers)
        if self._scheduled_late or rate.at_end != rate.value:
            self._sets_late = True
            self._ramps_late = True
            self._late_samples += 1
        else:
            is_set_early = self._scheduled_late is False or rate.at_start != rate.value
            # A schedule that was seen in sample after sample, and now isn't, has ended.
            self._sets_late &= not is_set_early and self._late_samples <= 1
            if is_set_early and (not self._pending or self._pending[-1].has_changed):
                self._ramps_late = False
            self._late_samples = 0
        for earlier in self._pending:
            self._settle(earlier, optimizers)
            if is_surprise and earlier.is_guess:
                earlier.value = math.nan
        self._pending.clear()

    def _with_both_ends(self, optimizers: Sequence[Any]) -> Rate:
        rate = self.present
        rate.at_end = largest_rate(optimizers)
        rate.at_start = _largest(self._at_start.get(id(each), _first_rate(each)) for each in optimizers)
        return rate


def _first_rate(optimizer: Any) -> float:
    """Of an optimizer that was made in this step."""
    return math.nan if _has_scheduler(optimizer) else largest_rate([optimizer])


def _has_scheduler(optimizer: Any) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups[:1])


def _largest(rates: Iterable[float]) -> float:
    rates = list(rates)
    return max(rates) if rates and not any(map(math.isnan, rates)) else math.nan


def largest_rate(optimizers: Sequence[Any]) -> float:
    """NaN if one is a tensor on a GPU, where reading it would mean waiting."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    is_at_hand = all(isinstance(rate, int | float) or getattr(rate, "is_cpu", False) for rate in rates)
    return max(map(float, rates)) if rates and is_at_hand else math.nan
