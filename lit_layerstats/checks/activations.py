"""Outputs that have left their useful range: those that grow without bound, flat tanh and sigmoid, and dead ReLUs."""

from dataclasses import dataclass, field

import numpy as np

from lit_layerstats.checks.base import AT_THE_START, UNSTABLE, BuiltInCheck, Detection
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss import Graph
from lit_layerstats.checks.pace import pace_advice
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.layout import weight_owner
from lit_layerstats.stats.activation_functions import FlatOutputs, Units
from lit_layerstats.stats.snapshot import Floats

# Healthy outputs grow without end, but no faster than the number of steps. So the past that a sample is compared with
# is the run up to an eighth of its step.
_SPAN = 8
_FIRST_STEPS = 10
# For this many steps a loss may be falling, and have nothing beyond its noise to show for it.
_SETTLING = 40
# With this rms, an output's largest values come near 65,504.
_NEAR_OVERFLOW = 1e4
# A jump is judged only after this many samples.
_SAMPLES_FIRST = 5
# A bias this large was put there to hold a gate open or shut, or to match a rare class.
_MEANT_BIAS = 2.0
# A bias this far under 0 keeps most units off, for inputs of a usual scale.
_LOW_BIAS = 1.0
# On fewer positions than this, a healthy but sparse layer can have nearly all its units off by chance.
_FEW_POSITIONS = 16
# A gate's bottleneck of a few units is often off, and harmless.
_FEW_UNITS = 4


@dataclass
class _Peaks:
    """Each part's largest rms up to a step."""

    step: int
    rms: dict[str, float]


