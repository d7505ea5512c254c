"""From a file, a model's folder or a Hugging Face name to its tensors."""

import json
import re
from pathlib import Path

from lit_layerstats._extras import require
from lit_layerstats.storage.checkpoints.safetensors_files import is_safetensors, open_safetensors
from lit_layerstats.storage.checkpoints.torch_files import open_torch_file
from lit_layerstats.storage.checkpoints.types import Checkpoint, CheckpointError
from lit_layerstats.storage.runs import natural_order

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
)
_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")


def open_checkpoint(source: str) -> Checkpoint:
    path = Path(source).expanduser()
    try:
        if not path.exists():
            path = _download(source)
        files = _files(path)
        checkpoint = {name: saved for file in files for name, saved in _open_file(file).items()}
    except OSError as error:
        raise CheckpointError(f"{error.filename or source} can't be read: {error.strerror or error}") from None
    if not checkpoint:
        raise CheckpointError(f"{source} holds no named tensors: save the model's state_dict(), not the model")
    is_sharded = len(files) > 1 and all(map(is_safetensors, files))
    return {name: checkpoint[name] for name in sorted(checkpoint, key=natural_order)} if is_sharded else checkpoint


def _open_file(path: Path) -> Checkpoint:
    return open_safetensors(path) if is_safetensors(path) else open_torch_file(path)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path.parent / name for name in _shards(path)] if path.suffix == ".json" else [path]
    if usual := [path / name for name in _USUAL_NAMES if (path / name).exists()]:
        return _files(usual[0])
    files = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES and file.name != "training_args.bin")
    totals = {int(match[1]) if (match := re.search(r"\d+-of-(\d+)\.", file.name)) else 1 for file in files}
    if totals == {len(files)}:
        return files
    inside = files or sorted(path.glob("checkpoint-*"))
    found = f"holds {', '.join(file.name for file in inside[:6])}" if inside else "holds no file of weights"
    raise CheckpointError(f"{path} {found}: give one checkpoint, or a folder with all of one model's shards")


def _shards(index: Path) -> list[str]:
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is no index of shards: it has no weight_map") from None


def _download(name: str) -> Path:
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith((*_SUFFIXES, ".json"))
    if not is_name:
        raise CheckpointError(f"{name} does not exist")
    try:
        hub = require(
            "huggingface_hub", extra="examples", purpose=f"{name} is no file, and reading it as a model's name"
        )
    except ImportError as error:
        raise CheckpointError(str(error)) from None
    reason = "it has no PyTorch weights"
    for file in _USUAL_NAMES:
        try:
            path = Path(hub.hf_hub_download(name, file))
        except hub.errors.EntryNotFoundError as error:
            reason = "the hub can't be reached" if isinstance(error, FileNotFoundError) else reason
            continue
        except (OSError, ValueError) as error:
            reason = type(error).__name__
            break
        for shard in _shards(path) if path.suffix == ".json" else ():
            hub.hf_hub_download(name, shard)
        return path
    raise CheckpointError(f"{name} is no file or folder, and no model to be had from Hugging Face ({reason})")
