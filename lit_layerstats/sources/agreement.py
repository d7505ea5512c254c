"""Lets ranks compare notes through their key-value store, where one that never comes can't hang the others."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from lit_layerstats._compat.modules import default_store

_NOT_ALL = b"not all came"
_SECONDS_AT_THE_END = 10.0
# Well under the ten minutes after which NCCL gives up on a rank that keeps it waiting.
_SECONDS_BEFORE_A_COLLECTIVE = 120.0


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    tensor_parallel_size: int = 1
    """How many consecutive ranks work on the same batch."""


def _stem() -> str:
    return f"lit_layerstats/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def collect(topic: str, note: bytes, ranks: Ranks) -> list[bytes] | None:
    """Every rank's note, on rank 0 if they all come soon. Else None; the other ranks don't wait."""
    if not dist.is_initialized():
        return None
    store, keys = default_store(), [f"{_stem()}/{topic}/{rank}" for rank in range(ranks.world_size)]
    store.set(keys[ranks.rank], note)
    deadline = time.monotonic() + _SECONDS_AT_THE_END
    while ranks.rank == 0 and time.monotonic() < deadline:
        if store.check(keys):
            notes = [store.get(key) for key in keys]
            for key in keys:
                store.delete_key(key)
            return notes
        time.sleep(0.01)
    return None


def compare_notes(note: str, ranks: Ranks, seconds: float) -> list[str] | None:
    """The distinct notes of all ranks. None, on every rank that came, if some didn't come within `seconds`."""
    store, stem = default_store(), _stem()
    # A meeting is over once it has a verdict. The number of the last one may lag behind, but is never ahead.
    number = store.add(f"{stem}/last meeting", 0)
    while store.check([f"{stem}/{number}/verdict"]):
        number += 1
    verdict, digest = f"{stem}/{number}/verdict", hashlib.sha256(note.encode()).hexdigest()[:32]
    if store.add(f"{stem}/{number}/{digest}/holders", 1) == 1:
        store.set(f"{stem}/{number}/{digest}", note)
        store.append(f"{stem}/{number}/digests", f"{digest} ")
    if store.add(f"{stem}/{number}/arrivals", 1) == ranks.world_size:
        store.set(f"{stem}/last meeting", str(number))
        store.compare_set(verdict, "", store.get(f"{stem}/{number}/digests"))
        _forget(f"{stem}/{number - 1}")
    start = time.monotonic()
    while not store.check([verdict]) and (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.0002 + waited / 8, 0.2))
    # Only the first verdict is kept, so a rank that gives up and one that arrives just then still agree.
    digests = store.compare_set(verdict, "", _NOT_ALL)
    if digests == _NOT_ALL:
        return None
    return [store.get(f"{stem}/{number}/{each}").decode() for each in digests.decode().split()]


def _forget(meeting: str) -> None:
    """All ranks have come to a later meeting, so none will read this one again. The store would grow for ever."""
    store = default_store()
    if store.check([f"{meeting}/digests"]):
        digests = store.get(f"{meeting}/digests").decode().split()
        for key in ("verdict", "arrivals", "digests", *digests, *(f"{digest}/holders" for digest in digests)):
            store.delete_key(f"{meeting}/{key}")


@contextmanager
def preparing(work: str, rows: Iterable[int], ranks: Ranks) -> Iterator[None]:
    """Put all that may fail before a collective inside. After it, either every rank goes on or every rank raises.

    `rows` are the tensors that it is about. A rank that is late may meet the others at their next collective.
    """
    note = f"{work} {sorted(rows)}"
    try:
        yield
    except Exception:
        compare_notes(f"failed to {work}", ranks, _SECONDS_BEFORE_A_COLLECTIVE)
        raise
    if compare_notes(note, ranks, _SECONDS_BEFORE_A_COLLECTIVE) != [note]:
        raise RuntimeError(f"another rank wasn't ready to {work}")
