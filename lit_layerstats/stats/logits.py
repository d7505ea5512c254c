"""The model's logits, and the log of the sum of their exponentials."""

from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.layout import Layout, Scope, weight_owner, words
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Pools, Reading, Source
from lit_layerstats.stats.passes import Pass, main_tensor
from lit_layerstats.stats.snapshot import Snapshot, SourceStats
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import whole_rows, without_autocast, working_type
from lit_layerstats.tensors.shards import cut_of, is_partial, local_part


class _Way(IntEnum):
    """Where logits are found, the surest first."""

    NAMED = 0
    """Under that name, in what the model returns."""
    HEAD = 1
    """In the head's output."""
    WIDE = 2
    """In a returned tensor that is as wide as the vocabulary, for a model that multiplies by its embedding itself."""


class Logits(Source):
    """Reads the logits in each way that finds them, and keeps the surest reading when the step ends."""

    name = "logits"
    statistics = ("log_z",)
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._table = self.declare(Merge.SUMMARIES, 1, scopes=(Scope("head", "global", (0,)),), has_histograms=True)
        self._log_z = self.declare(Merge.SUM, 2)
        """The count of positions, and the sum of their `log_z`."""
        self._head = _head_of(plan.layout, view)
        self._best_way = _Way.WIDE
        """The surest that has worked so far."""
        self._stack = next((o.stack for o in reversed(plan.layout.outputs) if o.component is None), "")
        self._vocabularies = {(t.shape or (0,))[0] for t in plan.layout.tensors if _is_embedding(t.path, view)}

    def clear(self) -> None:
        self._pools: dict[_Way, Pools] = {}
        self._sums = [Accumulator(Merge.SUM, [2], self.plan.device) for _ in _Way]
        self._has_read = False

    def start_batch(self) -> None:
        view = self.step.training.view
        taps = self.step.taps
        head = view.inventory.modules.get(self._head) if self._head else None
        if head is not None and self._best_way is not _Way.NAMED:
            taps.tap(self, head, None, partial(self._on_head, head))
        outer = {id(module) for module in view.outer_modules}
        for path, module in view.inventory.bare_modules.items():
            if id(module) in outer:
                # The outermost wrapper is tapped, since a compiled model's own call can't be seen.
                called = view.inventory.modules[path] if path else module
                taps.tap(self, called, self._on_entry, partial(self._on_return, module))

    def _on_head(self, module: nn.Module, output: object, forward: Pass) -> None:
        self._read(_Way.HEAD, module, main_tensor(output), forward)

    def _on_entry(self, arguments: Any, forward: Pass) -> None:
        self._has_read = False

    def _on_return(self, module: nn.Module, output: Any, forward: Pass) -> None:
        """Of the wrappers that hand the same logits on, the innermost counts."""
        if self._has_read:
            return
        named = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
        tensor = main_tensor(named if isinstance(named, Tensor) else output)
        if tensor is None or tensor.is_nested:
            return
        if isinstance(named, Tensor):
            self._has_read = True
            self._read(_Way.NAMED, module, tensor, forward)
        elif self._head is None and self._is_vocabulary(tensor.shape[-1]):
            self._has_read = True
            self._read(_Way.WIDE, module, tensor, forward)

    def _is_vocabulary(self, width: int) -> bool:
        """Whether it is the size of a vocabulary, and not that of the hidden states which an inner module returns."""
        if width not in self._vocabularies:
            return False
        return not any(t.parent == "embedding" and t.shape and t.shape[-1] == width for t in self.plan.layout.tensors)

    def _head_module(self) -> nn.Module | None:
        inventory = self.step.training.view.inventory
        return inventory.bare_modules.get(self._head or "")

    def _read(self, way: _Way, module: nn.Module, tensor: Tensor | None, forward: Pass) -> None:
        if tensor is None or tensor.is_nested or is_partial(tensor) or not self._sums[way].wants(0, forward):
            return
        if forward.has_gradients:
            self._best_way = min(self._best_way, way)
        masks = self.step.taps.masks(forward)
        logits = local_part(tensor)
        mask = None if masks is None else masks.for_output(logits, self._stack, module)
        if way not in self._pools:
            self._pools[way] = Pools(1, histograms=self.step.histograms, device=self.plan.device)
        self._pools[way].add(0, forward, logits, mask)
        if self._is_split(tensor):
            self.plan.warn_once("log_z", "`log_z` is left out, since each rank has only a part of the vocabulary")
            self._sums[way].add(0, forward, logits.new_zeros(2))
        elif logits.numel():
            # The classes of a convolutional head are its channels.
            if logits.dim() > 2 and logits.shape[1] == getattr(self._head_module(), "out_channels", None):
                logits = logits.movedim(1, -1)
                mask = None if mask is None else mask.movedim(1, -1)
            self._sums[way].add(0, forward, _log_z_sums(logits, mask))

    def _is_split(self, tensor: Tensor) -> bool:
        """Whether this rank has only a part of the vocabulary. A plain tensor shows that only by being too narrow."""
        if cut_of(tensor, tensor.dim() - 1) is not None:
            return True
        if self.plan.ranks.tensor_parallel_size == 1:
            return False
        widths = {size for t in self.plan.layout.tensors if t.parent in ("head", "embedding") for size in t.shape or ()}
        return tensor.shape[-1] < getattr(self._head_module(), "out_features", 0) or tensor.shape[-1] not in widths

    def end_step(self) -> None:
        if self._pools:
            way = min(self._pools, key=lambda way: (self._pools[way].outcome, way))
            self._table.value = self._pools[way].table()
            self._log_z.value = self._sums[way].result()

    def interpret(self, merged: Merged) -> Reading:
        if (stats := merged.get(self._table)) is None:
            return Reading()
        count, total = merged[self._log_z]
        values = {**stats.values, "log_z": np.array([total / count if count else np.nan])}
        return Reading({self.name: SourceStats(stats.scopes, values, stats.histograms, tuple(values))})

    def explain(self, snapshot: Snapshot) -> None:
        if self.name not in snapshot.sources:
            self.plan.warn_once(
                "no logits",
                "`logits` saw no output of a head, and none called `logits`. The model may have no head, fuse it with "
                "the loss, or run it in compiled code, for which eager_sampling=True helps. You can pass any tensor "
                "to record()",
            )


