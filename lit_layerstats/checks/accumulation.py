"""Gradient accumulation that doesn't add up to one large batch: it drops micro-batches, or weighs targets unequally."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.capture.autograd import is_plain, stamp
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import MOST_BARS, Readings, bars, lines
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_terms import Kind, LossTerm, parts_of
from lit_layerstats.checks.nonfinite import tensors_of
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.checks.target_samples import counted_targets, masks_of, spread
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.summary.deferred import MaybeDeferred, apply, defer_move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import even_sample
from lit_layerstats.tensors.shards import local_part

# How much of a step is read.
_MOST_PASSES = 32
_MOST_TENSORS = 4
_MOST_ELEMENTS = 1024
_MOST_TARGETS = 1 << 19
# Weights that differ by less than this fraction are the same but for rounding.
_ROUNDING = 0.02
# This many micro-batches must have been dropped, in a pattern that no loop which skips bad batches has.
_FEWEST_DROPPED = 6
# Targets must be weighed this unequally for a note. A note and a finding each need this many such steps.
_MILD = 1.5
_STEPS_FOR_A_NOTE = 3
_STEPS_FOR_A_FINDING = 5


@dataclass(frozen=True)
class Accumulated:
    """The last update of a step."""

    passes: int
    updates: int
    """How many have been followed in this fit, with this one."""
    keeps_only_the_last: bool
    """Whether the gradients were cleared between all its passes, which had one loss and different batches."""
    is_divided: bool
    """Whether the loss was divided by the number of passes."""
    leftover: int = 0
    """Where the loop is known to clear gradients in the middle of a step: the micro-batches that end an epoch."""
    expected: int = 0
    """How many micro-batches the loop has been told to accumulate."""
    weight_ratio: float = math.nan
    """Under a mean of means, how many times the heaviest target outweighs the lightest; the ranks' geometric mean."""
    may_be_meant: bool = False
    """Whether the loss may be a mean over each sequence."""


@dataclass
class _Pass:
    """What is kept of one backward pass until the optimizer steps."""

    form: tuple[object, ...]
    """The same for passes with one loss function."""
    rows: int
    factor: float | None = None
    """By which its mean was multiplied, where the host knows that."""
    was_cleared: MaybeDeferred | bool = False
    """Whether the gradients of the pass before were gone when it began."""
    fingerprint: MaybeDeferred | None = None
    """Of its inputs and its targets."""
    weights: MaybeDeferred | None = None
    """How many of its targets count, the sum of their weights, and the greatest."""
    is_by_hand: bool = False


@dataclass(frozen=True)
class _Watched:
    """One parameter and its gradient, as a backward pass left them."""

    row: int
    weight: tuple[int, int]
    gradient: "weakref.ref[Tensor]"
    stamp: tuple[int, int]


