"""Takes a loss apart into what it sums, and finds the weight that each element has in it.

Between a loss function and the number that is differentiated lie sums, means, factors, masks and changes of shape. The
walk goes down the autograd graph through these, and stops at anything else. It changes nothing, waits for no device,
and unpacks no tensor that a hook holds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.capture.autograd import (
    is_second_derivative,
    operation,
    output_device,
    output_shape,
    plain_saved_tensor,
    saved_indices,
    saved_value,
)
from lit_layerstats.summary.table import move

# These keep every element, in its order.
RESHAPES = {"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
PERMUTATIONS = {"Permute", "T", "Transpose"}
SELECTIONS = {"Index", "MaskedSelect", "Select", "Slice"}
_REDUCTIONS = {"Sum", "Mean", "Nansum"}
_MASKS = {"MaskedFill", "Where"}
_LINEAR = RESHAPES | PERMUTATIONS | SELECTIONS | _REDUCTIONS | _MASKS
_LINEAR |= {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Stack", "Cat", "Expand"}
# Weights with more elements than this aren't worked out.
_MOST_WEIGHTS = 1 << 22
# Weights that are at least this fraction of the largest are the same but for rounding.
_ALIKE = 0.98


@dataclass(frozen=True)
class Weight:
    """The derivative of the loss by each element of a tensor: `factor`, times `each` if there is one."""

    factor: Tensor | float = 1.0
    """What all elements share. It includes the divisors of means, and a GradScaler's scale in a plain loop."""
    each: Tensor | None = None
    """Masks and weights, which broadcast to the tensor's shape. A policy gradient's have any sign."""

    def times(self, other: Tensor | float) -> "Weight":
        if isinstance(other, Tensor) and other.numel() != 1:
            return replace(self, each=other.float() if self.each is None else self.each * other.float())
        if isinstance(other, Tensor):
            other = float(other) if other.is_cpu else other.float().reshape(())
        if isinstance(other, Tensor) and isinstance(self.factor, Tensor):
            other = move(other, self.factor.device)
        return replace(self, factor=self.factor * other)

    def is_plain_mean(self, device: torch.device) -> Tensor:
        """Whether the elements that count all have one positive weight, as under a mask. The answer is on `device`."""
        each = torch.ones((), device=device) if self.each is None else move(self.each, device)
        weights = each * (move(self.factor, device) if isinstance(self.factor, Tensor) else self.factor)
        largest = weights.amax()
        return (largest > 0) & ((weights == 0) | (weights > _ALIKE * largest)).all()


class Summand:
    """A tensor whose elements go into the loss, each with some weight."""

    def __init__(self, node: Any, number: int, parent: "Summand | None" = None, argument: int = 0) -> None:
        self.node = node
        """That of the operation which made it."""
        self.number = number
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        self.operation = "" if is_custom or is_second_derivative(node) else operation(node)
        """Empty for a node that may only share its name with one of torch's operations."""
        self.shape = output_shape(node, number)
        self.parent = parent
        """The summand that it went into, as the argument with the index `argument`."""
        self.argument = argument
        self._weight: Weight | None = None if parent else Weight()
        self._is_weighed = parent is None

    def inputs(self) -> list["Summand"]:
        """The summands that it is made of; none if it is no sum, product or rearrangement."""
        edges = self.node.next_functions
        is_root = self.operation == "Sqrt" or (self.operation == "Pow" and saved_value(self.node, "exponent") == 0.5)
        if self.operation == "Div":
            edges = edges[:1]
        elif self.operation not in _LINEAR and not (is_root and self.shape == ()):
            return []
        inputs = [Summand(node, number, self, place) for place, (node, number) in enumerate(edges) if node is not None]
        return [each for each in inputs if each.shape is not None]

    def route(self) -> Iterator["Summand"]:
        """Itself, and each summand between it and the loss."""
        summand: Summand | None = self
        while summand is not None:
            yield summand
            summand = summand.parent

    @property
    def weight(self) -> Weight | None:
        """None where the graph doesn't show it. It can be asked for only before the backward pass."""
        waiting = []
        for summand in self.route():
            if summand._is_weighed:
                break
            waiting.append(summand)
        for summand in reversed(waiting):
            parent = summand.parent
            if parent is not None and parent._weight is not None:
                summand._weight = _weight_of_input(parent, parent._weight, summand)
            summand._is_weighed = True
        return self._weight

    @property
    def factor(self) -> float | None:
        """What its mean or sum is multiplied by on its way into the loss; None unless the host knows that."""
        for summand in self.route():
            weight = summand.weight if summand.shape == () else None
            if weight is not None:
                return None if isinstance(weight.factor, Tensor) else weight.factor
        return None


