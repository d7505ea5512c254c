"""Which experts the model has chosen for its real tokens."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.layout import Scope, words
from lit_layerstats.layout.components import find_moe_layers
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Reading, Source
from lit_layerstats.stats.passes import Pass, main_tensor
from lit_layerstats.stats.snapshot import Floats, Snapshot, SourceStats
from lit_layerstats.summary.table import move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import room, spans
from lit_layerstats.tensors.shards import own_values

_RANKINGS = {torch.topk, Tensor.topk, torch.sort, Tensor.sort, torch.argsort, Tensor.argsort}
_DRAWS = {torch.multinomial, Tensor.multinomial}
_MAXIMA = {torch.argmax, Tensor.argmax, torch.max, Tensor.max}


@dataclass(frozen=True)
class Load:
    """One MoE layer's choices in a step."""

    path: str
    scope: str
    fractions: Floats
    """Of all choices, for each expert."""
    tokens: int
    choices: int


@dataclass
class _Call:
    """A call of a MoE layer that is under way. Each choice is a tensor of experts' numbers, `[..., choices]`."""

    place: int
    forward: Pass
    real: Tensor | None
    ranked: Tensor | None = None
    """The last ranking of the experts, cut to the first few if the model did that."""
    choices: dict[str, list[Tensor]] = field(default_factory=dict)
    """By the way in which they were made."""


