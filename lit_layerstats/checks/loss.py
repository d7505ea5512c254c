"""What the loss and its graph show: a start that no healthy recipe gives, and probabilities taken for logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats.capture.autograd import nodes_from, operation, saved_integer, saved_tensor
from lit_layerstats.capture.compiled import find_entries
from lit_layerstats.capture.modules import is_wrapper
from lit_layerstats.checks.base import IN_THE_LOSS, BuiltInCheck, Detection
from lit_layerstats.checks.evidence import MOST_BARS, Levels, bars, grouped_bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep, finite
from lit_layerstats.layout import weight_owner
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.stats.passes import Pass, main_tensor
from lit_layerstats.stats.snapshot import Floats
from lit_layerstats.summary.deferred import defer_move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import cuts, room

# These change a tensor's shape or type, and none of its values.
_CARRIERS = {"Alias", "Clone", "Index", "Permute", "ReshapeAlias", "Select", "Slice", "Squeeze", "T", "ToCopy"}
_CARRIERS |= {"Transpose", "UnsafeView", "Unsqueeze", "View", "Stack", "Cat"}
_LOSSES = {
    ("Softmax", "LogSoftmax"): ("softmax", "cross_entropy or log_softmax"),
    ("Sigmoid", "LogSoftmax"): ("sigmoid", "cross_entropy or log_softmax"),
    ("Softmax", "BinaryCrossEntropyWithLogits"): ("softmax", "binary_cross_entropy_with_logits"),
    ("Sigmoid", "BinaryCrossEntropyWithLogits"): ("sigmoid", "binary_cross_entropy_with_logits"),
    ("Softmax", "Normalised"): ("softmax", "the logits= of a Categorical"),
    ("Sigmoid", "BinaryCrossEntropy"): ("sigmoid", "a second sigmoid before binary_cross_entropy"),
}
_PAIRS = list(_LOSSES)
_TAKERS = {loss for _, loss in _LOSSES} | {"Sub"}
_LENGTHS = ("LinalgVectorNorm", "Norm")
_RIVALRIES = ("LogSoftmax", "Logsumexp", "LogSigmoid", "BinaryCrossEntropyWithLogits")
_COMPILED = "CompiledFunction"
_SCALING = _CARRIERS | {"Add", "Div", "Mean", "Mul", "Sum", _COMPILED}
# These may stand between a length and the division by it.
_GUARDS = _CARRIERS | {"Add", "Clamp", "ClampMin", "Expand"}
# Whether an output holds probabilities is judged on so many entries along each other dimension, and within this much.
_ROWS = 8
_SUM_TOLERANCE = 0.01
# A step's loss is a mean over micro-batches, and the cross-entropy is that of one of them.
_SAME_LOSS = 0.1

# The largest float16. No trained network has a weight near it.
_ABSURD = 65504.0
# Healthy initialisation keeps the scale from layer to layer. With norms, the stream beside them may grow a long way.
_GROWTH = 300.0
_GROWTH_WITH_NORMS = 1e5
# A pretrained model may be sure and wrong on a new task. Beyond this many nats, only its logits' scale explains it.
_NATS = 10.0
# A head that is drawn at unit scale, as by randn or rand, is one explanation. Then this many are proof enough.
_NATS_WITH_UNIT_HEAD = 2.0
_UNIT_RMS = (0.5, 1.5)
_FEWEST_INPUTS = 16
# A signal that fades to this fraction in the layers is at fault, unless training mends it within this many steps.
_FADED = 1e-3
_STEPS_TO_MEND = 49
_SCALE_EACH_MATRIX = "Initialise each matrix with a standard deviation near 1 / sqrt(its inputs)"


@dataclass(frozen=True)
class LossGraph:
    """What the autograd graph shows of how the loss was computed."""

    squashed_twice: tuple[str, str] | None
    """A function that makes probabilities, and the loss that took them for logits."""
    row: int | None
    """The tensor nearest before that function."""
    cross_entropy: float
    """The mean of the largest cross-entropy in the loss; NaN where there is none."""
    classes: int
    takes_lengths: bool
    """Whether it normalises vectors, as a cosine does."""
    has_rivals: bool
    """Whether it sets scores against each other, as a softmax over negatives does."""
    is_partly_hidden: bool
    """Whether some of it is compiled, and no extra pass has shown that part."""
    is_loss_hidden: bool = False
    """Whether that part may hold the loss function itself."""
    is_wholly_hidden: bool = False
    """Whether it surely does, since what follows it only scales and adds."""
    is_scale_free: bool = False
    """Whether the loss sees the model's outputs only once they are divided by their lengths."""

    def marks_for(self, loss: float | None, *further: tuple[str, float]) -> Levels:
        """The levels of a blind guess, and further ones of the cross-entropy, if that is all there is to `loss`."""
        if self.classes < 2 or loss is None or not math.isclose(loss, self.cross_entropy, rel_tol=_SAME_LOSS):
            return ()
        return ((f"a guess among {self.classes:,} classes", math.log(self.classes)), *further)


