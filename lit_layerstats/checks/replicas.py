"""Ranks that should hold the same weights and don't, and ranks that should have different batches and don't."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.capture.modules import ignored_by_ddp
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.evidence import bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.layout import words
from lit_layerstats.stats.base import Merge, Merged, Plan, Reading, Source
from lit_layerstats.stats.snapshot import Flags, Floats, SourceStats
from lit_layerstats.summary import Column, Summarizer
from lit_layerstats.summary.deferred import MaybeDeferred, apply
from lit_layerstats.tensors.fingerprints import contents_of, fingerprint
from lit_layerstats.tensors.model_view import ModelView

# Machines of different kinds may round the same sum differently.
_ROUNDING = 1e-5
# A float32 that is held as a float64 leaves these bits free, so each maximum can say which rank it came from.
_RANK_BITS = (1 << 29) - 1

_START_ALIKE = "Give all ranks the same weights: seed them alike, load on each, or broadcast from rank 0."
_STEP_ALIKE = "Let no rank skip a step, change a weight or follow a learning rate on its own."
_REDUCE = (
    "DDP reduces only the parameters that it found: move, cast and add all of them before wrapping the model. Call the "
    "wrapped model, and not its .module, outside no_sync()."
)


@dataclass(frozen=True)
class Replicas:
    """Arrays have an entry for each tensor, NaN for one that ranks may rightly hold differently."""

    gap: Floats
    """By how much of its rms a tensor's mean or standard deviation differs between two ranks."""
    ranks: Floats
    """[2, tensors]: those two."""
    is_constant: Flags
    are_managed: bool
    """Whether a wrapper or the loop has undertaken to keep them equal."""
    batch: float
    """A checksum of the batch if all data-parallel ranks have the same one, and else NaN."""
    is_reduced: Floats | None = None
    """1 where all ranks stepped on the same gradient, and 0 where they didn't."""
    data_parallel_ranks: int = 1


