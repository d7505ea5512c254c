"""Targets from which a model can't learn what it is meant to: the check `bad_targets`, with a rule for each way."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import PROBABILITY_RANGE, Readings, bars, lines
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_terms import Kind
from lit_layerstats.checks.step import RunEnd, SampledStep
from lit_layerstats.checks.target_samples import BOUNDS, SHORTEST_TEXT, SampledTargets, Targets, TermSample
from lit_layerstats.checks.tokens import Tokens, problem_of_targets
from lit_layerstats.stats.snapshot import Floats

# A sign that one odd batch could give must be there in this many samples in a row.
_LASTING = 3
_LASTING_LONG = 5
# A run with more kinds of head than this, as with a varying number of candidates, has only its first ones followed.
_MOST_HEADS = 16
# Resizing a mask overshoots its range by less than this.
_OVERSHOOT = 0.25
# Noise on targets is no wider than this many times the range of the signal.
_WIDEST_NOISE = 1.5
# So many targets are needed for their mean. It is at a bound if it is this many of their standard deviations from it.
_FEWEST_FOR_A_MEAN = 64
_AT_A_BOUND = 0.05
# After this many epochs, or where the loop shows none this many steps, a model may know its targets' noise by heart.
_FRESH_EPOCHS = 3
_FRESH_STEPS = 300
# Soft labels may sum to this many times more or less than 1.
_SUM_FACTOR = 2.0

# A text has at least this many labels before its symbols are counted. Those under the first fraction are strays, and
# the others must make up the second.
_FEWEST_LABELS = 64
_STRAY = 0.01
_NEARLY_ALL = 0.97
_MOST_SYMBOLS = 3
_SMALLEST_VOCABULARY = 16
# A task may well use few of a vocabulary's tokens, but it doesn't repeat one of them this often.
_DOMINANT = 0.8

# A class that is absent from this many batches in a row, and from this many examples, is more than rare.
_QUIET_STEPS = 100
_QUIET_EXAMPLES = 1000
_QUIET_BINARY_EXAMPLES = 5000
# In data that may be sorted, a second class is waited for this many steps.
_LONGEST_CLASS = 1000

# Predictions of about 1 reach targets under the first size in any ordinary run. From the second on, their pace counts.
_LARGE = 100.0
_HUGE = 1000.0
_STEPS_FOR_A_PACE = 100
_HOPELESS_STEPS = 1e6
# What data files put in place of a missing value. It must be this many times the size of any other target.
_SENTINELS = (999.0, 9999.0, 99999.0, 999999.0, 999.9, 9999.9, 32767.0, 32768.0, 65535.0, 2.0**31)
_SENTINEL_FACTOR = 5.0
# The fill values of netCDF and of rasters are at least this large.
_FILL = 1e20
# Other outliers must be this many times that size. Each then outweighs its square in a squared error.
_OUTLIER_FACTOR = 100.0
_FEWEST_VALUES = 8

_UNSHIFTED = Chart(
    evidence=bars("the fraction of the targets that are", {"the input at their own position": 1, "any other token": 0})
)


@dataclass
class _Head:
    """What the samples so far have shown of one head's classes."""

    samples: int = 0
    labels: int = 0
    symbols: list[int] = field(default_factory=list)
    """Those that have made up nearly all of a text."""
    is_varied_text: bool = False
    only: float | None = None
    """The class of all targets so far."""
    has_other_classes: bool = False
    quiet_steps: int = 0
    """How many steps' losses have shown no other class either."""
    size: int = 0
    """How many targets the last step had."""
    classes: int = 0


@dataclass
class _Reach:
    """How far the predictions have come toward the targets, as the medians of their magnitudes."""

    first_step: int
    step: int
    targets: float
    """The least of any sample."""
    predictions: float
    """The greatest of any sample."""
    lr: float

    @property
    def steps(self) -> int:
        return self.step - self.first_step + 1