def _log_z_sums(logits: Tensor, mask: Tensor | None) -> Tensor:
    """How many real positions have a finite logsumexp, and its sum over them."""
    sums = []
    with without_autocast(logits.device):
        for part, real in whole_rows(logits, mask):
            log_z = part.to(working_type(part)).logsumexp(-1)
            is_counted = log_z.isfinite() if real is None else log_z.isfinite() & real[..., 0]
            sums += [is_counted.sum(dtype=log_z.dtype), torch.where(is_counted, log_z, 0).sum()]
    return torch.stack(sums).view(-1, 2).sum(0)


def _is_embedding(path: str, view: ModelView) -> bool:
    return isinstance(view.inventory.bare_modules.get(weight_owner(path)), nn.Embedding)


def _head_of(layout: Layout, view: ModelView) -> str | None:
    """The path of the module that makes the logits, if there is one."""
    weight = _head_weight(layout, view)
    if weight is None:
        return None
    return words.split_path(weight)[0].removesuffix(f".{words.BASE_LAYER}")


def _head_weight(layout: Layout, view: ModelView) -> str | None:
    """The path of the matrix that is tied to the embedding, or else of the head's last one with several outputs."""
    matrices = [t for t in layout.tensors if len(t.shape or ()) > 1 and not words.says(t.path, words.ADAPTER)]
    layers = [output.path for output in layout.outputs if output.component is None]
    shared = [path for t in matrices if t.parent == "embedding" and t.aliases for path in (t.path, *t.aliases)]
    for path in reversed(shared):
        if not _is_embedding(path, view) and not any(is_within(path, layer) for layer in layers):
            return path
    in_head = [t for t in matrices if t.parent == "head"]
    if not in_head:
        return None
    last = in_head[-1].path
    wide = [t.path for t in in_head if t.shape and min(t.shape) > 1]
    # A last matrix of one output is the head if it follows the others, and not if it is a second head beside them.
    if not wide or _outermost_owner(last, layers) == _outermost_owner(wide[-1], layers):
        return last
    return wide[-1]


def _outermost_owner(path: str, layers: list[str]) -> str:
    """The outermost module around a tensor that holds no hidden layer."""
    parts = path.split(".")
    stems = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return next(stem for stem in stems if not any(is_within(layer, stem) for layer in layers))
