"""A loss that is given the wrong thing: no log-probabilities where it needs them, or shapes that broadcast."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.capture.autograd import nodes_from, operation, output_shape, saved_value
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_sum import Summand, Weight, other_operand
from lit_layerstats.checks.loss_terms import Edge, Kind, LossParts, LossTerm, origin, parts_of, spread_index
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Source
from lit_layerstats.stats.passes import Pass
from lit_layerstats.summary.table import move
from lit_layerstats.tensors.model_view import ModelView

# So many backward passes of a step are read, so many terms of each, and so many rows of each term.
_MOST_PASSES = 2
_MOST_TERMS = 4
_ROWS = 16
# Probabilities sum to 1 within this much, even in bfloat16.
_SUM_TOLERANCE = 0.05
# A broadcast is judged on so many entries along its two dimensions, and on fewer along the others.
_SIDE = 64
_DEPTH = 4
# The search for another use of the scores goes through so many summands, and so many nodes before each.
_MOST_USERS = 16
_MOST_NODES = 256

_LOGARITHMS = {"Log", "Log1P", "LogSigmoid", "LogSoftmax", "Logaddexp", "Logsumexp"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_LINEAR_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution"}

_NO_BOUND = "It then has no lower bound, and falls as the scores grow, whether or not they are right."
_WEAK = "It then has almost no gradient for the examples that the model has most wrong."
_USE_CROSS_ENTROPY = "Give cross_entropy the model's logits, or give nll_loss their log_softmax."
_USE_LOG_SOFTMAX = "Give it log_softmax(logits, dim=-1), with no softmax before that."
_NAME_THE_DIM = "Give log_softmax the dimension of the classes, and move dimensions with permute, never with view."
_SAME_SHAPE = "Give both the same shape, as with squeeze(-1) on the one that has a dimension of size 1 too many."


class Mistake(Enum):
    """Each has its message, which takes a number, and its advice."""

    NLL_OF_SCORES = (
        f"nll_loss is given raw scores of up to {{:.3g}}, and a log-probability is never over 0. {_NO_BOUND}",
        _USE_CROSS_ENTROPY,
    )
    NLL_OF_PROBABILITIES = (
        f"nll_loss is given probabilities of {{:,.0f}} classes, and needs their logarithms. {_WEAK}",
        _USE_CROSS_ENTROPY,
    )
    NLL_OVER_ANOTHER_DIM = (
        "nll_loss is given a log_softmax over another dimension than that of its {:,.0f} classes: their probabilities "
        "don't sum to 1.",
        _NAME_THE_DIM,
    )
    CTC_OF_SCORES = (
        "ctc_loss is given raw scores of up to {:.3g}, and a log-probability is never over 0. Its value and its "
        "gradient are then both wrong.",
        _USE_LOG_SOFTMAX,
    )
    CTC_OF_PROBABILITIES = (
        "ctc_loss is given probabilities of {:,.0f} classes, and needs their logarithms. Its value and its gradient "
        "are then both wrong.",
        _USE_LOG_SOFTMAX,
    )
    CTC_OVER_ANOTHER_DIM = (
        "ctc_loss is given a log_softmax over another dimension than that of its {:,.0f} classes: their probabilities "
        "don't sum to 1.",
        _NAME_THE_DIM,
    )
    KL_OF_SCORES = (
        f"kl_div is given the raw scores of {{:,.0f}} classes, and needs log-probabilities. {_NO_BOUND}",
        _USE_LOG_SOFTMAX,
    )
    KL_OF_PROBABILITIES = (
        "kl_div is given probabilities of {:,.0f} classes as its first argument, and needs their logarithms. It is "
        "then least when the likeliest class gets all, and not when the two distributions agree.",
        _USE_LOG_SOFTMAX,
    )
    SOFT_OVER_ANOTHER_DIM = (
        "The targets are probabilities of {:,.0f} classes along one dimension, and the loss takes the softmax of the "
        "scores along another.",
        "Give log_softmax the dimension of the classes. cross_entropy takes dimension 1 for them.",
    )
    ONE_CLASS = (
        "The loss takes a softmax over {:.0f} class, which is 1 whatever the model says, so there is no gradient.",
        "For one output use binary_cross_entropy_with_logits or mse_loss. Else see that the classes are in the "
        "dimension of the softmax.",
    )
    LOGITS_NEVER_NEGATIVE = (
        "binary_cross_entropy_with_logits is given the output of a ReLU, so no probability can be under {:.1f}, "
        "though some targets are.",
        "Remove the activation after the last layer.",
    )
    LOGITS_NEVER_POSITIVE = (
        "binary_cross_entropy_with_logits is given log-probabilities, so no probability can be over {:.1f}, though "
        "some targets are.",
        "Remove the log_softmax or logsigmoid after the last layer.",
    )
    BROADCAST_TARGETS = (
        "The shapes of the predictions and the targets broadcast, as [{0:.0f}, 1] and [{0:.0f}] do: each prediction is "
        "compared with the targets of all {0:.0f} rows. The loss is then least when all predictions are the same.",
        _SAME_SHAPE,
    )
    BROADCAST_CLASSES = (
        "One prediction is broadcast against all {0:.0f} columns of one-hot or soft labels. Each row of them has the "
        "same mean, so the loss is least when the model says 1/{0:.0f} for every example.",
        "Give the last layer an output for each class. With two classes, one output and targets[:, 1:] will also do.",
    )
    BROADCAST_FACTORS = (
        "Two factors in the loss broadcast, as [{0:.0f}, 1] and [{0:.0f}] do: each row's term is multiplied by the "
        "targets, weights or rewards of all {0:.0f} rows, and so only by their sum.",
        _SAME_SHAPE,
    )


_MISTAKES = list(Mistake)
_OF_LOG_PROBABILITIES = {
    Kind.CLASSES: (Mistake.NLL_OF_SCORES, Mistake.NLL_OF_PROBABILITIES, Mistake.NLL_OVER_ANOTHER_DIM),
    Kind.CTC: (Mistake.CTC_OF_SCORES, Mistake.CTC_OF_PROBABILITIES, Mistake.CTC_OVER_ANOTHER_DIM),
}


@dataclass(frozen=True)
class _Suspicion:
    """A mistake that the graph allows. Whether the values bear it out is known only on the device."""

    mistake: Mistake
    is_certain: Tensor
    number: Tensor | float
    """For the message. It is positive."""
    measured: Tensor | None = None
    """For the chart, where that shows another number."""


class Seen(NamedTuple):
    """The numbers of a suspicion that the values have borne out."""

    number: float
    measured: float


class LossArguments(Source):
    """Collects the mistakes in a step's losses, each with its message's number. A usual loss needs no operation."""

    name = "loss arguments"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._numbers = self.declare(Merge.MAX, 2 * len(_MISTAKES))
        self._has_read = self.declare(Merge.MAX, 1)

    def clear(self) -> None:
        self._found = Accumulator(Merge.MAX, [2 * len(_MISTAKES)], self.plan.device)
        self._passes = 0

    def before_backward(self, loss: Tensor | None) -> None:
        if loss is None or self._passes >= _MOST_PASSES:
            return
        parts = parts_of(loss)
        suspicions = list(_suspicions(parts, loss)) if parts.is_whole else []
        is_read = parts.is_whole and any(map(_is_readable, parts.terms))
        self._passes += bool(suspicions) or is_read
        for each in suspicions:
            number = torch.where(each.is_certain, each.number, 0.0).float()
            if each.measured is not None:
                number = torch.stack([number, torch.where(each.is_certain, each.measured.float(), -torch.inf)])
            self._found.add(0, Pass.TRAINED, number, 2 * _MISTAKES.index(each.mistake))

    def end_step(self) -> None:
        self._numbers.value = self._found.result()
        self._has_read.value = np.ones(1) if self._passes else None

    def result(self, merged: Merged) -> dict[Mistake, Seen] | None:
        if not merged[self._has_read][0] > 0:
            return None
        numbers = zip(_MISTAKES, merged[self._numbers].reshape(-1, 2).tolist(), strict=True)
        return {mistake: Seen(number, measured) for mistake, (number, measured) in numbers if number > 0}


class LossMismatch(BuiltInCheck):
    """Each mistake moves the loss's minimum away from the right answer, whatever the data. So it counts only in a term
    that is minimised as it stands: scores that `-nll_loss` gathers, and pairs that are masked, weighed or put through
    another function, are meant. One batch may have a shape by chance, so several in a row must show it.
    """

    collectors = (LossArguments,)
    patience = 3

    def examine(self, step: SampledStep) -> Detection | None:
        for mistake, seen in step.read(LossArguments).items():
            message, advice = mistake.value
            chart = _chart_of(mistake, seen)
            return Detection(message.format(seen.number), advice, source="act", value=seen.number, chart=chart)
        return None


def _chart_of(mistake: Mistake, seen: Seen) -> Chart:
    """What the loss is given, beside what it needs."""
    count = seen.number
    match mistake:
        case Mistake.KL_OF_SCORES | Mistake.KL_OF_PROBABILITIES:
            return Chart(marks=(("a true KL divergence is never under", 0.0),))
        case Mistake.SOFT_OVER_ANOTHER_DIM:
            title = "the sum of the targets, for the row that is furthest off"
            values = {"along the dimension of the softmax": seen.measured, "along that of their classes": 1.0}
        case Mistake.ONE_CLASS:
            evidence = bars("classes in the softmax", {"it has": 1.0, "the fewest that give a gradient": 2.0})
            return Chart(source="grad", statistic="rms", evidence=evidence)
        case Mistake.LOGITS_NEVER_NEGATIVE:
            title = "the least probability"
            values = {"that the model can give": count, "among the targets": seen.measured}
        case Mistake.LOGITS_NEVER_POSITIVE:
            title = "the greatest probability"
            values = {"that the model can give": count, "among the targets": seen.measured}
        case Mistake.BROADCAST_TARGETS | Mistake.BROADCAST_FACTORS:
            title = "pairs of rows in the loss"
            values = {"a row with itself": count, "a row with another row": count * (count - 1)}
        case Mistake.BROADCAST_CLASSES:
            title = "numbers for each example"
            values = {"predictions": 1.0, "targets": count}
        case _:
            with np.errstate(over="ignore"):
                sums = {"the worst row that was read": np.exp(seen.measured), "true log-probabilities": 1.0}
            evidence = bars("what a row's probabilities add up to, as exp(row).sum()", sums)
            may_be_negative = mistake in (Mistake.NLL_OF_SCORES, Mistake.NLL_OF_PROBABILITIES)
            return Chart(marks=(("a true nll_loss is never under", 0.0),) if may_be_negative else (), evidence=evidence)
    return Chart(evidence=bars(title, values))


def _is_readable(term: LossTerm) -> bool:
    return term.made_by == "LogSoftmax" or term.residuals is not None or term.targets is not None


def _suspicions(parts: LossParts, loss: Tensor) -> Iterator[_Suspicion]:
    terms = parts.terms[:_MOST_TERMS]
    if terms and all(map(_has_one_class, terms)) and not parts.other_objectives:
        yield _Suspicion(Mistake.ONE_CLASS, torch.ones((), dtype=torch.bool, device=loss.device), 1.0)
        return
    for term in terms:
        if term.kind in _OF_LOG_PROBABILITIES and not term.is_by_hand:
            yield from _in_log_probabilities(term, parts, loss)
        elif term.kind is Kind.SOFT_CLASSES:
            yield from _in_soft_labels(term, parts)
        elif term.function == "binary_cross_entropy_with_logits":
            yield from _in_logits(term)
        if term.kind in (Kind.BINARY, Kind.NUMBERS):
            yield from _in_columns(term)
    yield from _in_differences(parts)
    yield from islice((found for factor in parts.products for found in _in_product(factor)), _MOST_TERMS)


def _has_one_class(term: LossTerm) -> bool:
    node, _ = origin(term.source)
    if operation(node) != ("Softmax" if term.kind is Kind.BINARY else "LogSoftmax"):
        return False
    shape = output_shape(node)
    return bool(shape and shape[saved_value(node, "dim")] == 1)


def _in_log_probabilities(term: LossTerm, parts: LossParts, loss: Tensor) -> Iterator[_Suspicion]:
    """Only positive values are sure to be no log-probabilities, since a focal loss gives `nll_loss` scaled ones."""
    of_scores, of_probabilities, over_another_dim = _OF_LOG_PROBABILITIES[term.kind]
    maker, _ = origin(term.source)
    is_normalised = operation(maker) == "LogSoftmax"
    if is_normalised:
        shape = output_shape(maker) or ()
        is_direct = maker is term.source[0] and saved_value(maker, "dim") % len(shape) == term.class_dim
        if is_direct or term.classes not in shape[1:]:  # Classes may have been cut off, or several heads joined.
            return
    elif _is_logarithm(term.source) or _has_another_user(term, parts):
        return
    scores = term.predictions
    if scores is None or term.class_dim is None:
        return
    is_minimised = _are_minimised([each for each in parts.terms[:_MOST_TERMS] if each.kind is term.kind], scores.device)
    rows = _rows(scores, term.class_dim)
    log_sums = rows.logsumexp(-1)
    furthest = _furthest_from(0.0, log_sums)
    if is_normalised:
        is_wrong = _most(log_sums.abs() > _SUM_TOLERANCE)
        yield _Suspicion(over_another_dim, is_minimised & is_wrong, float(term.classes), furthest)
        return
    are_probabilities = _are_probabilities(rows)
    is_meant = move(_is_absolute_error(term, parts, loss), scores.device)
    yield _Suspicion(of_probabilities, is_minimised & are_probabilities & ~is_meant, float(term.classes), furthest)
    are_scores = _most((rows.amax(-1) > 0) & (log_sums > _SUM_TOLERANCE)) & ~are_probabilities
    yield _Suspicion(of_scores, is_minimised & are_scores, rows.amax(), furthest)


def _is_absolute_error(term: LossTerm, parts: LossParts, loss: Tensor) -> Tensor:
    """`nll_loss` of probabilities is -p, and a loss that bears wrong labels is 1 - p. Whoever takes the former for a
    cross-entropy neither adds a constant that lifts it over 0, nor a true cross-entropy of the same logits.
    """
    is_not_negative = loss.detach().sum() >= 0
    if term.kind is not Kind.CLASSES:
        return torch.zeros_like(is_not_negative)
    maker, _ = origin(term.source)
    logits = origin(maker.next_functions[0])[0] if operation(maker) == "Softmax" else maker
    logarithms = [each.source[0] for each in parts.terms[:_MOST_TERMS] if _is_logarithm(each.source)]
    if any(logits in islice(nodes_from(node), _MOST_NODES) for node in logarithms):
        return torch.ones_like(is_not_negative)
    return is_not_negative & any(map(_adds_a_constant, term.summand.route()))


def _adds_a_constant(summand: Summand) -> bool:
    return summand.operation in ("Add", "Sub", "Rsub") and len(summand.inputs()) == 1


def _is_logarithm(edge: Edge) -> bool:
    """Also with something added or multiplied, such as a prior, which may take it over 0."""
    node, _ = origin(edge)
    inputs = [origin(each)[0] for each in node.next_functions] if operation(node) in _ARITHMETIC else [node]
    return any(operation(each) in _LOGARITHMS for each in inputs)


def _has_another_user(term: LossTerm, parts: LossParts) -> bool:
    """Whether the scores go into the loss in another way too. That may be their normaliser, as in a CRF."""
    maker, _ = origin(term.source)
    users = [*parts.other_objectives, *(each.summand for each in parts.terms if each.function != term.function)]
    return any(maker in islice(nodes_from(each.node), _MOST_NODES) for each in users[:_MOST_USERS])


def _in_soft_labels(term: LossTerm, parts: LossParts) -> Iterator[_Suspicion]:
    targets = term.targets
    if targets is None or term.class_dim is None:
        return
    device = targets.device
    if operation(term.source[0]) == "LogSoftmax":
        # In a square, rows and columns are each other's classes.
        sizes = {dim: term.shape[dim] for dim in (1, len(term.shape) - 1) if 0 < dim < len(term.shape)}
        others = [dim for dim, size in sizes.items() if size not in (1, term.classes)]
        for dim in others:
            rows = _rows(targets, term.class_dim)
            is_wrong = _are_probabilities(_rows(targets, dim)) & ~_are_probabilities(rows)
            is_certain = is_wrong & _are_minimised([term], device)
            furthest = _furthest_from(1.0, rows.sum(-1))
            yield _Suspicion(Mistake.SOFT_OVER_ANOTHER_DIM, is_certain, float(sizes[dim]), furthest)
        return
    node, _ = origin(term.source)
    if operation(node) in ("Mul", "Div") and all(edge[0] is None for edge in node.next_functions[1:]):
        node, _ = origin(node.next_functions[0])  # A temperature.
    is_linear = operation(node) in _LINEAR_LAYERS
    if term.function == "kl_div" and (term.made_by == "Softmax" or (is_linear and not _has_another_user(term, parts))):
        is_certain = _are_probabilities(_rows(targets, term.class_dim)) & _are_minimised([term], device)
        yield _Suspicion(
            Mistake.KL_OF_SCORES if is_linear else Mistake.KL_OF_PROBABILITIES, is_certain, float(term.classes)
        )


def _in_logits(term: LossTerm) -> Iterator[_Suspicion]:
    targets = term.targets if term.made_by in ("Relu", "LogSoftmax", "LogSigmoid") else None
    if targets is not None and term.made_by == "Relu":
        least = targets.amin()
        yield _Suspicion(Mistake.LOGITS_NEVER_NEGATIVE, least < 0.5, 0.5, least)
    elif targets is not None:
        greatest = targets.amax()
        yield _Suspicion(Mistake.LOGITS_NEVER_POSITIVE, greatest > 0.5, 0.5, greatest)


def _in_columns(term: LossTerm) -> Iterator[_Suspicion]:
    """A prediction that meets several targets is drawn to their mean, which for probabilities is always the same."""
    shape = _shape_before_broadcast(term)
    spread = [dim for dim in range(1, len(shape)) if term.shape[dim] > shape[dim]]
    if len(spread) != 1 or shape[0] == 1 or term.own_weights is not None or term.target_needs_gradient:
        return
    targets = term.targets
    weight = term.weight
    if targets is None or weight is None or weight.each is not None:
        return
    rows = _rows(targets, spread[0])
    are_labels = ((rows.sum(-1) - 1).abs() < _SUM_TOLERANCE).all() & (rows.amin() > -_SUM_TOLERANCE)
    has_classes = (rows.amax(-1) > 0.5).all() & ((rows - rows[:1]).abs().amax() > 0.5)
    yield _Suspicion(Mistake.BROADCAST_CLASSES, are_labels & has_classes, float(term.shape[spread[0]]))


def _before_broadcast(term: LossTerm) -> Edge:
    edge = term.source
    while operation(edge[0]) in ("Expand", "ToCopy"):
        edge = edge[0].next_functions[0]
    return edge


def _shape_before_broadcast(term: LossTerm) -> tuple[int, ...]:
    """Of the predictions, with as many dimensions as the term has."""
    shape = output_shape(*_before_broadcast(term)) or ()
    return (1,) * (len(term.shape) - len(shape)) + shape


def _in_differences(parts: LossParts) -> Iterator[_Suspicion]:
    """All pairs are meant where some are pushed apart, as in an energy distance, or are of one tensor."""
    squares = [(term, dims) for term in parts.terms if term.kind is Kind.NUMBERS and (dims := _square_of(term))]
    if any(origin(term.source) == origin(term.target_source) for term, _ in squares):
        return
    found = []
    are_pulled = []
    for term, dims in squares[:_MOST_TERMS]:
        differences = _corner_of_differences(term, dims)
        weight = term.weight
        if differences is None or weight is None or _tells_pairs_apart(weight, dims, len(term.shape)):
            return
        each = differences.new_ones(()) if weight.each is None else move(weight.each, differences.device)
        are_pulled.append((each * weight.factor).amin() >= 0)
        # Where each row has targets of its own, the differences are no sum of a row's part and a column's.
        own, spread = dims
        along = differences - differences.narrow(spread, 0, 1)
        rest = along - along.narrow(own, 0, 1)
        found.append((rest.abs().amax() < _SUM_TOLERANCE * along.abs().amax(), term.shape[spread]))
    for is_broadcast, size in found:
        yield _Suspicion(Mistake.BROADCAST_TARGETS, reduce(torch.logical_and, are_pulled, is_broadcast), float(size))


def _square_of(term: LossTerm) -> tuple[int, int] | None:
    node, _ = _before_broadcast(term)
    # Whoever adds the dimension to vectors, or to compare two outputs, wants a matrix of distances.
    if operation(node) == "Unsqueeze" and (len(term.shape) > 2 or term.target_needs_gradient):
        return None
    return _square_dims(_shape_before_broadcast(term), term.shape)


def _square_dims(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, int] | None:
    """A dimension that a tensor has, and the one of the same size over which it was broadcast to `whole`."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    spread = [dim for dim, size in enumerate(whole) if size > padded[dim]]
    if len(spread) != 1 or whole[spread[0]] not in padded:
        return None
    return padded.index(whole[spread[0]]), spread[0]


