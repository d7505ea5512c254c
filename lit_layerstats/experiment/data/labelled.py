"""Texts or sequences with a class each, from CSV, TSV, JSON Lines or FASTA."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_layerstats.experiment.data.base import Columns, StepData
from lit_layerstats.experiment.data.columns import Wanted
from lit_layerstats.experiment.data.labelled_cache import cached_examples
from lit_layerstats.experiment.data.notes import some_of
from lit_layerstats.experiment.data.splitting import (
    Indices,
    check_n_way,
    held_out_of,
    members_of,
    split,
    untested,
)
from lit_layerstats.experiment.data.token_store import TokenStore
from lit_layerstats.experiment.data.tokenizers import load_tokenizer
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.settings import check_number
from lit_layerstats.experiment.shots import drawn


@dataclass(frozen=True)
class PaddedRows:
    """Some of a store's texts with their labels. A batch is padded on the right to its longest."""

    store: TokenStore
    texts: Indices
    labels: Indices
    pad_token_id: int

    @property
    def count(self) -> int:
        return len(self.texts)

    def take(self, indices: Sequence[int]) -> Columns:
        spans = self.store.bounds(self.texts[list(indices), None] + [0, 1])
        lengths = spans[:, 1] - spans[:, 0]
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.pad_token_id, np.int64)
        ids[mask] = self.store.read(spans.tolist())[0]
        columns = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": self.labels[list(indices)]}
        return {name: torch.from_numpy(column) for name, column in columns.items()}


class LabelledData(StepData):
    """A shot's name is its place among the file's examples. conf/dataset/labelled.yaml describes the arguments."""

    split_keys = ("held_out", "min_examples")

    def __init__(
        self,
        path: str,
        text_column: str | int | None,
        label_column: str | int | None,
        separator: str | None,
        quoted: bool | None,
        max_length: int,
        min_examples: int,
        test_examples: int | None,
        held_out: float | Sequence[str] | None,
        tokenizer: str | None,
        *,
        phase: str,
        novel_settings: Mapping[str, Any],
        batch_size: int,
        seed: int,
        token_cache: str,
        every_class_is_novel: bool = False,
        is_tuning: bool = False,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        if tokenizer is None:
            raise ExperimentError(
                "dataset=labelled needs a tokenizer: use model=hf_classifier, or set dataset.tokenizer"
            )
        for key, value, least in (("max_length", max_length, 3), ("min_examples", min_examples, 0)):
            check_number(f"dataset.{key}", value, int, least)
        if test_examples is not None:
            check_number("dataset.test_examples", test_examples, int, 1)
        path, coder = str(path), load_tokenizer(tokenizer)
        wanted, length = Wanted(text_column, label_column, separator, quoted), min(max_length, coder.model_max_length)
        folder, facts = cached_examples(path, token_cache, wanted, coder, length)
        store, classes = TokenStore(folder, facts), np.load(folder / "classes.npy")
        self.notes += [f"{path}: {note}" for note in facts["notes"]]
        self.made_from = {os.path.realpath(os.path.expanduser(path)): facts["contents"]}
        members = self._common(members_of(classes, np.load(folder / "kept.npy"), facts["classes"]), min_examples)
        novel = novel_settings if phase == "novel" else None
        self.has_every_class = every_class_is_novel or held_out is None
        members = {
            name: members[name] for name in _of_the_phase(members, novel, None if self.has_every_class else held_out)
        }
        self.notes += untested(members)
        train, validation, test = split(members, novel, self.notes, test_examples, is_tuning=is_tuning)
        test = test[(store.bounds(test + 1) - store.bounds(test)).argsort(kind="stable")]  # Alike lengths pad least.
        self.shots = train.tolist() if novel else None
        numbers = {name: number for number, name in enumerate(members)}
        labels = np.array([numbers.get(name, -1) for name in facts["classes"]], np.int64)[classes]
        pad = next((token for token in (coder.pad_token_id, coder.eos_token_id) if token is not None), 0)
        self.train, self.test = (PaddedRows(store, part, labels[part], pad) for part in (train, test))
        if len(validation):
            self.validation = PaddedRows(store, validation, labels[validation], pad)
        examples = f"{facts['contents']} {facts['digest']}".encode()
        self.fingerprint = hashlib.sha256(examples + train.tobytes() + test.tobytes()).hexdigest()[:16]
        self.model_arguments = {"num_classes": len(members), "max_length": length, "vocab_size": facts["vocab_size"]}
        self.conventions = {"tokenizer": coder, "pad_token_id": pad}

    def _common(self, members: dict[Hashable, Indices], least: int) -> dict[Hashable, Indices]:
        if rare := [repr(name) for name, own in members.items() if len(own) < least]:
            self.notes.append(f"left out the classes of under {least} examples: {some_of(rare)}")
        return {name: own for name, own in members.items() if len(own) >= least}


def _of_the_phase(classes: Mapping[Any, Any], novel: Mapping[str, Any] | None, held_out: object) -> list[Any]:
    """With nothing held out, either phase has every class."""
    names = list(classes)
    if held_out is not None:
        held = set(held_out_of(names, held_out))
        names = [name for name in names if (name in held) == bool(novel)]
    if novel and (n_way := novel.get("n_way")) is not None:
        check_n_way(n_way, len(names))
        chosen = set(drawn(names, n_way, novel["shuffle_seed"]))
        names = [name for name in names if name in chosen]
    return names
