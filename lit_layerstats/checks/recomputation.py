"""Activation checkpointing whose second run of a layer computes something else than the first did."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lit_layerstats._scopes import is_within
from lit_layerstats.capture import autograd
from lit_layerstats.capture.patches import is_in_graph_task
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.elements import fixed_elements, is_readable
from lit_layerstats.checks.evidence import Evidence, bars, grid
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.stats.passes import main_tensor
from lit_layerstats.stats.snapshot import Flags, Floats
from lit_layerstats.summary.deferred import MaybeDeferred, apply, defer_move
from lit_layerstats.summary.table import upload
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import own_values

# So many modules are tapped, with no work on tensors, to see which of them run again. That is given up after so many
# steps, of which there are two for networks that are trained in turns.
_MOST_CANDIDATES = 128
_SEARCHED_STEPS = 2
# So many of those that run again are compared, by so many elements.
_MOST_COMPARED = 12
_ELEMENTS = 1024
# Of each module's calls, so many first runs are kept, and so many second runs are looked up among them.
_MOST_FIRST_RUNS = 32
_MOST_SECOND_RUNS = 2
# A kernel that isn't deterministic may tip a tie in a router or a rounding, which changes a few elements entirely.
_IGNORED_FRACTION = 0.01
# In 16 bits, or with simulated quantization, two right runs are this many times further apart.
_COARSE = 4.0
# A spectral norm takes a power iteration in each run, and from a random start those need a while to settle.
_SETTLING_STEPS = 40
_RANDOM_MODULE = re.compile("drop|stochastic|noise", re.IGNORECASE)


class _Sign(IntEnum):
    """What the host knows of a module's two runs."""

    OTHER_RANDOM_NUMBERS = 0
    OTHER_AUTOCAST = 1
    COARSE = 2
    ORDER = 3
    """Where its first run ended among the others."""


@dataclass(frozen=True)
class Recomputed:
    """Arrays have an entry for each of `paths`."""

    paths: Sequence[str]
    gaps: Floats
    """By how much of their rms the elements of the two runs differ; -inf for a module that wasn't compared."""
    draws_anew: Flags
    """The second run drew other random numbers from torch's generator."""
    changes_autocast: Flags
    is_coarse: Flags
    order: Floats


@dataclass
class _Run:
    """One call of a module."""

    autocast: bool
    random_before: int | None
    random_after: int | None = None
    elements: MaybeDeferred | None = None
    length: int = 0
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    order: int = 0


class _Site(NamedTuple):
    place: int
    """Among the candidates."""
    reads_input: bool
    """Non-reentrant checkpointing stops in the middle of this module, so its output never comes again."""


@dataclass
class _Search:
    """Which modules run again. It outlives a step and a plan."""

    steps: int = 0
    has_output: dict[str, bool] = field(default_factory=dict)
    """By path, in the order in which their second runs ended."""