class _Squash(NamedTuple):
    """What has made an output of compiled code."""

    name: str
    row: int
    is_certain: Tensor | None = None
    """On the device, where only the output's values can tell."""


class Graph(Source):
    """Collects what the graphs of a step's backward passes show."""

    name = "loss graph"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._marks = self.declare(Merge.MAX, 9)
        self._cross_entropy = self.declare(Merge.SUM, 2)
        self._is_certain = self.declare(Merge.MAX, 1)
        """Whether the values bear out a squashing function that the graph doesn't show."""

    def clear(self) -> None:
        self._operations: set[str] = set()
        self._pair = -1
        self._squash = _Squash("", -1)
        self._classes = 0
        self._most_scores = 0
        self._sums: Tensor | None = None
        self._is_partly_hidden = False
        self._is_loss_hidden = False
        self._is_wholly_hidden = False
        self._is_scale_free = False
        self._of_extra_pass: dict[Any, _Squash] = {}

    def start_batch(self) -> None:
        if "act" not in self.plan.request.sources:
            return
        view = self.step.training.view
        modules = [*view.outer_modules, *filter(is_wrapper, view.inventory.every_module)]
        for module in {entry.module for entry in find_entries(modules) if entry.is_forward}:
            self.step.taps.tap(self, module, None, partial(self._on_compiled_output, module))

    def _on_compiled_output(self, module: nn.Module, output: object, forward: Pass) -> None:
        """Rows that sum to 1 come from a softmax. Logits may lie between 0 and 1, so a sigmoid needs its module too."""
        tensor = main_tensor(output)
        if type(tensor) is not Tensor or tensor.is_nested or not tensor.numel():
            return
        node, number = _edge_before(tensor.grad_fn, tensor.output_nr)
        if operation(node) != _COMPILED or _COMPILED in node.metadata:
            return
        *_, last = module.modules()
        if isinstance(last, nn.Sigmoid):
            squash = _Squash("Sigmoid", -1, (tensor.amin() >= 0) & (tensor.amax() <= 1))
        else:
            squash = _Squash("Softmax", -1, _sums_to_one(tensor, 1) | _sums_to_one(tensor, tensor.dim() - 1))
        node.metadata[_COMPILED, number] = squash

    def see_extra_pass(self, outputs: Mapping[Any, Tensor]) -> None:
        self._of_extra_pass = {}
        for place, output in outputs.items():
            node, _ = _edge_before(output.grad_fn, output.output_nr)
            self._of_extra_pass[place] = _Squash(operation(node), self._row_before(node))
        # Any other output is nearly always on the way to a loss, and a model may return one for each layer.
        losses = [output for output in outputs.values() if output.dim() <= 1]
        for output in losses or list(outputs.values())[:1]:
            self._read_graph(output)

    def see_compiled_call(self, outputs: Mapping[Any, Tensor]) -> None:
        for place, output in outputs.items():
            node, number = _edge_before(output.grad_fn, output.output_nr)
            if place in self._of_extra_pass and operation(node) == _COMPILED:
                node.metadata[_COMPILED] = True
                node.metadata[_COMPILED, number] = self._of_extra_pass[place]

    def before_backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._read_graph(loss)

    def _read_graph(self, loss: Tensor) -> None:
        self._is_scale_free = self._is_scale_free or _is_scale_free(loss.grad_fn)
        for node in nodes_from(loss.grad_fn):
            name = operation(node)
            self._operations.add(name)
            if name in _TAKERS:
                self._read_squash(node, name)
            # A loss that keeps each example's term may weigh them by any sign, as a policy gradient does.
            elif name in ("NllLoss", "NllLoss2D") and saved_integer(node, "reduction"):
                self._read_cross_entropy(node)
            elif name == _COMPILED and _COMPILED not in node.metadata:
                self._is_partly_hidden = True
                self._is_loss_hidden |= self._operations.isdisjoint(_LENGTHS + _RIVALRIES)
                self._is_wholly_hidden |= self._operations <= _SCALING

    def _read_squash(self, node: Any, name: str) -> None:
        """Note it if `node` takes probabilities for logits."""
        earlier, number = _edge_before(*node.next_functions[0])
        if name == "Sub":  # `x - logsumexp(x)` is how torch.distributions normalises logits.
            name = "Normalised" if operation(_source_of(node, 1)) == "Logsumexp" else name
        elif name == "BinaryCrossEntropy":
            earlier, number = _edge_before(*earlier.next_functions[0]) if operation(earlier) == "Sigmoid" else (None, 0)
        squash = None
        if operation(earlier) == _COMPILED:
            squash = earlier.metadata.get((_COMPILED, number))
        elif (operation(earlier), name) in _LOSSES:
            squash = _Squash(operation(earlier), self._row_before(earlier))
        if squash is None or (squash.name, name) not in _LOSSES:
            return
        if self._pair < 0 or squash.is_certain is None:
            self._pair = _PAIRS.index((squash.name, name))
            self._squash = squash

    def _row_before(self, node: Any) -> int:
        """Of the nearest tensor. Compiled code takes all of its tensors at once, so there none is nearest."""
        rows = self.step.training.view.rows
        for each in nodes_from(node):
            if operation(each) == _COMPILED:
                break
            if id(getattr(each, "variable", None)) in rows:
                return rows[id(each.variable)]
        return -1

    def _read_cross_entropy(self, node: Any) -> None:
        scores = saved_tensor(node, "self")
        target = saved_tensor(node, "target")
        if type(scores) is not Tensor or type(target) is not Tensor or operation(_source_of(node)) != "LogSoftmax":
            return
        if scores.dim() > 1 and scores.numel() > self._most_scores:
            self._most_scores = scores.numel()
            # A square of scores sets a batch's examples against each other, and has no scale that it must start at.
            is_square = scores.shape == (len(scores), len(scores))
            self._classes = 0 if is_square else scores.shape[1]
            self._sums = _sum_and_count(scores, target, saved_integer(node, "ignore_index"))

    def end_step(self) -> None:
        if self._operations:
            flags = [not self._operations.isdisjoint(kind) for kind in (_LENGTHS, _RIVALRIES)]
            flags += [self._is_partly_hidden, self._is_loss_hidden, self._is_wholly_hidden, self._is_scale_free]
            self._marks.value = np.array([self._pair, self._squash.row, self._classes, *flags], np.float64)
        if self._squash.is_certain is not None:
            self._is_certain.value = defer_move(self._squash.is_certain.view(1), self.plan.device)
        elif self._pair >= 0:
            self._is_certain.value = np.ones(1)
        self._cross_entropy.value = None if self._sums is None else defer_move(self._sums, self.plan.device)

    def result(self, merged: Merged) -> LossGraph | None:
        pair, row, classes, lengths, rivalries, compiled, hides_loss, hides_all, is_free = merged[self._marks].tolist()
        total, count = merged[self._cross_entropy]
        if classes < 0:
            return None
        return LossGraph(
            squashed_twice=_LOSSES[_PAIRS[int(pair)]] if merged[self._is_certain][0] > 0 else None,
            row=int(row) if row >= 0 else None,
            cross_entropy=float(total / count) if count else math.nan,
            classes=int(classes),
            takes_lengths=lengths > 0,
            has_rivals=rivalries > 0,
            is_partly_hidden=compiled > 0,
            is_loss_hidden=hides_loss > 0,
            is_wholly_hidden=hides_all > 0,
            is_scale_free=is_free > 0,
        )


