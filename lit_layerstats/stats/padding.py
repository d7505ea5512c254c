"""The padding masks that the model's own modules are given, wherever those were made."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.stats.base import Merge, Merged, Plan, Reading, Request, Source
from lit_layerstats.stats.passes import Pass, argument_names, main_tensor
from lit_layerstats.summary.deferred import defer_move
from lit_layerstats.tensors.masks import ABSENT_ACTIVATIONS, MaskReader
from lit_layerstats.tensors.model_view import ModelView

_MASKED_SOURCES = {"act", "act_grad", "attn", "logits", "routing"}
# The argument that describes each module's own output.
_TORCHS_MASKS = {
    nn.TransformerEncoderLayer: "src_key_padding_mask",
    nn.TransformerDecoderLayer: "tgt_key_padding_mask",
    nn.MultiheadAttention: "key_padding_mask",
}


class Padding(Source):
    """Shows the batch's masks each call of a module whose arguments may describe padding. It logs nothing itself.

    It must tap after all other sources, so that it sees a call's arguments before they do.
    """

    name = "padding"
    is_public = False
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        self._reader = MaskReader(tensor.shape or () for tensor in plan.layout.tensors)
        super().__init__(plan, view)
        self._is_ambiguous = self.declare(Merge.MAX, 1)
        """Whether a mask was used of which no batch has shown if True is padding."""
        self._is_lost = self.declare(Merge.MAX, 1)
        layers = {output.path: output.stack for output in plan.layout.outputs if output.component is None}
        first_of_stack = {stack: path for path, stack in reversed(layers.items())}
        self._layers = set(layers)
        self._first_layers = set(first_of_stack.values())
        self._argument_names: dict[str, tuple[str, ...]] = {}
        self._stacks: dict[str, tuple[str, ...]] = {}
        """For each module that is looked at, the stacks whose padding its arguments may describe."""
        outer = set(map(id, view.outer_modules))
        for path, module in view.inventory.bare_modules.items():
            if id(module) in outer:
                inside = (stack for layer, stack in layers.items() if is_within(layer, path))
                self._stacks[path] = tuple(dict.fromkeys(inside)) or ("",)
            elif path in layers or isinstance(module, tuple(_TORCHS_MASKS)):
                around = (stack for layer, stack in layers.items() if is_within(path, layer))
                self._stacks[path] = (next(around, ""),)

    @classmethod
    def is_asked_for(cls, request: Request) -> bool:
        return not _MASKED_SOURCES.isdisjoint(request.sources)

    def clear(self) -> None:
        self._reader.is_ambiguous = None

    def start_batch(self) -> None:
        taps = self.step.taps
        inventory = self.step.training.view.inventory
        taps.find_masks.reader = self._reader
        for path in self._stacks:
            if (module := inventory.bare_modules.get(path)) is not None:
                # A layer's wrapper is what the other sources tap, and a compiled layer's own call can't be seen.
                called = inventory.modules.get(path, module) if path in self._layers else module
                taps.tap(self, called, partial(self._on_call, path, module), None)

    def _on_call(self, path: str, module: nn.Module, arguments: Any, forward: Pass) -> None:
        if (masks := self.step.taps.masks(forward)) is None:
            return
        args, kwargs = arguments
        if path not in self._argument_names:
            self._argument_names[path] = argument_names(module)
        fields = dict(zip(self._argument_names[path], args, strict=False)) | kwargs
        stacks = self._stacks[path]
        if path in self._first_layers:
            masks.note_torchs_mask(stacks[0], None)
        name = next((name for kind, name in _TORCHS_MASKS.items() if isinstance(module, kind)), None)
        if isinstance(module, nn.MultiheadAttention):
            if _is_same(fields.get("query"), fields.get("key")):  # Else the mask is of another sequence.
                masks.note_torchs_mask(stacks[0], fields.get(name))
        elif name in fields:
            masks.note_torchs_mask(stacks[0], fields[name])
        else:
            masks.note_call(path, stacks, fields)

    def end_step(self) -> None:
        is_ambiguous = self._reader.is_ambiguous
        if is_ambiguous is not None:
            self._is_ambiguous.value = defer_move(is_ambiguous.view(1), self.plan.device)
        if self.step.taps.find_masks.has_lost_a_mask:
            self._is_lost.value = np.ones(1)

    def interpret(self, merged: Merged) -> Reading:
        is_ambiguous = merged[self._is_ambiguous][0] > 0
        if is_ambiguous:
            self.plan.warn_once(
                "mask polarity",
                f"no batch has shown whether True is padding in {' or '.join(self._reader.inferred) or 'the mask'}, "
                "since every row has some, so activations are left out until one does. To settle it, call the mask "
                "src_key_padding_mask if True is padding, or attention_mask if True is a real position",
                explains=ABSENT_ACTIVATIONS,
            )
        includes_padding = is_ambiguous or merged[self._is_lost][0] > 0
        return Reading(inexact=_MASKED_SOURCES if includes_padding else ())


def _is_same(query: object, key: object) -> bool:
    """Whether they are one tensor, or like views of one."""
    if query is key:
        return True
    first = main_tensor(query)
    second = main_tensor(key)
    if type(first) is not Tensor or type(second) is not Tensor or first.is_nested or second.is_nested:
        return False
    return first.shape == second.shape and first.data_ptr() == second.data_ptr()
