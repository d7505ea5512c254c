"""Tokenizes a file of labelled examples into an entry of the cache, and finds its repeats."""

import hashlib
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lit_layerstats.experiment.data.cache import Facts, entry_for
from lit_layerstats.experiment.data.columns import Example, Wanted
from lit_layerstats.experiment.data.families import read_families
from lit_layerstats.experiment.data.fasta import is_fasta
from lit_layerstats.experiment.data.json_lines import is_json, read_json_lines
from lit_layerstats.experiment.data.notes import counted, some_of
from lit_layerstats.experiment.data.splitting import Screening, screen
from lit_layerstats.experiment.data.tables import read_table
from lit_layerstats.experiment.data.token_store import write_tokens
from lit_layerstats.experiment.data.tokenizers import Tokens, digest_of_rules, tokenized
from lit_layerstats.experiment.errors import ExperimentError

_MOST_UNKNOWN = 0.25
# The version of the rules by which a file's examples are found. Entries of version 1 don't state theirs.
_RULES = 2


def cached_examples(path: str, root: str, wanted: Wanted, tokenizer: Any, max_length: int) -> tuple[Path, Facts]:
    """The file's entry in the cache. One that other rules wrote is used only if today's find the same examples."""
    options = [astuple(wanted), max_length, digest_of_rules(tokenizer)]
    write = partial(_write_examples, path=path, wanted=wanted, tokenizer=tokenizer, max_length=max_length)
    folder, facts = entry_for(path, root, options, write)
    if facts.get("rules") != _RULES:
        contents = hashlib.sha256()
        for example in _complete(_read(path, wanted, None)[1], []):
            contents.update(_as_bytes(example))
        if contents.hexdigest()[:16] != facts["contents"]:
            return entry_for(path, root, [*options, _RULES], write)
    return folder, facts


def _as_bytes(example: Example) -> bytes:
    return f"{example.text}\n{example.label}\n".encode()


def _write_examples(folder: Path, path: str, wanted: Wanted, tokenizer: Any, max_length: int) -> Facts:
    """Beside the tokens it writes `classes.npy`, each example's class, and `kept.npy`, the examples to use.

    Two examples are the same if the model is given the same tokens.
    """
    how, examples = _read(path, wanted, "Tokenizing")
    numbers: dict[str, int] = {}
    classes, digests, lacking, counts = array("q"), bytearray(), list[str](), np.zeros(3, np.int64)

    contents, highest = hashlib.sha256(), [0]

    def texts() -> Iterator[str]:
        for example in _complete(examples, lacking):
            classes.append(numbers.setdefault(example.label, len(numbers)))
            contents.update(_as_bytes(example))
            yield example.text

    def batches() -> Iterator[Tokens]:
        for ids, lengths in tokenized(tokenizer, texts(), truncation=True, max_length=max_length):
            for start, end in pairwise([0, *lengths.cumsum()]):
                digests.extend(hashlib.blake2b(ids[start:end].data, digest_size=16).digest())
            unknown = 0 if tokenizer.unk_token_id == tokenizer.eos_token_id else (ids == tokenizer.unk_token_id).sum()
            own = len(ids) - len(lengths) * tokenizer.num_special_tokens_to_add()
            counts[:] += (own, unknown, (lengths >= max_length).sum())
            highest.append(int(ids.max(initial=0)))
            yield ids, lengths

    facts = write_tokens(folder, batches(), len(tokenizer))
    tokens, unknown, cut = counts.tolist()
    if not classes:
        raise ExperimentError(f"{path} has no example with both a text and a label, taking {how}")
    if unknown > _MOST_UNKNOWN * tokens:
        raise ExperimentError(
            f"{unknown / tokens:.0%} of the tokens of {path} are unknown to {tokenizer.name_or_path}: set model.name "
            "to a model of this kind of data, such as facebook/esm2_t6_8M_UR50D for proteins in upper case, and check "
            "that its tokenizer was saved with it"
        )
    screening = screen(digests, np.array(classes))
    np.save(folder / "classes.npy", classes)
    np.save(folder / "kept.npy", screening.kept)
    notes = [f"{len(classes)} examples of {len(numbers)} classes, with {how}", *_doubtful(list(numbers))]
    if lacking:
        notes.append(f"dropped {counted(len(lacking), 'row')} without a text or a label: {some_of(lacking)}")
    if cut:
        notes.append(f"cut {counted(cut, 'example')} at {max_length} tokens; see dataset.max_length")
    notes += screening.notes(_described(path, wanted, screening).__getitem__)
    return facts | {
        "rules": _RULES,
        "contents": contents.hexdigest()[:16],
        "vocab_size": max(highest) + 1,
        "classes": list(numbers),
        "notes": notes,
    }


def _read(path: str, wanted: Wanted, doing: str | None) -> tuple[str, Iterator[Example]]:
    if is_fasta(path):
        return read_families(path, wanted.label_column, doing)
    return (read_json_lines if is_json(path) else read_table)(path, wanted, doing)


def _complete(examples: Iterator[Example], lacking: list[str]) -> Iterator[Example]:
    """With one space between words, and accents composed. The places of the others go into `lacking`."""
    for example in examples:
        text, label = (" ".join(unicodedata.normalize("NFC", own).split()) for own in (example.text, example.label))
        if text and label:
            yield Example(text, label, example.place)
        else:
            lacking.append(example.place)


def _described(path: str, wanted: Wanted, screening: Screening) -> dict[int, str]:
    """The texts weren't kept, so those that a message names are read again."""
    if not (named := {index for pair in screening.named for index in pair}):
        return {}
    examples = enumerate(islice(_complete(_read(path, wanted, None)[1], []), max(named) + 1))
    return {index: f"{own.place} ({own.text[:60]!r} as {own.label!r})" for index, own in examples if index in named}


def _doubtful(labels: list[str]) -> list[str]:
    alike = defaultdict(list)
    for label in labels:
        alike[label.casefold().removesuffix(".0")].append(repr(label))
    twins = [" and ".join(own) for own in alike.values() if len(own) > 1]
    notes = [f"these labels differ only in spelling, and count as different classes: {some_of(twins)}"] if twins else []
    blanks = [label for label in labels if label.casefold() in ("na", "n/a", "nan", "null", "-1")]
    return notes + [f"the label {label!r} counts as a class: empty it if it stands for no label" for label in blanks]
