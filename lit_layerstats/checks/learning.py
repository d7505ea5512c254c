"""A model whose predictions, after training has had its chance, tell nothing of their own targets."""

import math
from dataclasses import dataclass, field

import numpy as np

from lit_layerstats.checks.agreement import Agreement, Agreements
from lit_layerstats.checks.base import FADING, IN_THE_DATA, BuiltInCheck, Detection
from lit_layerstats.checks.evidence import Evidence, Readings, lines
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss import Graph
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.layout import words
from lit_layerstats.stats.snapshot import Flags

# Training has had its chance after so many updates, so many steps after its warm-up, once it has seen so many targets
# of each class, and once its steps add up to this fraction of a typical matrix.
_FEWEST_UPDATES = 100
_STEPS_AFTER_WARM_UP = 50
_TARGETS_PER_CLASS = 200
_LEAST_TRAVEL = 0.1
# The samples of the last three quarters of the run are judged, up to so many.
_OLDEST = 0.25
_MOST_SAMPLES = 128

# The z-score that gives a bound with a confidence of 99%.
_CONFIDENT = 2.33
# Weak signals come as a number or a choice among a few classes. Their correlation may be this fraction of the
# threshold, which is for targets that differ in at least so many ways.
_WEAK = 0.2
_MANY_DIMENSIONS = 4.0
# Predictions are constant if their spread is a tenth of what a weak signal needs, and hasn't grown by this factor.
_CONSTANT = 2e-3
_GROWTH = 1.5
_ROUNDING = 1e-5
# A few rows may have the same inputs.
_FEWEST_ROWS = 16
# A loss that has fallen by this fraction over the samples is on its way.
_FALL = 0.01
# A cross-entropy under this fraction of a blind guess's has learnt the classes' frequencies. Deep recurrent networks
# and attention rest there for hundreds of steps before they learn to use their inputs.
_FREQUENCIES = 0.9
_LONGEST_PLATEAU = 1000
_MOST_LISTED = 4