class Fingerprints(Source):
    """Collects fingerprints of each rank's weights and batch. Their extremes tell whether all ranks agree."""

    name = "replicas"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._has_other_ranks = plan.ranks.world_size > 1 and bool(plan.layout.tensors)
        self._weights = self.declare(Merge.MAX, 4 * len(plan.layout.tensors) if self._has_other_ranks else 0)
        self._gradients = self.declare(Merge.MAX, self._weights.rows // 2)
        self._batch = self.declare(Merge.MAX, 2)
        self._are_managed = self.declare(Merge.MAX, 1)
        self._summarize = Summarizer()
        self._summarize_gradients = Summarizer()

    def clear(self) -> None:
        self._prints: Tensor | None = None
        self._spreads: Tensor | None = None
        self._checksum: MaybeDeferred | None = None

    def start_batch(self) -> None:
        """Before the step, so that the first diagnostic step shows what the ranks started from."""
        if self._prints is not None or not self._has_other_ranks:
            return
        if any(hasattr(optimizer, "averager") for optimizer in self.step.training.optimizers):
            return  # Local SGD lets the copies part between two averagings.
        table = self._summarize(self._copies(self.step.training.view), self.plan.device)
        size = table[:, Column.SIZE]
        moments = torch.stack([table[:, Column.MEAN], (table[:, Column.M2] / size).sqrt()]).float().nan_to_num()
        marked = torch.cat([moments, -moments]).double().view(torch.int64) | self.plan.ranks.rank
        self._prints = torch.where(size > 0, marked.view(torch.float64), -math.inf).flatten()

    def _copies(self, view: ModelView) -> list[Tensor | None]:
        """The parameters of which every rank should hold a copy, and None in place of the others."""
        ignored = ignored_by_ddp(view.inventory.every_module)
        copies = []
        for tensor, parameter in zip(self.plan.layout.tensors, view.parameters, strict=True):
            is_synced = parameter.requires_grad and view.sharding.is_plain(parameter) and id(parameter) not in ignored
            # Megatron and DeepSpeed mark the plain tensors that each rank has its own of.
            is_own = getattr(parameter, "tensor_model_parallel", False) or not getattr(parameter, "allreduce", True)
            copies.append(parameter if is_synced and not is_own and not words.is_expert(tensor.path) else None)
        return copies

    def see_batch(self, batch: object) -> None:
        if self._checksum is not None or not self._has_other_ranks:
            return
        self._checksum = fingerprint(contents_of(batch), self.plan.device)

    def before_step(self, groups: Mapping[int, Mapping[str, Any]]) -> None:
        """The gradients tell why weights differ."""
        if self._prints is None:
            return
        copies = enumerate(self._copies(self.step.training.view))
        gradients = [each.grad if each is not None and row in groups else None for row, each in copies]
        table = self._summarize_gradients(gradients, self.plan.device)
        spread = (table[:, Column.M2] + table[:, Column.MEAN].square()).nan_to_num()
        spreads = torch.where(table[:, Column.SIZE] > 0, torch.stack([spread, -spread]), -math.inf).flatten()
        self._spreads = spreads if self._spreads is None else torch.maximum(self._spreads, spreads)

    def end_step(self) -> None:
        if not self._has_other_ranks:
            return
        self._weights.value = self._prints
        self._gradients.value = self._spreads
        self._are_managed.value = np.array([self.step.training.has_replicas])
        ranks = self.plan.ranks
        if ranks.rank % ranks.tensor_parallel_size == 0 and ranks.world_size > ranks.tensor_parallel_size:
            unknown = np.full(2, math.inf)
            self._batch.value = unknown if self._checksum is None else apply(_both_signs, self._checksum)

    def result(self, merged: Merged) -> Replicas | None:
        if not self._has_other_ranks:
            return None
        bits = np.ascontiguousarray(merged[self._weights]).view(np.int64).reshape(2, 2, -1)
        highest, lowest = (bits & ~_RANK_BITS).view(np.float64) * [[[1]], [[-1]]]
        ranks = bits & _RANK_BITS
        with np.errstate(invalid="ignore"):
            gaps = (highest - lowest) / np.maximum(np.hypot(*np.maximum(abs(highest), abs(lowest))), 1e-30)
            most, negated_least = merged[self._gradients].reshape(2, -1)
            is_reduced = np.where(most >= 0, most + negated_least <= _ROUNDING * most, math.nan)
        high, negated_low = merged[self._batch]
        return Replicas(
            gap=gaps.max(0),
            ranks=np.where(gaps[0] > gaps[1], ranks[:, 0], ranks[:, 1]).astype(np.float64),
            is_constant=highest[1] == 0,
            are_managed=bool(merged[self._are_managed][0] > 0),
            batch=float(high) if math.isfinite(high) and high == -negated_low else math.nan,
            is_reduced=is_reduced,
            data_parallel_ranks=self.plan.ranks.world_size // self.plan.ranks.tensor_parallel_size,
        )

    def interpret(self, merged: Merged) -> Reading:
        """The gaps, for a finding's chart."""
        replicas = self.result(merged)
        if replicas is None:
            return Reading()
        layout = self.plan.layout
        values = {"size": np.where(np.isfinite(replicas.gap), layout.sizes, 0), "gap": replicas.gap}
        return Reading({self.name: SourceStats(layout.scopes[-len(layout.tensors) :], values)})


class ReplicasDiverged(BuiltInCheck):
    """Data-parallel ranks apply the same gradient to the same weights, so their copies keep the same bits. The
    threshold is on the gap between two ranks' mean or standard deviation of a tensor, as a fraction of its rms.
    """

    threshold = _ROUNDING
    collectors = (Fingerprints,)
    patience = 2

    @dataclass
    class State:
        own: list[str] | None = None
        """The paths of the tensors that each rank has its own of."""
        was_equal: bool | None = None

    state: State

    def examine(self, step: SampledStep) -> Detection | None:
        replicas = step.read(Fingerprints)
        limit = self.threshold
        if self.state.own is None:
            self.state.own = _cut_by_hand(step, replicas, limit)
        own = set(self.state.own)
        gaps = np.nan_to_num(replicas.gap) * np.array([tensor.path not in own for tensor in step.tensors])
        if self.state.was_equal is None:
            self.state.was_equal = bool(gaps.max() <= limit)
        if gaps.max() <= limit:
            return None
        of_matrices = gaps * step.parts.is_matrix
        row = int(np.argmax(of_matrices if of_matrices.max() > limit else gaps))
        path = step.tensors[row].path
        low, high = sorted(map(int, replicas.ranks[:, row]))
        cause, advice = self._cause(replicas, row)
        return Detection(
            f"{path} differs between rank {low} and rank {high} before step {step.step}, by {gaps[row]:.2g} of its "
            f"size; {int((gaps > limit).sum())} tensors differ in all. Each rank is training a model of its own."
            f"{cause}",
            advice=advice,
            scope=step.parts.name_of(row),
            tensor=path,
            limit=limit,
            source="weight",
            value=gaps[row],
            rank=high,
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(source="replicas", statistic="gap", limit=self.threshold, bad="high", shows="tensor")

    def _cause(self, replicas: Replicas, row: int) -> tuple[str, str]:
        """The end of the message, and the advice."""
        is_reduced = math.nan if replicas.is_reduced is None else replicas.is_reduced[row]
        start_alike = "" if self.state.was_equal else f"{_START_ALIKE} "
        if is_reduced == 0:
            advice = _REDUCE if replicas.are_managed else "Wrap the model in DDP, or average its gradients yourself."
            return " Its gradient differs too: the gradients weren't reduced over the ranks.", start_alike + advice
        if not self.state.was_equal:
            return "", _START_ALIKE
        if is_reduced == 1:
            return " Its gradient is the same on all ranks, so the reduction is ruled out.", _STEP_ALIKE
        return "", f"{_REDUCE} {_STEP_ALIKE}"


class SameDataOnRanks(BuiltInCheck):
    """The mean of equal gradients is one rank's gradient, so the other ranks add nothing. The threshold is how many
    different batches in a row all must have shared: one that never changes is a full batch, or a dummy for the data.
    """

    threshold = 3.0
    collectors = (Fingerprints,)

    @dataclass
    class State:
        own: list[str] | None = None
        """The paths of the tensors that each rank has its own of."""
        seen: list[float] = field(default_factory=list)
        """The checksums of the latest batches that all ranks had."""

    state: State

    def has_seen_enough(self, step: SampledStep) -> bool:
        return step.age + 1 >= self.threshold

    def examine(self, step: SampledStep) -> Detection | None:
        replicas = step.read(Fingerprints)
        state = self.state
        if state.own is None:
            state.own = _cut_by_hand(step, replicas, _ROUNDING)
        # Ranks that hold different parts of a model rightly work on one batch.
        if math.isnan(replicas.batch) or state.own:
            state.seen = []
            return None
        state.seen = list(dict.fromkeys([*state.seen, replicas.batch]))[-math.ceil(self.threshold) - 1 :]
        if len(state.seen) < self.threshold:
            return None
        counts = {"data-parallel ranks": replicas.data_parallel_ranks, "different batches among them": 1}
        return Detection(
            f"All data-parallel ranks have had the same batch in the last {len(state.seen)} samples, up to step "
            f"{step.step}, so they all do the work of one.",
            advice=f"Use {step.words['sampler']}. Data that is drawn at random needs another seed on each rank.",
            limit=self.threshold,
            source="grad",
            value=len(state.seen),
            chart=Chart(evidence=bars(f"ranks and batches, in each of the last {len(state.seen)} samples", counts)),
        )


def _both_signs(checksum: Tensor) -> Tensor:
    """The ranks' maxima of these are each other's negatives only if all have the same, known checksum."""
    return torch.cat([checksum, -checksum]).nan_to_num(math.inf)


def _cut_by_hand(step: SampledStep, replicas: Replicas, limit: float) -> list[str]:
    """With no wrapper to say so, a model may be cut up by hand. Then the copies are the tensors that began alike, and
    these are the others.
    """
    is_alike = (replicas.gap <= limit) & ~replicas.is_constant
    is_cut = not replicas.are_managed and (replicas.gap > limit).any() and is_alike.any()
    return [step.tensors[row].path for row in np.flatnonzero(~is_alike & is_cut)]
