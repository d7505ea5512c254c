"""Optimizer steps of the wrong size: none at all, too large for a layer, or too small for the weights' type."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np

from lit_layerstats.checks.base import AT_THE_START, IN_THE_LOSS, BuiltInCheck, Detection
from lit_layerstats.checks.clipping import ChangedWhileScaled, clipped_while_scaled
from lit_layerstats.checks.evidence import MOST_BARS, bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.pace import LARGE_STEP
from lit_layerstats.checks.parameters import UNFREEZE
from lit_layerstats.checks.step import RunEnd, SampledStep, finite
from lit_layerstats.stats.snapshot import Flags, Floats

# A learning rate this far under the run's own peak is as good as 0.
_NO_LR = 1e-5
# A schedule may end at 0, so a learning rate that has been higher must stay there for this fraction of the run.
_FRACTION_OF_RUN = 0.25
# Gradients are accumulated over fewer steps than this.
_LONGEST_ACCUMULATION = 128
# A shorter run isn't judged at its end.
_FEWEST_STEPS = 20
# A step of this fraction of a tensor's size is well over float32's rounding.
_SURE_TO_SHOW = 1e-6
# A loss under this fraction of its scale may rightly have no gradient, as a hinge that is satisfied has none.
_NO_LOSS = 1e-3

# Adaptive optimizers take their largest steps first, and a healthy run may be over the limit for a while. It is at
# fault if it goes this many times over, or stays over for this many steps without halving.
_FAR = 4.5
_LONG = 25
# After the first steps, a step that is this many times the run's own recent peak is proof enough too.
_FIRST_STEPS = 10
_JUMP = 10
_PEAK_DECAY = 0.98
# A head or an embedding has no layers to disturb on one side, and often starts small.
_OUTER_ALLOWANCE = 2
# Adagrad's first step is as long as its learning rate for every weight, and its tenth a third of that. RMSprop's first
# steps shrink in the same way.
_ANNEALED_ALLOWANCE = 3
# Muon spreads a step over all of a matrix's directions, where other optimizers put most of it into a few. So a step of
# the same rms changes no output nearly as much.
_ORTHOGONAL_ALLOWANCE = 3

# Updates that are lost on a few tensors say less than on a whole layer. They need this many elements, and this many
# more samples.
_FEWEST_ELEMENTS = 16
_MORE_SAMPLES = 4


class NotTraining(BuiltInCheck):
    """Weights move by the learning rate times the gradient, so training needs both. A run that has never changed a
    tensor by the threshold's fraction of its size would need millions of steps to get anywhere. One that has moved, and
    then rests, has converged only if its gradient is too small to move it, or its loss is 0.
    """

    threshold = 1e-6
    collectors = (ChangedWhileScaled,)
    min_steps = 25
    causes = (*IN_THE_LOSS, "bad_initialization", "saturation", "dead_units", "no_gradient", "not_in_optimizer")

    @dataclass
    class State:
        has_begun: bool = False
        has_stepped: bool = False
        has_gradient: bool | None = None
        """None until a sample has shown an optimizer's step."""
        largest: float | None = None
        """The largest fraction of its size by which a step has changed a tensor."""
        means: float | None = None
        """The sum of the weights' means, at the first sample in which no optimizer stepped."""
        lr: float | None = None
        peak_lr: float | None = None
        is_lr_rising: bool = False
        no_lr_since: int | None = None
        fingerprint: float | None = None
        """Of the optimizers' weights."""
        same_since: int = 0
        """The first sample that had that fingerprint."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return True

    def examine(self, step: SampledStep) -> Detection | None:
        info = step.info
        state = self.state
        if not state.has_begun and step.age > 0:  # What a run did before it was watched isn't known.
            state.has_gradient = True
            state.has_stepped = True
            state.largest = math.inf
            state.peak_lr = float(step.optimizer.full_lr.max())
        state.has_begun = True
        self._follow_lr(step)
        self._follow_weights(step)
        if step.has_nonfinite_gradient:
            return None
        if step.optimizer.holds_only_frozen:
            return _only_frozen(step)
        if not info.stepped.any():
            # A step between the samples shows in the optimizer, or else in the weights.
            means = float(step.by_tensor("weight", "mean").sum())
            if (info.idle & ~info.resting).any():
                state.has_stepped = True
            elif state.means is None:
                state.means = means
            else:
                state.has_stepped |= means != state.means
            return self._never_stepped(step, _LONGEST_ACCUMULATION) or self._stalled(step)
        state.has_stepped = True
        self._follow_updates(step)
        # Some optimizers need no gradient, or have used it up by the time that it is read.
        may_have_one = "grad" not in step.sources if info.has_gradient.any() else not self._is_negligible
        state.has_gradient = state.has_gradient or may_have_one or bool(step.gradient_norms.any())
        found = clipped_while_scaled(step) or self._no_lr(step) or self._no_gradient(step) or self._negligible(step)
        return found or self._stalled(step)

    def conclude(self, end: RunEnd) -> Detection | None:
        """A run that is over without ever having moved has no warm-up to wait for."""
        step = end.last
        state = self.state
        if not end.is_complete or end.step + 1 - step.first_step < _FEWEST_STEPS:
            return None
        if step.optimizer.holds_only_frozen:
            return _only_frozen(step)
        if not state.has_stepped:
            return self._never_stepped(step, 2 * _FEWEST_STEPS)
        if state.peak_lr != 0 and not self._is_negligible and state.has_gradient is not False:
            return None
        state.is_lr_rising = False
        return self._no_lr(step) or self._no_gradient(step) or self._negligible(step)

    def chart(self, found: Detection) -> Chart:
        return Chart(
            source="update",
            statistic="ratio",
            limit=self.threshold,
            bad="low",
            absent="no update",
            scalars=("lr",),
            otherwise=Chart(source="grad", statistic="rms"),
        )

    @property
    def _is_negligible(self) -> bool:
        return self.state.largest is not None and self.state.largest < self.threshold

    def _follow_lr(self, step: SampledStep) -> None:
        state = self.state
        present = float(np.fmax.reduce(step.optimizer.lr, initial=-1))
        earlier = zip(step.scalars.steps[:-1], step.scalars.lr.tolist(), strict=False) if step.scalars else ()
        state.is_lr_rising = state.lr is not None and present > state.lr
        for number, lr in (*earlier, (step.step, present)):
            if lr >= 0:
                state.lr = lr
                state.peak_lr = max(lr, state.peak_lr or 0.0)
                if lr > _NO_LR * state.peak_lr:
                    state.no_lr_since = None
                elif state.no_lr_since is None:
                    state.no_lr_since = number

    def _follow_updates(self, step: SampledStep) -> None:
        largest = self.state.largest or 0.0
        if step.weights_before is None or largest >= self.threshold:
            return
        sizes = finite(step.weights_before["rms"])
        if sizes.any():
            # A tensor that starts at 0 is judged beside the others.
            ratios = step.by_tensor("update", "rms") / np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]))
            self.state.largest = max(largest, float(ratios.max()))

    def _follow_weights(self, step: SampledStep) -> None:
        """Weights with the same statistics in two samples haven't changed in any of the steps between."""
        state = self.state
        moments = step.by_tensor("weight", "mean") + step.by_tensor("weight", "rms")
        fingerprint = float(moments @ (step.info.stepped | step.info.idle))
        has_moved = step.by_tensor("update", "rms")[step.info.stepped].any()
        if has_moved or not fingerprint or fingerprint != state.fingerprint:
            state.fingerprint = fingerprint
            state.same_since = step.step

    def _stalled(self, step: SampledStep) -> Detection | None:
        """A run that has moved, and no longer does. The later that is, the longer a pause it may be."""
        state = self.state
        steps = step.step - state.same_since
        needed = min(max(_FRACTION_OF_RUN * step.age, self.min_steps), _LONGEST_ACCUMULATION)
        if steps < needed or not state.has_stepped or self._is_negligible or state.no_lr_since is not None:
            return None
        reason = self._why_stalled(step, steps)
        if reason is None:
            return None
        seen, advice = reason
        return Detection(
            f"Training has stopped: no weight has changed from step {state.same_since} to step {step.step}, {seen}.",
            advice=advice,
            limit=self.threshold,
            source="update",
            value=0.0,
            is_certain=True,
            began=state.same_since,
            causes=(*self.causes, "update_too_large", "loss_diverged"),
        )

    def _why_stalled(self, step: SampledStep, steps: int) -> tuple[str, str] | None:
        """What was seen, and the advice. None where convergence or rounding may be the reason."""
        info = step.info
        optimizer = step.optimizer
        has_loss = abs(step.loss or 0.0) > _NO_LOSS * step.progress.scale
        if not info.stepped.any():
            if not has_loss or steps < _LONGEST_ACCUMULATION or (info.idle & ~info.resting).any():
                return None
            return "and no optimizer steps any more", _call_step(step)
        if optimizer.is_searched.any() or "grad" not in step.sources:
            return None
        if not step.gradient_norms.any():
            seen = f"and every gradient is 0 or None at the optimizer's step, with a loss of {step.loss or 0.0:.3g}"
            return (seen, _check_the_order(step)) if has_loss else None
        # Plain SGD would change a tensor by this fraction, and an adaptive optimizer by more.
        due = optimizer.lr * step.by_tensor("grad", "rms") / step.by_tensor("weight", "rms")
        if not (due[info.stepped & step.parts.is_matrix & ~optimizer.is_coarse] > _SURE_TO_SHOW).any():
            return None
        seen = (
            f"though the optimizer steps on a gradient norm of {np.linalg.norm(step.gradient_norms):.3g}, at a "
            f"learning rate of {np.nanmax(optimizer.lr):.3g}"
        )
        advice = (
            "The gradient and the learning rate are ruled out, so the step itself is skipped or undone. Look at what "
            f"wraps the optimizer, and at what changed around step {self.state.same_since}."
        )
        return seen, advice

    def _no_lr(self, step: SampledStep) -> Detection | None:
        state = self.state
        since = state.no_lr_since
        if since is None or step.step - since < _FRACTION_OF_RUN * step.step:
            return None
        if not state.peak_lr and (state.largest or 0.0) >= self.threshold:
            return None  # An optimizer that moves the weights at a learning rate of 0 has one of its own.
        message = f"Nothing trains: the learning rate has been {state.lr:.3g} from step {since} to step {step.step}"
        advice = f"Check the rate and the length of its schedule. If that counts steps, {step.words['schedule']}."
        if state.peak_lr:
            message += f", after a peak of {state.peak_lr:.3g}"
            advice = "Check that the schedule is as long as the run, and that one for epochs isn't advanced every step."
        return Detection(
            f"{message}.",
            advice=advice,
            source="update",
            value=state.lr,
            reference=state.peak_lr,
            is_certain=step.step - since >= self.min_steps,
        )

    def _no_gradient(self, step: SampledStep) -> Detection | None:
        if self.state.has_gradient is not False:
            return None
        return Detection(
            f"Nothing trains: every gradient has been 0 or None in all samples up to step {step.step}.",
            advice="Look for two factors that both start at 0, such as LoRA's A and B, a loss that is cut from the "
            f"model by detach, argmax or round, or labels that are all masked. {_check_the_order(step)}",
            source="grad",
            value=0.0,
            reference=0.0,
        )

    def _negligible(self, step: SampledStep) -> Detection | None:
        state = self.state
        is_rounded = (step.optimizer.is_coarse & step.info.stepped).any()  # `updates_lost` names that.
        if not self._is_negligible or state.is_lr_rising or is_rounded:
            return None
        at_lr = "" if state.lr is None else f", at a learning rate of {state.lr:.3g}"
        schedule = step.words["schedule"]
        advice = f"Healthy steps change one by about 0.001. Raise the rate. If it has a warm-up, {schedule}."
        if not state.largest and (state.lr or 0.0) > self.threshold:
            advice = _check_the_order(step)
        return Detection(
            f"Nothing trains: no sampled step up to {step.step} changed a tensor by over {state.largest:.2g} of its "
            f"size{at_lr}.",
            advice=advice,
            limit=self.threshold,
            source="update",
            value=state.largest,
        )

    def _never_stepped(self, step: SampledStep, steps: int) -> Detection | None:
        if self.state.has_stepped or not step.info.resting.any() or step.age < steps:
            return None
        return Detection(
            f"Nothing trains: no optimizer has taken a step up to step {step.step}.",
            advice=_call_step(step),
            source="update",
            value=0.0,
            reference=0.0,
            is_certain=True,
        )