@dataclass
class _Losses:
    """Sums over some steps."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def __add__(self, other: "_Losses") -> "_Losses":
        return _Losses(self.count + other.count, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def variance_of_mean(self) -> float:
        return max(0.0, self.squares / self.count - self.mean * self.mean) / self.count if self.count else math.nan


@dataclass
class _Sample:
    step: int
    terms: list[Agreement]
    losses: _Losses
    """Of the steps since the sample before."""


class NotLearning(BuiltInCheck):
    """A model that has learnt anything fits its own targets better than those of other rows. A lack of proof for that
    is no finding, since a weak signal takes many rows to prove. So the correlation of predictions and targets must be
    shown to lie under the threshold, or the predictions must be constant, in every term of a loss that isn't falling.
    """

    threshold = 0.1
    collectors = (Agreements, Graph)
    causes = (
        *FADING,
        *IN_THE_DATA,
        "nonfinite",
        "recomputation_mismatch",
        "untied_weights",
        "accumulation_mismatch",
        "replicas_diverged",
        "not_in_optimizer",
        "unregistered_parameters",
        "attention_collapse",
        "router_collapse",
        "vanishing_gradient",
        "no_gradient",
        "updates_lost",
        "representation_collapse",
    )
    suppress_steps = 10**9  # A model may never recover from a cause that is long gone.

    @dataclass
    class State:
        samples: list[_Sample] = field(default_factory=list)
        losses: _Losses = field(default_factory=_Losses)
        """Of the steps since the last of `samples`."""
        first_step: int | None = None
        last_step: int = 0
        sampled_steps: int = 0
        sampled_updates: int = 0
        travel: float = 0.0
        """The sum of all updates so far, each as a fraction of a typical matrix."""
        peak_lr: float = 0.0
        warm_up_end: int | None = None

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        """It keeps each step's numbers here, since it can judge only once it has enough of them. With several
        optimizers, the losses may be each other's opponents.
        """
        self._follow(step)
        state = self.state
        samples = state.samples
        if len(samples) < 2 or samples[-1].step != step.step or step.optimizer.count > 1:
            return False
        steps = step.step + 1 - (state.first_step or 0)
        is_warm = state.warm_up_end is None or step.step - state.warm_up_end >= _STEPS_AFTER_WARM_UP
        has_updates = steps * state.sampled_updates >= _FEWEST_UPDATES * state.sampled_steps
        return is_warm and has_updates and all(term.information > 0 for term in _pooled(samples))

    def examine(self, step: SampledStep) -> Detection | None:
        samples = self.state.samples
        terms = _pooled(samples)
        if _is_falling(samples) or any(term.is_significant for term in samples[-1].terms):
            return None
        are_constant = [_is_constant(samples, place) and not term.is_significant for place, term in enumerate(terms)]
        if not all(
            is_constant or self._is_chance(term, step) for term, is_constant in zip(terms, are_constant, strict=True)
        ):
            return None
        term = terms[0]
        loss = sum((sample.losses for sample in samples[1:]), _Losses()).mean
        message = (
            f"From step {samples[0].step} to step {step.step} the loss has stayed near {loss:.3g}, and the predictions "
            "fit their own targets hardly better than those of other rows"
        )
        if are_constant[0]:
            message += ": the model predicts the same for every row."
        else:
            message += (
                f": over {term.rows + term.batches:,.0f} rows they correlate by {term.correlation:.2f} ± "
                f"{term.error:.2f}, where 1 is perfect."
            )
        frozen = _frozen(step)
        if frozen.any():
            message += f" {_frozen_share(step, frozen)}"
        if step.read(Agreements).is_in_order:
            message += " The loader doesn't shuffle."
        if not are_constant[0] and (excuse := self._excuse(step, term)):
            return Detection(message, advice=excuse, is_note=True)
        graph = step.find(Graph)
        chart = Chart(
            scalars=("loss", "lr"),
            marks=graph.marks_for(step.loss) if graph else (),
            evidence=_spreads(samples) if are_constant[0] else _correlations(samples, self._limit(term)),
        )
        return Detection(
            message,
            advice=self._advice(step, is_constant=are_constant[0]),
            source="act",
            value=term.correlation,
            reference=self._limit(term),
            chart=chart,
        )

    def _follow(self, step: SampledStep) -> None:
        state = self.state
        if state.first_step is None:
            state.first_step = step.step
            state.last_step = step.step - 1
        state.sampled_steps += 1
        state.sampled_updates += bool(step.info.stepped.any())
        ratios = step.by_tensor("update", "ratio")[step.info.stepped & step.parts.is_matrix]
        if len(ratios):
            state.travel += min(1.0, float(np.median(ratios))) * max(0, step.step - state.last_step)
        state.last_step = step.step
        self._follow_scalars(step)
        measured = step.find(Agreements)
        if measured is not None and state.losses.count:
            state.samples.append(_Sample(step.step, measured.terms, state.losses))
            state.losses = _Losses()
        oldest = state.first_step + _OLDEST * (step.step + 1 - state.first_step) - 1
        oldest = max(oldest, state.warm_up_end or 0)
        state.samples = [sample for sample in state.samples[-_MOST_SAMPLES:] if sample.step >= oldest]

    def _follow_scalars(self, step: SampledStep) -> None:
        """A warm-up lasts while the learning rate sets records, or rests under the full rate of its schedule."""
        state = self.state
        scalars = step.scalars
        if scalars is None:
            return
        if not state.samples:  # The fall from a random start to a guess is no sign of learning.
            state.losses = _Losses()
        losses = scalars.loss[np.isfinite(scalars.loss)]
        losses = losses if state.samples else losses[len(losses) // 2 :]
        state.losses += _Losses(len(losses), float(losses.sum()), float(np.square(losses).sum()))
        full_lr = float(np.nan_to_num(step.optimizer.full_lr[step.info.stepped]).max(initial=0.0))
        for number, lr in zip(scalars.steps, scalars.lr.tolist(), strict=True):
            is_record = lr > state.peak_lr and number != state.first_step
            if is_record or state.peak_lr <= lr < full_lr / 2:
                state.warm_up_end = number
            state.peak_lr = max(state.peak_lr, lr)

    def _limit(self, term: Agreement) -> float:
        has_many_classes = term.targets_per_class > 0 and term.information >= _MANY_DIMENSIONS * term.rows
        return self.threshold if has_many_classes else _WEAK * self.threshold

    def _is_chance(self, term: Agreement, step: SampledStep) -> bool:
        """A trace of a fit counts for nothing while a guess by the classes' frequencies would do better."""
        state = self.state
        steps = step.step + 1 - (state.first_step or 0)
        per_class = steps * term.targets_per_class / len(state.samples)
        if state.travel < _LEAST_TRAVEL or 0 < per_class < _TARGETS_PER_CLASS:
            return False
        limit = self._limit(term)
        is_worse_than_guess = limit == self.threshold and term.over_guess > 0
        is_bounded = term.correlation + _CONFIDENT * term.error < limit
        return is_bounded and (is_worse_than_guess or not term.is_significant)

    def _excuse(self, step: SampledStep, term: Agreement) -> str | None:
        """Why healthy training may look like this."""
        trained = (step.tensors[row].path for row in np.flatnonzero(step.info.stepped).tolist())
        if term.over_guess > 0 and _frozen(step).any() and any(words.says(path, words.ADAPTER) for path in trained):
            return "Adapters can do no more with a base model that doesn't know this data. See that it was loaded."
        graph = step.find(Graph)
        if graph is None or graph.classes <= _MANY_DIMENSIONS or step.age >= _LONGEST_PLATEAU:
            return None
        if graph.cross_entropy < _FREQUENCIES * math.log(graph.classes):
            return "The model has learnt how common each class is. Healthy training may rest there for a while."
        return None

    def _advice(self, step: SampledStep, *, is_constant: bool) -> str:
        ruled_out = "It is no warm-up"
        if self.state.travel >= _LEAST_TRAVEL:
            ruled_out += ", and the weights that train do move"
        advice = f"{ruled_out}. No other check has found a cause."
        if _frozen(step).any():
            advice += " Unfreeze whatever is frozen and wasn't loaded from a trained model."
        if is_constant:
            return f"{advice} Compare two rows from the inputs on, to find where they become alike."
        return f"{advice} To tell the data from the model, look at some inputs beside their targets, and fit one batch."


