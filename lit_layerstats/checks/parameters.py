"""Parameters that training doesn't look after: those in no optimizer, those that the model doesn't own, and those that
decay melts away.
"""

import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lit_layerstats.capture.autograd import is_second_derivative, nodes_from, operation, version
from lit_layerstats.checks.base import IN_THE_LOSS, BuiltInCheck, Detection
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.tensors.containers import walk
from lit_layerstats.tensors.model_view import ModelView

_MODULES_OWN = frozenset(vars(nn.Module()))
# How far a module's plain attributes are searched.
_DEEPEST = 3
_LONGEST = 256
# The operations of torch's modules that take a weight.
_WITH_WEIGHTS = frozenset({"T", "Convolution", "Embedding", "NativeLayerNorm", "NativeBatchNorm", "NativeGroupNorm"})
# Without a loss to go by, weights must have shrunk to this fraction of the threshold.
_UNAIDED = 0.2
UNFREEZE = (
    "Call requires_grad_(True) on the parameters that should train, and build the optimizer from those, after the last "
    "change to the model."
)


class NotInOptimizer(BuiltInCheck):
    """A tensor that gets a gradient, is in no optimizer and doesn't move was left out. The threshold is the number of
    such elements that may exist.
    """

    cooldown = 10

    def examine(self, step: SampledStep) -> Detection | None:
        info = step.info
        if not info.unowned.any():
            return None
        # One that moves all the same is updated by hand, or through a master copy.
        left_out = info.unowned & info.has_gradient & (step.by_tensor("update", "norm_l2") == 0)
        if "update" not in step.sources and left_out.sum() > info.stepped.sum() <= 1:
            return None  # The loop's optimizer is a dummy, and nothing shows whether the weights move without it.
        count = float(step.parts.sizes[left_out].sum())
        if count <= self.threshold:
            return None
        parts = step.in_order(step.parts.total(left_out) > 0)
        example = step.parts.path(parts[0], left_out)
        message = (
            f"{count:,.0f} parameters in {step.parts.listing(parts)} get a gradient at step {step.step} but are in no "
            f"optimizer, so they never train; {example} is one."
        )
        advice = "Pass them to the optimizer, or freeze them with requires_grad_(False) to save their gradient's cost."
        if step.optimizer.holds_only_frozen:
            message = f"The optimizer holds only frozen parameters, so nothing trains. {message}"
            advice = UNFREEZE
        return Detection(
            message,
            advice=advice,
            scope=step.names[parts[0]],
            tensor=example,
            limit=self.threshold,
            source="grad",
            value=count,
        )

    def chart(self, found: Detection) -> Chart:
        gradient = Chart(source="grad", statistic="rms")
        return Chart(source="update", statistic="ratio", bad="low", absent="no update", otherwise=gradient)


@dataclass(frozen=True)
class Unregistered:
    """The tensors that get a gradient, and that neither the model nor an optimizer owns."""

    path: str
    """Of one of them. Empty for parameters that the forward pass made and dropped."""
    size: int


class _Leaf(NamedTuple):
    reference: weakref.ref[Tensor]
    version: int
    size: int
    is_weight: bool