class BadInitialization(BuiltInCheck):
    """A guess among n classes has a cross-entropy of ln n, so a start at the threshold times that comes from logits
    that are far too large. Weights beyond float16's range, layers that multiply their input's scale and matrices whose
    units are all alike are at fault whatever the loss.
    """

    threshold = 4.0
    collectors = (Graph,)

    @dataclass
    class State:
        is_faded: bool | None = None
        """Whether the signal has faded in every sample since the run's first step."""

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        """Where compiled code hides both the outputs and the loss, healthy weights don't show a healthy start."""
        if "act" in step.sources or step.age > 0:
            return "act" in step.sources and step.age < 2 * _STEPS_TO_MEND
        graph = step.find(Graph)
        return graph is None or not graph.is_loss_hidden or bool(_absurd_weights(step) or _equal_units(step))

    def examine(self, step: SampledStep) -> Detection | None:
        fading = self._fading_outputs(step)
        if step.age > 0:
            return fading
        return _absurd_weights(step) or _equal_units(step) or _growing_outputs(step) or self._loss_over_chance(step)

    def chart(self, found: Detection) -> Chart:
        if found.source == "weight":
            return Chart(source="weight", statistic="absmax", limit=found.limit, bad="high", shows="tensor")
        reference = found.reference or 0.0
        chart = Chart(source="act", statistic="rms", limit=found.limit, marks=(("the input", reference),))
        return replace(chart, bad="high" if (found.value or 0.0) > reference else "low")

    def _fading_outputs(self, step: SampledStep) -> Detection | None:
        rms = finite(step.outputs("rms")) * step.parts.is_hidden
        layers = step.in_order(rms > 0)
        limit = _FADED * min(step.entry_rms, 1.0)
        was_faded = step.age == 0 if self.state.is_faded is None else self.state.is_faded
        self.state.is_faded = bool(was_faded and layers and rms[layers[-1]] < limit)
        if not self.state.is_faded or step.age < _STEPS_TO_MEND or step.progress.is_learning:
            return None
        part = layers[-1]
        message = (
            f"The signal fades from layer to layer, as it has from the start: at step {step.step} an rms of "
            f"{step.entry_rms:.3g} enters the first, and {rms[part]:.3g} leaves {step.names[part]}."
        )
        return _in_output(step, part, rms[part], limit, message, f"{_SCALE_EACH_MATRIX}, as torch's modules do.")

    def _loss_over_chance(self, step: SampledStep) -> Detection | None:
        graph = step.find(Graph)
        if graph is None or graph.classes < 2 or graph.takes_lengths:  # Cosines are scaled up.
            return None
        chance = math.log(graph.classes)
        limit = max(self.threshold * chance, chance + _NATS)
        head = _head_of_unit_scale(step, graph.classes)
        if head is not None:
            limit = min(limit, chance + _NATS_WITH_UNIT_HEAD * self.threshold / BadInitialization.threshold)
        if not limit < graph.cross_entropy < math.inf:
            return None
        message = (
            f"The run starts from a cross-entropy of {graph.cross_entropy:.3g}, where a guess among {graph.classes:,} "
            f"classes has {chance:.3g}: the model is very sure of wrong answers."
        )
        if head is not None:
            inputs = step.tensors[head].size // graph.classes
            message += (
                f" {step.tensors[head].path} has an rms of {_at_start(step, 'rms')[head]:.2g}, where "
                f"{inputs**-0.5:.2g} would keep the scale of its {inputs:,} inputs."
            )
        if step.entry_rms > 10:
            message += f" The first layer's input has an rms of {step.entry_rms:.3g}."
        advice = (
            "Scale the inputs to about 1, and initialise the last layer small. An embedding that is tied to it needs a "
            "standard deviation near 0.02, and not nn.Embedding's 1. For loaded weights, check the labels and the keys."
        )
        if marks := graph.marks_for(step.loss):
            chart = Chart(limit=limit, bad="high", marks=marks)
        else:
            entropies = {"the model's": graph.cross_entropy, "a guess's": chance}
            chart = Chart(evidence=bars("the cross-entropy at the start", entropies, levels=(("limit", limit),)))
        return Detection(
            message,
            advice,
            limit=limit,
            source="act",
            value=graph.cross_entropy,
            reference=chance,
            causes=IN_THE_LOSS,
            chart=chart,
        )


