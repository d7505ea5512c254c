"""Loads a tokenizer, and runs it over many texts."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_layerstats._extras import require
from lit_layerstats.experiment.errors import ExperimentError

# Tokenizers need some hundred bytes for each character of a batch.
_BATCH_CHARACTERS = 1 << 18

Tokens = tuple[NDArray[Any], NDArray[np.int64]]
"""The ids of some texts end to end, and how many each text has."""


class ByteTokenizer:
    pad_token_id, eos_token_id = 256, 257

    def __len__(self) -> int:
        return 258

    def encode(self, text: str, *, add_special_tokens: bool = False, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        names = {self.pad_token_id: b"<pad>", self.eos_token_id: b"<eos>"}
        return b"".join(names.get(token) or bytes([token]) for token in ids).decode(errors="replace")


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        return ByteTokenizer()
    transformers = require("transformers", extra="examples", purpose="a pretrained tokenizer")
    try:
        return transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        raise ExperimentError(f"the tokenizer {name!r} can't be loaded; check its name or folder: {error}") from None


def digest_of_rules(tokenizer: Any) -> str:
    """Changes when a tokenizer of the same name would give other tokens."""
    if isinstance(tokenizer, ByteTokenizer):
        return "bytes"
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    described = [type(tokenizer).__name__, tokenizer.eos_token_id, getattr(tokenizer, "do_lower_case", None), rules]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def tokenized(tokenizer: Any, texts: Iterable[str], **options: Any) -> Iterator[Tokens]:
    """A batch at a time. The options are those of calling a tokenizer of transformers."""
    for batch in _batches(texts):
        if isinstance(tokenizer, ByteTokenizer):
            rows: Any = [text.encode() for text in batch]
            ids: NDArray[Any] = np.frombuffer(b"".join(rows), np.uint8)
        else:
            rows = tokenizer(batch, verbose=False, return_attention_mask=False, **options)["input_ids"]
            ids = np.fromiter(chain.from_iterable(rows), np.uint32)
        yield ids, np.fromiter(map(len, rows), np.int64)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
