"""Training under DeepSpeed, which keeps gradients, master weights and optimizer state away from the parameters.

Its own `safe_get_full_*` functions gather each tensor whole. This reads the parts that they would gather.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.sources.agreement import Ranks
from lit_layerstats.sources.deepspeed_buffers import Buffers, Piece, buffers_of
from lit_layerstats.sources.model_view import ModelView
from lit_layerstats.sources.training import Parts, Training

_PARAMETER_LISTS = ("bit16_groups", "fp16_groups", "bf16_groups")
_STEP_IN_THE_BACKGROUND = ("ZenFlow", "SuperOffload", "Reflow")


def out_of_reach(engine: Any) -> dict[str, str]:
    """The sources that can't be read under this engine's configuration, each with the reason."""
    wrapper, found = engine.optimizer, dict[str, str]()
    if "muon" in type(engine.basic_optimizer).__name__.lower() and engine.zero_optimization_stage() in (1, 2):
        why = "under ZeRO-1 and 2, DeepSpeed's Muon overwrites the gradients and keeps its state in a layout of its own"
        found |= dict.fromkeys(("grad", "optim"), why)
    why = "DeepSpeed keeps their tensors on NVMe, and to read them would mean swapping them in"
    if any(map(_is_on_nvme, engine.module.parameters())):
        found |= dict.fromkeys(("weight", "drift"), why)
    # Small sub-groups stay in memory, but a value for `model` must not come from those alone.
    is_swapped = getattr(wrapper, "_swappable_optimizer_subgroup", None)
    if is_swapped and any(map(is_swapped, range(len(wrapper.fp16_groups)))):
        found |= dict.fromkeys(("update", "optim", "drift"), why)
    for name in _STEP_IN_THE_BACKGROUND:
        if name in type(wrapper).__name__ or getattr(wrapper, name.lower(), None) is True:
            why = f"DeepSpeed's {name} changes their tensors in the background, while training goes on"
            found |= dict.fromkeys(("grad", "update", "optim", "drift"), why)
    return found


def _is_on_nvme(parameter: Tensor) -> bool:
    return getattr(getattr(parameter, "ds_tensor", None), "final_location", None) == "nvme"


class DeepSpeedTraining(Training):
    """It copies nothing: an offloaded tensor is given where it lies, on the host."""

    def __init__(self, view: ModelView, ranks: Ranks, device: torch.device, engine: Any) -> None:
        # With `torch_autocast` in float16, DeepSpeed leaves the scaling to a GradScaler.
        scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        super().__init__(view, ranks, device, scaler or getattr(engine, "torch_autocast_z0_gradscaler", None))
        self._engine = engine
        self._parameters: list[Any] = view.parameters

    @cached_property
    def _buffers(self) -> Buffers:
        return buffers_of(self._engine.optimizer)

    def _piece(self, row: int) -> Piece | None:
        """None for a parameter that ZeRO doesn't step, such as a frozen one."""
        return self._buffers.pieces.get(id(self._parameters[row]))

    def _unpadded(self, row: int, part: Tensor | None) -> Tensor | None:
        parameter = self._parameters[row]
        return self._counted(self._sharding.of_zero3(part, parameter)) if hasattr(parameter, "ds_tensor") else part

    def stepped_weights(self, rows: Sequence[int]) -> Parts:
        parts = list(super().stepped_weights(rows))
        for index, row in enumerate(rows):
            if piece := self._piece(row):
                parts[index] = self._unpadded(row, piece.of(self._buffers.masters[piece.buffer]))
            elif _is_on_nvme(self._parameters[row]):
                parts[index] = None
        return parts

    def gradients(self, rows: Sequence[int]) -> Parts:
        if not self._buffers.pieces:
            return super().gradients(rows)
        # ZeRO never reduces the gradient of a parameter that is in no optimizer, so that one has no value to report.
        parts = self._buffers.gradients()
        return [self._unpadded(row, parts.get(id(self._parameters[row]))) for row in rows]

    def have_gradients(self, rows: Sequence[int]) -> list[bool]:
        # ZeRO gives zeros to a parameter that got no gradient.
        return [has or bool(self._piece(row)) for row, has in zip(rows, super().have_gradients(rows), strict=True)]

    def states(self) -> dict[str, Parts]:
        if not self._buffers.pieces:
            return super().states()
        flats = list(map(self._buffers.states, range(len(self._buffers.masters))))
        found: dict[str, Parts] = defaultdict(lambda: [None] * len(self._parameters))
        for row in self.trainable():
            if piece := self._piece(row):
                for name, flat in flats[piece.buffer].items():
                    found[name][row] = self._unpadded(row, piece.of(flat))
        return found

    def groups(self, optimizer: Any) -> dict[int, dict[str, Any]]:
        """The optimizer's own groups hold flat masters; DeepSpeed's wrapper lists the parameters behind them."""
        wrapper = self._engine.optimizer
        lists = next((getattr(wrapper, name) for name in _PARAMETER_LISTS if hasattr(wrapper, name)), None)
        if lists is None:
            return super().groups(optimizer)
        group_ids = getattr(wrapper, "sub_group_to_group_id", range(len(lists)))
        by_id = {id(p): wrapper.param_groups[group_ids[i]] for i, members in enumerate(lists) for p in members}
        return {row: by_id[id(p)] for row, p in enumerate(self._parameters) if id(p) in by_id}

    def is_stepping(self) -> bool:
        """Lightning announces a step on every micro-batch."""
        return bool(self._engine.is_gradient_accumulation_boundary())

    @property
    def is_loss_scaled(self) -> bool:
        return super().is_loss_scaled or bool(self._engine.fp16_enabled())

    def loss_scale(self) -> Tensor | float | None:
        if not self._engine.fp16_enabled():
            return super().loss_scale()
        return float(getattr(self._engine.optimizer, "loss_scale", None) or self._engine.optimizer.cur_scale)

    def widths(self, rows: Sequence[int]) -> list[int]:
        masters, pairs = self._buffers.masters, zip(map(self._piece, rows), super().widths(rows), strict=True)
        return [masters[piece.buffer].itemsize if piece else own for piece, own in pairs]
