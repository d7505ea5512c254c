"""The address table that fused kernels walk: one row a tensor, so the host's work doesn't grow with tensor size."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.summary.kernels.work import DTYPES, Item

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class Field(IntEnum):
    FIRST_CHUNK = 0
    SIZE = 1
    DTYPE = 2
    VALUES = 3
    MINUS = 4  # 0 for none
    MASK = 5  # 0 for none
    RUN = 6  # How many values each element of the mask stands for
    ROW = 7  # Of the result, where that is not the address table's own


def address_table(items: Sequence[Item], chunk: int) -> NDArray[np.int64]:
    """A row for each item, and a last one that holds only the total number of chunks.

    The addresses are good for as long as the caller keeps `items`.
    """
    table = np.zeros((len(items) + 1, len(Field)), np.int64)
    table[:-1, Field.SIZE] = [item.values.numel() for item in items]
    table[:-1, Field.DTYPE] = [_CODES[item.values.dtype] for item in items]
    table[:-1, Field.VALUES] = [item.values.data_ptr() for item in items]
    table[1:, Field.FIRST_CHUNK] = ((table[:-1, Field.SIZE] + (chunk - 1)) // chunk).cumsum()
    for row, (values, mask, minus) in enumerate(items):
        if minus is not None:
            table[row, Field.MINUS] = minus.data_ptr()
        if mask is not None:
            table[row, Field.MASK : Field.ROW] = mask.data_ptr(), values.numel() // mask.numel()
    return table
