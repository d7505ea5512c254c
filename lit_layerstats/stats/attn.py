"""What each attention's softmax is given, and how evenly it spreads its weight."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.capture.function_hooks import may_take_fast_path
from lit_layerstats.layout import OutputInfo, Scope
from lit_layerstats.stats import attention_scores as calls
from lit_layerstats.stats.attention_scores import Scores, SoftmaxFinder, by_head
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Reading, Source
from lit_layerstats.stats.passes import Pass, main_tensor
from lit_layerstats.stats.snapshot import Snapshot, SourceStats
from lit_layerstats.summary.table import move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.pieces import without_autocast
from lit_layerstats.tensors.shards import cut_of, is_dtensor, local_part, own_values

# Ranks must know the size of a channel before any of them has seen a head.
MOST_HEADS = 128
# Of each sequence, where only the checks have asked for `attn`.
_QUERIES_FOR_CHECKS = 16


@dataclass
class _Call:
    """A call that is under way, of a module in which attention is looked for."""

    site: int
    module: nn.Module
    forward: Pass
    shape: tuple[int, ...]
    """Of its input; empty if that isn't known."""
    softmaxes: SoftmaxFinder
    next_head: int = 0
    real: Tensor | None = None
    """The queries that aren't padding, where a self-attention's arguments have shown that."""


