"""Samples as the bytes of a Parquet part.

Arrays are built from buffers, because `pyarrow.array` imports pandas, which a training process has no use for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lit_layerstats.storage.history_format import FORMAT, FORMAT_KEY, LABELS

if TYPE_CHECKING:
    from lit_layerstats.layout.types import Scope


@dataclass(frozen=True)
class Block:
    """One source at one step, waiting to be written."""

    step: int
    source: str
    scopes: "tuple[Scope, ...]"
    statistics: tuple[str, ...]
    values: NDArray[np.float64]
    """[statistics, scopes]"""


def encode_part(blocks: Sequence[Block]) -> bytes:
    """A row for each scope of each block that has something in it."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Blocks share their layout's few tuples of scopes, so labels are worked out once a tuple, not once a row.
    scopes: list[Scope] = []
    positions: dict[int, NDArray[np.int64]] = {}
    for block in blocks:
        if id(block.scopes) not in positions:
            positions[id(block.scopes)] = len(scopes) + np.arange(len(block.scopes))
            scopes.extend(block.scopes)

    values = _join_values(blocks)
    kept = values["size"] > 0
    scope_of_row = np.concatenate([positions[id(block.scopes)] for block in blocks])[kept]
    block_of_row = np.repeat(np.arange(len(blocks)), [len(block.scopes) for block in blocks])[kept]
    layers = np.array([scope.layer or 0 for scope in scopes], dtype=np.int64)
    has_layer = np.array([scope.layer is not None for scope in scopes], dtype=np.bool_)
    columns = {
        "step": _numbers(np.array([block.step for block in blocks], dtype=np.int64)[block_of_row]),
        "source": _labels([block.source for block in blocks], block_of_row),
        "scope": _labels([scope.name for scope in scopes], scope_of_row),
        "stack": _labels([scope.stack for scope in scopes], scope_of_row),
        "layer": _numbers(layers[scope_of_row], has_layer[scope_of_row]),
        "component": _labels([scope.component for scope in scopes], scope_of_row),
        **{name: _numbers(column[kept]) for name, column in values.items()},
    }
    table = pa.Table.from_arrays(list(columns.values()), names=list(columns), metadata={FORMAT_KEY: str(FORMAT)})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, use_dictionary=list(LABELS), write_statistics=["step"], write_page_checksum=True)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _join_values(blocks: Sequence[Block]) -> dict[str, NDArray[np.float64]]:
    """One column for each statistic that any block has; NaN in the blocks that lack it."""
    kinds = dict.fromkeys(block.statistics for block in blocks)
    names = list(dict.fromkeys(name for kind in kinds for name in kind))
    rows = {kind: np.array([names.index(name) for name in kind]) for kind in kinds}
    joined = np.full((len(names), sum(len(block.scopes) for block in blocks)), np.nan)
    start = 0
    for block in blocks:
        joined[rows[block.statistics], start : start + len(block.scopes)] = block.values
        start += len(block.scopes)
    return dict(zip(names, joined, strict=True))


def _numbers(values: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> Any:
    import pyarrow as pa

    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [bitmap, pa.py_buffer(values)])


def _labels(labels: Sequence[str | None], picks: NDArray[np.int64]) -> Any:
    """`labels[picks]` as a dictionary array."""
    import pyarrow as pa

    codes = {label: code for code, label in enumerate(dict.fromkeys(label for label in labels if label is not None))}
    indices = np.array([-1 if label is None else codes[label] for label in labels], dtype=np.int32)[picks]
    texts = [label.encode(errors="replace") for label in codes]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    dictionary = pa.Array.from_buffers(pa.string(), len(texts), buffers)
    return pa.DictionaryArray.from_arrays(_numbers(np.maximum(indices, 0), indices >= 0), dictionary)
