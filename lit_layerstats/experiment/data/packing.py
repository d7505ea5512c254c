"""Packs documents into rows of one length."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch.nn.functional import pad

from lit_layerstats.batches.padding import IGNORE_INDEX
from lit_layerstats.experiment.data.base import Columns


def pack(documents: Sequence[Sequence[int]], row_length: int, pad_token_id: int) -> Columns:
    """A document that doesn't fit goes on in the next row as a new sequence. The model is to shift the labels."""
    ids = torch.tensor(list(chain.from_iterable(documents)))
    places = torch.arange(len(ids))
    starts = places % row_length == 0
    starts[torch.tensor([len(document) for document in documents]).cumsum(0)[:-1]] = True
    numbers = starts.cumsum(0)
    columns = {
        "input_ids": (ids, pad_token_id),
        "labels": (ids.masked_fill(starts, IGNORE_INDEX), IGNORE_INDEX),
        "position_ids": (places - (places * starts).cummax(0).values, 0),
        "sequence_ids": (numbers - numbers[places - places % row_length], -1),
    }
    rows = {
        key: pad(values, (0, -len(ids) % row_length), value=filler).view(-1, row_length)
        for key, (values, filler) in columns.items()
    }
    has_targets = (rows["labels"] != IGNORE_INDEX).any(1)
    return {key: values[has_targets] for key, values in rows.items()}
