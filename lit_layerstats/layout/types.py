"""The values that say which tensor is which layer and component."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from lit_layerstats._pickle_migration import public
from lit_layerstats._scopes import MODULE
from lit_layerstats.layout.words import split_path

Detail = Literal["global", "layer", "tensor"]
DETAILS: tuple[Detail, ...] = ("global", "layer", "tensor")


def check_detail(detail: object) -> Detail:
    for known in DETAILS:
        if detail == known:
            return known
    raise ValueError(f"detail must be one of {', '.join(map(repr, DETAILS))}; got {detail!r}")


@public("lit_layerstats.layout")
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

    def is_shown_at(self, detail: Detail) -> bool:
        return DETAILS.index(self.detail) <= DETAILS.index(detail)


@public("lit_layerstats.layout")
@dataclass(frozen=True)
class TensorInfo:
    """One parameter. A tied one appears once."""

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
    doubts: tuple[str, ...] = ()
    """The first tensor carries the layout's, since a layout is stored as its tensors and outputs."""

    @cached_property
    def size(self) -> int:
        return 0 if self.shape is None else prod(self.shape)


@public("lit_layerstats.layout")
@dataclass(frozen=True)
class OutputInfo:
    """A module whose output is an activation: a hidden layer, a sublayer of one, or a module with its own scope."""

    path: str
    scope: str
    """`layer_3` for a layer, `layer_3/attention` for a sublayer, `module/z_encoder` for a module."""
    stack: str
    """For a module, the stack whose padding mask it shares, if there is any."""
    layer: int
    component: str | None = None
    """None for the layer itself, and "module" for a module."""
    is_named: bool = False
    """Whether the user asked for this module."""

    @property
    def is_module(self) -> bool:
        return self.scope.startswith(MODULE)


@public("lit_layerstats.layout")
@dataclass(frozen=True, repr=False)
class Layout:
    """Where every parameter of a model belongs. Everything is in model order, and the same on every rank."""

    tensors: tuple[TensorInfo, ...]
    scopes: tuple[Scope, ...]
    """Every parameter scope at every detail, none of them empty."""
    outputs: tuple[OutputInfo, ...]
    output_scopes: tuple[Scope, ...]
    """`global_global` (the layers' outputs), each layer, each sublayer, each module."""

    @cached_property
    def scopes_at(self) -> dict[Detail, tuple[Scope, ...]]:
        """The parameter scopes that each `detail=` shows."""
        return {detail: tuple(scope for scope in self.scopes if scope.is_shown_at(detail)) for detail in DETAILS}

    @cached_property
    def sizes(self) -> NDArray[np.float64]:
        """Each tensor's number of elements; NaN while a lazy module has not made it."""
        return np.array([np.nan if tensor.shape is None else tensor.size for tensor in self.tensors], np.float64)

    @cached_property
    def scope_names(self) -> frozenset[str]:
        return frozenset(scope.name for scope in self.scopes)

    @property
    def has_layers(self) -> bool:
        return any(tensor.layer is not None for tensor in self.tensors)

    @property
    def doubts(self) -> tuple[str, ...]:
        """What discovery is unsure of. The last line of each is the argument that settles it."""
        return self.tensors[0].doubts if self.tensors else ()

    def __str__(self) -> str:
        """A table with a row for each outer scope, and for each run of layers that are alike."""
        own = (scope for scope in self.scopes if scope.detail == "layer" and not scope.name.startswith(MODULE))
        members: dict[str, list[TensorInfo]] = {scope.name: [] for scope in own}
        for tensor in self.tensors:
            members.setdefault(tensor.parent, []).append(tensor)
        paths = {output.scope: output.path for output in self.outputs}

        def form(name: str) -> tuple[str, int, str]:
            counts = Counter(tensor.component for tensor in members[name] if tensor.component)
            parts = ", ".join(f"{component} {count}" for component, count in sorted(counts.items()))
            return members[name][0].stack or name, sum(t.size for t in members[name]), parts or str(len(members[name]))

        rows = []
        for (_, size, parts), group in groupby(members, form):
            first, *others = group
            modules = list(dict.fromkeys(split_path(tensor.path)[0] or tensor.path for tensor in members[first]))
            where = paths.get(first) or ", ".join(modules[:2]) + (", ..." if len(modules) > 2 else "")
            if others:
                rows.append((f"{first} to {others[-1]}", f"{where}, ...", f"{size:,} each", parts))
            else:
                rows.append((first, where, f"{size:,}", parts))
        table = tabulate(rows, ("scope", "modules", "parameters", "tensors"), disable_numparse=True)
        modules = [output.scope for output in self.outputs if output.is_module]
        shown = ", ".join(modules[:8]) + (f" and {len(modules) - 8} more" if len(modules) > 8 else "")
        lines = [table]
        if modules:
            lines.append(f"Modules with scopes of their own: {shown}")
        lines += (f"Unsure: {text}" for text in self.doubts)
        return "\n".join(lines)

    __repr__ = __str__