def _corner(tensor: Tensor, dims: tuple[int, int]) -> Tensor:
    return tensor[tuple(slice(_SIDE if dim in dims else _DEPTH) for dim in range(tensor.dim()))].float()


def _corner_of_differences(term: LossTerm, dims: tuple[int, int]) -> Tensor | None:
    if term.is_by_hand:
        residuals = term.residuals
        return None if residuals is None else _corner(residuals, dims)
    predictions = term.predictions
    targets = term.targets
    return None if predictions is None or targets is None else _corner(predictions, dims) - _corner(targets, dims)


def _tells_pairs_apart(weight: Weight, dims: tuple[int, int], rank: int) -> bool:
    shape = () if weight.each is None else tuple(weight.each.shape)
    padded = (1,) * (rank - len(shape)) + shape
    return all(padded[dim] > 1 for dim in dims)


def _in_product(factor: Summand) -> Iterator[_Suspicion]:
    """The plain sum of an outer product is the product of two sums, which nobody computes in that way."""
    product = factor.parent
    if product is None or factor.operation == "Unsqueeze":
        return
    whole = product.shape or ()
    dims = _square_dims(factor.shape or (), whole)
    other = None if dims is None else other_operand(product.node, factor.argument)
    if dims is None or not isinstance(other, Tensor) or _square_dims(tuple(other.shape), whole) != dims[::-1]:
        return
    weight = product.weight
    if weight is None or _tells_pairs_apart(weight, dims, len(whole)):
        return
    values = _corner(other[(None,) * (len(whole) - other.dim())], dims)
    yield _Suspicion(Mistake.BROADCAST_FACTORS, (values != values.narrow(dims[1], 0, 1)).any(), float(whole[dims[0]]))


