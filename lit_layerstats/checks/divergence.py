"""A loss that leaves its best behind, and doesn't come back."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lit_layerstats.checks.base import IN_THE_DATA, IN_THE_LOSS, BuiltInCheck, Detection
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss import Graph
from lit_layerstats.checks.pace import LR_JUMP, Pace
from lit_layerstats.checks.step import LAST_LOSSES, Level, Progress, RunEnd, SampledStep, finite
from lit_layerstats.stats.snapshot import Position, StepScalars

# A loss that has given back this fraction of its gain has left its best. It must stay far from it for this many steps.
_LEFT = 0.25
_STEPS_AWAY = 40
# A loss this many times its start has exploded.
_EXPLOSION = 100.0
# A new classifier's first loss lies between these multiples of a guess's.
_NEAR_A_GUESS = (0.9, 1.25)
# Weights that grow this many times while the loss rises were thrown by their updates.
_THROWN = 3.0
# Weights whose rms has changed by less than this fraction aren't worth a mention.
_STILL = 0.01


class _Loss(NamedTuple):
    step: int
    loss: float
    lr: float
    position: Position


@dataclass
class _Mover:
    """The part whose weights had changed most by the first sample after the loss left its best."""

    name: str
    rms_before: float
    rms: float
    step: int


@dataclass
class _Excursion:
    """The time since the loss left its best."""

    step: int
    position: Position
    lr_before: float
    lr: float
    """At `step`, or a few steps later if it only jumped then."""
    lr_step: int | None = None
    update_ratio: float | None = None
    """The largest of its samples'."""
    far_since: int | None = None
    """The first of the steps in a row in which it has been over the limit."""
    far_until: int = 0
    mover: _Mover | None = None
    has_looked_for_mover: bool = False


class LossDiverged(BuiltInCheck):
    """The loss must give back the threshold's fraction of all that it has gained, and stay there. Many healthy losses
    rise, because their targets move or a penalty is phased in. So it must also be a cross-entropy, which has a fixed
    scale, or follow a rise of the learning rate, or have grown a hundredfold. One that may merely have begun near 0 is
    measured in `Progress.unit`s, and not by its start.
    """

    threshold = 0.6
    collectors = (Graph,)
    causes = (*IN_THE_LOSS, *IN_THE_DATA, "recomputation_mismatch", "stale_gradients", "weights_shrinking")
    noted_causes = ("unshuffled_data",)

    @dataclass
    class State:
        is_cross_entropy: bool = False
        recent: list[_Loss] = field(default_factory=list)
        weights: dict[str, float] = field(default_factory=dict)
        """The rms of each part's matrices, at the last sample before the loss left its best."""
        excursion: _Excursion | None = None

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        """With several optimizers, the losses are each other's opponents."""
        return step.progress.is_known and step.optimizer.count <= 1

    def has_seen_enough(self, step: SampledStep) -> bool:
        recent = self.state.recent
        return bool(recent) and recent[-1].step - step.first_step >= LAST_LOSSES + _STEPS_AWAY

    def examine(self, step: SampledStep) -> Detection | None:
        state = self.state
        graph = step.find(Graph)
        if graph is not None and step.scalars is not None:
            state.is_cross_entropy = bool(graph.cross_entropy > 0.5 * abs(step.scalars.loss[-1]))
            state.is_cross_entropy |= graph.is_wholly_hidden and _looks_like_cross_entropy(step)
        self._follow(step, step.scalars)
        rms = np.sqrt(step.parts.mean(step.by_tensor("weight", "rms") ** 2, step.parts.is_matrix))
        weights = dict(zip(step.names, finite(rms).tolist(), strict=True))
        if state.excursion is None:
            # The level follows a rise only after some steps, in which the weights may have moved already.
            if not (step.loss or 0.0) > step.progress.best + _margin(step.progress) or not state.weights:
                state.weights = weights
        elif state.weights and not state.excursion.has_looked_for_mover:
            state.excursion.has_looked_for_mover = True
            state.excursion.mover = _mover(state.weights, weights, step.step)
        ratio = step.statistic("update", "ratio", "model")
        if state.excursion is not None and math.isfinite(ratio):
            state.excursion.update_ratio = max(ratio, state.excursion.update_ratio or 0.0)
        return self._judge(step)

    def conclude(self, end: RunEnd) -> Detection | None:
        if not self.can_judge(end.last) or not end.is_complete:
            return None
        self._follow(end.last, end.scalars)
        return self._judge(end.last)

    def chart(self, found: Detection) -> Chart:
        return Chart(bad="high", scalars=("loss", "lr"), marks=(("its best", found.reference or 0.0),))

    def _follow(self, step: SampledStep, scalars: StepScalars | None) -> None:
        progress = step.progress
        state = self.state
        if scalars is None or not progress.levels:
            return
        gain = _clear_gain(progress) or progress.scale * _EXPLOSION / self.threshold
        margin = _margin(progress)
        for now in progress.levels:
            latest = _Loss(now.step, now.loss, now.lr, scalars.position(now.step))
            state.recent = [*state.recent[1 - LAST_LOSSES :], latest]
            if not now.level > now.best + margin:
                state.excursion = None
                continue
            excursion = state.excursion = state.excursion or self._beginning(now, gain, progress.best_lr)
            if now.level > now.best + self.threshold * gain:
                excursion.far_since = now.step if excursion.far_since is None else excursion.far_since
                excursion.far_until = now.step
            else:
                excursion.far_since = None

    def _beginning(self, now: Level, gain: float, best_lr: float) -> _Excursion:
        """It began where the losses before are furthest under the mean of them all."""
        recent = self.state.recent
        losses = np.minimum([each.loss for each in recent], now.best + gain)
        first = recent[int(np.argmin(np.cumsum([0, *(losses - losses.mean())])[:-1]))]
        lr_before = min(best_lr, *(each.lr for each in recent))
        jumped = (each for each in recent if each.step >= first.step and each.lr > LR_JUMP * lr_before > 0)
        shown = next(jumped, first)
        return _Excursion(first.step, first.position, lr_before=lr_before, lr=shown.lr, lr_step=shown.step)

    def _judge(self, step: SampledStep) -> Detection | None:
        progress = step.progress
        away = self.state.excursion
        if away is None or away.far_since is None or away.far_until - away.far_since < _STEPS_AWAY:
            return None
        ratio = math.nan if away.update_ratio is None else away.update_ratio
        pace = Pace(lr_before=away.lr_before, lr=away.lr, update_ratio=ratio)
        if not (self.state.is_cross_entropy or pace.has_jumped or progress.level > _EXPLOSION * progress.scale):
            return None
        message = (
            f"The loss left its best at step {away.step}, and hasn't come back. Its median over {LAST_LOSSES} steps "
            f"was {progress.best:.3g} at its best, and is {progress.level:.3g} at step {away.far_until}; the run began "
            f"at {progress.start:.3g}."
        )
        lr_step = away.step if away.lr_step is None else away.lr_step
        if pace.has_jumped:
            message += f" The learning rate had risen from {away.lr_before:.3g} to {away.lr:.3g} by step {lr_step}."
        elif not math.isnan(away.lr):
            message += f" The learning rate was {away.lr:.3g} at step {lr_step}."
        mover = away.mover
        if mover is not None and not math.isclose(mover.rms, mover.rms_before, rel_tol=_STILL):
            message += (
                f" {mover.name} moved most: by step {mover.step} its weights' rms had gone from "
                f"{mover.rms_before:.3g} to {mover.rms:.3g}."
            )
        without_gain = (*self.causes, "update_too_large", "bad_initialization", "activation_growth")
        return Detection(
            message,
            advice=_advice(step, away, pace),
            scope=mover.name if mover else "model",
            source="weight",
            value=progress.level,
            reference=progress.best,
            step=away.step,
            position=away.position,
            causes=None if _clear_gain(progress) else without_gain,
        )


