"""Documents as packed rows of tokens."""

import hashlib
import os
import shutil
import weakref
from collections.abc import Mapping
from itertools import compress, pairwise
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import mkdtemp
from typing import Any

import numpy as np

from lit_layerstats.experiment.data.base import StepData
from lit_layerstats.experiment.data.cache import Facts, entry_for, filled
from lit_layerstats.experiment.data.documents import UNITS, read_documents
from lit_layerstats.experiment.data.notes import counted
from lit_layerstats.experiment.data.packing import COLUMNS, PackedRows
from lit_layerstats.experiment.data.repeats import first_occurrences
from lit_layerstats.experiment.data.token_store import TokenStore, write_tokens
from lit_layerstats.experiment.data.tokenizers import digest_of_rules, load_tokenizer, tokenized
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.progress import progress_bar
from lit_layerstats.experiment.shots import drawn

_MOST_TEST_DOCUMENTS = 200


class TextData(StepData):
    """Test documents are spread evenly over the file: a tenth of it, or half in the novel phase, and at most 200.

    For tuning, the documents beside them are validation documents, unless they are shots.

    A shot's name is its place among the file's different documents. conf/dataset/text.yaml describes the arguments.
    """

    train: PackedRows
    test: PackedRows

    def __init__(
        self,
        path: str | None,
        novel_path: str | None,
        documents: str,
        row_length: int,
        tokenizer: str | None,
        *,
        phase: str,
        novel_settings: Mapping[str, Any],
        batch_size: int,
        seed: int,
        token_cache: str | None = None,
        is_tuning: bool = False,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed)
        is_novel = phase == "novel"
        if is_novel and novel_path is None:
            raise ExperimentError(
                "the novel phase of dataset=text takes k documents of a second file: set dataset.novel_path"
            )
        if row_length < 2:
            raise ExperimentError(f"dataset.row_length must be 2 or more; got {row_length}")
        if documents not in UNITS:
            raise ExperimentError(f"dataset.documents must be {' or '.join(UNITS)}; got {documents!r}")
        coder, path = load_tokenizer(tokenizer), novel_path if is_novel else path
        if coder.eos_token_id is None:
            raise ExperimentError(
                f"the tokenizer {tokenizer!r} has no end-of-sequence token: choose a causal language model"
            )
        store = self._store(None if path is None else str(path), documents, coder, token_cache)
        test = range(1, len(store), max(2 if is_novel else 10, -(-len(store) // _MOST_TEST_DOCUMENTS)))
        validation = set(range(0 if is_novel else 2, len(store), test.step) if is_tuning else ())
        train = [
            range(before + 1, after) for before, after in pairwise([-1, *sorted({*test, *validation}), len(store)])
        ]
        if is_novel:
            if (k := novel_settings["k_shot"]) > (spare := len(store) - len(test)):
                raise ExperimentError(f"{path} has {spare} documents beside its test ones, fewer than k_shot={k}")
            places = np.sort(drawn(range(spare), k, novel_settings["shuffle_seed"]))
            self.shots = shots = (places + np.searchsorted(test - np.arange(len(test)), places, "right")).tolist()
            train = [range(index, index + 1) for index in shots]
            validation -= set(shots)
        pad = coder.eos_token_id if coder.pad_token_id is None else coder.pad_token_id
        self.train = PackedRows(store, train, row_length, pad)
        self.test = PackedRows(store, [range(index, index + 1) for index in test], row_length, pad)
        if is_novel:
            survey = self._survey(is_quiet=True)
        else:
            name = f"rows-{row_length}-{pad}{'-tuning' if is_tuning else ''}"
            survey = filled(store.folder / name, lambda _: self._survey(is_quiet=path is None))
        self.fingerprint = survey["fingerprint"]
        self.train.empty, self.test.empty = (np.array(rows, np.int64) for rows in survey["empty"])
        if validation:
            rows = PackedRows(store, [range(index, index + 1) for index in sorted(validation)], row_length, pad)
            rows.empty = np.concatenate([passed_over for _, passed_over in rows.blocks("labels")])
            self.validation = rows
        self.model_arguments = {"vocab_size": len(coder), "row_length": row_length}
        self.conventions = {"tokenizer": coder, "pad_token_id": pad, "objective": "causal"}

    def _store(self, path: str | None, unit: str, coder: Any, cache: str | None) -> TokenStore:
        """Python's help topics and a pipe are saved as a file first, and cached only while this object lives."""
        if path is not None and cache is not None and not Path(path).expanduser().is_fifo():
            file = path
        else:
            cache = mkdtemp()
            weakref.finalize(self, shutil.rmtree, cache, ignore_errors=True)
            file = _as_file(path, Path(cache, "text"))
        options = (file, "paragraphs" if path is None else unit, coder, path is None)
        entry = entry_for(file, cache, [unit, digest_of_rules(coder)], lambda folder: _tokenize(folder, *options))
        store = TokenStore(*entry)
        if path is not None:
            self.made_from = {os.path.realpath(os.path.expanduser(path)): store.facts["digest"]}
            if repeats := store.facts["repeats"]:
                self.notes.append(f"{path}: dropped {counted(repeats, 'repeat')} of earlier documents")
        return store

    def _survey(self, *, is_quiet: bool) -> Facts:
        """The rows without a target, and the digest of all the others, column by column, that stored cells hold."""
        digest, empty = hashlib.sha256(), []
        total = len(COLUMNS) * (self.train.count_with_empty + self.test.count_with_empty)
        with progress_bar("Packing", total, "", unit_scale=True, disable=is_quiet) as bar:
            for rows in (self.train, self.test):
                for name in COLUMNS:
                    passed_over = []
                    for block, numbers in rows.blocks(name):
                        digest.update(block.data)
                        passed_over += numbers.tolist()
                        bar.update(len(block) + len(numbers))
                empty.append(passed_over)
        return {"fingerprint": digest.hexdigest()[:16], "empty": empty}


def _as_file(path: str | None, spare: Path) -> str:
    if path is None:
        spare.write_text("\n\n".join(topics.values()), encoding="utf-8")
    elif (given := Path(path).expanduser()).is_fifo():
        with given.open("rb") as pipe, spare.open("wb") as file:
            shutil.copyfileobj(pipe, file)
    else:
        return path
    return str(spare)


def _tokenize(folder: Path, path: str, unit: str, coder: Any, is_quiet: bool) -> Facts:
    """Without repeats, so that no test document is also trained on. Each document ends with the end-of-sequence id."""
    is_first = first_occurrences(read_documents(path, unit, None if is_quiet else "Reading"), folder)
    if (count := int(is_first.sum())) < 2:
        raise ExperimentError(f"{path} holds {count} different documents; training and testing need two or more")
    texts = compress(read_documents(path, unit, None if is_quiet else "Tokenizing"), is_first)
    ended = (
        (np.insert(ids.astype(np.uint32), lengths.cumsum(), coder.eos_token_id), lengths + 1)
        for ids, lengths in tokenized(coder, texts, add_special_tokens=False)
    )
    return write_tokens(folder, ended, len(coder)) | {"repeats": len(is_first) - count}