class ForeignLeaves(Source):
    """Collects the leaves of the loss's graph that the model doesn't own, from one diagnostic step to the next.

    A leaf is unregistered if no optimizer has changed it since then, and the model holds it in a plain attribute. One
    that something else holds may be another network's. A weight that is gone by then was made by the forward pass.
    """

    name = "unregistered parameters"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        # The number of elements, and the place of a path in `_paths`.
        self._found = self.declare(Merge.MAX, 2)
        self._paths = [""]
        self._earlier: list[_Leaf] = []

    def clear(self) -> None:
        self._leaves: list[_Leaf] | None = None

    def before_backward(self, loss: Tensor | None) -> None:
        view = self.step.training.view
        # Sharding computes with other tensors than the parameters.
        if loss is None or self._leaves is not None or not view.is_plain:
            return
        owned = set(map(id, view.inventory.parameters.values())) | self._in_optimizers()
        nodes = []
        unowned = {}
        for node in nodes_from(loss.grad_fn):
            leaf = getattr(node, "variable", None)
            if leaf is None:
                nodes.append(node)
            elif id(leaf) not in owned:
                unowned[id(leaf)] = leaf
        # A loss of derivatives, as in physics, needs inputs that require gradients.
        kind = nn.Parameter if any(map(is_second_derivative, nodes)) else Tensor
        foreign = [leaf for leaf in unowned.values() if isinstance(leaf, kind)]
        weighted = (node for node in nodes if foreign and operation(node) in _WITH_WEIGHTS)
        weights = {id(getattr(each, "variable", None)) for node in weighted for each in _arguments(node)}
        for node in nodes:
            if foreign and operation(node) == "CompiledFunction":
                weights.update(_layers_among([getattr(each, "variable", None) for each in _arguments(node)], unowned))
        self._leaves = [
            _Leaf(weakref.ref(t), version(t), t.numel(), is_weight=isinstance(t, nn.Parameter) and id(t) in weights)
            for t in foreign
        ]

    def _in_optimizers(self) -> set[int]:
        groups = (group for optimizer in self.step.training.optimizers for group in optimizer.param_groups)
        return {id(parameter) for group in groups for parameter in group["params"]}

    def end_step(self) -> None:
        if self._leaves is None:
            return
        earlier = self._earlier
        self._earlier = self._leaves
        unchanged = {}
        dropped = 0
        for leaf in earlier:
            tensor = leaf.reference()
            if tensor is None:
                dropped += leaf.size if leaf.is_weight else 0
            elif version(tensor) == leaf.version:
                unchanged[id(tensor)] = leaf.size
        held = {}
        if unchanged:
            suspects = unchanged.keys() - self._in_optimizers()
            held = {id(tensor): path for path, tensor in _held(self.step.training.view) if id(tensor) in suspects}
        path = next(iter(held.values()), "")
        if path not in self._paths:
            self._paths.append(path)
        size = sum(unchanged[key] for key in held) or dropped
        self._found.value = np.array([size, self._paths.index(path)], np.float64)

    def result(self, merged: Merged) -> Unregistered | None:
        size, place = merged[self._found]
        if size < 0:
            return None
        return Unregistered(path=self._paths[min(int(place), len(self._paths) - 1)], size=int(size))