class UpdateTooLarge(BuiltInCheck):
    """A gradient holds only near the weights at which it was taken, so a step must be small beside them. The threshold
    is on the rms of a layer's update over the rms of its weight matrices.
    """

    threshold = LARGE_STEP
    patience = 3
    causes = (
        *AT_THE_START,
        "resume_mismatch",
        "activation_growth",
        "gradient_spike",
        "loss_spike",
        "loss_diverged",
        "weights_shrinking",
    )

    @dataclass
    class State:
        usual: float = 0.0
        """The recent peak of the steps that were within the limit."""
        since: int | None = None
        """The first of the samples in a row that have been over it."""
        peak: float = 0.0
        """The largest of those."""
        lr: float | None = None
        """At the last sample that was within the limit."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return "update" in step.sources

    def examine(self, step: SampledStep) -> Detection | None:
        before = step.weights_before
        if before is None:
            return None
        parts = step.parts
        limit = self.threshold
        # A frozen matrix counts too: it is what an adapter's update is added to.
        rms = np.where(before["size"] > 0, finite(before["rms"]), step.by_tensor("weight", "rms"))
        matrices = parts.is_matrix & ((before["size"] > 0) | (rms > 0))
        weights = np.sqrt(parts.mean(rms**2, matrices))
        if not weights.any():
            return None
        ratios = np.sqrt(parts.mean(step.by_tensor("update", "rms") ** 2, matrices)) / _usual_sizes(step, weights)
        judged = np.where(parts.is_hidden, ratios, ratios / _OUTER_ALLOWANCE)
        judged /= np.where(parts.total(step.optimizer.is_annealed) > 0, _ANNEALED_ALLOWANCE, 1)
        judged /= np.where(parts.total(step.optimizer.is_orthogonalised) > 0, _ORTHOGONAL_ALLOWANCE, 1)
        judged *= parts.total(step.optimizer.is_searched) == 0
        largest = float(judged.max())

        state = self.state
        if largest <= limit:
            self.state = self.State(usual=max(_PEAK_DECAY * state.usual, largest), lr=step.lr)
            return None
        state.peak = max(state.peak, largest)
        if state.since is None:
            state.since = step.step
        is_jump = step.step >= _FIRST_STEPS and largest > max(2 * limit, _JUMP * state.usual) and state.usual > 0
        is_passing = step.step - state.since < _LONG or largest < state.peak / 2
        if is_passing and state.peak <= _FAR * limit and not is_jump:
            return None

        # Where hidden layers are far over too, the head's being further says nothing more.
        hidden = judged * parts.is_hidden
        worst = int(hidden.argmax() if hidden.max() > max(limit, largest / 3) else judged.argmax())
        name = step.names[worst]
        message = f"Step {step.step} changed {name}'s matrices by {ratios[worst]:.0%} of their size"
        logged = step.statistic("update", "ratio", name)
        if logged >= 0:
            message += f" (its update ratio is {logged:.3g})"
        lrs = step.optimizer.lr[(parts.of_tensor == worst) & ~np.isnan(step.optimizer.lr)]
        if len(lrs):
            message += f", at a learning rate of {lrs.max():.3g}"
        chart = Chart(source="update", statistic="ratio", limit=limit, bad="high")
        if not logged > limit:  # The logged ratio is over all of a layer's weights, its norms' gains among them.
            largest_first = dict.fromkeys([worst, *np.argsort(-judged)[: MOST_BARS - 1].tolist()])
            changes = {step.names[part]: ratios[part] for part in largest_first if judged[part] > limit}
            title = "the step's change of the matrices, as a fraction of their size"
            chart = replace(chart, limit=None, evidence=bars(title, changes, levels=(("limit", limit),)))
        # After a jump of the learning rate, a spike of the loss is the symptom.
        has_lr_jumped = state.lr is not None and (step.lr or 0.0) > 2 * state.lr
        return Detection(
            f"{message}. Over the limit of {limit:.0%}: {parts.listing(step.in_order(judged > limit))}.",
            advice="Lower the learning rate, or warm it up. Healthy steps change a layer by about 0.1% to 1%.",
            scope=name,
            tensor=parts.path(worst, step.by_tensor("update", "rms") * matrices),
            limit=limit,
            source="update",
            value=logged if logged >= 0 else ratios[worst],
            is_certain=is_jump or largest > _FAR * limit,
            causes=tuple(name for name in self.causes if name != "loss_spike") if has_lr_jumped else None,
            chart=chart,
        )


class UpdatesLost(BuiltInCheck):
    """An update under half the gap between two numbers of a type is rounded away, and in bfloat16 that gap is 0.4% to
    0.8%. The threshold is on the fraction of a layer's matrices, or of all tensors of one kind, that have a gradient
    and stay as they are.
    """

    threshold = 0.9
    patience = 3
    causes = ("bad_initialization", "not_training", "saturation", "dead_units", "vanishing_gradient")
    local_causes = ("saturation", "dead_units", "vanishing_gradient")

    @dataclass
    class State:
        step: int | None = None
        lr: float = math.inf
        peak: float = 0.0
        """Of the learning rate."""
        has_moved: bool = False
        of_one_kind: int = 0
        """For how many samples updates have been lost on the tensors of some kind."""

    state: State

    def start_midway(self) -> None:
        self.state.has_moved = True

    def can_judge(self, step: SampledStep) -> bool:
        return "update" in step.sources

    def examine(self, step: SampledStep) -> Detection | None:
        if step.has_nonfinite_gradient:
            return None
        parts = step.parts
        optimizer = step.optimizer
        state = self.state
        limit = self.threshold
        lr = float(np.fmax.reduce(optimizer.lr, initial=0))
        is_rising = lr > state.lr
        is_gap = state.step is not None and step.step > state.step + 1  # Two more samples may be long in coming.
        state.step = step.step
        state.lr = lr
        state.peak = max(lr, state.peak)

        # At either end of a schedule, tiny steps are meant.
        is_at_full_lr = (optimizer.lr > 0) & (optimizer.lr >= optimizer.full_lr / 2) & (lr >= state.peak / 2)
        trained = step.info.stepped & step.info.has_gradient & (np.isnan(optimizer.lr) | is_at_full_lr)
        judged = trained & parts.is_matrix & parts.is_hidden[parts.of_tensor]
        idle = parts.mean(step.by_tensor("grad", "zero_frac"), judged)
        unchanged = parts.mean(step.by_tensor("update", "zero_frac"), judged)
        active = (parts.total(judged) > 0) & (idle < 0.9)
        lost = np.where(active, (unchanged - idle) / np.maximum(1 - idle, 0.1), 0)
        over = lost > limit
        # In 32 bits, a layer that has converged looks the same. Only a model that has never moved is at fault.
        state.has_moved = state.has_moved or bool((active & ~over).any())
        is_coarse = parts.total(judged & optimizer.is_coarse) > 0
        over &= is_coarse | (not state.has_moved and not optimizer.is_loss_scaled)
        if is_rising:
            return None
        if not over.any():
            found = self._of_one_kind(step, trained & optimizer.is_coarse)
            state.of_one_kind = state.of_one_kind + 1 if found else 0
            return found if state.of_one_kind > _MORE_SAMPLES or is_gap else None
        worst = int(np.argmax(lost * over))
        return Detection(
            f"{lost[worst]:.0%} of {step.names[worst]}'s weights have a gradient but didn't change at step {step.step}"
            f": the update is lost to rounding. Over the limit of {limit:.0%}: {parts.listing(step.in_order(over))}.",
            advice=_keep_float32(step) if is_coarse[worst] else "Raise the learning rate.",
            scope=step.names[worst],
            tensor=parts.module(worst),
            limit=limit,
            source="update",
            value=float(lost[worst]),
            is_certain=bool(is_coarse[worst] and is_gap and lost[worst] > (1 + limit) / 2),
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(source="update", statistic="zero_frac", limit=self.threshold, bad="high", shows="tensor")

    def _of_one_kind(self, step: SampledStep, coarse: Flags) -> Detection | None:
        """Gains near 1 and embeddings are far larger than the matrices, so the same step is lost on them first."""
        if not coarse.any():
            return None
        for kind, rows in step.parts.kinds.items():
            sizes = step.parts.sizes * (rows & coarse)
            idle = step.by_tensor("grad", "zero_frac") @ sizes
            active = sizes.sum() - idle
            if active < _FEWEST_ELEMENTS:
                continue
            lost = (step.by_tensor("update", "zero_frac") @ sizes - idle) / active
            if lost > self.threshold:
                row = int(np.argmax(sizes > 0))
                path = step.tensors[row].path
                return Detection(
                    f"{lost:.0%} of the {kind} have a gradient but didn't change at step {step.step}, as in the "
                    "samples before: they are too large for the step to show in 16 bits, though other weights train. "
                    f"{path} is one.",
                    advice=_keep_float32(step),
                    scope=step.parts.name_of(row),
                    tensor=path,
                    limit=self.threshold,
                    source="update",
                    value=lost,
                )
        return None


def _usual_sizes(step: SampledStep, weights: Floats) -> Floats:
    """What each part's update is measured against, given the rms of its matrices."""
    natural = step.parts.natural_rms
    # Any step is large beside weights that start at or near zero, so those are judged beside the typical layer's.
    typical = np.clip(statistics.median(weights[weights > 0].tolist()), natural / 5, natural)
    weights = np.where((weights < typical / 2) | (weights == 0), np.maximum(typical, 1e-30), weights)
    # A table's rows don't act on one another, so it may start as small as it likes. Muon's learning rate is meant for
    # matrices that keep their inputs' scale, and brings smaller ones to that.
    is_free = np.array([name == "embedding" for name in step.names])
    is_free |= step.parts.total(step.optimizer.is_orthogonalised) > 0
    return np.where(is_free, np.maximum(weights, natural), weights)


def _only_frozen(step: SampledStep) -> Detection:
    return Detection(
        f"Nothing trains: the optimizer holds only frozen parameters, up to step {step.step}.",
        advice=UNFREEZE,
        source="update",
        value=0.0,
        reference=0.0,
    )


def _call_step(step: SampledStep) -> str:
    return f"Call the optimizer's step() after {step.words['backward']}."


def _check_the_order(step: SampledStep) -> str:
    words = step.words
    return f"Check that {words['zero_grad']} doesn't come between {words['backward']} and the optimizer's step."


def _keep_float32(step: SampledStep) -> str:
    mixed = step.words["mixed"]
    return f"Keep the weights in float32 and compute in 16 bits, as {mixed} does, or raise the learning rate."
