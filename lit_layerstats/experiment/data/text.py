"""Documents as packed rows of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from lit_layerstats._extras import require
from lit_layerstats.experiment.data.base import Columns, InMemoryData
from lit_layerstats.experiment.data.documents import read_documents
from lit_layerstats.experiment.data.packing import pack
from lit_layerstats.experiment.errors import ExperimentError
from lit_layerstats.experiment.shots import sample_k_shot

_MOST_TEST_DOCUMENTS = 200


class ByteTokenizer:
    pad_token_id, eos_token_id = 256, 257

    def __len__(self) -> int:
        return 258

    def encode(self, text: str, *, add_special_tokens: bool = False, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        names = {self.pad_token_id: b"<pad>", self.eos_token_id: b"<eos>"}
        return b"".join(names.get(token) or bytes([token]) for token in ids).decode(errors="replace")


class TextData(InMemoryData):
    """Test documents are spread evenly over the file: a tenth of it, or half in the novel phase, and at most 200.

    A shot's name is its place among the file's documents. conf/dataset/text.yaml describes the arguments.
    """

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
    ) -> None:
        is_novel = phase == "novel"
        if is_novel and novel_path is None:
            raise ExperimentError(
                "the novel phase of dataset=text takes k documents of a second file: set dataset.novel_path"
            )
        if row_length < 2:
            raise ExperimentError(f"dataset.row_length must be 2 or more; got {row_length}")
        texts = read_documents(novel_path if is_novel else path, documents)
        test = range(1, len(texts), max(2 if is_novel else 10, -(-len(texts) // _MOST_TEST_DOCUMENTS)))
        train = [index for index in range(len(texts)) if index not in test]
        self.shots = None
        if is_novel:
            if (k := novel_settings["k_shot"]) > len(train):
                raise ExperimentError(
                    f"{novel_path} has {len(train)} documents beside its test ones, fewer than k_shot={k}"
                )
            self.shots = train = [train[i] for i in sample_k_shot([0] * len(train), k, novel_settings["shuffle_seed"])]
        coder = _load_tokenizer(tokenizer)
        eos = coder.eos_token_id
        pad = eos if coder.pad_token_id is None else coder.pad_token_id

        def packed(indices: Sequence[int]) -> Columns:
            encoded = [[*coder.encode(texts[i], add_special_tokens=False, verbose=False), eos] for i in indices]
            return pack(encoded, row_length, pad)

        super().__init__(packed(train), packed(test), batch_size=batch_size, seed=seed)
        self.model_arguments = {"vocab_size": len(coder), "row_length": row_length}
        self.conventions = {"tokenizer": coder, "pad_token_id": pad, "objective": "causal"}


def _load_tokenizer(name: str | None) -> Any:
    if name is None:
        return ByteTokenizer()
    transformers = require("transformers", extra="examples", purpose="a pretrained tokenizer")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ExperimentError(f"the tokenizer {name!r} can't be loaded; check its name or folder: {error}") from None
    if tokenizer.eos_token_id is None:
        raise ExperimentError(f"the tokenizer {name!r} has no end-of-sequence token: choose a causal language model")
    return tokenizer