class Routing(Source):
    """Owns one step's counts for each expert and of each MoE layer's tokens, and the calls that are under way.

    Where the experts are one module that is given their numbers, those are the choices. Else they are the result of a
    `topk` over the experts, whatever scores it was given; the last one holds, since earlier ones may pick groups. Where
    there is none, draws count, and where there are none of those, maxima.
    """

    name = "routing"
    statistics = ("load_max", "unused_frac", "entropy", "load")
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        self._moe_layers = find_moe_layers(plan.layout, view.inventory)
        self._sizes = [moe.experts for moe in self._moe_layers]
        super().__init__(plan, view)
        self._counts = self.declare(Merge.SUM, sum(self._sizes) + len(self._sizes))
        self._pools = self._pooling_scopes()
        self._entered: set[int] = set()
        experts = (
            Scope(f"{m.scope}/expert_{number}", "tensor", (), *m.place, "router")
            for m in self._moe_layers
            for number in range(m.experts)
        )
        self._scopes = (*self._pools, *experts)

    def _pooling_scopes(self) -> list[Scope]:
        scopes = [Scope("global_router", "global", tuple(range(len(self._moe_layers))), component="router")]
        for output in self.plan.layout.outputs:
            is_inside = (
                m.layer is output if output.component is None else is_within(m.path, output.path)
                for m in self._moe_layers
            )
            inside = tuple(place for place, flag in enumerate(is_inside) if flag)
            if inside and output.is_module:
                scopes.append(Scope(output.scope, "global" if output.is_named else "layer", inside))
            elif inside and output.component is None:
                scopes.append(Scope(output.scope, "layer", inside, output.stack, output.layer))
        return scopes

    def clear(self) -> None:
        self._calls: list[_Call] = []
        self._sums = Accumulator(Merge.SUM, [size + 1 for size in self._sizes], self.plan.device)

    def start_batch(self) -> None:
        taps = self.step.taps
        modules = self.step.training.view.inventory.bare_modules
        if self._moe_layers:
            taps.on_functions(self, _RANKINGS | _DRAWS | _MAXIMA, self._on_choice)
            taps.on_functions(self, [Tensor.__getitem__], self._on_slice)
        for place, moe in enumerate(self._moe_layers):
            if (module := modules.get(moe.path)) is not None:
                taps.hook_functions_in(self, module, partial(self._enter, place, module), self._leave)
                for name, child in module.named_children():
                    if words.is_expert(name) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
                        taps.tap(self, child, self._on_experts, None)

    def _enter(self, place: int, module: nn.Module, arguments: Any, forward: Pass) -> None:
        x = main_tensor(arguments)
        masks = self.step.taps.masks(forward)
        layer = self._moe_layers[place].layer
        mask = None if x is None or masks is None else masks.for_output(x, layer.stack if layer else "", module)
        real = None if x is None or mask is None else mask.expand(*x.shape[:-1], 1).flatten()
        self._calls.append(_Call(place, forward, real))
        self._entered.add(place)

    def _on_experts(self, arguments: Any, forward: Pass) -> None:
        x = main_tensor(arguments)
        if not self._calls or x is None:
            return
        call = self._calls[-1]
        for given in (*arguments[0], *arguments[1].values()):
            is_numbers = isinstance(given, Tensor) and given.dtype in (torch.int32, torch.int64) and given.dim() > 1
            # One column for each expert would be a mask.
            if is_numbers and given.shape[:-1] == x.shape[:-1] and given.shape[-1] < self._sizes[call.place]:
                call.choices["given"] = [given.to(torch.int64, copy=True)]

    def _on_choice(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._calls:
            return
        call = self._calls[-1]
        scores = args[0] if args else kwargs["input"]
        numbers = result[1] if isinstance(result, tuple) else result
        if scores.dim() < 2 or scores.shape[-1] != self._sizes[call.place] or not scores.is_floating_point():
            return
        if numbers.is_floating_point() or not numbers.dim():
            return
        position = 2 if function in (torch.topk, Tensor.topk) else 1
        dim = -1 if function in _DRAWS else kwargs.get("dim", args[position] if len(args) > position else -1)
        if dim not in (-1, scores.dim() - 1):
            return
        if function not in _RANKINGS:
            way = "drawn" if function in _DRAWS else "greatest"
            call.choices.setdefault(way, []).append(numbers.reshape(*scores.shape[:-1], -1).clone())
            return
        call.ranked = numbers
        if numbers.shape[-1] < scores.shape[-1] or position == 2:
            call.choices["ranked"] = [numbers.clone()]  # The model may go on to change them in place.

    def _on_slice(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """A model may rank more experts than it takes, or sort them all."""
        if self._calls and id(args[0]) == id(self._calls[-1].ranked) and isinstance(args[1], tuple):
            last = args[1][-1]
            is_end = isinstance(last, slice) and (not last.start or (last.start < 0 and last.stop is None))
            if is_end and result.shape[:-1] == args[0].shape[:-1]:
                self._calls[-1].choices["ranked"] = [result.clone()]

    def _leave(self) -> None:
        call = self._calls.pop()
        found = next((call.choices[way] for way in ("given", "ranked", "drawn", "greatest") if way in call.choices), [])
        plain = [own.flatten(0, -2) for numbers in found if (own := own_values(numbers)) is not None]
        if not plain or not self._sums.wants(call.place, call.forward):
            return
        tokens = len(plain[-1])
        experts = self._sizes[call.place]
        choices = [numbers for numbers in plain if len(numbers) == tokens]
        real = call.real if call.real is not None and len(call.real) == tokens else None
        for span in spans(tokens, room(plain[-1].device) // (experts + 2)):
            counts = _counts([numbers[span] for numbers in choices], None if real is None else real[span], experts)
            self._sums.add(call.place, call.forward, counts)

    def end_step(self) -> None:
        self._counts.value = self._sums.result()

    def interpret(self, merged: Merged) -> Reading:
        if not merged[self._counts].any():
            return Reading()
        sizes = np.array(self._sizes)
        counts = np.delete(merged[self._counts], (sizes + 1).cumsum() - 1)
        starts = sizes.cumsum() - sizes
        totals = np.add.reduceat(counts, starts)
        loads = counts / np.repeat(np.maximum(totals, 1), sizes)
        entropies = 0.0 - np.add.reduceat(loads * np.log(np.where(loads > 0, loads, 1)), starts)
        busiest = np.maximum.reduceat(loads, starts)
        unused = np.add.reduceat(counts == 0, starts, dtype=float)
        values = {name: np.full(len(self._scopes), np.nan) for name in ("size", *self.statistics)}
        for row, scope in enumerate(self._pools):
            ran = [place for place in scope.members if totals[place]]
            values["size"][row] = totals[ran].sum()
            if ran:
                values["load_max"][row] = busiest[ran].max()
                values["entropy"][row] = entropies[ran].mean()
                values["unused_frac"][row] = unused[ran].sum() / sizes[ran].sum()
        values["size"][len(self._pools) :] = np.repeat(totals, sizes)
        values["load"][len(self._pools) :] = loads
        return Reading({self.name: SourceStats(self._scopes, values, logged=self.statistics)})

    def result(self, merged: Merged) -> list[Load] | None:
        """Of the MoE layers that had tokens."""
        loads = []
        start = 0
        for moe in self._moe_layers:
            counts = merged[self._counts][start : start + moe.experts]
            tokens = int(merged[self._counts][start + moe.experts])
            start += moe.experts + 1
            if tokens:
                choices = int(counts.sum())
                loads.append(Load(moe.path, moe.scope, counts / choices, tokens, choices))
        return loads or None

    def explain(self, snapshot: Snapshot) -> None:
        seen = snapshot.filled(self.name)
        unseen = [
            m
            for place, m in enumerate(self._moe_layers)
            if f"{m.scope}/expert_0" not in seen and (place in self._entered or not seen)
        ]
        if unseen:
            self.plan.warn_once(
                "no routing",
                f"`routing` saw no choice of experts for each token in {len(unseen)} MoE layers, such as "
                f"{unseen[0].path or 'the model'}. It reads topk, sort, multinomial and argmax over the experts. It "
                "can't see into a fused router, or compiled code, for which eager_sampling=True helps",
            )
        elif not self._moe_layers and not self.plan.request.is_all:
            self.plan.warn_once("no routing", "`routing` found no router beside experts in this model")


def _counts(choices: list[Tensor], real: Tensor | None, experts: int) -> Tensor:
    """How many real tokens chose each expert, then how many chose any."""
    # An expert that two calls have found for one token, such as `max` and `argmax`, was chosen once.
    is_chosen = torch.zeros(len(choices[0]), experts + 2, dtype=torch.bool, device=choices[-1].device)
    for numbers in choices:  # The outer columns take numbers that stand for no expert.
        is_chosen.scatter_(1, move(numbers, is_chosen.device).clamp(-1, experts) + 1, True)
    is_chosen = is_chosen[:, 1:-1]
    if real is not None:
        is_chosen &= move(real, is_chosen.device)[:, None]
    return torch.cat([is_chosen.sum(0), is_chosen.any(1).sum(0, keepdim=True)])
