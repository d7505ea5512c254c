"""The statistics of a model's layers, for any PyTorch loop."""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import lru_cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.utilities.distributed import gather_all_tensors

from lit_layerstats._failures import WarnOnce
from lit_layerstats._pickle_migration import public
from lit_layerstats.layout import Components, Detail, Layout, Overrides, Patterns, Scope, check_detail, check_sources
from lit_layerstats.metrics.base import Metric, as_tensors, state_device
from lit_layerstats.stats.snapshot import flatten, roll_up
from lit_layerstats.summary import Column, Summarizer, empty, merge, merge_stack, table_device
from lit_layerstats.summary.deferred import resolve
from lit_layerstats.summary.table import move, with_rows
from lit_layerstats.tensors.distributed import Ranks
from lit_layerstats.tensors.model_view import LayoutCache, ModelView, WeakView
from lit_layerstats.tensors.shards import merge_shards, reduce_partials
from lit_layerstats.tensors.training import Training

_OUTSIDE_A_TRAINER = ("weight", "grad")


def compute_layer_metrics(
    model: nn.Module,
    *,
    sources: Sequence[str] = ("weight",),
    detail: Detail = "layer",
    layers: Patterns | None = None,
    components: Components | None = None,
    exclude: Patterns = (),
) -> dict[str, Tensor]:
    """Measure a model's weights or gradients once, layer by layer, with no monitor and no training loop.

    Args:
        model: Any module. If it is sharded, every rank must make the call.
        sources: "weight", "grad" or both. For "grad", call this after `backward()` and before `zero_grad()`.
        detail: The finest scopes to return: "global", "layer" or "tensor".
        layers: Where the blocks are, if they aren't found rightly. See docs/layouts.md.
        components: Which parameters make up each component, if they aren't found rightly.
        exclude: Paths to leave out, such as `["teacher.*"]`.

    Returns:
        Every statistic of every scope, under the keys of docs/keys.md, as 0-dim float64 tensors on the CPU.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from lit_layerstats import compute_layer_metrics
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        >>> with torch.no_grad():
        ...     model[1][0].weight[0, 0] = -8
        >>> float(compute_layer_metrics(model)["layer_1/absmax"])
        8.0
    """
    sources = check_sources(sources, _OUTSIDE_A_TRAINER)
    detail = check_detail(detail)
    reader = _Reader(sources, Overrides.of(layers, components, exclude))
    view = reader.view(model)
    values = _read_out(reader.summarize(view), view.layout.scopes_at[detail], sources, detail, reader.warn_once)
    return as_tensors(values, torch.device("cpu"))


def compute_global_hidden_layer_metrics(
    model: nn.Module, *, layers: Patterns | None = None, components: Components | None = None, exclude: Patterns = ()
) -> dict[str, Tensor]:
    """Measure the weights of all hidden layers pooled, in all and for each component, such as attention.

    The arguments are those of `compute_layer_metrics`.

    Returns:
        The keys that begin with `global_`, such as `global_attention/std`, as 0-dim float64 tensors on the CPU.

    Example:
        >>> from torch import nn
        >>> from lit_layerstats import compute_global_hidden_layer_metrics
        >>> model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
        >>> values = compute_global_hidden_layer_metrics(model)
        >>> int(values["global_attention/size"])  # 3 layers, each with 4 matrices of 8 x 8
        768
    """
    values = compute_layer_metrics(model, detail="global", layers=layers, components=components, exclude=exclude)
    return {key: value for key, value in values.items() if key.startswith("global_")}