class MicroBatches(Source):
    """Collects what happens between two steps of an optimizer. A loop may end a step of its own after each micro-batch,
    so it owns the passes of the steps before, as long as it has seen all of them.
    """

    name = "micro-batches"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._counts = self.declare(Merge.MAX, 4)
        self._loop = self.declare(Merge.MAX, 2)
        self._keeps_only_the_last = self.declare(Merge.MAX, 1)
        self._log_ratio = self.declare(Merge.SUM, 2)
        self._last_step = -2
        self._updates = 0
        self._start_update()

    def _start_update(self) -> None:
        self._passes: list[_Pass] = []
        self._count = 0
        self._watched: _Watched | None = None
        self._is_touched = False
        """Whether the loop has changed the last pass's gradient, as it does if it has kept the others aside."""

    def clear(self) -> None:
        self._inputs: list[Tensor] = []

    def start_batch(self) -> None:
        if self.step.number not in (self._last_step, self._last_step + 1):
            self._start_update()
        self._last_step = self.step.number

    def see_batch(self, batch: object) -> None:
        self._inputs = [x for _, x in islice(tensors_of(batch), _MOST_TENSORS) if is_plain(x) and x.dim()]

    def before_backward(self, loss: Tensor | None) -> None:
        inputs = self._inputs
        watched = self._watched
        if watched is not None and stamp(self._parameter(watched.row)) != watched.weight:
            self._start_update()  # The weights have been updated unseen.
        self._count += 1
        if self._count > _MOST_PASSES:
            return
        parts = parts_of(loss)
        term = parts.terms[0] if parts.terms else None
        form = (*((each.function, each.classes) for each in parts.terms), *(each.operation for each in parts.others))
        own = _Pass(form, rows=len(inputs[0]) if inputs else 0, was_cleared=self._was_cleared())
        self._passes.append(own)
        # A first pass is most often the only one, and then needs no reading.
        if self._count == 1 and self.step.loop.micro_batches == 1 and not self._updates_by_hand():
            return
        if own.was_cleared is not False:
            own.factor = None if term is None else term.summand.factor
        if own.was_cleared is not False or self._count == 1:
            own.fingerprint = self._fingerprint(term)
        if term is not None and term.kind is Kind.CLASSES and (weights := _weights_of(term)) is not None:
            own.weights = defer_move(weights, self.plan.device)
            own.is_by_hand = term.reduction == "none"

    def _updates_by_hand(self) -> bool:
        model = self.step.training.view.inventory.bare_modules[""]
        return not getattr(model, "automatic_optimization", True)

    def _parameter(self, row: int) -> Tensor:
        return self.step.training.view.parameters[row]

    def _was_cleared(self) -> MaybeDeferred | bool:
        watched = self._watched
        if watched is None:
            return False
        gradient = self._parameter(watched.row).grad
        if gradient is None:
            return True
        if stamp(gradient) == watched.stamp or gradient.layout != torch.strided or not local_part(gradient).numel():
            return False
        return defer_move((even_sample(local_part(gradient), _MOST_ELEMENTS) == 0).all(), self.plan.device)

    def _fingerprint(self, term: LossTerm | None) -> MaybeDeferred | None:
        """None for an attack on a batch, which needs the inputs' gradient."""
        if any(x.requires_grad for x in self._inputs):
            return None
        # Targets that are worked out from a difference carry its rounding.
        targets = None if term is None or term.residual_sign else term.targets
        tensors = [x for x in (*self._inputs, targets) if x is not None and x.numel()]
        sums = [defer_move(_checksum(x), self.plan.device) for x in tensors]
        return apply(lambda *each: torch.stack(each).sum(), *sums) if sums else None

    def after_backward(self, loss: Tensor | None) -> None:
        view = self.step.training.view
        self._watched = None
        if view.inventory.flat_groups:  # FSDP1 takes the gradients off its parameters during a pass.
            return
        for row in reversed(range(len(view.parameters))):
            parameter = view.parameters[row]
            if parameter.is_leaf and parameter.grad is not None:
                self._watched = _Watched(row, stamp(parameter), weakref.ref(parameter.grad), stamp(parameter.grad))
                return

    def read_gradients(self, rows: Sequence[int]) -> None:
        watched = self._watched
        if watched is not None and watched.row in rows:
            gradient = self._parameter(watched.row).grad
            is_changed = stamp(gradient) != watched.stamp and not self.step.training.is_loss_scaled
            self._is_touched = is_changed or gradient is not watched.gradient()

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        passes = self._passes
        if not passes:
            return
        self._updates += 1
        last = passes[-1]
        is_alike = all(each.form == last.form for each in passes)
        is_divided = last.factor is not None and math.isclose(last.factor * self._count, 1, rel_tol=_ROUNDING)
        may_be_meant = last.is_by_hand and last.rows == 1
        self._counts.value = np.array([self._count, self._updates, is_divided, may_be_meant], np.float64)
        self._keeps_only_the_last.value = None
        self._log_ratio.value = None
        if is_alike and self._watched is not None and self._watched.row in groups and not self._is_touched:
            self._keeps_only_the_last.value = _only_the_last_is_kept(passes)
        # An epoch's short last batch is left out.
        weights = [each.weights for each in passes if each.rows == passes[0].rows and each.weights is not None]
        if is_alike and len(weights) > 1 and all(each.was_cleared is not True for each in passes):
            self._log_ratio.value = apply(_log_ratio, *weights)
        self._start_update()

    def end_step(self) -> None:
        loop = self.step.loop
        if loop.leftover_micro_batches or self._count or self._counts.value is not None:
            self._loop.value = np.array([loop.leftover_micro_batches, loop.micro_batches or 0], np.float64)

    def result(self, merged: Merged) -> Accumulated | None:
        passes, updates, is_divided, may_be_meant = merged[self._counts].clip(min=0).tolist()
        leftover, expected = merged[self._loop].clip(min=0).tolist()
        total, ranks = merged[self._log_ratio].tolist()
        if passes < 2 and not leftover:
            return None
        return Accumulated(
            passes=int(passes),
            updates=int(updates),
            keeps_only_the_last=bool(merged[self._keeps_only_the_last][0] > 0),
            is_divided=is_divided > 0,
            leftover=int(leftover),
            expected=int(expected),
            weight_ratio=math.exp(total / ranks) if ranks and math.isfinite(total) else math.nan,
            may_be_meant=may_be_meant > 0,
        )