def _weight_of_input(output: Summand, weight: Weight, given: Summand) -> Weight | None:
    """One step of the backward pass, which keeps what is the same for all elements as one number."""
    name = output.operation
    node = output.node
    shape = given.shape or ()
    whole = output.shape or ()
    if name in _REDUCTIONS:
        return _before_reduction(output, weight, shape)
    if name in RESHAPES | PERMUTATIONS | {"Stack", "Cat"} and weight.each is None:
        return weight
    if name in RESHAPES | PERMUTATIONS | SELECTIONS | {"Stack", "Cat"}:
        each = _before_rearrangement(output, weight.each, given)
        return None if each is None else replace(weight, each=each)
    slope = _slope(node, name, given.argument)
    if slope is None or (isinstance(slope, Tensor) and slope.numel() > _MOST_WEIGHTS):
        return None
    if isinstance(slope, Tensor) and weight.each is not None:
        if math.prod(torch.broadcast_shapes(slope.shape, weight.each.shape)) > _MOST_WEIGHTS:
            return None
        slope = move(slope, weight.each.device) if slope.dim() else slope
    weight = weight.times(slope)
    if math.prod(shape) == math.prod(whole) and (weight.each is None or weight.each.dim() <= len(shape)):
        return weight
    if weight.each is None:
        return weight.times(math.prod(whole) / max(1, math.prod(shape)))
    summed = weight.each.expand(whole).sum_to_size(shape)
    return Weight(weight.factor).times(summed)


def _slope(node: Any, name: str, argument: int) -> Tensor | float | None:
    """The derivative of an operation that works element by element."""
    if name in ("Add", "Sub"):
        alpha = float(saved_value(node, "alpha") or 1) if argument else 1.0
        return -alpha if name == "Sub" and argument else alpha
    if name in ("Neg", "Rsub", "Expand"):
        return 1.0 if name == "Expand" or argument else -1.0
    if name in _MASKS:
        mask = _small(plain_saved_tensor(node, "condition" if name == "Where" else "mask"))
        is_kept = (name == "Where") != bool(argument)
        return mask if mask is None or is_kept else mask.logical_not()
    if name in ("Sqrt", "Pow"):
        value = plain_saved_tensor(node, "result" if name == "Sqrt" else "self")
        return None if value is None else 0.5 / (value if name == "Sqrt" else value.sqrt())
    other = other_operand(node, argument)
    if name == "Mul" or other is None:
        return other
    if isinstance(other, Tensor):
        return None if _small(other) is None else other.float().reciprocal()
    return 1 / other if other else math.inf


def other_operand(node: Any, argument: int) -> Tensor | float | None:
    """What a product or quotient has combined one of its arguments with."""
    if len(node.next_functions) == 1:
        number = saved_value(node, "other")
        return float(number) if isinstance(number, int | float) else None
    return plain_saved_tensor(node, "self" if argument else "other")


def _small(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is not None and tensor.numel() <= _MOST_WEIGHTS else None


def _before_reduction(output: Summand, weight: Weight, shape: tuple[int, ...]) -> Weight:
    whole = output.shape or ()
    if output.operation == "Mean":
        weight = weight.times(math.prod(whole) / max(1, math.prod(shape)))
    if weight.each is None or len(whole) == len(shape):
        return weight
    each = weight.each[(None,) * (len(whole) - weight.each.dim())]
    for dim in sorted(dim % len(shape) for dim in saved_value(output.node, "dim") or ()):
        each = each.unsqueeze(dim)
    return replace(weight, each=each)


def _before_rearrangement(output: Summand, each: Tensor | None, given: Summand) -> Tensor | None:
    shape = given.shape or ()
    whole = output.shape or ()
    if max(math.prod(shape), math.prod(whole)) > _MOST_WEIGHTS:
        return None
    if output.operation in RESHAPES and each is not None:
        return each.expand(whole).reshape(shape)
    if output.operation in ("Index", "MaskedSelect"):
        return _before_indexing(output, each, shape)
    if each is None:
        each = torch.ones((), dtype=torch.float32, device=output_device(output.node))
    # These nodes have saved only sizes, and calling one runs none of its hooks.
    results = output.node(each.expand(whole))
    before: Tensor = results[given.argument] if isinstance(results, tuple) else results
    return before.float()


def _before_indexing(output: Summand, each: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Torch's own way back through a boolean index waits for the device."""
    is_index = output.operation == "Index"
    indices = saved_indices(output.node) if is_index else (plain_saved_tensor(output.node, "mask"),)
    if indices is None or len(indices) != 1 or indices[0] is None:
        return None
    index = indices[0]
    whole = output.shape or ()
    if index.dtype is torch.bool:
        index = move(index, output_device(output.node))
        mask = index.reshape(*index.shape, *[1] * (len(shape) - index.dim())) if is_index else index
        if each is None or not each.numel():
            return mask.float()
        places = (mask.expand(shape).flatten().cumsum(0) - 1).clamp(min=0)
        return each.expand(whole).flatten()[places].view(shape) * mask
    if each is not None or index.dim() != 1:
        return None
    index = move(index, output_device(output.node)).long().remainder(max(1, shape[0]))
    bounds = torch.arange(shape[0] + 1, device=index.device)
    return torch.searchsorted(index.sort().values, bounds).diff().float().view(-1, *[1] * (len(shape) - 1))
