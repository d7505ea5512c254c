"""Chooses the back end for a device, and falls back to torch where a fused kernel won't compile or load."""

import os
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from lit_layerstats._warnings import warn
from lit_layerstats.summary.kernels import torch_backend
from lit_layerstats.summary.kernels.work import Work

VARIABLE = "LIT_LAYERSTATS_BACKEND"
_FUSED = {"cpu": "numba", "cuda": "triton"}
_INSTALL = {"numba": "run `pip install numba`", "triton": "it comes with CUDA builds of torch on Linux"}

# A fused back end's function once it has loaded; None once it is known to be missing or broken.
_loaded: dict[str, Callable[[Work], Tensor] | None] = {}


def forced_backend() -> str | None:
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in ("torch", *_INSTALL):
        raise ValueError(f"{VARIABLE} is {name!r}: set it to 'torch', 'numba' or 'triton', or unset it")
    return name or None


def _load(name: str) -> Callable[[Work], Tensor]:
    function: Callable[[Work], Tensor] = import_module(f"{__package__}.{name}_backend").run
    return function


def _run_forced(name: str, work: Work) -> Tensor:
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (work.device.type == "cpu" if interpreted else _FUSED.get(work.device.type) == name):
        raise RuntimeError(
            f"{VARIABLE}={name} can't read tensors on {work.device}: numba runs on the CPU, and Triton on CUDA "
            "(on the CPU instead with TRITON_INTERPRET=1). Unset the variable to let each device choose"
        )
    try:
        function = _load(name)
    except ImportError as error:
        raise RuntimeError(f"{VARIABLE}={name}, but {name} can't be imported ({error}): {_INSTALL[name]}") from error
    return function(work)


def run(work: Work, forced: str | None) -> Tensor:
    if forced is not None and forced != "torch":
        return _run_forced(forced, work)
    name = None if forced else _FUSED.get(work.device.type)
    if name is not None:
        try:
            if name not in _loaded:
                _loaded[name] = _load(name) if find_spec(name) else None
            if (function := _loaded[name]) is not None:
                return function(work)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # Says nothing about the kernel, and the torch back end needs more.
        except Exception as error:  # noqa: BLE001  Compilers and drivers fail in ways of their own.
            _loaded[name] = None
            warn(
                f"the {name} kernel can't run here ({type(error).__name__}: {error}), so the slower torch back end "
                f"takes over, with the same accuracy. Set {VARIABLE}=torch to choose that without this warning"
            )
    return torch_backend.run(work)
