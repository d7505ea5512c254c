"""Gradients of the wrong size: those that are never cleared, those that spike, and those that fade toward the input."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.capture.autograd import stamp
from lit_layerstats.checks.base import FADING, IN_THE_DATA, UNSTABLE, BuiltInCheck, Detection
from lit_layerstats.checks.evidence import MOST_BARS, Evidence, bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_spike import LossSpike, SpikeRule
from lit_layerstats.checks.step import Level, SampledStep
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.stats.snapshot import Flags, Floats
from lit_layerstats.summary.deferred import MaybeDeferred, apply, defer_move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import even_sample
from lit_layerstats.tensors.shards import local_part

# How many of an optimizer's tensors are watched for stale gradients, and how many elements of each.
_WATCHED_TENSORS = 8
_WATCHED_ELEMENTS = 4096
# A layer needs this many samples before one can be a spike.
_SAMPLES_FIRST = 5
# How much of a past peak is remembered one sample later.
_PEAK_DECAY = 0.98
# A few samples say little about the gradient many steps later, when a network may have left a plateau. A first gap of
# this many steps doubles the factor.
_LONG_GAP = 10
# A fall of this much from one layer to the next points at that place, rather than at the depth of the stack.
_CLIFF = 100
# Torch's modules start at 0.58 of the rms that keeps a signal's scale. Under this fraction, weights are far too small.
_SMALL_WEIGHTS = 0.3


class Uncleared(Source):
    """Collects, for a few tensors, whether every backward pass since their last step began with a gradient in place.

    It goes by values, since `grad.data.zero_()` leaves no other trace. It can tell only across steps in a row.
    """

    name = "stale gradients"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._flags = self.declare(Merge.MAX, len(plan.layout.tensors))
        self._never_clear: dict[int, MaybeDeferred | None] = {}
        """None right after a step."""
        self._added_to: dict[int, weakref.ref[Tensor]] = {}
        self._last = -2

    def clear(self) -> None:
        self._verdicts: dict[int, MaybeDeferred] = {}
        self._before: dict[int, tuple[int, int]] = {}

    def start_batch(self) -> None:
        if self.step.number not in (self._last, self._last + 1):
            self._never_clear = {}
        self._last = self.step.number

    def _gradient(self, row: int) -> Tensor | None:
        return self.step.training.view.parameters[row].grad

    def before_backward(self, loss: Tensor | None) -> None:
        for row, earlier in self._never_clear.items():
            gradient = self._gradient(row)
            if gradient is None:
                is_left: MaybeDeferred = torch.zeros((), dtype=torch.bool, device=self.plan.device)
            else:
                values = gradient.coalesce().values() if gradient.is_sparse else local_part(gradient)
                is_left = defer_move((even_sample(values, _WATCHED_ELEMENTS) != 0).any(), self.plan.device)
                self._before[row] = stamp(gradient)
            self._never_clear[row] = is_left if earlier is None else apply(torch.logical_and, earlier, is_left)

    def after_backward(self, loss: Tensor | None) -> None:
        for row, before in self._before.items():
            gradient = self._gradient(row)
            if gradient is not None and stamp(gradient) != before:
                self._added_to[row] = weakref.ref(gradient)
        self._before = {}

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        stride = max(1, math.ceil(len(groups) / _WATCHED_TENSORS))
        for row in list(groups)[::stride]:
            verdict = self._never_clear.get(row)
            if verdict is not None:
                # A loop that assigns `.grad` itself has no need to clear it.
                added_to = self._added_to.pop(row, None)
                is_added_to = added_to is not None and added_to() is self._gradient(row)
                self._verdicts[row] = verdict if is_added_to else apply(torch.zeros_like, verdict)
            self._never_clear[row] = None

    def end_step(self) -> None:
        if self._verdicts:
            self._flags.value = apply(partial(self._flags_for, list(self._verdicts)), *self._verdicts.values())

    def _flags_for(self, rows: list[int], *verdicts: Tensor) -> Tensor:
        unknown = torch.full((), -1.0, dtype=torch.float64, device=self.plan.device)
        known = {row: verdict.double() for row, verdict in zip(rows, verdicts, strict=True)}
        return torch.stack([known.get(row, unknown) for row in range(self._flags.rows)])

    def result(self, merged: Merged) -> Flags | None:
        flags = merged[self._flags]
        return flags > 0 if (flags >= 0).any() else None


class StaleGradients(BuiltInCheck):
    """Backward adds to `.grad`. If every pass between two steps of an optimizer finds values there, the second step
    uses the first one's gradient again. The threshold is how many of the tensors that are watched for this may do so.
    """

    collectors = (Uncleared,)
    patience = 3

    @dataclass
    class State:
        first: tuple[int, float] | None = None
        """The step of the first sign, and the gradient's norm at it."""

    state: State

    def examine(self, step: SampledStep) -> Detection | None:
        flags = step.read(Uncleared)
        if flags.sum() <= self.threshold:
            return None
        norm = step.statistic("grad", "norm_l2", "model")
        self.state.first = self.state.first or (step.step, norm)
        first_step, first_norm = self.state.first
        path = step.tensors[int(np.argmax(flags))].path
        message = (
            f"Gradients aren't cleared between steps: at step {step.step}, as before it, {path} still held its last "
            "gradient when backward began, so each step follows the sum of all gradients so far."
        )
        has_grown = norm > first_norm
        if has_grown:
            message += f" The gradient norm went from {first_norm:.3g} at step {first_step} to {norm:.3g}."
        by_hand = f"Call {step.words['zero_grad']} before each {step.words['backward']}, for every optimizer."
        return Detection(
            message,
            advice=step.words.get("clear", by_hand),
            tensor=path,
            source="grad",
            value=norm if has_grown else float(flags.sum()),
            reference=first_norm if has_grown else self.threshold,
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(source="grad", statistic="norm_l2", is_structural=True)


@dataclass
class _Losses:
    """Says how much larger a step's loss is than those of the samples whose gradients are known.

    A loss's size is its distance from 0. One that has been negative has no natural 0, so its lowest value stands in.
    """

    rule: SpikeRule = field(default_factory=SpikeRule)
    floor: float = 0.0
    peak: float | None = None
    """The recent peak of the samples' sizes."""

    def follow(self, levels: list[Level]) -> bool:
        """Take in the losses since the sample before, and say whether one was a spike."""
        has_spiked = False
        for each in levels:
            has_spiked |= self.rule.judge(each.loss, LossSpike.threshold) is not None
            self.rule.add(each.loss)
        return has_spiked

    def add_sample(self, loss: float | None) -> float:
        """Return this loss's size over the peak before it, and at least 1."""
        if loss is None or not math.isfinite(loss):
            return 1.0
        if self.peak is None:
            self.floor = min(0.0, loss)
            self.peak = loss - self.floor
            return 1.0
        peak = self.peak
        size = abs(loss - self.floor)
        self.floor = min(self.floor, loss)
        self.peak = max(peak * _PEAK_DECAY, size)
        if size <= peak:
            return 1.0
        return size / peak if peak else math.inf


class GradientSpike(BuiltInCheck):
    """A run's own past says what a usual gradient is. A layer's norm must exceed the threshold times its recent peak,
    and be large for the whole model too.

    A few samples may all have missed a rare task, time or reward. Such a batch has a larger loss, and scaling a loss
    scales its gradient, so the limit rises in proportion. Whether that loss is itself a fault is for `SpikeRule` to
    say, which has seen every step.
    """

    threshold = 10.0
    cooldown = 10
    causes = (*UNSTABLE, *IN_THE_DATA, "loss_spike")
    noted_causes = ("unshuffled_data",)
    suppress_steps = 30

    @dataclass
    class State:
        peaks: dict[str, tuple[float, int]] = field(default_factory=dict)
        """Each part's recent peak, and how many samples it has had."""
        record: float = 0.0
        """The whole model's largest norm."""
        recent: float = 0.0
        """Its recent peak."""
        gaps: int = 0
        """How often steps have gone unseen between two samples."""
        step: int | None = None
        shown: dict[str, float] = field(default_factory=dict)
        """That step's norms, as the history has them."""
        losses: _Losses = field(default_factory=_Losses)

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return "grad" in step.sources

    def has_seen_enough(self, step: SampledStep) -> bool:
        return any(count > _SAMPLES_FIRST for _, count in self.state.peaks.values())

    def examine(self, step: SampledStep) -> Detection | None:
        has_loss_spiked = self.state.losses.follow(step.progress.levels)
        norms = step.gradient_norms
        total = float(np.linalg.norm(norms))
        if not total or step.has_nonfinite_gradient:
            return None
        past = self.state
        loss_rise = past.losses.add_sample(step.loss)
        peaks, counts = np.array([past.peaks.get(name, (0.0, 0)) for name in step.names]).T
        gap = 0 if past.step is None else max(0, step.step - past.step - 1)
        latest = zip(np.maximum(peaks * _PEAK_DECAY, norms).tolist(), (counts.astype(int) + 1).tolist(), strict=True)
        self.state = self.State(
            peaks=past.peaks | dict(compress(zip(step.names, latest, strict=True), norms.tolist())),
            record=max(past.record, total),
            recent=max(past.recent * _PEAK_DECAY, total),
            gaps=past.gaps + bool(gap),
            step=step.step,
            shown={name: step.statistic("grad", "norm_l2", name) for name in ("model", *step.names)},
            losses=past.losses,
        )

        factor = self.threshold * (1 + gap / (_LONG_GAP * max(1, self.state.gaps)))
        known = (counts >= _SAMPLES_FIRST) & (norms > 0)
        rises = np.where(known, norms / np.maximum(peaks, 1e-300), 0)
        if not (rises > factor).any():
            return None
        last = step.in_order(known)[-1]
        if not has_loss_spiked:
            # What comes from the loss passes through the last part, so the loss explains no more than that part's rise.
            factor *= max(1.0, min(loss_rise, rises[last]))
        # A converged model's gradient is tiny, and any hard batch is many times that.
        if np.linalg.norm(norms[rises > factor]) < max(past.record, 0.3 * factor * past.recent):
            return None
        # A spike spreads toward the input, so it starts in the deepest part that rose about as much as any.
        risen = step.in_order(rises > np.sqrt(rises.max()))
        part = risen[-1]
        harm = f"To limit the harm, use {step.words['clip']}."
        if part == last and len(risen) > 1:
            name = "model"
            usual = past.recent
            tensor = None
            message = "The gradient norm jumped {}, all the way from the loss."
            advice = f"No single layer is the cause, so look at this step's batch and loss. {harm}"
        else:
            name = step.names[part]
            usual = peaks[part]
            tensor = step.parts.path(part, step.by_tensor("grad", "norm_l2"))
            message = name + "'s gradient norm jumped {}; the layers after it were calm."
            advice = f"The loss and the later layers are ruled out: it grew in {name}'s backward pass. {harm}"
        norm = self.state.shown[name]
        jump = f"to {norm:.3g} at step {step.step}"
        if past.shown.get(name, 0) > 0:
            usual = past.shown[name]
            jump += f", from {usual:.3g} at step {past.step}"
        # The limit is on a part's rise. The part in which a spike starts may lie under it, and the model has none.
        limit = norm * factor / rises[part] if name != "model" and rises[part] > factor else None
        chart = Chart(
            source="grad",
            statistic="norm_l2",
            limit=limit,
            bad="high",
            is_limit_shared=False,
            marks=(("earlier", usual),),
            evidence=_rises(step, rises, part, factor) if limit is None else None,
        )
        return Detection(
            message.replace("{}", jump),
            advice=advice,
            scope=name,
            tensor=tensor,
            source="grad",
            value=norm,
            reference=usual,
            chart=chart,
        )


def _rises(step: SampledStep, rises: Floats, start: int, factor: float) -> Evidence:
    """Of parts from all over the model, with the one that rose most and the one in which the spike starts."""
    parts = step.in_order(rises > 0)
    shown = {*parts[:: math.ceil(len(parts) / MOST_BARS)], int(rises.argmax()), start}
    values = {step.names[part]: rises[part] for part in step.order.tolist() if part in shown}
    return bars("the gradient norm, as a multiple of its recent peak", values, levels=(("limit", factor),))


class VanishingGradient(BuiltInCheck):
    """The layers of a stack are alike, and so are their gradients. The first ones' rms must be under the threshold
    times a later one's.
    """

    threshold = 1e-4
    patience = 5
    causes = (*FADING, "no_gradient")
    local_causes = ("saturation", "dead_units")

    def can_judge(self, step: SampledStep) -> bool:
        return "grad" in step.sources

    def examine(self, step: SampledStep) -> Detection | None:
        stacks = step.parts.stacks
        sizes = step.parts.total(step.by_tensor("grad", "size") * step.info.stepped)
        rms = step.gradient_norms / np.sqrt(np.maximum(sizes, 1))
        for stack in dict.fromkeys(filter(None, stacks)):
            layers = [part for part in step.in_order(rms > 0) if stacks[part] == stack]
            if len(layers) < 2:
                continue
            values = rms[layers]
            faded = int(np.argmax(values >= self.threshold * values.max()))
            if not faded:
                continue
            falls = values[1 : faded + 1] / values[:faded]
            is_cliff = falls.max() >= max(_CLIFF, (values.max() / values[0]) ** 0.6)
            part = layers[int(falls.argmax()) if is_cliff else 0]
            name = step.names[part]
            strongest = step.names[layers[values.argmax()]]
            weak = step.statistic("grad", "rms", name)
            strong = step.statistic("grad", "rms", strongest)
            how = f"all at once just after {name}" if is_cliff else "from layer to layer"
            return Detection(
                f"{name}'s gradient rms is {weak:.3g} at step {step.step}, against {strong:.3g} in {strongest}: it "
                f"fades {how}.",
                advice=_advice_on_fading(step, layers[: faded + 1], name if is_cliff else None),
                scope=name,
                tensor=step.parts.module(part),
                limit=strong * self.threshold,
                source="grad",
                value=weak,
                reference=strong,
                reach=step.names[layers[faded - 1]],
            )
        return None

    def chart(self, found: Detection) -> Chart:
        return Chart(source="grad", statistic="rms", limit=found.limit, bad="low")


def _advice_on_fading(step: SampledStep, layers: list[int], cliff: str | None) -> str:
    """`cliff` is the layer after which it fades all at once, if there is one."""
    if cliff is not None:
        return f"The stack's depth is ruled out. Look at what lies between the weights of {cliff} and the next layer's."
    way_round = "A residual connection around each layer would give the gradient a way past them."
    if "weight" not in step.sources:
        return way_round
    parts = step.parts
    rms = np.sqrt(parts.mean(step.by_tensor("weight", "rms") ** 2, parts.is_matrix))
    of_natural = float(np.median(rms[layers] / parts.natural_rms[layers]))
    if of_natural < _SMALL_WEIGHTS:
        return f"Those layers' matrices have {of_natural:.2g} of the rms that would keep its scale: start them larger."
    return f"Weights that are far too small are ruled out. {way_round}"