def _are_minimised(terms: list[LossTerm], device: torch.device) -> Tensor:
    """Whether each is a mean of losses that is made small. CTC divides each sequence's by its length."""
    answer = torch.ones((), dtype=torch.bool, device=device)
    for term in terms:
        weight = term.weight
        if weight is None:
            return ~torch.ones_like(answer)
        if term.kind is Kind.CTC and weight.each is not None:
            weight = Weight(weight.factor, weight.each.sign())
        answer = answer & weight.is_plain_mean(device)
    return answer


def _rows(tensor: Tensor, dim: int) -> Tensor:
    """[rows, classes]: a few rows from all over a tensor whose classes lie along `dim`."""
    by_class = tensor.movedim(dim, -1)[None]
    return by_class[spread_index(by_class.shape[:-1], _ROWS, tensor.device)].float()


def _furthest_from(value: float, values: Tensor) -> Tensor:
    least = values.amin()
    greatest = values.amax()
    return torch.where(greatest + least > 2 * value, greatest, least)


def _most(flags: Tensor) -> Tensor:
    return flags.float().mean() > 0.5


def _are_probabilities(rows: Tensor) -> Tensor:
    return _most(((rows.sum(-1) - 1).abs() < _SUM_TOLERANCE) & (rows.amin(-1) >= 0))