@public()
class HiddenLayerStats(Metric):
    """A metric that measures a model's weights or gradients layer by layer, for use with torchmetrics.

    `compute()` gives the keys of `compute_layer_metrics`, pooled over every `update(model)` since the last reset. Ranks
    that hold the same values, as under DDP or FSDP, count them once. Ranks that hold different values pool them.

    It takes the arguments of `Metric` and those of `compute_layer_metrics`.

    Example:
        >>> from torch import nn
        >>> from lit_layerstats import HiddenLayerStats
        >>> model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        >>> stats = HiddenLayerStats()
        >>> stats.update(model)
        >>> int(stats.compute()["layer_1/size"])
        16
    """

    # Until the next reset it owns `table`, a row of moments for each source and parameter, and `identity`, the bytes of
    # a JSON text that says what the rows are. Both are states, so a metric that is given them needs no model to
    # compute.

    full_state_update = False
    _can_be_cast = False
    table: Tensor
    identity: Tensor

    def __init__(
        self,
        name: str | None = None,
        *,
        sources: Sequence[str] = ("weight",),
        detail: Detail = "layer",
        layers: Patterns | None = None,
        components: Components | None = None,
        exclude: Patterns = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self.sources = check_sources(sources, _OUTSIDE_A_TRAINER)
        self.detail = check_detail(detail)
        self._reader = _Reader(self.sources, Overrides.of(layers, components, exclude))
        self.register_state("table", empty(0), dist_reduce_fx=self._own_reductions()["table"])
        self.register_state("identity", torch.empty(0, dtype=torch.uint8), dist_reduce_fx="max")

    def update(self, model: nn.Module) -> None:
        view = self._reader.view(model)
        table = self._reader.summarize(view)
        device = table_device(state_device(self, table.device))
        self.table = move(self.table, device)
        self._reduce_states({"table": move(table, device), "identity": self._reader.identify(view.layout)})

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """torchmetrics copies each tensor of a result, which takes milliseconds for hundreds. These are new anyway."""
        wrapped = super()._wrap_compute(wraps(compute)(lambda *args, **kwargs: _Sealed(compute(*args, **kwargs))))

        @wraps(compute)
        def unsealed(*args: Any, **kwargs: Any) -> Any:
            value = wrapped(*args, **kwargs)
            if isinstance(value, _Sealed):
                value = value.content
                self._computed = None if self._computed is None else value
            return value

        return unsealed if type(self).compute is HiddenLayerStats.compute else super()._wrap_compute(compute)

    def compute(self) -> dict[str, Tensor]:
        if not len(self.table):
            return {}
        if not len(self.identity):
            self._reader.warn_once("rows", f"{self.name} loaded a state that names no layers: call update(model) first")
            return {}
        sources, scopes = _read_identity(self.identity.cpu().numpy().tobytes(), self.detail)
        if sources != list(self.sources):
            raise ValueError(
                f"{self.name} has sources={list(self.sources)}, but a state_dict or a compute group gave it the state "
                f"of a metric with sources={sources}: give both the same sources"
            )
        return as_tensors(_read_out(self.table, scopes, sources, self.detail, self._reader.warn_once), self.device)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        table = incoming_state["table"]
        identity = incoming_state["identity"]
        if not _are_of_one_model([self.table, table], [self.identity, identity]):
            raise ValueError(f"{self.name} has pooled a model with other parameters than this one: call reset() first")
        if len(table):
            self.table = merge(self.table, table.to(self.table.device)) if len(self.table) else table
            self.identity = identity if len(identity) else self.identity

    def _sync_dist(self, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None) -> None:
        gather = partial(dist_sync_fn, group=process_group or self.process_group)
        tables = gather(self.table)
        identities = gather(self.identity.to(self.table.device))
        if not _are_of_one_model(tables, identities):
            raise RuntimeError(
                f"{self.name} can't sync, since not every rank has updated it with the same model: do so, or pass "
                "sync_on_compute=False"
            )
        filled = [table for table in tables if len(table)]
        if filled:
            self.table = _merge_ranks(len(self.sources), torch.stack(filled))
            self.identity = max(identities, key=len)

    def _own_reductions(self) -> dict[str, Callable[[Tensor], Tensor]]:
        return {"table": partial(_merge_ranks, len(self.sources))}

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["overrides"] = astuple(state.pop("_reader").layouts.overrides)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_layouts" in state:
            self._migrate_pickle_of_version_0_1(state)
            return
        state = dict(state)
        state["_reader"] = _Reader(state["sources"], Overrides(*state.pop("overrides")))
        super().__setstate__(state)

    def _migrate_pickle_of_version_0_1(self, state: dict[str, Any]) -> None:
        """It holds private objects, of which only the cache of layouts has anything to keep."""
        layouts = vars(state["_layouts"])
        kept = {name: value for name, value in state.items() if name not in ("_layouts", "_notices", "_known")}
        super().__setstate__(kept | {"_reader": _Reader(state["sources"], layouts["_overrides"])})
        self._migrate_random_identity(layouts["layout"])

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._migrate_random_identity(self._reader.layouts.layout)

    def _migrate_random_identity(self, layout: Layout | None) -> None:
        """In the first release `identity` was random numbers. The `layout` of the last model takes its place."""
        if self.identity.dtype == torch.uint8:
            return
        nothing = torch.empty(0, dtype=torch.uint8)
        self._defaults["identity"] = nothing
        self.identity = self._reader.identify(layout) if layout is not None and len(self.table) else nothing


class _Reader:
    """Summarizes a model's weights and gradients. It owns what it has worked out, and keeps no model alive."""

    def __init__(self, sources: Sequence[str], overrides: Overrides) -> None:
        self.layouts = LayoutCache(overrides)
        self.warn_once = WarnOnce()
        self._summarizers = {source: Summarizer() for source in sources}
        self._last_view: WeakView | None = None
        self._identified: tuple[Layout, Tensor] | None = None

    def view(self, model: nn.Module) -> ModelView:
        if self._last_view is not None and (view := self._last_view.of(model)) is not None:
            return view
        view = self.layouts.view(model)
        if warning := view.warning:
            self.warn_once(warning, warning)
        if any(parameter.is_meta for parameter in view.parameters):
            self.warn_once("meta", "parameters on the meta device have no values, and are left out")
        # A sharded model needs a closer look each time, since its parameters come and go. So does a quantized one.
        self._last_view = WeakView(view) if view.is_plain and not view.encodings else None
        return view

    def summarize(self, view: ModelView) -> Tensor:
        """A row for each source and parameter."""
        device = table_device(next((p.device for p in view.parameters if not p.is_meta), "cpu"))
        training = _OutsideALoop(view, Ranks(), device)
        tables = [
            self._weights(training) if source == "weight" else self._gradients(training, device)
            for source in self._summarizers
        ]
        return tables[0] if len(tables) == 1 else torch.cat(tables)

    def _weights(self, training: Training) -> Tensor:
        view = training.view
        table = resolve(training.summarize_weights(self._summarizers["weight"], self.warn_once))
        return table if view.is_plain else merge_shards(table, list(map(view.sharding.of_weight, view.parameters)))

    def _gradients(self, training: Training, device: torch.device) -> Tensor:
        view = training.view
        summarize = self._summarizers["grad"]
        rows = training.trainable()
        if view.is_plain:
            table: Tensor = summarize(training.gradients(rows), device)
        else:
            shards = training.gradient_shards(rows)
            table = merge_shards(summarize([shard.local for shard in shards], device), shards)
        if len(rows) == len(view.parameters):
            return table
        return with_rows(rows, empty(len(view.parameters), device=device), table)

    def identify(self, layout: Layout) -> Tensor:
        """The `identity` state. It is made on the CPU, where `update` can compare it without waiting for the device."""
        if self._identified is None or self._identified[0] is not layout:
            scopes = [(scope.name, scope.detail, scope.members) for scope in layout.scopes]
            shapes = [(tensor.path, tensor.shape) for tensor in layout.tensors]
            text = json.dumps([list(self._summarizers), scopes, shapes])
            self._identified = layout, torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return self._identified[1].clone()


class _OutsideALoop(Training):
    """Each rank reads all that it holds, as one that is alone does. But the ranks of a sharded model are all here."""

    def _with_partials_summed(self, gradients: list[Any], rows: Sequence[int]) -> list[Any]:
        return reduce_partials(gradients)


class _Sealed:
    """Hides a value from the functions that go through collections."""

    def __init__(self, content: Any) -> None:
        self.content = content


@lru_cache(maxsize=8)
def _read_identity(text: bytes, detail: Detail) -> tuple[list[str], tuple[Scope, ...]]:
    sources, entries, _ = json.loads(text)
    scopes = (Scope(name, shown_from, tuple(members)) for name, shown_from, members in entries)
    return sources, tuple(scope for scope in scopes if scope.is_shown_at(detail))


def _are_of_one_model(tables: Sequence[Tensor], identities: Sequence[Tensor]) -> bool:
    """Whether the tables can be pooled. An empty table or identity agrees with any other."""
    texts = {identity.cpu().numpy().tobytes() for identity in identities if len(identity)}
    return len(texts) <= 1 and len({len(table) for table in tables} - {0}) <= 1


def _merge_ranks(sources: int, tables: Tensor) -> Tensor:
    """For each source, the first rank's table where all ranks have the same, and else all of them pooled."""
    blocks = tables.unflatten(1, (sources, tables.shape[1] // sources)).unbind(1)
    # The third moment of symmetric data is all rounding, so it says nothing about whether two ranks agree.
    compared = [column for column in Column if column != Column.M3]
    alike = [torch.allclose(block[..., compared], block[:1, :, compared], rtol=1e-6, atol=0) for block in blocks]
    return torch.cat([block[0] if same else merge_stack(block) for block, same in zip(blocks, alike, strict=True)])


def _read_out(
    table: Tensor, scopes: tuple[Scope, ...], sources: Sequence[str], detail: Detail, warn_once: WarnOnce
) -> dict[str, float]:
    blocks = table.cpu().unflatten(0, (len(sources), len(table) // len(sources)))
    stats = {source: roll_up(block, scopes) for source, block in zip(sources, blocks, strict=True)}
    if "grad" in stats and not stats["grad"].values["size"].any():
        warn_once(
            "grad", "every .grad is None, so there are no `grad` keys: measure after backward(), before zero_grad()"
        )
    return flatten(stats, detail=detail)