class ActivationGrowth(BuiltInCheck):
    """Healthy outputs grow no faster than the run is long. A layer's rms must exceed the threshold times its earlier
    peak. Where the loss sees only the outputs' directions, their scale is free, and growth slows itself by shrinking
    the gradient. It is then a fault only once it nears the range of float16.
    """

    threshold = 10.0
    collectors = (Graph,)
    causes = (
        *AT_THE_START,
        "unshuffled_data",
        "resume_mismatch",
        "update_too_large",
        "gradient_spike",
        "loss_diverged",
        "attention_collapse",
    )

    @dataclass
    class State:
        count: int = 0
        first: dict[str, float] = field(default_factory=dict)
        """Each part's first rms."""
        latest: _Peaks = field(default_factory=lambda: _Peaks(0, {}))
        kept: list[_Peaks] = field(default_factory=list)
        """Ever further apart."""
        # Of the first layer's input: its first rms, its largest, and whether it had jumped at the last sample.
        first_entry: float | None = None
        entry_peak: float = 0.0
        was_outlier: bool = False
        is_scale_free: bool = False

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return "act" in step.sources

    def has_seen_enough(self, step: SampledStep) -> bool:
        return self.state.count > 1

    def examine(self, step: SampledStep) -> Detection | None:
        if (graph := step.find(Graph)) is not None:
            self.state.is_scale_free = graph.is_scale_free
        rms = step.outputs("rms")
        seen = step.in_order(rms > 0)
        # Modules are judged only where there are no layers, and only by jumps: a critic's output grows to its targets'.
        hidden = [part for part in seen if step.parts.is_hidden[part]]
        layers = hidden or seen
        if not layers or self._is_outlier_batch(step):
            return None
        state = self.state
        names = [step.names[part] for part in layers]
        rms = rms[layers]
        state.first = dict(zip(names, rms.tolist(), strict=True)) | state.first
        if state.first_entry is None:
            state.first_entry = step.entry_rms

        latest = self._column(state.latest.rms, names)
        is_recent = state.count >= _SAMPLES_FIRST and step.step - state.latest.step <= max(1, step.step // 10)
        cases = [(self.threshold * latest, latest)] if is_recent else []
        if hidden:
            cases += self._slow_growth(step, names, rms)
        state.count += 1
        peaks = dict(zip(names, np.maximum(latest, rms).tolist(), strict=True))
        state.latest = _Peaks(step.step, state.latest.rms | peaks)
        if not state.kept or step.step >= 1.5 * state.kept[-1].step:
            state.kept.append(state.latest)
        for limits, reference in cases:
            harmful = np.maximum(limits, _NEAR_OVERFLOW if state.is_scale_free else 0)
            if (rms > harmful).any():
                return self._found(step, layers, rms, reference, harmful)
        return None

    def _column(self, peaks: dict[str, float], names: list[str]) -> Floats:
        first = self.state.first
        return np.array([peaks.get(name, first[name]) for name in names])

    def _is_outlier_batch(self, step: SampledStep) -> bool:
        """The first layer's input has jumped, and hadn't at the sample before."""
        state = self.state
        state.was_outlier = 0 < state.entry_peak * self.threshold**0.5 < step.entry_rms and not state.was_outlier
        if not state.was_outlier:
            state.entry_peak = max(state.entry_peak, step.entry_rms)
        return state.was_outlier

    def _slow_growth(self, step: SampledStep, names: list[str], rms: Floats) -> list[tuple[Floats, Floats]]:
        """For each way of growing slowly: the rms over which a layer has done so, and what it is compared with."""
        factor = self.threshold
        kept = self.state.kept or [_Peaks(0, {})]
        start = self._column({}, names)
        long_ago = max(step.step // _SPAN, kept[0].step)
        earlier = self._column(next(each.rms for each in reversed(kept) if each.step <= long_ago), names)
        # Catching up with the layers before it, or with the scale that a trained network has anyway, is not growth.
        usual = max(self.state.first_entry or 0.0, 1.0 if step.parts.has_norms else 3.0)
        natural = np.maximum(np.maximum.accumulate(earlier), usual)
        # A layer that outgrows its own input is at fault however slowly it does so.
        from_start = rms / start
        outgrown = factor * start * np.append(np.inf, np.maximum(from_start[:-1], 1))
        cases = [(np.maximum(outgrown, factor * np.append(0, rms[:-1]) / 2), start), (factor * natural, earlier)]
        progress = step.progress
        if not (progress.gain or (step.step < _SETTLING and progress.level <= progress.start)):
            return cases
        # Before a norm, scale is free. So in a run that has learnt, only growth that runs away is at fault.
        halfway = next((each for each in kept if 2 * each.step >= step.step - 1), kept[-1])
        # In its first steps, a model may have a long way to go to the scale of its targets.
        leeway = factor**2 if progress.has_learnt and halfway.step <= _FIRST_STEPS else factor
        runaway = leeway * self._column(halfway.rms, names)
        return [(np.maximum(limits, runaway), reference) for limits, reference in cases]

    def _found(self, step: SampledStep, layers: list[int], rms: Floats, reference: Floats, limits: Floats) -> Detection:
        worst = int((rms > limits).argmax())
        growth = (rms / reference)[: worst + 1]
        origin = int(np.argmax(growth / np.append(1, np.maximum(growth[:-1], 1))))
        name = step.names[layers[origin]]
        where = "there" if origin == worst else f"in {name}"
        chart = Chart(
            source="act",
            statistic="rms",
            scope=step.names[layers[worst]],
            limit=limits[worst],
            bad="high",
            is_limit_shared=False,
            marks=(("earlier", reference[worst]),),
        )
        return Detection(
            f"{step.names[layers[worst]]}'s output rms has grown to {rms[worst]:.3g} at step {step.step}, "
            f"{growth[worst]:.0f} times its earlier {reference[worst]:.3g}; the growth starts {where}.",
            advice=f"{pace_advice(step, name)} A norm on the output of {name} would bound it.",
            scope=name,
            tensor=step.parts.module(layers[origin]),
            source="act",
            value=rms[worst],
            reference=reference[worst],
            chart=chart,
        )


class Saturation(BuiltInCheck):
    """On its flat ends a unit passes under 4% of its greatest gradient. A network that has learnt its task may rightly
    be sure of itself, and so may its output. So the threshold is on the fraction of flat outputs of any squashing
    function that starts that way, and of a hidden one while the loss is still high.
    """

    threshold = 0.8
    collectors = (FlatOutputs,)
    patience = 3
    causes = UNSTABLE

    @dataclass
    class State:
        born: list[str] | None = None
        """The paths of the weights after which the outputs were flat from the start."""

    state: State

    def start_midway(self) -> None:
        self.state.born = []

    def examine(self, step: SampledStep) -> Detection | None:
        tensors = step.tensors
        parts = step.parts
        progress = step.progress
        fractions = step.read(FlatOutputs)
        flat = np.flatnonzero((fractions > self.threshold) & (step.info.stepped | step.info.idle)).tolist()
        if self.state.born is None:
            self.state.born = [tensors[row].path for row in flat if _of_bias(step, row, "rms") <= _MEANT_BIAS]
        born = self.state.born
        is_stuck = progress.is_known and not (progress.has_learnt or progress.is_learning)
        last = np.flatnonzero(parts.is_matrix & parts.is_hidden[parts.of_tensor]).max(initial=-1)
        flat = [row for row in flat if tensors[row].path in born or (is_stuck and tensors[row].stack and row < last)]
        if not flat:
            return None
        row = min(flat, key=lambda row: step.places[parts.name_of(row)])
        module = weight_owner(tensors[row].path)
        message = (
            f"{fractions[row]:.0%} of the outputs of the tanh or sigmoid after {module} lie on its flat ends at step "
            f"{step.step}, as in the samples before, so hardly any gradient passes."
        )
        if step.entry_rms > 3:
            message += f" The first layer's input has an rms of {step.entry_rms:.3g}."
        advice = f"{pace_advice(step, parts.name_of(row))} A norm before the tanh or sigmoid would keep it in range."
        if tensors[row].path in born:
            advice = (
                "Scale the inputs to a mean near 0 and a standard deviation near 1, or initialise the weights smaller."
            )
        return Detection(
            message,
            advice=advice,
            scope=parts.name_of(row),
            tensor=module,
            limit=self.threshold,
            source="saturation" if "saturation" in step.sources else "act",
            value=fractions[row],
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(source=found.source, statistic="saturated_frac", limit=self.threshold, bad="high")


class DeadUnits(BuiltInCheck):
    """A unit that is off for every example gets no gradient to turn it on. The threshold is on the fraction of such
    units in a ReLU.
    """

    threshold = 0.95
    collectors = (Units,)
    patience = 3
    cooldown = 10
    causes = (*UNSTABLE, "bad_inputs", "weights_shrinking")

    def examine(self, step: SampledStep) -> Detection | None:
        counts = step.read(Units)
        limits = np.where(counts.positions >= _FEW_POSITIONS, self.threshold, 1)
        rows = np.flatnonzero((counts.units >= _FEW_UNITS) & (counts.dead >= counts.units * limits)).tolist()
        if not rows:
            return None
        row = min(rows, key=lambda row: step.places[step.parts.name_of(row)])
        name = step.parts.name_of(row)
        module = weight_owner(step.tensors[row].path)
        return Detection(
            f"{counts.dead[row]:.0f} of the {counts.units[row]:.0f} ReLU units after {module} in {name} were off for "
            f"the whole batch at step {step.step}, as in the samples before. No gradient passes them.",
            advice=f"{_why_dead(step, row)} A leaky ReLU or GELU can recover.",
            scope=name,
            tensor=module,
            limit=self.threshold,
            source="act",
            value=counts.dead[row] / counts.units[row],
        )

    def chart(self, found: Detection) -> Chart:
        zeros = Chart(source="grad", statistic="zero_frac")
        return Chart(
            source="units", statistic="dead_frac", limit=self.threshold, bad="high", shows="tensor", otherwise=zeros
        )


def _of_bias(step: SampledStep, row: int, statistic: str) -> float:
    """A statistic of the bias beside a weight; 0 if it has none."""
    bias = f"{weight_owner(step.tensors[row].path)}.bias"
    values = step.by_tensor("weight", statistic)
    return next((float(values[other]) for other, tensor in enumerate(step.tensors) if tensor.path == bias), 0.0)


def _why_dead(step: SampledStep, row: int) -> str:
    mean = _of_bias(step, row, "mean")
    if mean < -_LOW_BIAS:
        return f"Their bias has a mean of {mean:.3g}, which holds them off: start it at 0."
    return pace_advice(step, step.parts.name_of(row))
