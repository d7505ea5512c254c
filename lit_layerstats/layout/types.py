"""The values that say which tensor is which layer and component."""

from dataclasses import dataclass
from typing import Literal

Detail = Literal["global", "layer", "tensor"]
DETAILS: tuple[Detail, ...] = ("global", "layer", "tensor")


@dataclass(frozen=True)
class Scope:
    """A named pool of parameters or of module outputs: the first part of a key."""

    name: str
    detail: Detail
    """The coarsest `detail=` that shows it."""
    members: tuple[int, ...]
    """Indices into `Layout.tensors`, or into `Layout.outputs` for an output scope."""
    stack: str | None = None
    layer: int | None = None
    component: str | None = None


@dataclass(frozen=True)
class TensorInfo:
    """One parameter. A tied parameter appears once, under its first path."""

    path: str
    shape: tuple[int, ...] | None
    """Of the whole tensor, however it is sharded. None while a lazy module has not made it."""
    scope: str
    """Its own scope: `layer_3/attention/self_attn.q_proj`."""
    parent: str
    """The layer or outer scope that it stands in: `layer_3`, `embedding`."""
    stack: str | None = None
    layer: int | None = None
    component: str | None = None
    is_bias: bool = False
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutputInfo:
    """A module whose output is an activation: a hidden layer, or a sublayer of one."""

    path: str
    scope: str
    """`layer_3` for a layer, `layer_3/attention` for a sublayer."""
    stack: str
    layer: int
    component: str | None = None
    """None for the layer itself."""


@dataclass(frozen=True)
class Layout:
    """Where every parameter of a model belongs. Everything is in model order, and the same on every rank."""

    tensors: tuple[TensorInfo, ...]
    scopes: tuple[Scope, ...]
    """Every parameter scope at every detail, none of them empty."""
    outputs: tuple[OutputInfo, ...]
    output_scopes: tuple[Scope, ...]
    """`global_global` (the layers' outputs), each layer, each sublayer."""