def _pooled(samples: list[_Sample]) -> list[Agreement]:
    places = range(max(len(sample.terms) for sample in samples))
    return [sum(_measured(samples, place), Agreement()) for place in places]


def _measured(samples: list[_Sample], place: int) -> list[Agreement]:
    """One term, in the samples that tell something of it."""
    return [term for sample in samples for term in sample.terms[place : place + 1] if term.batches]


def _is_constant(samples: list[_Sample], place: int) -> bool:
    """A head that starts at 0 is nearly constant for a while, but its spread grows."""
    measured = _measured(samples, place)
    spreads = [term.spread / term.batches for term in measured]
    has_rows = len(measured) > 1 and sum(term.rows for term in measured) >= _FEWEST_ROWS
    return has_rows and max(spreads) < _CONSTANT and spreads[-1] <= _GROWTH * spreads[0] + _ROUNDING


def _spreads(samples: list[_Sample]) -> Evidence:
    spreads = Readings()
    for sample in samples:
        for term in _measured([sample], 0):
            spreads.add(sample.step, term.spread / term.batches)
    title = "how much the predictions differ between rows, where 1 is as much as the targets do"
    return lines(title, {"spread": spreads}, levels=(("limit", _CONSTANT), ("the targets", 1.0)), is_log=True)


def _correlations(samples: list[_Sample], limit: float) -> Evidence:
    """Each is over all samples up to its step, as the check judges it."""
    correlations = Readings()
    bounds = Readings()
    pooled = Agreement()
    for sample in samples:
        pooled = sum(_measured([sample], 0), pooled)
        correlations.add(sample.step, pooled.correlation)
        bounds.add(sample.step, pooled.correlation + _CONFIDENT * pooled.error)
    rows = {"correlation so far": correlations, "its upper bound, at 99%": bounds}
    return lines("the correlation of predictions and targets, where 1 is perfect", rows, levels=(("limit", limit),))


def _is_falling(samples: list[_Sample]) -> bool:
    half = len(samples) // 2
    early = sum((sample.losses for sample in samples[:half]), _Losses())
    late = sum((sample.losses for sample in samples[half:]), _Losses())
    noise = math.sqrt(early.variance_of_mean + late.variance_of_mean)
    return early.mean - late.mean > max(_FALL * abs(early.mean), noise)


def _frozen(step: SampledStep) -> Flags:
    return ~(step.info.stepped | step.info.idle | step.info.unowned)


def _frozen_share(step: SampledStep, frozen: Flags) -> str:
    sizes = step.parts.sizes
    by_module: dict[str, float] = {}
    for row in np.flatnonzero(frozen).tolist():
        path = step.tensors[row].path
        module = path.rpartition(".")[0] or path
        by_module[module] = by_module.get(module, 0.0) + sizes[row]
    largest = sorted(by_module, key=lambda module: -by_module[module])
    listed = ", ".join(largest[:_MOST_LISTED])
    if len(largest) > _MOST_LISTED:
        listed += f" and {len(largest) - _MOST_LISTED} more modules"
    return f"{sizes[frozen].sum() / sizes.sum():.0%} of the parameters are frozen: {listed}."
