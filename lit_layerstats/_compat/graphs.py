"""Reads an autograd graph without running or changing it."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from lit_layerstats._compat.features import Feature, ones


def nodes_from(root: Any) -> Iterator[Any]:
    """`root` and each node before it, the nearest first. A leaf that has several uses may come more than once."""
    waiting = deque([root] if root is not None else [])
    seen = {root}
    while waiting:
        yield (node := waiting.popleft())
        if not (edges := node.next_functions):
            seen.remove(node)  # Half of all nodes may be leaves, and holding them brings on full garbage collections.
        for earlier, _ in edges:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def operation(node: Any) -> str:
    """Such as `Softmax`, for a node named `SoftmaxBackward0`."""
    return type(node).__name__.partition("Backward")[0]


def is_second_derivative(node: Any) -> bool:
    return type(node).__name__.count("Backward") > 1


def saved_tensor(node: Any, name: str) -> Tensor | None:
    """None where a hook holds it, since asking checkpointing's hook would run the forward pass again."""
    SAVED_VALUES.require()
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", "unknown") is not None:
        return None
    tensor: Tensor = getattr(node, f"_saved_{name}")
    return tensor


def saved_integer(node: Any, name: str) -> int:
    """A negative one is given out as unsigned."""
    SAVED_VALUES.require()
    value: int = getattr(node, f"_saved_{name}")
    return value - (1 << 64) if value >= 1 << 63 else value


def _test_saved_values() -> bool:
    target = torch.zeros(1, dtype=torch.int64, device="cpu")
    node = nll_loss(ones(1, 2, requires_grad=True), target, ignore_index=-7).grad_fn
    saved = saved_tensor(node, "target")  # Older versions of torch don't say whether a hook holds it.
    is_target = saved is None or saved.data_ptr() == target.data_ptr()
    return is_target and operation(node) == "NllLoss" and saved_integer(node, "ignore_index") == -7


SAVED_VALUES = Feature(
    changed="what the nodes of its autograd graph keep",
    lost="the checks can't see how a cross-entropy loss was computed",
    self_test=_test_saved_values,
)