class DoubleSoftmax(BuiltInCheck):
    """Logits between 0 and 1 can't make one class more than e times as likely as another. The loss's graph shows it."""

    collectors = (Graph,)

    def can_judge(self, step: SampledStep) -> bool:
        graph = step.find(Graph)
        return graph is not None and (graph.squashed_twice is not None or not graph.is_partly_hidden)

    def examine(self, step: SampledStep) -> Detection | None:
        graph = step.read(Graph)
        if graph.squashed_twice is None:
            return None
        squash, loss = graph.squashed_twice
        scope = "model"
        module = None
        if graph.row is not None:
            scope = step.parts.name_of(graph.row)
            module = weight_owner(step.tensors[graph.row].path).removesuffix(".bias")
        after = f" after {module}" if module else ""
        return Detection(
            f"The output of a {squash}{after} goes into {loss} at step {step.step}, which expects logits and squashes "
            "them again. The loss can then fall only a little, and its gradient is weak.",
            advice=f"Remove that {squash} from the model while it trains, and apply it only to read predictions.",
            scope=scope,
            tensor=module,
            limit=self.threshold,
            source="act",
            value=1.0,
            chart=_chart_of_squashing(graph, loss, step),
        )


def _chart_of_squashing(graph: LossGraph, loss: str, step: SampledStep) -> Chart:
    """The best that a model can do with logits of 0 and 1."""
    if "binary" in loss:
        reach = {"the model can give": (0.5, 1 / (1 + math.exp(-1))), "the targets need": (0.0, 1.0)}
        return Chart(evidence=grouped_bars("the probabilities in the loss", ("the least", "the greatest"), reach))
    classes = max(2, graph.classes)
    best = math.e / (math.e + classes - 1)
    among = f"among {classes:,} classes" if classes > 2 else "even among 2 classes"
    title = f"the greatest probability that the right class can get, {among}"
    evidence = bars(title, {"from probabilities": best, "from logits": 1.0})
    return Chart(marks=graph.marks_for(step.loss, ("the least that it can reach", -math.log(best))), evidence=evidence)


