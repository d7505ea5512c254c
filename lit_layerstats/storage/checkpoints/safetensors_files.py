"""The files of safetensors."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lit_layerstats.storage.checkpoints.types import Checkpoint, CheckpointError, Saved
from lit_layerstats.storage.runs import natural_order


def is_safetensors(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(9)[6:] == b"\0\0{"


def open_safetensors(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in sorted(file.keys(), key=natural_order)}
            return {
                name: Saved(
                    tuple(part.get_shape()),
                    part.get_dtype()[0] not in "IU" and part.get_dtype() != "BOOL",
                    (path, name),
                    partial(_read, path, name),
                )
                for name, part in slices.items()
            }
    except SafetensorError as error:
        raise CheckpointError(f"{path} is cut off or damaged ({error}): copy or download it again") from None


def _read(path: Path, name: str) -> Tensor:
    # A file that stayed open would keep in memory all that has been read of it.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