class AccumulationMismatch(BuiltInCheck):
    """Accumulation stands in for one large batch, in which every target counts the same.

    A loop that clears the gradients before each micro-batch trains on the last alone. SAM and adversarial training
    clear them too, but between passes over one batch; a GAN between different losses; and a loop that skips bad batches
    only now and then.

    Where each micro-batch is a mean over its own targets, those of a micro-batch with few weigh more. That is common
    and mostly mild. The threshold is how many times more they must weigh, in half of all steps, for a finding.
    """

    threshold = 10.0
    collectors = (MicroBatches,)

    @dataclass
    class State:
        passes: int = 0
        """Of the updates that have dropped micro-batches."""
        dropping: int = 0
        """How many of those this fit has had."""
        updates: int = 0
        ratios: list[float] = field(default_factory=list)
        """Of the latest steps."""
        charted: Readings = field(default_factory=Readings)
        """The same, with their steps."""

    state: State

    def has_seen_enough(self, step: SampledStep) -> bool:
        return self.state.updates > 1

    def examine(self, step: SampledStep) -> Detection | None:
        update = step.read(MicroBatches)
        if update.leftover:
            counts = {"that DeepSpeed waits for": update.expected, "that an epoch has left at its end": update.leftover}
            return Detection(
                "DeepSpeed accumulates across the end of an epoch, where Lightning starts to count anew. So from the "
                "second epoch on, Lightning clears the gradients in the middle of DeepSpeed's steps, and the "
                "micro-batches before that point are dropped from training.",
                advice="Make an epoch a multiple of accumulate_grad_batches, as with limit_train_batches.",
                source="grad",
                chart=Chart(evidence=bars("the micro-batches of a step", counts)),
            )
        return self._dropped(step, update) or self._unequal(step, update)

    def _dropped(self, step: SampledStep, update: Accumulated) -> Detection | None:
        state = self.state
        if update.updates <= state.updates:  # A new fit has begun.
            state.dropping = 0
        state.updates = update.updates
        # Two passes with a loss each may be two tasks, whose gradients are compared.
        if not update.keeps_only_the_last or not (update.passes > 2 or update.is_divided):
            return None
        if update.passes > state.passes:
            state.passes = update.passes
            state.dropping = 0
        state.dropping += update.passes == state.passes
        is_rule = state.dropping >= update.updates - 1 and (state.dropping > 1 or update.is_divided)
        if not is_rule or state.dropping * (state.passes - 1) < _FEWEST_DROPPED:
            return None
        numbers = range(1, state.passes + 1)[-MOST_BARS:]
        kept = {f"micro-batch {number}": number == state.passes for number in numbers}
        return Detection(
            f"Each update has {state.passes} backward passes on different batches, but the gradients are cleared "
            f"before each of them, so only the last one trains the model. That has held up to step {step.step}.",
            advice=f"Call {step.words['zero_grad']} only after the optimizer's step, and not for every micro-batch.",
            source="grad",
            value=1.0,
            reference=state.passes,
            chart=Chart(evidence=bars("the fraction of each gradient that reaches the update", kept)),
        )

    def _unequal(self, step: SampledStep, update: Accumulated) -> Detection | None:
        if math.isnan(update.weight_ratio):
            return None
        ratios = self.state.ratios = [*self.state.ratios[-19:], update.weight_ratio]
        self.state.charted.add(step.step, update.weight_ratio)
        limit = self.threshold * (1 - _ROUNDING)
        severe = [ratio for ratio in ratios if ratio >= limit]
        is_severe = len(severe) >= max(_STEPS_FOR_A_FINDING, len(ratios) / 2) and not update.may_be_meant
        unequal = severe if is_severe else [ratio for ratio in ratios if ratio >= _MILD]
        if not is_severe and len(unequal) < max(_STEPS_FOR_A_NOTE, len(ratios) / 3):
            return None
        typical = float(np.median(unequal))
        title = "how many times the heaviest target of a step outweighs the lightest"
        levels = (("limit", limit), ("one large batch", 1.0))
        return Detection(
            f"Each micro-batch's loss is a mean over its own targets, whose numbers differ. So in {len(unequal)} of "
            f"{len(ratios)} sampled steps, some targets weighed about {typical:.2g} times as much as others, where one "
            "large batch would weigh all alike.",
            advice="Sum each micro-batch's loss, and divide it by the number of targets in the whole step.",
            limit=self.threshold,
            source="grad",
            value=typical,
            is_note=not is_severe,
            chart=Chart(evidence=lines(title, {"ratio": self.state.charted}, levels=levels)) if is_severe else None,
        )