def _source_of(node: Any, argument: int = 0) -> Any:
    """The node that made the values of one of `node`'s arguments."""
    return _edge_before(*node.next_functions[argument])[0] if len(node.next_functions) > argument else None


def _edge_before(node: Any, number: int) -> tuple[Any, int]:
    """The node that made the values of this output of `node`, and which of its own outputs they are."""
    while operation(node) in _CARRIERS:
        node, number = node.next_functions[0]
    return node, number


def _is_scale_free(root: Any) -> bool:
    """Whether each way from the loss to a matrix, or to compiled code, goes through a division by a length."""
    waiting = [root]
    seen = {root, None}
    has_divided = False
    while waiting and root is not None:
        node = waiting.pop()
        leaf = getattr(node, "variable", None)
        if operation(node) == _COMPILED or (leaf is not None and leaf.dim() > 1):
            return False
        if _divides_by_length(node):
            has_divided = True
            continue
        if operation(node) in ("Addmm", "Mm") and node.next_functions[-2][0] is None:
            continue  # A probe on detached features says nothing of their scale.
        earlier = [each for each, _ in node.next_functions if each not in seen]
        seen.update(earlier)
        waiting += earlier
    return has_divided


def _divides_by_length(node: Any) -> bool:
    if operation(node) != "Div" or len(node.next_functions) < 2:
        return False
    divisor = node.next_functions[1][0]
    while operation(divisor) in _GUARDS:
        divisor = divisor.next_functions[0][0]
    return operation(divisor) in (*_LENGTHS, "Sqrt")


def _sums_to_one(tensor: Tensor, dim: int) -> Tensor:
    """Whether it holds probabilities along `dim`, as far as its first rows tell."""
    rows = tensor[tuple(slice(None if each == dim else _ROWS) for each in range(tensor.dim()))].float()
    is_whole = (rows.sum(dim) - 1).abs().amax() < _SUM_TOLERANCE
    return is_whole & (rows.amin() >= 0) & (tensor.shape[dim] > 1)


