"""The hidden layers' outputs, and the gradient of the loss with respect to them."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_layerstats.batches.padding import list_padding_masks
from lit_layerstats.sources.alignment import BatchMasks
from lit_layerstats.sources.base import Plan, Readings, Step
from lit_layerstats.sources.shards import is_partial, local_part
from lit_layerstats.sources.taps import TappingSource, is_recomputing, main_tensor
from lit_layerstats.summary import Groups, merge_groups, summarize
from lit_layerstats.summary.table import upload

FORWARD_ORDER = "forward order"


class _OutputSource(TappingSource):
    """Its table has a row for each of the layout's outputs, and a last one for what enters the first layer."""

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._summaries: list[tuple[int, Tensor]] = []
        self._masks: BatchMasks | None = None

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        return Readings({cls.name: plan.empty(len(plan.layout.outputs) + 1)})

    def start_batch(self, batch: object) -> None:
        plan, outputs = self.plan, self.plan.layout.outputs
        self._masks = BatchMasks(batch, plan.mask_key, plan.ranks, {output.stack for output in outputs})
        if plan.mask_key is None and len(names := list_padding_masks(batch)) > 1:
            used = "none is used" if self._masks.mask is None else "the plain attention_mask is used for every pass"
            self.step.notices.warn(
                "masks",
                f"the batch has several padding masks ({', '.join(names)}) and {used}, so activations may include "
                "padding: name the one that fits with mask_key",
            )
        if plan.mask_key is not None and self._masks.mask is None:
            self.step.notices.warn(
                "mask_key", f"a batch has no mask under mask_key={plan.mask_key!r}, so activations include its padding"
            )
        for row, output in enumerate(outputs):
            self.tap(self.training.view.inventory.modules[output.path], after=partial(self.on_output, row))

    def on_output(self, row: int, output: object) -> None:
        raise NotImplementedError

    def mask_for(self, row: int, tensor: Tensor) -> Tensor | None:
        assert self._masks is not None
        output = self.plan.layout.outputs[row]
        module = self.training.view.inventory.modules[output.path]
        return self._masks.for_output(local_part(tensor), output.stack, module)

    def add(self, row: int, tensor: Tensor, mask: Tensor | None, scale: Tensor | float | None = None) -> None:
        """Summarize at once: an in-place op may follow, and no tensor is kept alive."""
        if is_partial(tensor):
            self.step.notices.warn(
                f"partial {self.name}",
                f"`{self.name}` is left out where it is a Partial DTensor: summing it over ranks would send all of it",
            )
            return
        options: dict[str, Any] = {"histograms": self.plan.histograms, "device": self.plan.device}
        self._summaries.append((row, summarize([local_part(tensor)], masks=[mask], scale=scale, **options)))

    def end_batch(self) -> None:
        super().end_batch()
        masks, self._masks = self._masks, None
        summaries, self._summaries = self._summaries, []
        if masks is not None and masks.misfits:
            self.step.notices.warn(
                "mask shape",
                f"the batch's padding mask fits no output of the {masks.misfits[0]}_* layers, so they include padding. "
                "Put a mask of the outputs' [batch, length] into the batch, and name it with mask_key",
            )
        if summaries:
            table = self.readings.tables[self.name]
            members: dict[int, list[int]] = defaultdict(list)
            for position, (row, _) in enumerate(summaries, start=len(table)):
                members[row].append(position)
            groups = Groups([[row, *members[row]] for row in range(len(table))])
            self.readings.tables[self.name] = merge_groups(torch.cat([table, *(part for _, part in summaries)]), groups)


class Act(_OutputSource):
    name = "act"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._order: dict[int, None] = {}

    @classmethod
    def blank(cls, plan: Plan) -> Readings:
        return replace(super().blank(plan), marks={FORWARD_ORDER: plan.no_marks(len(plan.layout.outputs))})

    def start_batch(self, batch: object) -> None:
        super().start_batch(batch)
        if outputs := self.plan.layout.outputs:
            self.tap(self.training.view.inventory.modules[outputs[0].path], before=self._on_entry)

    def _on_entry(self, arguments: object) -> None:
        if not is_recomputing() and (tensor := main_tensor(arguments)) is not None and not is_partial(tensor):
            self.add(len(self.plan.layout.outputs), tensor, self.mask_for(0, tensor))

    def on_output(self, row: int, output: object) -> None:
        if not is_recomputing() and (tensor := main_tensor(output)) is not None:
            self._order.setdefault(row)
            self.add(row, tensor, self.mask_for(row, tensor))

    def end_step(self) -> None:
        """Rank 0's order stands for all, so that the checks say the same on every rank."""
        if self.plan.ranks.rank == 0:
            places = {row: place for place, row in enumerate(self._order, start=1)}
            order = [places.get(row, 0) for row in range(len(self.plan.layout.outputs))]
            self.readings.marks[FORWARD_ORDER] = upload(order, self.plan.device, torch.int32)


class ActGrad(_OutputSource):
    name = "act_grad"

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._hooks: list[RemovableHandle] = []
        self._scale: Tensor | float | None = None

    def on_output(self, row: int, output: object) -> None:
        # Of a checkpointed layer's two outputs, only one ever gets a gradient.
        if (tensor := main_tensor(output)) is not None and tensor.requires_grad:
            shape = None if tensor.is_nested else tensor.shape
            observer = partial(self._on_gradient, row, shape, self.mask_for(row, tensor))
            self._hooks.append(_hookable(tensor).register_hook(self.unobtrusive(observer)))

    def _on_gradient(self, row: int, shape: torch.Size | None, mask: Tensor | None, gradient: Tensor | None) -> None:
        # With no scale, this is some other derivative, such as a gradient penalty's.
        if self._scale is not None and gradient is not None:
            is_base = shape is not None and gradient.shape != shape
            self.add(row, gradient.reshape(shape) if is_base and shape else gradient, mask, self._scale)

    def before_backward(self, loss: Tensor) -> None:
        ranks = self.plan.ranks
        scale = self.training.loss_scale(self.plan.device)
        # Each rank differentiates its own loss, and the loss is their mean.
        self._scale = ranks.tensor_parallel_size / ranks.world_size / (1.0 if scale is None else scale)

    def after_backward(self) -> None:
        self._scale = None

    def end_batch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().end_batch()


def _hookable(tensor: Tensor) -> Tensor:
    """A hook on a view, such as a Linear's 3-D output, is lost if an in-place op follows. One on its base is not."""
    base = tensor._base
    is_plain = base is not None and type(tensor) is Tensor and not tensor.is_nested and base.grad_fn is not None
    if base is not None and is_plain and base.numel() == tensor.numel() and tensor.is_contiguous():
        is_reshape = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("View")
        return base if is_reshape and base.is_contiguous() else tensor
    return tensor