def _clear_gain(progress: Progress) -> float:
    return progress.gain if progress.gain > progress.unit else 0.0


def _margin(progress: Progress) -> float:
    """How far over its best a loss must be to have left it."""
    return _LEFT * (_clear_gain(progress) or progress.scale + progress.gain)


def _looks_like_cross_entropy(step: SampledStep) -> bool:
    """For a loss that compiled code hides. It is one if it began as a guess among the last matrix's units does, or if
    the model predicts the tokens that it reads, and was no worse than a guess at that.
    """
    matrices = [step.tensors[row] for row in np.flatnonzero(step.parts.is_matrix)]
    if not step.progress.is_positive or not matrices:
        return False
    first = step.progress.first[0]
    low, high = _NEAR_A_GUESS
    heads = [tensor for tensor in matrices if tensor.parent == "head"] or matrices
    classes = (heads[-1].shape or (1,))[0]
    for tensor in matrices:
        tokens, width, *_ = tensor.shape or (1, 1)
        is_vocabulary = tensor.parent == "embedding" and tokens > width and (tokens == classes or bool(tensor.aliases))
        if is_vocabulary and first < high * math.log(tokens):
            return True
    return low * math.log(classes) < first < high * math.log(classes)


def _advice(step: SampledStep, away: _Excursion, pace: Pace) -> str:
    evidence = pace.evidence
    mover = away.mover
    if evidence is None and mover is not None and mover.rms > _THROWN * mover.rms_before:
        evidence = f"the updates have made {mover.name}'s weights {mover.rms / mover.rms_before:.3g} times as large"
    if evidence is None:
        return f"{pace.ruled_out} Compare the batches and the loss's terms from step {away.step} on with those before."
    return (
        f"Go back to a checkpoint from before step {away.step}, with {step.words['clip']} and a lower peak learning "
        f"rate: {evidence}."
    )


def _mover(before: dict[str, float], now: dict[str, float], step: int) -> _Mover | None:
    changes = {name: now[name] / before[name] for name in now if before.get(name) and now[name]}
    if not changes:
        return None
    name = max(changes, key=lambda name: abs(math.log(changes[name])))
    return _Mover(name, rms_before=before[name], rms=now[name], step=step)
