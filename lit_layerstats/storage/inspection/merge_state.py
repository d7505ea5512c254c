"""Whether a state dict was saved after peft's `merge_adapter()`.

Its names are those of an unmerged model, but its base weights hold the adapter already. Only the values show that.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from lit_layerstats.storage.checkpoints import Checkpoint, CheckpointError
from lit_layerstats.storage.inspection.adapter_names import Adapted
from lit_layerstats.storage.inspection.lora_settings import Settings
from lit_layerstats.storage.inspection.matching import renaming
from lit_layerstats.storage.inspection.merging import merge

# `merge_adapter` merges every layer, so a few tell.
_MOST_WEIGHTS = 8
# A reading is certain if it leaves less than this fraction of the squared distance between two base weights.
_UNEXPLAINED = 0.1
# By chance a reading lowers a squared distance by a few times its mean over the elements. This is five sigma.
_BEYOND_CHANCE = 25
# Training may turn an adapter a little towards its base, which lowers it by less than this fraction.
_BEYOND_TRAINING = 0.01

Reading = tuple[bool, bool]
"""Whether each of two models is merged."""
_NEITHER, _BOTH = (False, False), (True, True)
_READINGS = (_NEITHER, (True, False), (False, True), _BOTH)


@dataclass(frozen=True)
class Model:
    source: str
    tensors: Adapted
    settings: Settings


def already_merged(first: Model, second: Model) -> Reading:
    """Raises if one seems merged, and the other has no base weights that confirm it.

    Two checkpoints of one base differ there by just the adapters that are merged. So adding the adapter of each merged
    one to the other's base weights makes the two equal.
    """
    distances, size = _distances(first, second)
    best = min(distances, key=distances.__getitem__)
    # Where both hold the same adapter, merging both looks like merging neither.
    rival = _BOTH if best == _NEITHER else _NEITHER
    if distances[best] < _UNEXPLAINED * distances[rival]:
        return best
    if _is_clearly_less(distances[best], distances[_NEITHER], size):
        raise _refusal(first if best[0] else second)
    refuse_if_merged(first)
    refuse_if_merged(second)
    return _NEITHER


def refuse_if_merged(model: Model) -> None:
    """With no base to compare with, a merge shows only as weights that shrink when the adapter is taken out."""
    plain = model.tensors.plain
    merged, changed = merge(plain, model.tensors, model.settings)
    with_adapter = without_adapter = 0.0
    size = 0
    for name in _some(changed, plain):
        # A weight that can't be read is reported when it is measured.
        with suppress(Exception):
            weight = plain[name].read().double()
            change = merged[name].read() - weight
            without_adapter += _squared_norm(weight - change)
            with_adapter += _squared_norm(weight)
            size += weight.numel()
    if _is_clearly_less(without_adapter, with_adapter, size):
        raise _refusal(model)


def _is_clearly_less(less: float, more: float, size: int) -> bool:
    """Of two sums of `size` squares."""
    return size > 0 and more - less > less * max(_BEYOND_CHANCE / size, _BEYOND_TRAINING)


def _distances(first: Model, second: Model) -> tuple[dict[Reading, float], int]:
    """The squared distance between the base weights under each reading, and the number of elements that it sums."""
    ours, theirs = first.tensors.plain, second.tensors.plain
    to_theirs, to_ours = renaming(ours, theirs), renaming(theirs, ours)
    theirs_with_our_adapter, changed_in_theirs = merge(theirs, first.tensors, first.settings, to_theirs)
    ours_with_their_adapter, changed_in_ours = merge(ours, second.tensors, second.settings, to_ours)
    distances = dict.fromkeys(_READINGS, 0.0)
    size = 0
    for name in _some(changed_in_ours | set(map(to_ours, changed_in_theirs)), ours):
        with suppress(Exception):
            our_weights = _without_and_with(ours, ours_with_their_adapter, name)
            their_weights = _without_and_with(theirs, theirs_with_our_adapter, to_theirs(name))
            for is_ours_merged, is_theirs_merged in _READINGS:
                gap = our_weights[is_theirs_merged].double() - their_weights[is_ours_merged]
                distances[is_ours_merged, is_theirs_merged] += _squared_norm(gap)
            size += our_weights[0].numel()
    return distances, size


def _without_and_with(plain: Checkpoint, merged: Checkpoint, name: str) -> tuple[Tensor, Tensor]:
    """A weight without and with an adapter, rounded as peft's merge rounds it."""
    weight = plain[name].read()
    return weight, merged[name].read().to(weight.dtype)


def _some(names: set[str], weights: Checkpoint) -> list[str]:
    """Spread over the model's depth."""
    ordered = [name for name in weights if name in names]
    return ordered[:: max(1, math.ceil(len(ordered) / _MOST_WEIGHTS))]


def _squared_norm(tensor: Tensor) -> float:
    return float(tensor.norm()) ** 2


def _refusal(model: Model) -> CheckpointError:
    return CheckpointError(
        f"{model.source} seems to have been saved after merge_adapter(), so its adapter would count twice: compare it "
        "with the very base that was adapted, or save it after unmerge_adapter() or merge_and_unload()"
    )
