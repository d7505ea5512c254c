"""From whatever a collator returns to tensors with known roles and matching shapes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.batches.containers import Fields, Key, fields_of, find_holders
from lit_layerstats.batches.conventions import Conventions
from lit_layerstats.batches.padding import as_rows, shape_mask

PER_TOKEN = ("position_ids", "sequence_ids", "within_seq_position_ids", "global_position_ids")


@dataclass
class Entries:
    """A batch's entries by role. A tensor with a value for each token is [rows, length]."""

    fields: Fields
    names: dict[str, Key]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    mismatches: list[str] = field(default_factory=list)
    """Why an entry is not among `tensors`."""

    @property
    def ids(self) -> Tensor:
        return self.tensors["input_ids"]

    @property
    def is_multi_sequence(self) -> bool:
        return "within_seq_position_ids" in self.names or "global_position_ids" in self.names

    def given(self, role: str) -> Any:
        return self.fields[self.names[role]] if role in self.names else None


def read_entries(batch: object, conventions: Conventions) -> Entries:
    """Nothing here reads a value back from the device."""
    holders = find_holders(batch, conventions.keys["input_ids"])
    if len(holders) != 1:
        found = "several batches in one: pass them one at a time" if holders else "no token ids"
        raise ValueError(
            f"this {type(batch).__name__} holds {found}. Its keys are {list(fields_of(batch))}, and the token ids are "
            f"expected under {conventions.keys['input_ids'][0]!r}; name another key with keys={{'input_ids': ...}}"
        )
    fields = fields_of(holders[0])
    present = {key for key, value in fields.items() if value is not None}
    names = {role: key for role, keys in conventions.keys.items() for key in reversed(keys) if key in present}
    entries = Entries(fields, names)
    ids = as_tensor(entries.given("input_ids"))
    if ids is None or ids.ndim == 0 or not ids.numel() or ids.is_floating_point():
        raise ValueError(
            f"{names['input_ids']!r} must be integer token ids in non-empty rows of one length, so collate and pad "
            f"them first; got {_describe(entries.given('input_ids'))}. The batch's keys are {list(fields)}"
        )
    entries.tensors["input_ids"] = as_rows(ids)
    for role in names:
        if role != "input_ids":
            _take(entries, role, ids, conventions)
    return entries


def as_tensor(value: object) -> Tensor | None:
    """None for anything but numbers in a regular array."""
    if isinstance(value, Tensor):
        # Torch has few ops for the wide unsigned types, and in a byte -100 is 156.
        is_unsigned = value.dtype in (torch.uint16, torch.uint32, torch.uint64) or (
            value.dtype == torch.uint8 and value.ndim < 3
        )
        return None if value.is_nested else value.long() if is_unsigned else value.detach()
    try:
        array = np.array(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)


def _take(entries: Entries, role: str, ids: Tensor, conventions: Conventions) -> None:
    given, (rows, length) = entries.given(role), entries.ids.shape
    if role == "context":
        fits = len(given) == rows if isinstance(given, list | tuple) else rows == 1 or not isinstance(given, str)
        fitted = None
    else:
        tensor = as_tensor(given)
        if tensor is not None and _is_for_something_else(role, tensor, ids, conventions):
            return
        fitted = (
            None if tensor is None else _fit(role, tensor.to(ids.device, non_blocking=not ids.is_cpu), ids, conventions)
        )
        fits = fitted is not None
    if fitted is not None:
        entries.tensors[role] = fitted
    elif not fits:
        expected = f"{rows} values, one a row" if role.startswith("context") else f"shape [{rows}, {length}]"
        entries.mismatches.append(
            f"{entries.names[role]!r} is {_describe(given)}; expected {expected}, to go with "
            f"{entries.names['input_ids']!r}. Usually one was padded, cut or shifted and the other was not."
        )


def _is_for_something_else(role: str, tensor: Tensor, ids: Tensor, conventions: Conventions) -> bool:
    """A label for each row, or the several position axes of a model for images and text."""
    if role == "labels" and conventions.objective is None:
        return tensor.is_floating_point() or (
            tensor.shape in (ids.shape[:1], (len(ids), 1), ()) and tensor.shape != ids.shape
        )
    return role == "position_ids" and tensor.ndim == 3 and tensor.shape[1:] == ids.shape


def _fit(role: str, tensor: Tensor, ids: Tensor, conventions: Conventions) -> Tensor | None:
    rows, length = as_rows(ids).shape
    if role == "context_len":
        return tensor.flatten() if tensor.numel() == rows else None
    if tensor.ndim == 0:
        return None
    if role == "cu_seqlens":
        return as_rows(tensor).long() if tensor.numel() and len(as_rows(tensor)) in (1, rows) else None
    if role == "attention_mask":
        mask = shape_mask(tensor, ids)
        if mask is None or mask.shape[-1] != length or len(mask) not in (1, rows):
            return None
        return mask.expand(rows, *mask.shape[1:]) if mask.ndim == 2 or mask.shape[2] in (1, length) else None
    tensor = as_rows(tensor)
    if role in PER_TOKEN:
        is_shared = role == "position_ids" and tensor.shape == (1, length)
        return tensor.expand(rows, length) if is_shared or tensor.shape == (rows, length) else None
    has_own_length = role != "labels" or conventions.objective in (None, "seq2seq")
    return tensor if len(tensor) == rows and (has_own_length or tensor.shape[1] == length) else None


def _describe(value: object) -> str:
    if (tensor := as_tensor(value)) is not None:
        return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)} items" if isinstance(value, list | tuple) else "")
