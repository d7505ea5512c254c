"""A loss that is far outside the run's recent spread: the rule, which is cheap enough for every step, and its check."""

import math
from dataclasses import dataclass, field, replace
from operator import sub
from statistics import median

from lit_layerstats.checks.base import IN_THE_DATA, UNSTABLE, BuiltInCheck, Detection
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import RunEnd, SampledStep
from lit_layerstats.stats.snapshot import Position, StepScalars

_THRESHOLD = 10.0
# The level and the spread are renewed from this many losses at a time.
_WINDOW = 20
# Rises are remembered for two eras. The first has this many windows, and each later one as many as all before it.
_FIRST_ERA = 8
# This many high losses in a row are a new level, and this many separate spikes within `_OFTEN` steps are noise.
_REPEATS = 4
_OFTEN = 50
# The spread is at least these fractions of the level and of the first level.
_OF_LEVEL = 0.2
_OF_START = 0.05
# In nats or rewards, what one hard batch may add to a small loss, as a spread.
_HARD_BATCH = 0.5
# How much wider the spread is made after a single window, for a negative loss, and at most for a heavy tail.
_EARLY_WIDENING = 4.0
_NEGATIVE_WIDENING = 3.0
_MOST_WIDENING = 10.0
_LR_JUMP = 2.0


@dataclass(frozen=True)
class Spike:
    """A `loss` that is over the `limit`, in a run whose loss has lately been about `level`."""

    loss: float
    level: float
    limit: float

    def detection(self, step: int) -> Detection:
        return Detection(
            f"The loss jumped to {self.loss:.3g} at step {step}, from about {self.level:.3g}. Its recent spread "
            f"explains no more than {self.limit:.3g}.",
            advice="Look at the inputs and targets of that step's batch, and at the learning rate and the updates of "
            "the steps just before it.",
            scope="model",
            key="loss",
            limit=self.limit,
            source="loss",
            value=self.loss,
            reference=self.level,
            step=step,
            began=step,
        )

    def chart(self) -> Chart:
        return _chart(self.limit, self.level)


@dataclass
class SpikeRule:
    """Tells a spike from a loss's noise: it must be over the level by the threshold times the spread.

    A standard deviation says nothing of a heavy tail, but a record does: whatever the distribution, a new loss beats
    the last n about once in n steps, and seldom by a large factor. So the spread is the largest rise from one step to
    the next, which a falling trend doesn't inflate. It is taken over the last half of the run or more, so that the
    chance of a false alarm shrinks as the run grows. `_spread` widens it where that record says too little.

    A spike stays out of the record, so it doesn't hide the next. What the loss keeps doing is no spike: after four high
    losses in a row the level follows them, and the fourth spike in 50 steps goes into the record.

    Call `judge` and then `add` with each step's loss, also that of a step that is skipped.
    """

    window: list[float] = field(default_factory=list)
    count: int = 0
    start: float | None = None
    """The first level. It is None, and nothing is a spike, until a window has had a loss other than 0."""
    level: float = 0.0
    """The median of the last full window."""
    spread: float = 0.0
    rise: float = 0.0
    """The record of this era."""
    earlier_rise: float = 0.0
    windows: int = 0
    """How many have gone into the record."""
    era_end: int = _FIRST_ERA
    streak: int = 0
    """How many losses in a row have been over the level by more than the spread."""
    spikes: list[int] = field(default_factory=list)
    """The `count` at which each of the last few began."""

    def judge(self, loss: float, threshold: float) -> Spike | None:
        """It changes nothing. A loss that isn't finite is no spike."""
        limit = self.level + threshold * self.spread
        if limit < loss < math.inf and self.start is not None:
            return Spike(loss=loss, level=self.level, limit=limit)
        return None

    def add(self, loss: float) -> None:
        if not math.isfinite(loss):
            return
        self.count += 1
        self.window.append(loss)
        if loss > self.level + self.spread and self.start is not None:
            self._add_high(loss)
        else:
            self.streak = 0
        if len(self.window) >= _WINDOW:
            self._renew(median(self.window))

    def _add_high(self, loss: float) -> None:
        self.streak += 1
        is_same_spike = bool(self.spikes) and self.count - self.spikes[-1] < self.streak
        if not is_same_spike and self.judge(loss, _THRESHOLD):
            self.spikes = [*self.spikes[1 - _REPEATS :], self.count]
            if len(self.spikes) == _REPEATS and self.count - self.spikes[0] < _OFTEN:
                self.rise = max(self.rise, loss - self.level)
                self._renew(self.level)
        if self.streak >= _REPEATS:
            self._renew(loss)

    def _renew(self, level: float) -> None:
        window = self.window
        self.window = window[-1:]
        if self.start is None:
            if not any(window):
                return
            self.start = level
        # The way back from a spike is as rough as the spike.
        if not self.spikes or self.count - self.spikes[-1] >= 2 * _WINDOW:
            self._record(max(map(sub, window[1:], window), default=0.0))
        self.level = level
        self.spread = self._spread(abs(self.start))

    def _record(self, rise: float) -> None:
        self.windows += 1
        if self.windows > self.era_end:
            self.era_end *= 2
            self.earlier_rise = self.rise or self.earlier_rise  # An era of zeros says nothing new.
            self.rise = 0.0
        self.rise = max(self.rise, rise)

    def _spread(self, start: float) -> float:
        rise = max(self.rise, self.earlier_rise)
        size = abs(self.level)
        # The first windows have shown little of a noisy loss's tail.
        noise = rise / size if rise < size else 1.0
        spread = rise * (1 + _EARLY_WIDENING * noise / self.windows**2)
        # However smooth a loss has been, a new task or a restart of the schedule gives back some of its gain.
        spread = max(spread, _OF_LEVEL * size, _OF_START * start, min(start / 2, _HARD_BATCH))
        # A loss that comes near 0, as with sparse rewards, hasn't shown that its units are small.
        if self.level <= rise:
            spread = max(spread, _HARD_BATCH)
        # One that is small beside its spread varies by orders of magnitude, as a batch of one does. A negative one is a
        # log density or a policy's objective, whose size says nothing of its tail.
        widening = math.sqrt(spread / size) if size else math.inf
        least = _NEGATIVE_WIDENING if self.level < 0 else 1.0
        return spread * min(max(widening, least), _MOST_WIDENING)