class Attn(Source):
    """Reads the largest logit and the entropy of each head of each *site*.

    A site is an attention sublayer. A layer that has none, and a module outside the layers, is a site itself.
    """

    name = "attn"
    statistics = ("logit_max", "entropy", "entropy_min")
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        outputs = plan.layout.outputs
        self._layers = [output for output in outputs if output.component is None]
        sublayers = [output for output in outputs if output.component == "attention"]
        self._expected = {output.scope.partition("/")[0] for output in sublayers}
        """The layers that have an attention sublayer."""
        plain_layers = [layer for layer in self._layers if layer.scope not in self._expected]
        modules = [output for output in outputs if output.is_module]
        outside = [each for each in modules if not any(is_within(each.path, layer.path) for layer in self._layers)]
        self._sites = [*sublayers, *plain_layers, *outside]
        super().__init__(plan, view)
        self._largest = self.declare(Merge.MAX, len(self._sites) * MOST_HEADS)
        self._sums = self.declare(Merge.SUM, len(self._sites) * MOST_HEADS * 2)
        """Each head's count of queries, and the sum of their entropies."""
        self._scopes = lru_cache(4)(self._scopes_for)
        self._entered: set[str] = set()

    def clear(self) -> None:
        self._calls: list[_Call] = []
        self._maxima = Accumulator(Merge.MAX, [MOST_HEADS] * len(self._sites), self.plan.device)
        self._totals = Accumulator(Merge.SUM, [2 * MOST_HEADS] * len(self._sites), self.plan.device)

    def start_batch(self) -> None:
        taps = self.step.taps
        inventory = self.step.training.view.inventory
        taps.on_functions(self, [F.scaled_dot_product_attention], self._on_sdpa)
        taps.on_functions(self, [F.multi_head_attention_forward], self._on_multihead)
        taps.on_functions(self, SoftmaxFinder.FUNCTIONS, self._on_step_of_softmax)
        for module in inventory.every_module:
            if isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward:
                taps.tap(self, module, partial(self._on_module, module), None)
        # An attention that a layer computes outside its sublayers counts for the layer's first site.
        first_sites = {_owner(site): index for index, site in reversed(list(enumerate(self._sites)))}
        site_by_path = {layer.path: first_sites[layer.scope] for layer in self._layers}
        site_by_path |= {site.path: index for index, site in enumerate(self._sites)}
        for path, index in site_by_path.items():
            if (root := inventory.modules.get(path)) is not None:
                taps.hook_functions_in(self, root, partial(self._enter, index, root), self._calls.pop)

    def _enter(self, site: int, module: nn.Module, arguments: Any, forward: Pass) -> None:
        x = main_tensor(arguments)
        shape = () if x is None or x.is_nested else tuple(x.shape)
        self._calls.append(_Call(site, module, forward, shape, SoftmaxFinder()))
        self._entered.add(_owner(self._sites[site]))

    def _is_wanted(self) -> bool:
        return bool(self._calls) and self._totals.wants(self._calls[-1].site, self._calls[-1].forward)

    def _rows(self, queries: int) -> int | None:
        """The size of the batch, from the module's input."""
        shape = self._calls[-1].shape
        if not shape or not queries:
            return None
        has_channels_first = math.prod(shape[2:]) == queries and queries not in (*shape[:2], math.prod(shape[1:-1]))
        if has_channels_first:
            return shape[0]
        tokens = math.prod(shape[:-1])
        return tokens // queries if tokens % queries == 0 else None

    def _on_sdpa(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._is_wanted():
            return
        given = calls.sdpa_arguments(args, kwargs)
        local = _local(given, splits_heads=True)
        if local is not None:
            rows = self._rows(queries=local["query"].shape[-2])
            self._read(calls.sdpa_scores(local, rows), given["query"])

    def _on_multihead(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._read_multihead(calls.multihead_arguments(args, kwargs))

    def _on_module(self, module: nn.MultiheadAttention, arguments: Any, forward: Pass) -> None:
        """No function is hooked inside a module that may take its fast path, so its arguments are read instead."""
        if may_take_fast_path(module) and forward is not Pass.RECOMPUTATION:
            self._read_multihead(calls.module_arguments(module, *arguments))

    def _read_multihead(self, given: calls.Arguments) -> None:
        if not self._is_wanted():
            return
        local = _local(given, splits_heads=False)
        if local is None:
            return
        with without_autocast(local["query"].device):
            scores, real = calls.multihead_scores(local)
        if real is not None:
            for call in self._calls[-2:]:  # The layer's cross-attention has the same queries.
                call.real = real
        self._read(scores, local["query"])

    def _on_step_of_softmax(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._is_wanted():
            return
        found = self._calls[-1].softmaxes.see(function, args, kwargs, result)
        if found is None:
            return
        logits, width = found
        local = _local({"logits": logits}, splits_heads=True)
        if local is not None:
            rows = self._rows(queries=logits.shape[-2])
            self._read(calls.softmax_scores(local["logits"], rows, width), logits)

    def _read(self, scores: Scores, original: Tensor) -> None:
        """`original` is the queries or the logits as the model has them, which may be a DTensor."""
        call = self._calls[-1]
        plan = self.plan
        rows, heads, queries, _ = scores.shape
        rank, parts = self._part_of_heads(scores, original)
        first = call.next_head + rank * heads
        if not math.prod(scores.shape):
            return
        if first + heads > MOST_HEADS:
            plan.warn_once("heads", f"`attn` leaves out the heads after an attention's first {MOST_HEADS}")
            return
        # Heads may be modules of their own. Calls of many heads each are parts of one sequence, or of one batch.
        if heads == 1:
            call.next_head += parts
        real = self._real_queries(rows, queries)
        most = _QUERIES_FOR_CHECKS if self.is_for_checks else plan.request.attention_queries
        if most is not None and queries > most:
            plan.warn_once(
                "attn is an estimate",
                f"sequences have {queries:,} queries, so `attn` is estimated from attention_queries={most} evenly "
                "spaced ones of each, and its `logit_max` may be too low. Pass attention_queries=None for exact values",
            )
        with without_autocast(scores.device):
            largest, sums = by_head(scores, None if real is None else move(real, scores.device), most)
        self._maxima.add(call.site, call.forward, largest, first)
        self._totals.add(call.site, call.forward, sums.T * (parts / plan.ranks.tensor_parallel_size), 2 * first)

    def _real_queries(self, rows: int, queries: int) -> Tensor | None:
        """The queries that aren't padding, by the batch's masks or else by a self-attention's own arguments."""
        call = self._calls[-1]
        masks = self.step.taps.masks(call.forward)
        real = None if masks is None else masks.for_tokens(self._sites[call.site].stack, rows, queries)
        if real is not None:
            return real
        for each in reversed(self._calls[-2:]):
            if each.real is not None and each.real.shape == (rows, queries):
                return each.real
        return None

    def _part_of_heads(self, scores: Scores, original: Tensor) -> tuple[int, int]:
        """Which part of the heads this rank has under tensor parallelism, and of how many."""
        if is_dtensor(original):
            return cut_of(original, 1) or (0, 1)
        if self.plan.ranks.tensor_parallel_size == 1:
            return 0, 1
        parameters = self._calls[-1].module.parameters()
        weight = next((each for each in parameters if each.dim() == 2 and cut_of(each, 0)), None)
        # A projection that is split may still hand on its whole output.
        if weight is None or scores.shape[1] * scores.width > len(local_part(weight)):
            return 0, 1
        return cut_of(weight, 0) or (0, 1)

    def end_step(self) -> None:
        self._largest.value = self._maxima.result()
        self._sums.value = self._totals.result()

    def _scopes_for(self, heads: tuple[int, ...]) -> tuple[tuple[Scope, ...], tuple[Scope, ...]]:
        """All scopes, given each site's count of heads, and then only those that pool sites. These come first."""
        sites = list(enumerate(self._sites))
        hidden = tuple(index for index, site in sites if not site.is_module)
        pools = [Scope("global_attention", "global", hidden, component="attention")]
        for output in self.plan.layout.outputs:
            if output.is_module:
                pools.append(Scope(output.scope, "global" if output.is_named else "layer", self._sites_of(output)))
            elif output.component is None:
                inside = tuple(index for index, site in sites if _owner(site) == output.scope)
                pools.append(Scope(output.scope, "layer", inside, output.stack, output.layer))
        singles = []
        for index, site in sites:
            name = site.scope if site.component else f"{site.scope}/attention"
            stack = None if site.is_module else site.stack
            layer = None if site.is_module else site.layer
            if not site.is_module:
                pools.append(Scope(name, "tensor", (index,), stack, layer, "attention"))
            for head in range(heads[index]):
                singles.append(Scope(f"{name}/head_{head}", "tensor", (), stack, layer, "attention"))
        return (*pools, *singles), tuple(pools)

    def _sites_of(self, module: OutputInfo) -> tuple[int, ...]:
        """The sites inside a module, and the one around it if the module is the part that computes its attention."""
        matrices = [t for t in self.plan.layout.tensors if len(t.shape or ()) == 2 and is_within(t.path, module.path)]
        attends = len(matrices) >= 3  # It has those of the queries, the keys and the values.
        return tuple(
            index
            for index, site in enumerate(self._sites)
            if is_within(site.path, module.path) or (attends and is_within(module.path, site.path))
        )

    def interpret(self, merged: Merged) -> Reading:
        largest = merged[self._largest].reshape(-1, MOST_HEADS)
        counts, sums = merged[self._sums].reshape(-1, MOST_HEADS, 2).transpose(2, 0, 1)
        if not counts.any():
            return Reading()
        heads = ((counts > 0) * np.arange(1, MOST_HEADS + 1)).max(1)
        scopes, pools = self._scopes(tuple(heads.tolist()))
        with np.errstate(all="ignore"):
            entropies = sums / counts
            largest = np.where(np.isnan(sums), np.nan, largest)
            least_entropies = np.where(counts > 0, entropies, np.inf).min(1)
            by_site = np.array([counts.sum(1), sums.sum(1), largest.max(1), least_entropies])
            pooled = np.array([_pooled(*by_site[:, list(scope.members)]) for scope in pools])
        is_head = np.arange(MOST_HEADS) < heads[:, None]
        singles = [counts[is_head], largest[is_head], entropies[is_head], np.full(is_head.sum(), np.nan)]
        values = dict(zip(("size", *self.statistics), np.concatenate([pooled.T, singles], 1), strict=True))
        return Reading({self.name: SourceStats(scopes, values, logged=self.statistics)})

    def explain(self, snapshot: Snapshot) -> None:
        """A layer that was never entered and has no gradient was skipped, which needs no warning."""
        seen = snapshot.filled(self.name)
        with_gradient = snapshot.filled("grad", "absmax")
        ran = self._entered | with_gradient if "grad" in snapshot.sources else self._expected
        unseen = [layer.scope for layer in self._layers if layer.scope in (self._expected & ran) - seen]
        if unseen or not (seen or self.plan.request.is_all):
            where = f"{len(unseen)} layers, such as {unseen[0]}" if unseen else "any layer"
            self.plan.warn_once(
                "no attn",
                f"`attn` found no attention that it can read in {where}. It reads scaled_dot_product_attention, "
                "nn.MultiheadAttention and a softmax over a product of queries and keys. It can't see into other "
                "kernels, such as FlashAttention's and FlexAttention's, the fast path of an nn.TransformerEncoderLayer "
                "in eval mode, or compiled code, for which eager_sampling=True helps. Name a module outside the "
                "hidden layers in modules=",
            )


def _pooled(counts: Any, sums: Any, largest: Any, least_entropies: Any) -> list[float]:
    """A scope's size and `Attn.statistics`, from arrays with an entry for each of its sites."""
    return [counts.sum(), largest.max(initial=-np.inf), sums.sum() / counts.sum(), least_entropies.min(initial=np.inf)]


def _owner(site: OutputInfo) -> str:
    """The scope of the layer or module that it belongs to."""
    return site.scope if site.is_module else site.scope.partition("/")[0]


def _local(given: calls.Arguments, *, splits_heads: bool) -> calls.Arguments | None:
    """The arguments as plain tensors. None if one of them is nested, of a special class, or cut other than by heads."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    plain = {id(t): own_values(t, dims=(1,) if splits_heads and t.dim() == 4 else ()) for t in tensors.values()}
    if any(tensor is None for tensor in plain.values()):
        return None
    return given | {name: plain[id(tensor)] for name, tensor in tensors.items()}
