"""Reads the many ways of marking padding: masks of either polarity, additive masks, and lengths.

Nothing here reads a value back from the device. So where a mask's polarity depends on its values, the device decides.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.batches.padding import is_open
from lit_layerstats.summary.table import move


class Side(Enum):
    """Whose positions a name speaks of."""

    OWN = r"|self_attn_|input_|inputs_|x_|seq_|sequence_|token_|attn_"
    SOURCE = r"src_|source_|enc_|encoder_"
    TARGET = r"tgt_|trg_|target_|dec_|decoder_"


_PADDING = r"(key_)?pad(ding)?_masks?"
_LENGTHS = r"lengths|lens|(?<=_)len(gth)?"
_LABELS = re.compile(r"label|target|transcript|^(y|ys|tgt|trg)(_|$)")
_IS_TORCHS = re.compile(r"(src|tgt)_key_padding_mask")


@lru_cache(maxsize=1024)
def side_of(name: object) -> Side | None:
    """None for a name that isn't one for padding."""
    return next((side for side in Side if re.fullmatch(f"({side.value})({_PADDING}|{_LENGTHS})", str(name))), None)


class Mask:
    """One description of padding. It is read when it is first needed, and owns the forms that have fitted outputs."""

    def __init__(self, given: object, read: Callable[[], Tensor | None], *, is_certain: bool = True) -> None:
        self.given = given
        self.is_certain = is_certain
        """False where its polarity is inferred."""
        self._read = read
        self.forms: dict[tuple[object, ...], Tensor | None] = {}

    @cached_property
    def real(self) -> Tensor | None:
        """`[rows, length]`, and True on real positions."""
        return self._read()


def known_mask(real: Tensor | None) -> Mask | None:
    return None if real is None else Mask(real, lambda: real)


def torchs_mask(given: object) -> Mask | None:
    """A `key_padding_mask` as torch's own modules take it: padding is True, or -inf."""
    if not isinstance(given, Tensor) or (rows := _as_rows(given)) is None:
        return None
    return Mask(given, lambda: ~_is_marked(rows))


