"""The files of `torch.save`.

`torch.load(weights_only=True)` refuses a Lightning checkpoint with any object among its hyperparameters, and holds or
maps the whole file. Here nothing that the pickle names is imported: each object becomes an inert placeholder.
"""

import pickle
import struct
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_layerstats._warnings import warn
from lit_layerstats.storage.checkpoints.types import Checkpoint, CheckpointError, Saved

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
# A pickle that calls into these was made to do something, not to hold something.
_ACTING_MODULES = {"os", "posix", "nt", "subprocess", "shutil", "sys", "socket", "io", "_io", "importlib", "runpy"}
_ACTING_NAMES = {"eval", "exec", "open", "compile", "__import__"}
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights", "params")


class _Placeholder:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _ignore(self, *args: Any) -> "_Placeholder":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Dict(dict[Any, Any]):
    """A state dict has attributes as well as items."""


class _Storage(NamedTuple):
    dtype: Any
    entry: zipfile.ZipInfo


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(archive.open(name))
        self._path, self._archive, self._folder = path, archive, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module in _ACTING_MODULES and name not in ("BytesIO", "StringIO")) or name in _ACTING_NAMES:
            raise CheckpointError(f"{self._path} would run {module}.{name} if it were unpickled: don't load it")
        if module.partition(".")[0] == "torch":
            dtype = vars(torch).get(_STORAGES.get(name.removesuffix("Storage"), name))
            if isinstance(dtype, torch.dtype):
                return dtype
            if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
                return lambda *arguments: self._tensor(*arguments)
            if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
                return lambda tensor, *_: tensor
            if name == "_rebuild_from_type_v2":
                return lambda rebuild, kind, arguments, state: rebuild(*arguments)
            if name.startswith("_rebuild"):
                return _Unreadable
        return _Dict if name == "OrderedDict" else type(name, (_Placeholder,), {})

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(pid[1], self._archive.getinfo(f"{self._folder}data/{pid[2]}"))

    def _tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Saved:
        dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
        span = (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * all(shape)
        if offset < 0 or span < 0 or (offset + span) * dtype.itemsize > storage.entry.file_size:
            raise pickle.UnpicklingError("a tensor lies outside its storage")
        read = partial(_read, self._path, storage.entry, dtype, offset, span, shape, strides)
        place = (self._path, storage.entry.filename, offset, shape, strides)
        return Saved(tuple(shape), dtype.is_floating_point or dtype.is_complex, place, read)


class _Unreadable(_Placeholder):
    """A sparse, quantized, meta or distributed tensor."""


def _read(
    path: Path, entry: zipfile.ZipInfo, dtype: torch.dtype, offset: int, span: int, shape: Any, strides: Any
) -> Tensor:
    data = torch.empty(span * dtype.itemsize, dtype=torch.uint8)
    with open(path, "rb") as file:
        file.seek(entry.header_offset + 26)  # To the lengths of the two fields that stand before the data.
        file.seek(sum(struct.unpack("<HH", file.read(4))) + offset * dtype.itemsize, 1)
        if file.readinto(data.numpy().data) != len(data):
            raise CheckpointError(f"{path} is cut off: copy or download it again")
    return data.view(dtype).as_strided(shape, strides)


def open_torch_file(path: Path) -> Checkpoint:
    try:
        content = _load(path)
    except CheckpointError:
        raise
    except (
        zipfile.BadZipFile,
        pickle.PickleError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        struct.error,
    ):
        raise CheckpointError(
            f"{path} is cut off, damaged or not a checkpoint: give a whole file of torch.save or safetensors"
        ) from None
    while isinstance(content, Mapping) and (
        key := next((k for k in _WEIGHT_KEYS if _has_tensors(content.get(k))), None)
    ):
        content = content[key]
    found = dict(_tensors(content, "", path))
    # Beside a state dict, a loose scalar is a loss or a count.
    is_nested = isinstance(content, Mapping) and any(map(_has_tensors, content.values()))
    return {
        name: saved
        for name, saved in found.items()
        if not (is_nested and name in content and saved.shape in ((), (1,)))
    }


def _load(path: Path) -> Any:
    with open(path, "rb") as file:
        is_archive = file.read(2) == b"PK"
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            name = [name for name in archive.namelist() if name.endswith("/data.pkl")][0]  # noqa: RUF015
            if all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist()):
                return _Unpickler(path, archive, name).load()
    with (
        warnings.catch_warnings(),
        open(path, "rb") as file,
    ):  # The format from before torch 1.6 can only be read whole.
        warnings.simplefilter("ignore")
        return torch.load(file, map_location="cpu", weights_only=True)


def _has_tensors(value: object) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(v, Saved | Tensor | _Unreadable) or _has_tensors(v) for v in value.values()
    )


def _tensors(content: object, prefix: str, path: Path) -> Iterator[tuple[str, Saved]]:
    for key, value in content.items() if isinstance(content, Mapping) else ():
        name = f"{prefix}{key}"
        if isinstance(value, Saved):
            yield name, value
        elif isinstance(value, Tensor):
            yield (
                name,
                Saved(tuple(value.shape), value.is_floating_point(), (value.data_ptr(), value.shape), value.detach),
            )
        elif isinstance(value, _Unreadable) or name.endswith("_packed_params._packed_params"):
            warn(f"{name} in {path} is a sparse, quantized, meta or distributed tensor, and is left out")
        elif isinstance(value, Mapping) and "param_groups" not in value and "optim" not in str(key):
            yield from _tensors(value, f"{name}.", path)