def _checksum(tensor: Tensor) -> Tensor:
    values = even_sample(tensor, _MOST_ELEMENTS).float().nan_to_num(0, 0, 0)
    return (values * torch.arange(len(values), dtype=values.dtype, device=values.device).cos()).sum()


def _only_the_last_is_kept(passes: list[_Pass]) -> MaybeDeferred | None:
    prints = [each.fingerprint for each in passes if each.fingerprint is not None]
    if not 1 < len(prints) == len(passes):
        return None
    flags = [each.was_cleared for each in passes[1:] if not isinstance(each.was_cleared, bool)]
    return apply(partial(_are_unlike_and_cleared, len(prints)), *prints, *flags)


def _are_unlike_and_cleared(count: int, *values: Tensor) -> Tensor:
    are_unlike = (torch.stack(values[:count]).diff() != 0).all()
    return torch.stack([are_unlike, *values[count:]]).all().view(1)


def _weights_of(term: LossTerm) -> Tensor | None:
    """The fields of `_Pass.weights`. Class weights are left aside, since they are meant."""
    targets = term.targets
    weight = term.summand.weight if term.reduction == "mean" else term.weight
    masks = None if targets is None else masks_of(term, targets)
    if targets is None or weight is None or masks is None or not 0 < targets.numel() <= _MOST_TARGETS:
        return None
    counts = ~counted_targets(term, targets, masks, spread(targets.shape, _MOST_TARGETS)).isnan()
    count = counts.sum().float()
    factor = weight.factor.abs() if isinstance(weight.factor, Tensor) else abs(weight.factor)
    if term.reduction == "mean":
        return torch.stack([count, torch.ones_like(count) * factor, factor / count])
    each = counts * masks[-1].flatten().abs() if masks else counts.float()
    return torch.stack([count, each.sum() * factor, each.amax() * factor])


def _log_ratio(*weights: Tensor) -> Tensor:
    """The log of the ratio, and a 1. Both are 0 for fewer than two micro-batches.

    Weights that differ within a micro-batch are the loss's own, as in a mean over each sequence. One large batch would
    have them too.
    """
    count, total, greatest = torch.stack(weights).float().unbind(1)
    is_empty = count == 0

    def ratio(values: Tensor) -> Tensor:
        return values.masked_fill(is_empty, 0).amax() / values.masked_fill(is_empty, math.inf).amin()

    is_mean_of_means = ratio(total) < 1 + _ROUNDING
    is_uneven = ((greatest * count > (1 + _ROUNDING) * total) & ~is_empty).any()
    log_ratio = torch.where(is_mean_of_means & ~is_uneven, ratio(count).log(), 0.0)
    found = torch.stack([log_ratio, torch.ones_like(log_ratio)])
    return torch.where((~is_empty).sum() > 1, found, 0.0)
