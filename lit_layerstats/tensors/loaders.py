"""What a loader has been told, read without taking a batch from it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)


class LoaderSettings(NamedTuple):
    """Numbers, so that ranks can merge them. What isn't known is NaN."""

    batch_size: float = math.nan
    """How many examples it collates for this rank."""
    length: float = math.nan
    """In batches."""
    workers: float = math.nan
    is_shuffled: float = math.nan


def settings_of(loader: object) -> LoaderSettings:
    """A batch sampler of the user's isn't asked for its length, which it may find by drawing all of its batches."""
    loader = getattr(loader, "base_dataloader", loader) if not getattr(loader, "split_batches", False) else None
    if not isinstance(loader, DataLoader):
        return LoaderSettings(length=len(loader)) if _is_list_of_batches(loader) else LoaderSettings()
    sampler = loader.batch_sampler
    if getattr(sampler, "split_batches", None) is False:  # Accelerate deals out whole batches of the sampler inside.
        sampler = getattr(sampler, "batch_sampler", None)
    is_plain = type(sampler) is BatchSampler
    is_sized = not isinstance(loader.dataset, IterableDataset) and (is_plain or sampler is None)
    try:
        length = (is_sized and len(loader)) or math.nan
    except (TypeError, NotImplementedError):  # An endless sampler.
        length = math.nan
    batch_size = getattr(sampler, "batch_size", math.nan) if is_plain else math.nan
    is_shuffled = shuffles(loader) is True
    return LoaderSettings(batch_size=batch_size, length=length, workers=loader.num_workers, is_shuffled=is_shuffled)


def settings_of_iterator(iterator: object) -> LoaderSettings:
    """For a `DataLoader` that was begun unseen. Its iterator shows only the size and the number of its batches."""
    sampler: Any = getattr(iterator, "_index_sampler", None)
    if type(sampler) is not BatchSampler:
        return LoaderSettings()
    try:
        return LoaderSettings(batch_size=sampler.batch_size, length=len(sampler) or math.nan)
    except (TypeError, NotImplementedError):  # A stream, or an endless sampler.
        return LoaderSettings()


def _is_list_of_batches(loader: Any) -> TypeGuard[list[Any]]:
    """Lightning takes a list of loaders too."""
    return isinstance(loader, list) and bool(loader) and isinstance(loader[0], Tensor | tuple | list | Mapping)


def shuffles(loader: object) -> bool | None:
    """None if it has no sampler that tells."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Accelerate wraps it on ranks.
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        return getattr(sampler, "shuffle", None)  # A subclass may not have called its __init__.
    if isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
        return True
    return False if isinstance(sampler, SequentialSampler) else None
