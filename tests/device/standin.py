"""Gives the CPU build of torch two `cuda` devices or one `mps` device, as the variable STANDIN says.

To all Python code they are other devices: mixing them raises, mps has no float64, backward runs on a device's thread,
and they have a random state of their own. `counting` tells how many ops ran there and where the host would have waited.

They can't show time, streams, races, syncs inside kernels, TF32, the caching allocator or CUDA graphs. Their tensors
are saved as CPU tensors.
"""

import atexit
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

KIND = os.environ["STANDIN"]


def _built_library():
    """Compiles standin.cpp once for each torch, in about ten seconds."""
    source = Path(__file__).with_suffix(".cpp")
    digest = hashlib.sha256(source.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    library = source.parent / "__pycache__" / f"standin-{KIND}-{digest[:12]}.so"
    if library.exists():
        return library
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if (torch_folder / "lib" / "libtorch_cuda.so").exists():
        raise RuntimeError("The stand-in needs the CPU build of torch. With a GPU, run `make test-gpu`.")
    library.parent.mkdir(exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}")
    flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-DAS_{KIND.upper()}", f"-I{torch_folder}/include"]
    links = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["g++", *flags, source, *links, "-o", unfinished], check=True)
    return unfinished.replace(library)


if "torch" in sys.modules:
    raise RuntimeError("Import the stand-in before torch, which asks only once what devices there are.")
_library = ctypes.CDLL(str(_built_library()), ctypes.RTLD_GLOBAL)
_library.op_count.restype = ctypes.c_long

import torch  # noqa: E402


def _set_callback(name, callback):
    slot = ctypes.c_void_p.in_dll(_library, name)
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value


@dataclass
class Counts:
    ops: int = 0
    syncs: list[str] = field(default_factory=list)  # Each with its cause and its innermost line outside torch.


_open_counts = []


@contextmanager
def counting():
    """Yields the counts of what runs inside, which are complete when it ends."""
    counts = Counts()
    _open_counts.append(counts)
    ops_before = _library.op_count()
    try:
        yield counts
    finally:
        counts.ops = _library.op_count() - ops_before
        _open_counts.pop()


def _note_sync(cause):
    if not _open_counts:
        return
    place = "a device's thread"
    for frame, line in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "")
        if name != __name__ and name.partition(".")[0] != "torch":
            place = f"{name}:{line}"
            break
    for counts in _open_counts:
        counts.syncs.append(f"{cause} at {place}")


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_sync(cause):
    _note_sync(cause.decode())


_set_callback("on_sync", _on_sync)
atexit.register(_set_callback, "on_sync", None)

# Both cuda devices share this generator.
_generator = torch.Generator()


@ctypes.CFUNCTYPE(None)
def _swap_random_state():
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(_generator.get_state())
    _generator.set_state(hosts)


_set_callback("swap_random_state", _swap_random_state)


class _Stream:
    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        _note_sync("a stream's synchronize")


class _Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        _note_sync("an event's synchronize")


def _returning(value):
    return lambda *args, **kwargs: value


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None:
        _library.set_device(index)


def _exchange_device(index):
    if index < 0:
        return -1
    previous = _library.current_device()
    _library.set_device(index)
    return previous


def _replace(owner, **replacements):
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


_replace(
    getattr(torch, KIND),
    Event=_Event,
    is_available=_returning(True),
    synchronize=lambda device=None: _note_sync("synchronize"),
    empty_cache=_returning(None),
    manual_seed=_generator.manual_seed,
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    _lazy_init=_returning(None),
    _is_in_bad_fork=_returning(False),
)
if KIND == "cuda":
    _replace(
        torch.cuda,
        device_count=_returning(2),
        current_device=lambda: _library.current_device(),
        set_device=_set_device,
        current_stream=_Stream,
        default_stream=_Stream,
        is_current_stream_capturing=_returning(False),
        is_initialized=_returning(True),
        is_bf16_supported=_returning(True),
        get_device_capability=_returning((7, 0)),
        get_device_name=_returning("stand-in"),
        manual_seed_all=_generator.manual_seed,
        get_rng_state_all=lambda: [_generator.get_state()] * 2,
        set_rng_state_all=lambda states: _generator.set_state(states[0]),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
    )
else:
    _replace(torch.mps, device_count=_returning(1))
    _replace(
        torch.backends.mps,
        is_available=_returning(True),
        is_built=_returning(True),
        is_macos_or_newer=_returning(True),
    )
_replace(torch.optim.Optimizer, _accelerator_graph_capture_health_check=_returning(None))


def _attention(query, key, value, attn_mask=None, *args, **kwargs):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]


# A build without mps can't choose among the kernels of attention for it.
_operators = torch.library.Library("aten", "IMPL")
for _key in ("AutogradMPS", "MPS") if KIND == "mps" else ():
    _operators.impl("scaled_dot_product_attention", _attention, _key)

_deepcopy = torch.Tensor.__deepcopy__
_reduce = torch.Tensor.__reduce_ex__


def _pinned(tensor):
    """Keeps the strides, as torch does, and so refuses an expanded tensor."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _deep_copied(tensor, memo):
    if tensor.device.type != KIND:
        return _deepcopy(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _reduced(tensor, protocol):
    return _reduce(tensor.detach().cpu() if tensor.device.type == KIND else tensor, protocol)


# The last two stand for what torch does with a device's storage, which needs the real allocator.
_replace(
    torch.Tensor,
    pin_memory=_pinned,
    record_stream=_returning(None),
    __deepcopy__=_deep_copied,
    __reduce_ex__=_reduced,
)