def _sum_and_count(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    by_class = scores.movedim(1, -1)
    sums = []
    for cut in cuts(target.shape, room(target.device) // 4):  # The indices take eight bytes each.
        counts = target[cut] != ignored
        chosen = by_class[cut].gather(-1, torch.where(counts, target[cut], 0).long()[..., None])[..., 0]
        sums.append(torch.stack([-torch.where(counts, chosen, 0).float().sum(), counts.sum().float()]))
    return reduce(torch.add, sums)


def _at_start(step: SampledStep, statistic: str) -> Floats:
    """Of each tensor before the step, or after it where that wasn't read."""
    before = step.weights_before
    after = step.by_tensor("weight", statistic)
    return after if before is None else np.where(before["size"] > 0, finite(before[statistic]), after)


def _absurd_weights(step: SampledStep) -> Detection | None:
    largest = _at_start(step, "absmax") * (step.parts.sizes > 1) * (step.info.stepped | step.info.idle)
    if largest.max() <= _ABSURD:
        return None
    row = int(largest.argmax())
    path = step.tensors[row].path
    return Detection(
        f"{path} starts with values as large as {largest[row]:.3g}, which looks like memory that was never filled.",
        advice="Initialise it: torch.empty, to_empty and a checkpoint that lacks the key all leave it so.",
        scope=step.parts.name_of(row),
        tensor=path,
        limit=_ABSURD,
        source="weight",
        value=largest[row],
    )


def _head_of_unit_scale(step: SampledStep, classes: int) -> int | None:
    """The row of the last matrix with a unit for each class, if its variance is about 1."""
    rms = _at_start(step, "rms")
    low, high = _UNIT_RMS
    suspects = step.parts.is_matrix & (low < rms) & (rms < high) & (step.parts.sizes >= _FEWEST_INPUTS * classes)
    heads = step.parts.rows_with_units(classes)
    return heads[-1] if heads and suspects[heads[-1]] else None


def _equal_units(step: SampledStep) -> Detection | None:
    matrices = step.parts.is_matrix & (step.info.stepped | step.info.idle)
    # One matrix has no hidden units, and adapters at 0 leave a healthy model as it was.
    is_whole = (matrices == step.parts.is_matrix).all() and matrices.sum() > 1
    if step.weights_before is None or not is_whole or _at_start(step, "std")[matrices].any():
        return None
    means = _at_start(step, "mean")
    if not means[matrices].any() and step.by_tensor("grad", "rms")[matrices].all():
        return None  # No matrix feeds another, so each may well start at 0.
    row = int(matrices.argmax())
    path = step.tensors[row].path
    shown = np.flatnonzero(matrices)[: MOST_BARS // 2]
    spreads = {
        "it starts with": _at_start(step, "std")[shown],
        "would keep the scale of its inputs": step.parts.natural_rms[step.parts.of_tensor[shown]],
    }
    evidence = grouped_bars(
        "the standard deviation of the first matrices", (step.tensors[each].path for each in shown), spreads
    )
    return Detection(
        f"Every weight matrix starts as one constant, {means[row]:.3g} in {path}, so a layer's units all stay alike.",
        advice="Initialise the weights at random, as torch's modules do.",
        tensor=path,
        source="weight",
        value=0.0,
        reference=0.0,
        chart=Chart(evidence=evidence),
    )


def _growing_outputs(step: SampledStep) -> Detection | None:
    rms = finite(step.outputs("rms")) * step.parts.is_hidden
    limit = max(step.entry_rms, 1.0) * (_GROWTH_WITH_NORMS if step.parts.has_norms else _GROWTH)
    if rms.max() <= limit:
        return None
    part = step.in_order(rms > limit)[0]
    message = (
        f"The model starts with outputs that grow from layer to layer: an rms of {step.entry_rms:.3g} enters the "
        f"first, and {rms[part]:.3g} leaves {step.names[part]}."
    )
    return _in_output(step, part, rms[part], limit, message, f"{_SCALE_EACH_MATRIX}, and not with plain randn or rand.")


def _in_output(step: SampledStep, part: int, rms: float, limit: float, message: str, advice: str) -> Detection:
    return Detection(
        message,
        advice=advice,
        scope=step.names[part],
        tensor=step.parts.module(part),
        limit=limit,
        source="act",
        value=rms,
        reference=step.entry_rms,
    )