class BadTargets(BuiltInCheck):
    """A loss can be minimised whatever its targets are, so wrong ones raise no error. Each rule here names targets for
    which the best that a model can do is useless. Its docstring says why, and what healthy training it leaves alone.
    """

    collectors = (Targets, Tokens)
    cooldown = 1

    @dataclass
    class State:
        streaks: dict[str, int] = field(default_factory=dict)
        """For each rule that waits, how many samples in a row have had its sign."""
        has_counted: bool = False
        heads: dict[str, _Head] = field(default_factory=dict)
        reach: _Reach | None = None
        bounded_count: int = 0
        bounded_sum: float = 0.0
        """Of the targets in the latest samples in a row that had many beyond the predictions' range."""
        outliers: int = 0
        """How many samples have had some."""
        markers: int = 0
        """How many samples have had what may be a marker for a missing value."""
        largest: float = 0.0
        """The size of the largest target so far that is no such marker."""
        counted: Readings = field(default_factory=Readings)
        """The fraction of the first term's targets that count."""
        targets: Readings = field(default_factory=Readings)
        predictions: Readings = field(default_factory=Readings)
        """The median sizes of those two, in a regression."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return any(step.find(collector) is not None for collector in self.collectors)

    def examine(self, step: SampledStep) -> Detection | None:
        """Every rule sees every sample, and a note gives way to any fault, so that no sign hides another."""
        sampled = step.find(Targets)
        signs = [problem_of_targets(step)]
        if sampled is not None:
            numbers = [term for term in sampled.terms if term.kind is Kind.NUMBERS and len(term.targets)]
            signs += [
                self._no_target_counts(step, sampled),
                *map(_beyond_binary, sampled.terms),
                *(_no_distribution(step, term) for term in sampled.terms),
                self._marker(numbers),
                self._outliers(numbers),
                self._out_of_range(step, numbers),
                self._too_far(step, numbers),
                self._unshifted(sampled),
                *(self._sliver(step, sampled, name) for name in sampled.by_head),
                self._lasting("padding", next(filter(None, map(_counted_padding, sampled.terms)), None)),
            ]
        found = min(filter(None, signs), key=lambda sign: sign.is_note, default=None)
        return None if found is None else _in_the_batch(found)

    def conclude(self, end: RunEnd) -> Detection | None:
        if not end.is_complete:
            return None
        reach = self.state.reach
        if reach and reach.steps >= 2 * _STEPS_FOR_A_PACE and reach.targets >= max(_LARGE, 10 * reach.predictions):
            return _in_the_batch(self._far_away(reach, "The run has ended a long way short of them."))
        constant = (_one_class(head) for head in self.state.heads.values() if _is_one_class(head, end.last))
        return next(map(_in_the_batch, constant), None)

    def _lasting(self, rule: str, sign: Detection | None, samples: int = _LASTING) -> Detection | None:
        streaks = self.state.streaks
        streaks[rule] = 0 if sign is None else streaks.get(rule, 0) + 1
        return sign if streaks[rule] >= samples else None

    def _no_target_counts(self, step: SampledStep, sampled: SampledTargets) -> Detection | None:
        """A loss over no targets is 0 or a NaN, and has no gradient. A stray empty batch only wastes a step, and where
        the loss has any other value, some other term is at work. Weights that are all 0 may be a policy's advantages.
        """
        is_empty = all(term.kind is Kind.CLASSES and not term.counts_any for term in sampled.terms)
        is_weighted = any(term.is_weighted for term in sampled.terms)
        self.state.has_counted |= not is_empty
        self.state.counted.add(step.step, sampled.terms[0].counted_fraction)
        if not is_empty:
            return self._lasting("empty", None)
        samples = _LASTING_LONG if self.state.has_counted else _LASTING
        sign = Detection(
            f"No target has counted in the last {samples} samples, up to step {step.step}: every label is ignored, so "
            "the cross-entropy teaches the model nothing.",
            advice="Check the labels' masking, and that truncation leaves some of each answer.",
            source="act" if _is_nan(step) else None,
            value=0.0,
            is_note=bool(step.loss) and not _is_nan(step),
            chart=Chart(evidence=lines("the fraction of the targets that count", {"counted": self.state.counted})),
        )
        if is_weighted and _is_nan(step):  # A replay sees only a division by 0 here.
            message = f"The loss is a NaN at step {step.step}, where its mask leaves no target to average over."
            return replace(sign, message=message, scope="model")
        return self._lasting("empty", None if is_weighted else sign, samples)

    def _unshifted(self, sampled: SampledTargets) -> Detection | None:
        """A causal model that is shown each target at its own position only has to copy it."""
        judged = [term for term in sampled.terms if term.is_input is not None and term.lowest < term.highest]
        sign = Detection(
            "The targets are the inputs themselves, not shifted: this causal model is asked at each position for the "
            "token that it is given there, so it learns to copy, and the loss falls to 0.",
            advice="Train on inputs[:, :-1] against targets[:, 1:].",
            value=1.0,
            chart=_UNSHIFTED,
        )
        if judged:
            return self._lasting("unshifted", sign if all(term.is_input for term in judged) else None)
        return sign if self.state.streaks.get("unshifted", 0) >= _LASTING else None

    def _sliver(self, step: SampledStep, sampled: SampledTargets, name: str) -> Detection | None:
        terms = sampled.by_head[name]
        heads = self.state.heads
        if terms[0].kind in (Kind.NUMBERS, Kind.SOFT_CLASSES) or (name not in heads and len(heads) >= _MOST_HEADS):
            return None
        head = heads.setdefault(name, _Head(classes=terms[0].classes))
        of_text = _few_symbols(head, terms)
        _follow_only_class(head, terms, step)
        if of_text or not _is_one_class(head, step):
            return of_text
        epoch, _ = step.position
        may_be_sorted = terms[0].is_by_row and not (sampled.is_shuffled or epoch or step.age >= _LONGEST_CLASS)
        return replace(_one_class(head), is_note=may_be_sorted)

    def _marker(self, terms: list[TermSample]) -> Detection | None:
        """No measurement is exactly -9999 while all others are far smaller. A price or a count may well be 999, so a
        positive one must come again, and stand apart from all targets so far. An absolute error bears a few of them.
        """
        state = self.state
        for term in terms:
            targets = _unmasked(term)
            sizes = np.abs(targets)
            is_marker = np.isclose(sizes[:, None], _SENTINELS, rtol=1e-7, atol=0.01).any(1) | (sizes >= _FILL)
            rest = sizes[~is_marker]
            state.largest = float(rest.max(initial=state.largest))
            if not is_marker.any() or len(np.unique(rest)) < 3:
                continue
            value = targets[is_marker][sizes[is_marker].argmin()]
            may_be_real = 0 < value < _FILL
            largest = state.largest if may_be_real else rest.max()
            if abs(value) < _SENTINEL_FACTOR * largest:
                continue
            state.markers += 1
            if may_be_real and state.markers < _LASTING:
                return None
            return Detection(
                f"{is_marker.sum()} of {len(targets)} sampled targets are {value:.6g}, while all others are within "
                f"{largest:.3g} of 0. That is a marker for a missing value, and the loss takes it for a real one.",
                advice="Drop those examples, or mask them out of the loss.",
                value=value,
                reference=largest,
                is_note=not term.is_squared and is_marker.mean() < 0.25,
                chart=_by_size(sizes),
            )
        return None

    def _outliers(self, terms: list[TermSample]) -> Detection | None:
        """A heavy tail has no gap a hundred times wide, and rare rewards or claims stand among zeros or are small."""
        for term in terms:
            sizes = np.sort(np.abs(_unmasked(term)))
            gaps = (sizes[1:] >= _HUGE) & (sizes[1:] >= _OUTLIER_FACTOR * sizes[:-1])
            rest = sizes[: int(gaps.argmax()) + 1] if gaps.any() else sizes[:0]
            if not term.is_squared or len(np.unique(rest)) < _FEWEST_VALUES or len(rest) < 0.7 * len(sizes):
                continue
            self.state.outliers += 1
            if self.state.outliers >= _LASTING:
                return Detection(
                    f"Outliers rule the squared error: {len(sizes) - len(rest)} of {len(sizes)} targets reach "
                    f"{sizes[-1]:.3g} in size, while all others are within {rest[-1]:.3g}. "
                    f"{self.state.outliers} samples have had such a gap.",
                    advice="Drop or mask them if they stand for missing values or have another unit. If they are "
                    "real, train on the targets' logarithm, or with a Huber loss.",
                    value=sizes[-1],
                    reference=rest[-1],
                    chart=_by_size(sizes),
                )
            break
        return None

    def _out_of_range(self, step: SampledStep, terms: list[TermSample]) -> Detection | None:
        """Noise may put any number of targets outside the last function's range, as in training on noisy images. The
        best prediction is their mean, and noise leaves that inside: for all of them, and for any that the model picks.
        """
        state = self.state
        term, sign = next(((term, sign) for term in terms if (sign := _unreachable(term))), (None, None))
        if term is None or sign is None:
            state.bounded_count = 0
            state.bounded_sum = 0.0
            return self._lasting("unreachable", None) or self._lasting("beyond noise", None)
        state.bounded_count += len(term.targets)
        state.bounded_sum += float(term.targets.sum())
        low, high = BOUNDS[term.ending]
        mean = state.bounded_sum / state.bounded_count
        deviation = float(term.targets.std())
        margin = _AT_A_BOUND * deviation
        is_off_centre = state.bounded_count >= _FEWEST_FOR_A_MEAN and not low + margin < mean < high - margin
        epoch, _ = step.position
        is_fresh = step.age < _FRESH_STEPS if epoch is None else epoch < _FRESH_EPOCHS
        is_beyond_noise = deviation > _WIDEST_NOISE * (high - low) or (is_fresh and _is_foreseen_outside(term))
        is_confirmed = self._lasting("beyond noise", sign if is_beyond_noise else None) is not None
        if not (is_off_centre or is_confirmed):
            advice = f"That is right if noise alone puts them there. Otherwise: {sign.advice}"
            sign = replace(sign, advice=advice, is_note=True)
        return self._lasting("unreachable", sign)

    def _too_far(self, step: SampledStep, terms: list[TermSample]) -> Detection | None:
        """An optimizer moves each weight by about its learning rate, however far off the targets are. So large targets
        are fine as long as the predictions are on their way, and a warm-up has its time.
        """
        if not terms:
            return None
        targets = float(np.median(np.abs(terms[0].targets)))
        predictions = float(np.median(np.abs(terms[0].predictions)))
        if not math.isfinite(predictions):
            return None
        self.state.targets.add(step.step, targets)
        self.state.predictions.add(step.step, predictions)
        lr = step.lr or 0.0
        last = self.state.reach or _Reach(step.step, step.step, targets, predictions, lr)
        reach = _Reach(last.first_step, step.step, min(last.targets, targets), max(last.predictions, predictions), lr)
        self.state.reach = reach
        is_far = reach.targets >= max(_HUGE, 100 * reach.predictions)
        if reach.steps < _STEPS_FOR_A_PACE or not is_far or not 0 < lr <= last.lr:
            return None
        needed = reach.steps * reach.targets / max(reach.predictions, 1e-30)
        if needed < _HOPELESS_STEPS:
            return None
        return self._far_away(reach, f"At that pace they need {needed:.0e} steps to get there.")

    def _far_away(self, reach: _Reach, outlook: str) -> Detection:
        sizes = {"targets": self.state.targets, "predictions": self.state.predictions}
        return Detection(
            f"The targets are about {reach.targets:.3g} in size, and by step {reach.step} the predictions have reached "
            f"{reach.predictions:.3g}. {outlook}",
            advice="Standardise the targets, or take their logarithm, and undo that on the predictions.",
            value=reach.targets,
            reference=reach.predictions,
            causes=("not_training", "not_in_optimizer", "updates_lost"),
            chart=Chart(evidence=lines("the median size of targets and predictions", sizes, is_log=True)),
        )


def _in_the_batch(found: Detection) -> Detection:
    return replace(found, scope=found.scope or "batch", source=found.source or "batch")


def _is_nan(step: SampledStep) -> bool:
    return step.loss is not None and not math.isfinite(step.loss)


def _by_size(sizes: Floats) -> Chart:
    """How many targets lie between each power of ten and the next. Empty ranges next to each other are one."""
    edges = 10.0 ** np.floor(np.log10(sizes[sizes >= 1]))
    bounds = np.unique([0.0, 1.0, *edges, *(10 * edges)])
    counts = {f"{low:g} to {high:g}": np.sum((low <= sizes) & (sizes < high)) for low, high in pairwise(bounds)}
    return Chart(evidence=bars("sampled targets, by their size", counts))


def _beyond_binary(term: TermSample) -> Detection | None:
    """With a target outside 0 to 1, a binary cross-entropy falls without end as the logit grows."""
    if term.kind is not Kind.BINARY or (term.lowest >= -_OVERSHOOT and term.highest <= 1 + _OVERSHOOT):
        return None
    advice = "Map the labels to 0 and 1, and mask those that are missing."
    if not (term.lowest.is_integer() and term.highest.is_integer()):
        advice = "Keep the targets between 0 and 1, and don't standardise them as inputs are. Else use mse_loss."
    if 200 < term.highest <= 255 and term.lowest >= 0:
        advice = "Divide a mask of 0 and 255 by 255. If 255 marks what is to be ignored, mask it out of the loss."
    extremes = {"the least target": term.lowest, "the greatest target": term.highest}
    levels = (("least allowed", 0.0), ("greatest allowed", 1.0))
    return Detection(
        f"A binary cross-entropy has targets from {term.lowest:.3g} to {term.highest:.3g}, outside 0 to 1, so it has "
        "no minimum and drives the logits to infinity.",
        advice=advice,
        value=term.highest if term.highest > 1 else term.lowest,
        reference=float(term.highest > 1),
        chart=Chart(evidence=bars("the range of the binary targets", extremes, levels=levels)),
    )


def _no_distribution(step: SampledStep, term: TermSample) -> Detection | None:
    """Soft labels are probabilities. Rows of zeros, counts as in a multinomial likelihood, and one class with a weight
    are written on purpose. So may be other rows that leave classes out, as tf-idf and a teacher's likeliest classes do.
    """
    if term.kind is not Kind.SOFT_CLASSES or term.is_weighted or not (term.has_own_outputs or _is_nan(step)):
        return None
    sums, lowest, highest = term.soft_labels
    has_one_class = np.isclose(np.abs(sums), np.maximum(highest, -lowest)) & (lowest * highest == 0)
    are_counts = (lowest >= 0) & (term.soft_labels % 1 == 0).all(0)
    is_soft = ~has_one_class & ~are_counts & ~((lowest == 0) & (highest == 1))
    if not is_soft.any() or is_soft.mean() < 0.5:
        return None
    total = float(np.median(sums[is_soft]))
    least = float(np.median(lowest[is_soft]))
    if least < -_STRAY:
        entries = {"its least entry": least, "its greatest entry": float(np.median(highest[is_soft]))}
        return Detection(
            f"The soft labels go down to {lowest.min():.3g}, so they are no probabilities.",
            advice="Take the softmax of a teacher's logits first. For log-probabilities, give kl_div log_target=True.",
            source="act" if _is_nan(step) else None,
            value=lowest.min(),
            reference=0.0,
            chart=Chart(evidence=bars("a typical row of soft labels", entries, levels=PROBABILITY_RANGE)),
        )
    if not 1 / _SUM_FACTOR <= total <= _SUM_FACTOR:
        return Detection(
            f"A typical row of soft labels sums to {total:.3g} over its {term.classes} classes, and not to 1.",
            advice="Normalise each row over the dimension of the classes.",
            value=total,
            reference=1.0,
            is_note=least == 0,
            chart=Chart(evidence=bars("the sum of a row", {"typical soft labels": total, "probabilities": 1.0})),
        )
    return None


def _unmasked(term: TermSample) -> Floats:
    """A loop may mask a target by putting it in place of its prediction."""
    targets: Floats = term.targets[term.targets != term.predictions]
    return targets


def _unreachable(term: TermSample) -> Detection | None:
    """The part of the targets that lies beyond the last function's range is an error that no training removes. Noise
    may put a few of them a little outside, so that error must be a quarter of their variance.
    """
    if not term.ending:
        return None
    low, high = BOUNDS[term.ending]
    targets = term.targets
    excess = targets - targets.clip(low, high)
    outside = float(np.mean(np.abs(excess) > _STRAY))
    if outside < 0.1 or np.mean(excess**2) < max(0.25 * targets.var(), _STRAY):
        return None
    counts = {
        f"under {low:g}": np.sum(excess < -_STRAY),
        f"within the {term.ending.lower()}'s range": np.sum(np.abs(excess) <= _STRAY),
    }
    if math.isfinite(high):
        counts[f"over {high:g}"] = np.sum(excess > _STRAY)
    return Detection(
        f"The predictions come from a {term.ending.lower()}, which gives {low:g} to {high:g}, but {outside:.0%} of the "
        f"targets lie outside that: they run from {term.lowest:.3g} to {term.highest:.3g}.",
        advice=f"Remove the last {term.ending.lower()}, or scale the targets into its range.",
        value=outside,
        chart=Chart(evidence=bars("sampled targets", counts)),
    )


def _is_foreseen_outside(term: TermSample) -> bool:
    """Whether the quarter of the targets with the least predictions, or the greatest, has its mean out of range."""
    low, high = BOUNDS[term.ending]
    in_order = term.targets[term.predictions.argsort()]
    count = max(_FEWEST_VALUES, len(in_order) // 4)
    if len(in_order) < count:
        return False
    least = in_order[:count]
    greatest = in_order[-count:]
    errors = 2 / math.sqrt(count)
    return bool(least.mean() + errors * least.std() < low or greatest.mean() - errors * greatest.std() > high)


def _padding_of(term: TermSample) -> tuple[float, float] | None:
    """The class that most targets have and its fraction, if it fills one end of the sequences and not the other."""
    if not len(term.targets) or not term.ends.size:
        return None
    values, counts = np.unique(term.targets, return_counts=True)
    commonest = float(values[counts.argmax()])
    fraction = float(counts.max() / counts.sum())
    at_ends = (term.ends == commonest).mean(1)
    return (commonest, fraction) if fraction > 0.5 and at_ends.max() >= 0.75 and at_ends.min() <= 0.25 else None


def _counted_padding(term: TermSample) -> Detection | None:
    """It dilutes the loss and flatters it, though a model still learns the rest. Other terms may outweigh it."""
    padding = _padding_of(term)
    if padding is None or not term.is_alone:
        return None
    return Detection(
        f"{padding[1]:.0%} of the targets that count are class {padding[0]:.0f}, which fills the sequences' ends as "
        "padding does, so the loss mostly measures how well padding is predicted.",
        advice="Give the padding the label -100, or pass its id as ignore_index.",
        is_note=True,
    )


def _few_symbols(head: _Head, terms: list[TermSample]) -> Detection | None:
    """Text that doesn't fit its alphabet is left with spaces, or becomes the unknown token. A CTC alphabet is made for
    its task, but a vocabulary may serve a task of two tokens, so there one token must also make up most of the text.
    """
    first = terms[0]
    is_ctc = first.kind is Kind.CTC
    is_tokens = first.length > 0 and first.is_vocabulary and first.has_own_outputs
    most = min(_MOST_SYMBOLS, (first.classes - 1) // 4)
    if head.is_varied_text or not most or not (is_ctc or (is_tokens and first.classes >= _SMALLEST_VOCABULARY)):
        return None
    labels = np.concatenate([term.targets for term in terms])
    if not is_ctc and not len(labels):
        return None
    values, counts = np.unique(labels, return_counts=True)
    is_common = counts >= _STRAY * len(labels)
    symbols = sorted({*head.symbols, *map(int, values[is_common])})
    head.is_varied_text = bool(len(symbols) > most or counts[is_common].sum() < _NEARLY_ALL * len(labels))
    if not is_ctc:
        # A short answer in each row, such as "no" with a rare "yes", is a class and no text.
        is_answer = first.counted_fraction * first.length < SHORTEST_TEXT
        head.is_varied_text |= bool(counts.max() < _DOMINANT * len(labels) or _padding_of(first) or is_answer)
    if head.is_varied_text:
        return None
    head.symbols = symbols
    head.samples += 1
    head.labels += len(labels)
    if head.samples < _LASTING_LONG or 0 < head.labels < _FEWEST_LABELS:
        return None
    used_classes = {
        "classes that the targets use": len(symbols),
        "classes that they don't": first.classes - len(symbols),
    }
    used = f"only {len(symbols)} of the {first.classes} classes ({', '.join(map(str, symbols))})"
    return Detection(
        f"In {head.samples} samples the targets have used {used if symbols else 'no class but the blank'}, so the "
        "loss falls while the model learns no text.",
        advice="Decode a few targets. Text that doesn't match its alphabet or vocabulary, as in upper and lower case, "
        "is dropped or becomes the unknown token.",
        value=len(symbols),
        reference=first.classes,
        chart=Chart(evidence=bars(f"the classes, over {head.labels:,} sampled targets", used_classes)),
    )


def _follow_only_class(head: _Head, terms: list[TermSample], step: SampledStep) -> None:
    """Once a model is sure of one class, an example of any other shows in the loss, which every step leaves."""
    counted = [term for term in terms if term.counts_any]
    if head.has_other_classes or not counted:
        return
    head.only = counted[0].lowest if head.only is None else head.only
    head.size = max(1, round(sum(term.size * term.counted_fraction for term in counted)))
    levels = step.progress.levels
    has_jumped = any(each.loss > max(2 * each.level, each.level + 1 / head.size) for each in levels)
    is_constant = all(term.has_own_outputs and term.lowest == term.highest == head.only for term in counted)
    head.has_other_classes = has_jumped or not is_constant or head.classes < 2 or terms[0].kind is Kind.CTC
    head.quiet_steps += len(levels)


def _is_one_class(head: _Head, step: SampledStep) -> bool:
    """A head whose targets are all one class needs only its bias to bring the loss to 0. A retriever's scores have no
    such bias, a generator's loss doesn't fall so far, and a rare class turns up in the end.
    """
    examples = _QUIET_BINARY_EXAMPLES if head.classes == 2 else _QUIET_EXAMPLES
    is_long = head.quiet_steps >= _QUIET_STEPS and head.quiet_steps * head.size >= examples
    return is_long and not head.has_other_classes and 0 <= step.progress.level < 0.1 * step.progress.start


def _one_class(head: _Head) -> Detection:
    fractions = {f"class {head.only or 0:g}": 1.0, "any other class": 0.0}
    return Detection(
        f"Every target that was seen is class {head.only or 0:g}, of {head.classes} classes, and the losses of "
        f"{head.quiet_steps} steps show no other. The loss has fallen only because the model always gives that class.",
        advice="Check how the labels are read and mapped: a mask that is divided by 255 and then cast to integers is "
        "all 0. If the data is sorted by label, shuffle it.",
        value=1.0,
        reference=head.classes,
        chart=Chart(evidence=bars("the fraction of the sampled targets that are", fractions)),
    )