class UnregisteredParameters(BuiltInCheck):
    """A leaf of the loss's graph that is in neither `model.parameters()` nor an optimizer keeps its first values for
    ever. The threshold is the number of such elements that may exist.
    """

    collectors = (ForeignLeaves,)
    patience = 3

    def examine(self, step: SampledStep) -> Detection | None:
        found = step.read(ForeignLeaves)
        if found.size <= self.threshold:
            return None
        seen = f"The loss depends on {found.size:,} parameters that the model doesn't own at step {step.step}"
        if found.path:
            message = f"{seen}; {found.path} is one. They are not trained, saved or moved with it."
            advice = (
                "Hold modules in an nn.ModuleList or nn.ModuleDict, and assign each tensor as an nn.Parameter, with no "
                ".to()."
            )
        else:
            message = f"{seen}. Each forward pass makes them anew, so they stay random."
            advice = "Make every module in __init__, and only call it in forward."
        return Detection(
            message, advice, tensor=found.path or None, limit=self.threshold, source="grad", value=found.size
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(is_structural=True)


class WeightsShrinking(BuiltInCheck):
    """Weights before a norm may shrink a long way at no cost, and decay is meant to remove those that are unused. So
    most layers must be under the threshold times their first rms, with a loss that hasn't fallen to half or is rising.
    """

    threshold = 0.3
    causes = IN_THE_LOSS

    @dataclass
    class State:
        first_rms: dict[str, float] = field(default_factory=dict)

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return "weight" in step.sources

    def has_seen_enough(self, step: SampledStep) -> bool:
        return step.age > 0

    def examine(self, step: SampledStep) -> Detection | None:
        parts = step.parts
        progress = step.progress
        is_finite = step.by_tensor("weight", "nonfinite_frac") == 0
        trained = parts.is_matrix & (step.info.stepped | step.info.idle) & is_finite
        rms = np.sqrt(parts.mean(step.by_tensor("weight", "rms") ** 2, trained))
        pairs = zip(step.names, rms.tolist(), strict=True)
        firsts = np.array([self.state.first_rms.setdefault(name, value) if value else 0.0 for name, value in pairs])
        left = np.where((firsts > 0) & (parts.total(trained) > 0), rms / firsts, np.nan)
        limit = self.threshold if progress.is_known else self.threshold * _UNAIDED
        if (left < limit).sum() <= (left >= limit).sum() or (progress.has_learnt and progress.is_learning):
            return None
        part = int(np.nanargmin(left))
        name = step.names[part]
        message = (
            f"The weights are melting away: at step {step.step} the matrices of {name} have {left[part]:.1%} of their "
            f"first rms, and {parts.listing(step.in_order(left < limit))} are all under {limit:.0%}."
        )
        rows = trained & (parts.of_tensor == part)
        if decay := step.optimizer.weight_decay[rows].max():
            lr = np.fmax.reduce(step.optimizer.lr[rows])
            message += f" The weight decay is {decay:.3g}, at a learning rate of {lr:.3g}."
        return Detection(
            message,
            advice="Lower the weight decay, or any penalty on the weights in the loss. Adam's weight_decay is far "
            "stronger than AdamW's of the same value.",
            scope=name,
            tensor=parts.path(part, rows),
            limit=firsts[part] * limit,
            source="weight",
            value=step.statistic("weight", "rms", name),
            reference=firsts[part],
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(
            source="weight", statistic="rms", limit=found.limit, bad="low", is_limit_shared=False, shows="matrices"
        )


def _arguments(node: Any) -> Iterator[Any]:
    for earlier, _ in node.next_functions:
        yield earlier.next_functions[0][0] if operation(earlier) == "ToCopy" else earlier  # Autocast makes a copy.


def _layers_among(leaves: list[Any], unowned: Collection[int]) -> Iterator[int]:
    """Compiled code doesn't show what it does with its inputs. But a matrix with a bias that fits it is a layer's."""
    foreign = [leaf for leaf in leaves if id(leaf) in unowned and isinstance(leaf, nn.Parameter)]
    widths = {len(leaf) for leaf in foreign if leaf.dim() == 1}
    return (id(leaf) for leaf in foreign if leaf.dim() > 1 and len(leaf) in widths)


def _held(view: ModelView) -> Iterator[tuple[str, Tensor]]:
    """The tensors in the modules' plain attributes, each with the expression that gives it."""
    for path, module in view.inventory.bare_modules.items():
        for name, value in vars(module).items():
            if name in _MODULES_OWN:
                continue
            attribute = f"{path}.{name}" if path else name
            for keys, item in walk(value, depth=_DEEPEST, fields=_items_of):
                yield from _tensors_of(item, attribute + "".join(f"[{key!r}]" for key in keys))


def _items_of(value: object) -> Mapping[Any, Any]:
    if not isinstance(value, dict | list | tuple) or len(value) > _LONGEST:
        return {}
    return value if isinstance(value, dict) else dict(enumerate(value))


def _tensors_of(item: object, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, nn.Module):
        if item.training:  # One that is kept aside in eval mode, as for a perceptual loss, isn't meant to train.
            yield from ((f"{path}.{name}", parameter) for name, parameter in item.named_parameters())
    elif isinstance(item, Tensor):
        yield path, item
        # `nn.Parameter(x).to(device)` leaves a copy in the attribute, and the parameter behind it.
        behind = (getattr(node, "variable", None) for node in islice(nodes_from(item.grad_fn), 3))
        yield from ((path, tensor) for tensor in behind if isinstance(tensor, nn.Parameter))