class MaskReader:
    """Owns what a run's batches have shown of each mask's polarity, and whether one step's has been left in doubt."""

    def __init__(self, weight_shapes: Iterable[tuple[int, ...]] = ()) -> None:
        shapes = [shape for shape in weight_shapes if len(shape) > 1]
        self._channels = {shape[1] for shape in shapes if len(shape) == 3}
        self._features = {shape[1] for shape in shapes if len(shape) == 2}
        self._votes: dict[tuple[str, str], Tensor] = {}
        self.doubt: Tensor | None = None
        self.inferred: dict[str, None] = {}
        """The names of the masks whose polarity was inferred."""

    def by_name(self, name: str, fields: Mapping[Any, Any], place: str) -> Mask | None:
        """For a name that speaks of padding or of lengths. `place` is the module that was given `fields`."""
        given = fields[name]
        if "pad" not in name:
            return self.of_lengths(name, fields)
        if _IS_TORCHS.fullmatch(name):
            return torchs_mask(given)
        if not isinstance(given, Tensor) or (rows := _as_rows(given)) is None:
            return None
        return Mask(given, partial(self._read_padding_mask, rows, name, place), is_certain=False)

    def _read_padding_mask(self, rows: Tensor, name: str, place: str) -> Tensor:
        marked = _is_marked(rows)
        votes = _has_full_row(marked).int() - _has_full_row(~marked).int()
        if rows.is_floating_point():  # An additive mask marks what it blocks.
            votes = torch.where((rows < 0).any(), -1, votes)
        # Most code follows torch under this name. FlashAttention's doesn't, so the values come first.
        return self._decide(marked, votes, name, place, otherwise=-1 if "key_pad" in name else 0)

    def of_unnamed(self, marked: Tensor, name: str, *, is_boolean: bool) -> Mask:
        """For a `mask_key` whose name says nothing. It marks the real positions, unless its values say otherwise."""

        def read() -> Tensor:
            starts_marked = marked[:, :1].any()
            has_blank_row = _has_full_row(~marked)
            if not is_boolean:
                return marked ^ (has_blank_row & ~starts_marked & ~_has_full_row(marked))
            votes = _has_full_row(marked).int() - has_blank_row.int()
            return self._decide(marked, votes, name, "", otherwise=starts_marked.int())

        return Mask(marked, read, is_certain=False)

    def _decide(self, marked: Tensor, votes: Tensor, name: str, place: str, otherwise: Tensor | int) -> Tensor:
        """Votes over 0 say that the marked positions are the real ones. With no verdict, all positions count.

        An example is never all padding, so a row of one value casts a vote. Other rows can't: padding on the right
        under one polarity looks like padding on the left under the other.
        """
        if (earlier := self._votes.get((place, name))) is not None and earlier.device == votes.device:
            votes = votes + earlier
        self._votes[place, name] = votes
        verdict = torch.where(votes != 0, votes, otherwise)
        is_open_question = verdict == 0
        self.inferred[name] = None
        self.doubt = is_open_question if self.doubt is None else is_open_question | move(self.doubt, votes.device)
        return (marked == (verdict > 0)) | is_open_question

    def of_lengths(self, key: object, fields: Mapping[Any, Any]) -> Mask | None:
        """Lengths count the positions of the input beside them: the one that is named like them, or else the longest.

        A layer's output may have fewer positions than that, and then they don't fit it.
        """
        given = fields[key]
        is_list = isinstance(given, list | tuple) and all(type(length) is int for length in given)
        is_tensor = isinstance(given, Tensor) and given.dim() == 1 and given.dtype in (torch.int32, torch.int64)
        if not (is_list or is_tensor):
            return None
        lengths: Any = given
        inputs = {str(name): x for name, x in fields.items() if isinstance(x, Tensor) and x.dim() > 1}
        stem = str(key).partition("_")[0]
        named = [x for name, x in inputs.items() if name.startswith(stem)]
        chosen = named or [x for name, x in inputs.items() if not _LABELS.search(name)]
        labels = [] if named else [x for name, x in inputs.items() if _LABELS.search(name) and len(x) == len(lengths)]
        if not (width := max((self._padded_length(x, len(lengths)) for x in chosen), default=0)):
            return None

        def read() -> Tensor:
            counts = torch.as_tensor(lengths, device=lengths.device if is_tensor else "cpu")
            # Lengths beyond the input's are of something else, as are those that shorter labels have room for.
            label_width = max((x.shape[1] for x in labels if x.shape[1] < width - 1), default=-1)
            is_of_another = (counts > width).any() | (counts <= label_width).all()
            return (torch.arange(width, device=counts.device) < counts[:, None]) | is_of_another

        return Mask(given, read)

    def _padded_length(self, x: Tensor, rows: int) -> int:
        """0 for a tensor that is no batch of `rows` sequences."""
        if x.is_nested or x.dim() == 4:  # Nothing says which side of an image is its time.
            return 0
        if len(x) != rows:
            return len(x) if x.shape[1] == rows else 0
        is_channels_first = x.dim() == 3 and x.shape[1] in self._channels and x.shape[2] not in self._features
        return x.shape[2 if is_channels_first else 1]


def _as_rows(mask: Tensor) -> Tensor | None:
    """`[rows, length]`, from a mask that may have further dimensions of size 1 to broadcast over."""
    if mask.is_nested or not mask.dim() or not mask.numel():
        return None
    if mask.dim() == 1:
        return mask[None]
    if mask.dim() == 2:
        return mask
    return mask.flatten(1) if sum(size > 1 for size in mask.shape[1:]) <= 1 else None


def _is_marked(mask: Tensor) -> Tensor:
    """True where a mask is True or 1, or blocks attention."""
    if not mask.is_floating_point():
        return mask.bool()
    return (mask == 1) | ((mask < 0) & ~is_open(mask))


def _has_full_row(flags: Tensor) -> Tensor:
    return flags.all(1).any()