@dataclass
class _Seen:
    spike: Spike
    step: int
    position: Position
    lr: float

    def detection(self) -> Detection:
        return replace(self.spike.detection(self.step), position=self.position)


class LossSpike(BuiltInCheck):
    """`SpikeRule` judges the loss of every step, sampled or not. A run's first spike is its one finding."""

    threshold = _THRESHOLD
    causes = (*UNSTABLE, *IN_THE_DATA, "nonfinite", "attention_collapse", "gradient_spike")
    noted_causes = ("unshuffled_data",)
    suppress_steps = 30

    @dataclass
    class State:
        rule: SpikeRule = field(default_factory=SpikeRule)
        lr: float | None = None
        """At the last sample."""
        held: _Seen | None = None
        """A spike after a jump of the learning rate. It waits one sample, for a check that can name that cause."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return self.state.rule.count > 0 or bool(step.progress.levels)

    def has_seen_enough(self, step: SampledStep) -> bool:
        return self.state.rule.start is not None and self.state.rule.count > _WINDOW

    def examine(self, step: SampledStep) -> Detection | None:
        state = self.state
        seen = self._first_spike(step.scalars, self.threshold)
        follows_jump = seen is not None and state.lr is not None and seen.lr > _LR_JUMP * state.lr
        state.lr = step.lr
        if state.held is not None:
            seen = state.held
            state.held = None
        elif follows_jump:
            state.held = seen
            return None
        return None if seen is None else seen.detection()

    def conclude(self, end: RunEnd) -> Detection | None:
        # These losses are one rank's own, whose rises the mean over the ranks would have divided by their number.
        seen = self.state.held or self._first_spike(end.scalars, self.threshold * end.last.world_size)
        return None if seen is None else seen.detection()

    def chart(self, found: Detection) -> Chart:
        return _chart(found.limit, found.reference or 0.0)

    def _first_spike(self, scalars: StepScalars | None, threshold: float) -> _Seen | None:
        if scalars is None:
            return None
        rule = self.state.rule
        first = None
        for step, loss, lr in zip(scalars.steps, scalars.loss.tolist(), scalars.lr.tolist(), strict=True):
            spike = rule.judge(loss, threshold)
            rule.add(loss)
            if spike is not None and first is None:
                first = _Seen(spike, step=step, position=scalars.position(step), lr=lr)
        return first


def _chart(limit: float | None, level: float) -> Chart:
    return Chart(scalars=("loss", "lr"), limit=limit, bad="high", marks=(("before", level),))