class Recomputations(Source):
    """Collects how far the second runs of some modules are from their first runs, in a step's first micro-batch.

    A module may be called many times, so each second run is held against the nearest of its first runs.
    """

    name = "recomputations"
    is_public = False
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._paths = _candidates(view)
        self._gaps = self.declare(Merge.MAX, len(self._paths))
        self._signs = self.declare(Merge.MAX, len(_Sign) * len(self._paths))
        self._search: _Search = plan.lasting.setdefault(self.name, _Search())
        self._sites: list[_Site] | None = None
        self._has_spectral_norms = False
        self._is_quantized = False

    def clear(self) -> None:
        self._first: dict[int, list[_Run]] = defaultdict(list)
        self._second: dict[int, list[_Run]] = defaultdict(list)
        self._crowded: set[int] = set()
        self._found: dict[str, bool] = {}
        self._had_backward = False
        self._is_done = False
        self._ended_runs = 0

    def start_batch(self) -> None:
        """Its taps stand beside those of `step.taps`, since a further module there would bear on which passes count."""
        if self._is_done:
            return
        modules = self.step.training.view.inventory.bare_modules
        attachments = self.step.taps.attachments
        if self._search.has_output:
            for site in self._chosen_sites():
                if self._paths[site.place] in modules:
                    attachments.tap(modules[self._paths[site.place]], partial(self._record_call, site))
        elif self._search.steps < _SEARCHED_STEPS and not self._had_backward:
            for path in filter(modules.__contains__, self._paths):
                attachments.tap(modules[path], partial(self._note_call, path))

    def _chosen_sites(self) -> list[_Site]:
        if self._sites is None:
            view = self.step.training.view
            modules = view.inventory.bare_modules
            has_output = self._search.has_output
            paths = [path for path in has_output if path in self._paths and path in modules]
            chosen = _one_of_each_kind_first(paths, modules, _MOST_COMPARED)
            self._sites = [_Site(self._paths.index(path), not has_output[path]) for path in chosen]
            self._has_spectral_norms = any(map(_has_spectral_norm, view.inventory.every_module))
            self._is_quantized = any("FakeQuant" in type(each).__name__ for each in view.inventory.every_module)
        if self._has_spectral_norms and self.step.number < _SETTLING_STEPS:
            self.fruitless = 0.0  # Or the engine would give up on this source meanwhile.
            return []
        return self._sites

    def _is_watched(self) -> bool:
        taps = self.step.taps
        if self._is_done or taps.is_in_extra_pass or not taps.attachments.is_training_thread():
            return False
        return not autograd.is_being_recorded()

    def _note_call(self, path: str, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if not (is_in_graph_task() and self._is_watched() and _is_in_recomputation()):
            return call(*args, **kwargs)
        has_output = False
        try:
            output = call(*args, **kwargs)
            has_output = True
        finally:
            self._found.setdefault(path, has_output)
        return output

    def _record_call(self, site: _Site, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        runs = self._runs_for(site.place) if self._is_watched() else None
        if runs is None:
            return call(*args, **kwargs)
        observe = self.step.taps.observe
        run = _Run(autocast=False, random_before=None)
        runs.append(run)
        observe(self, self._begin, run, site, module, (args, kwargs))
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            observe(self, self._end, run, site, (args, kwargs), output)
        return output

    def _runs_for(self, index: int) -> list[_Run] | None:
        """The list that the present call belongs in, if it is wanted."""
        first = self._first[index]
        if is_in_graph_task():
            # Any further second run may be of a graph from before this step.
            has_room = len(self._second[index]) < min(len(first), _MOST_SECOND_RUNS)
            return self._second[index] if has_room and torch.is_grad_enabled() and _is_in_recomputation() else None
        if not torch.is_grad_enabled() and autograd.enclosing_checkpoint() is None:
            return None
        if len(first) == _MOST_FIRST_RUNS:
            self._crowded.add(index)
            return None
        return first

    def _begin(self, run: _Run, site: _Site, module: nn.Module, arguments: Any) -> None:
        tensor = main_tensor(arguments)
        if tensor is None:
            return
        kind = tensor.device.type
        run.autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        # Where no output comes, the generator's state is the only sign of a last dropout with another mask.
        if site.reads_input or _RANDOM_MODULE.search(type(module).__name__):
            run.random_before = _random_state(tensor.device)
        if site.reads_input:
            self._keep(run, tensor)

    def _end(self, run: _Run, site: _Site, arguments: Any, output: object) -> None:
        self._ended_runs += 1
        run.order = self._ended_runs
        if run.random_before is not None and (tensor := main_tensor(arguments)) is not None:
            run.random_after = _random_state(tensor.device)
        if not site.reads_input and (tensor := main_tensor(output)) is not None:
            self._keep(run, tensor)

    def _keep(self, run: _Run, tensor: Tensor) -> None:
        values = own_values(tensor, range(tensor.dim()))
        if values is None or not is_readable(values):
            return
        elements = fixed_elements(values, _ELEMENTS).to(torch.float32, copy=True)
        run.elements = defer_move(elements, self.plan.device)
        run.length = len(elements)
        run.shape = tuple(values.shape)
        run.dtype = values.dtype

    def after_backward(self, loss: Tensor | None) -> None:
        self._had_backward = True
        self._is_done = any(self._second.values())

    def end_step(self) -> None:
        search = self._search
        if not search.has_output:
            search.has_output = self._found
            search.steps += self._had_backward
        indices = [index for index, runs in self._second.items() if runs and index not in self._crowded]
        if not indices:
            return
        signs = np.zeros((len(_Sign), len(self._paths)))
        matches = []
        for index in indices:
            for second in self._second[index]:
                firsts = [each for each in self._first[index] if each.shape == second.shape]
                if not firsts:
                    continue
                signs[:, index] = np.maximum(signs[:, index], self._signs_of(second, firsts))
                if second.elements is not None:
                    matches.append(_Match(index, second, firsts))
        if matches:
            self._gaps.value = _gaps_of(matches, len(self._paths), self.plan.device)
            self._signs.value = signs.flatten()

    def _signs_of(self, second: _Run, firsts: list[_Run]) -> list[float]:
        has_drawn = second.random_before != second.random_after
        draws_anew = has_drawn and all(
            second.random_before != first.random_before and second.random_after != first.random_after
            for first in firsts
        )
        changes_autocast = all(first.autocast != second.autocast and first.dtype != second.dtype for first in firsts)
        is_narrow = second.dtype is not None and second.dtype.itemsize < 4
        is_coarse = is_narrow or second.autocast or self._is_quantized or self._has_spectral_norms
        return [draws_anew, changes_autocast, is_coarse, firsts[0].order]

    def result(self, merged: Merged) -> Recomputed | None:
        gaps = merged[self._gaps]
        if not (gaps >= 0).any():
            return None
        signs = merged[self._signs].reshape(len(_Sign), -1)
        return Recomputed(
            paths=self._paths,
            gaps=gaps,
            draws_anew=signs[_Sign.OTHER_RANDOM_NUMBERS] > 0,
            changes_autocast=signs[_Sign.OTHER_AUTOCAST] > 0,
            is_coarse=signs[_Sign.COARSE] > 0,
            order=signs[_Sign.ORDER],
        )


class _Match(NamedTuple):
    """A second run, and the first runs of which it must repeat one."""

    place: int
    """Among the candidates."""
    second: _Run
    firsts: list[_Run]


def _gaps_of(matches: list[_Match], count: int, device: torch.device) -> MaybeDeferred:
    """For each of `count` candidates, the gap of its worst second run. All pairs of runs share each launch."""
    pairs = [(number, match.second, first) for number, match in enumerate(matches) for first in match.firsts]
    lengths = [second.length for _, second, _ in pairs]
    ignored = [int(length * _IGNORED_FRACTION) for length in lengths]
    of_pairs = upload([[number for number, _, _ in pairs], lengths, ignored], device)
    of_matches = upload([match.place for match in matches], device)

    def compare(*samples: Tensor) -> Tensor:
        numbers, sizes, skipped = of_pairs
        table = pad_sequence(list(samples), batch_first=True).nan_to_num(0, 0, 0).double()
        both = table.unflatten(0, (2, len(pairs)))
        largest = (both[0] - both[1]).abs().topk(max(ignored) + 1).values.gather(1, skipped[:, None])
        rms = (both.square().sum(2).amax(0) / sizes).sqrt()
        gaps = largest.flatten() / rms.clamp(min=1e-30)
        nearest = gaps.new_full((len(matches),), torch.inf).scatter_reduce(0, numbers, gaps, "amin")
        widest: Tensor = gaps.new_full((count,), -torch.inf).scatter_reduce(0, of_matches, nearest, "amax")
        return widest

    runs = [*(second for _, second, _ in pairs), *(first for _, _, first in pairs)]
    return apply(compare, *(run.elements for run in runs if run.elements is not None))


def _is_in_recomputation() -> bool:
    """Inside a backward pass. An adjoint solver or a reversible network calls modules there too, on other inputs."""
    if "checkpoint" in type(autograd.running_node()).__name__.lower():
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def _random_state(device: torch.device) -> int | None:
    """A hash of the state of torch's generator, which the host has for a CPU and for CUDA."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        return hash(torch.cuda.get_rng_state(device).numpy().tobytes())
    return hash(torch.get_rng_state().numpy().tobytes()) if device.type == "cpu" else None


def _has_spectral_norm(module: nn.Module) -> bool:
    """torch's newer kind is a module, and its older kind and its copies leave a vector of this name."""
    return "spectralnorm" in type(module).__name__.lower() or isinstance(getattr(module, "weight_u", None), Tensor)


def _candidates(view: ModelView) -> list[str]:
    """The last layers come first, since the rate of stochastic depth grows with the depth."""
    modules = view.inventory.bare_modules
    paths = {id(module): path for path, module in reversed(modules.items()) if _may_be_called(module)}
    return _one_of_each_kind_first(list(paths.values()), modules, _MOST_CANDIDATES)


def _may_be_called(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Identity | torch.jit.ScriptModule)


def _one_of_each_kind_first(paths: list[str], modules: dict[str, nn.Module], most: int) -> list[str]:
    """At most `most` of `paths`. Modules of one class whose paths differ only in their numbers are of one kind."""
    counts: Counter[Hashable] = Counter()
    rounds: dict[int, list[str]] = defaultdict(list)
    for path in paths:
        kind = re.sub(r"\d+", "", path), type(modules[path]).__name__
        rounds[counts[kind]].append(path)
        counts[kind] += 1
    chosen: list[str] = []
    for members in rounds.values():
        # Where not all fit, the random modules do, and the others are spread evenly.
        chosen += [path for path in members if _RANDOM_MODULE.search(type(modules[path]).__name__)][: most // 2]
        others = [path for path in members if path not in chosen]
        room = min(len(others), max(0, most - len(chosen)))
        chosen += [others[place] for place in np.linspace(len(others) - 1, 0, room).round().astype(int)]
        if len(chosen) >= most:
            break
    return chosen[:most]


class RecomputationMismatch(BuiltInCheck):
    """Checkpointing differentiates its second run of a layer, and the loss came from the first. If the two differ, the
    gradient is that of another function. The threshold is on the gap that 1% of a module's elements exceed, as a
    fraction of their rms. Rounding, and kernels that add in any order, stay far under it. In 16 bits, and beside
    spectral norms or simulated quantization, which drift a little in each run, it is four times as large.
    """

    threshold = 0.03
    collectors = (Recomputations,)
    patience = 2

    def examine(self, step: SampledStep) -> Detection | None:
        recomputed = step.read(Recomputations)
        limits = self.threshold * np.where(recomputed.is_coarse, _COARSE, 1.0)
        differs = recomputed.gaps > limits
        is_wrong = differs | recomputed.draws_anew | recomputed.changes_autocast
        if not is_wrong.any():
            return None
        index = int(np.where(is_wrong, recomputed.order, np.inf).argmin())
        path = recomputed.paths[index]
        name = path or "the model"
        if differs[index]:
            seen = f"the values at {name} differ from the first run's by {recomputed.gaps[index]:.2g} of their rms"
        elif recomputed.draws_anew[index]:
            seen = f"{name} draws other random numbers than in the first run"
        else:
            seen = f"{name} runs in another precision than in the first run"
        return Detection(
            f"When activation checkpointing runs it again, {seen}. So the gradient isn't that of the loss.",
            advice=_advice(recomputed),
            scope=_scope_of(path, step),
            tensor=path or None,
            limit=limits[index],
            source="act",
            value=max(recomputed.gaps[index], 0.0),
            chart=Chart(evidence=_evidence(recomputed, index, limits)),
        )


def _evidence(recomputed: Recomputed, index: int, limits: Floats) -> Evidence:
    """Of the compared modules in the order in which they ran. `index` is that of the first that is wrong."""
    order = [each for each in np.argsort(recomputed.order).tolist() if recomputed.gaps[each] >= 0 or each == index]
    names = {each: recomputed.paths[each] or "the model" for each in order}
    if recomputed.gaps[index] > limits[index]:
        gaps = {names[each]: recomputed.gaps[each] for each in order if limits[each] == limits[index]}
        title = "how far the second run is from the first, as a fraction of the rms"
        return bars(title, gaps, levels=(("limit", limits[index]),))
    signs = {
        "values": recomputed.gaps > limits,
        "random numbers": recomputed.draws_anew,
        "precision": recomputed.changes_autocast,
    }
    rows = {names[each]: [flags[each] for flags in signs.values()] for each in order}
    return grid("what differs in the second run", "what was compared", signs, rows)


def _advice(recomputed: Recomputed) -> str:
    if recomputed.draws_anew.any():
        return (
            "torch's random state isn't put back for the second run: use torch.utils.checkpoint.checkpoint with "
            "preserve_rng_state=True, which is its default."
        )
    if recomputed.changes_autocast.any():
        return (
            "Autocast is on in only one of the two runs: use torch.utils.checkpoint.checkpoint, or give your own "
            "autograd function torch.amp.custom_fwd and custom_bwd."
        )
    return (
        "Let the checkpointed code depend only on its arguments and weights, with preserve_rng_state=True. Draw from "
        "a generator of your own, from Python's or from NumPy's outside it and pass the result in, and change no "
        "state, cache or mode between the forward pass and the end of the backward pass."
    )


def _scope_of(path: str, step: SampledStep) -> str | None:
    """The part that a module lies in, or else that of its first tensor."""
    around = (output.scope for output in step.layout.outputs if is_within(path, output.path))
    inside = (step.parts.name_of(row) for row, tensor in enumerate(step.tensors) if is_within(tensor.path, path))
    return next((scope for scope in around if scope in step.names), None) or next(inside, None)
