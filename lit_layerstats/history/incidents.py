"""Incidents: the batches of a bad step, with the random state before each, in a private folder on the local disk."""

import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats.sandbox.state import RandomState
from lit_layerstats.tensors.containers import all_fields_of
from lit_layerstats.tensors.shards import local_part

FORMAT = 1
FOLDER = "_incidents"
"""transformers' `push_to_hub` leaves out what begins with an underscore."""
MOST_INCIDENTS = 3
MOST_BYTES = 256 << 20

_ABOUT = "incident.json"
_CONTENTS = "batches.pt"
_DEEPEST = 8


@dataclass(frozen=True)
class Incident:
    """The batches of a bad step, for you to look at or to run again. `load_incident` returns it.

    Example:
        >>> import warnings
        >>> import torch
        >>> from lit_layerstats import load_incident, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> inputs = torch.tensor([[1.0, 2.0], [float("nan"), 3.0]])
        >>> with warnings.catch_warnings(record=True), watch(model, optimizer, dirpath="nan", verbose=False) as watcher:
        ...     warnings.simplefilter("always")
        ...     model(inputs).mean().backward()
        ...     optimizer.step()
        ...     watcher.step()
        >>> incident = load_incident(watcher.findings[0].incident)
        >>> incident.restore_random_state()  # So that dropout draws the same masks.
        >>> loss = model(incident.batches[0]).mean()
    """

    step: int
    """The number of the bad step."""
    batches: list[Any]
    """The step's micro-batches, on the CPU. Mappings, dataclasses and other objects have become dicts."""
    rank: int
    """The rank that had these batches."""
    _random_states: list[dict[str, Any]] = field(repr=False)

    def restore_random_state(self, index: int = 0) -> None:
        """Set torch's, NumPy's and Python's generators to what they were just before that micro-batch ran."""
        stored = self._random_states[index]
        present = RandomState.take()
        devices = {device: stored["devices"].get(str(device), state) for device, state in present.devices.items()}
        numpy = _with_arrays(stored["numpy"])
        RandomState(stored["python"], numpy, stored["cpu"], devices, (), ()).restore()


def load_incident(folder: str | os.PathLike[str]) -> Incident:
    """Open the batches that a bad step has left, so that you can look at the example behind a NaN.

    It runs no code from the files.

    Args:
        folder: A finding's `incident`.

    Raises:
        FileNotFoundError: The folder holds no incident.
        ValueError: A later release has written it.

    Example:
        >>> import warnings
        >>> import torch
        >>> from lit_layerstats import load_incident, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> inputs = torch.tensor([[1.0, 2.0], [float("nan"), 3.0]])
        >>> with warnings.catch_warnings(record=True), watch(model, optimizer, dirpath="bad", verbose=False) as watcher:
        ...     warnings.simplefilter("always")
        ...     model(inputs).mean().backward()
        ...     optimizer.step()
        ...     watcher.step()
        >>> finding = watcher.findings[0]
        >>> load_incident(finding.incident).batches[0][list(finding.rows)]
        tensor([[nan, 3.]])
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a finding's `incident`, which is None if nothing was saved; got {folder!r}")
    path = Path(folder).expanduser()
    if not (path / _ABOUT).is_file():
        inside = sorted(found.parent for pattern in ("*", f"{FOLDER}/*") for found in path.glob(f"{pattern}/{_ABOUT}"))
        advice = f"load one of {', '.join(map(str, inside))}" if inside else "give the `incident` of a finding"
        raise FileNotFoundError(f"{path} holds no incident: {advice}")
    about = json.loads((path / _ABOUT).read_text())
    if about["format"] > FORMAT:
        raise ValueError(
            f"the incident in {path} has format {about['format']}, and this release reads formats up to {FORMAT}: "
            "upgrade lit-layerstats"
        )
    contents = torch.load(path / _CONTENTS, map_location="cpu", weights_only=True)
    return Incident(about["step"], contents["batches"], about["rank"], contents["random_states"])


def bytes_of(batches: Sequence[object]) -> int:
    """About how much room their incident takes. Nothing is copied to find that out."""
    sizes: list[int] = []
    _plain(list(batches), lambda tensor: sizes.append(tensor.numel() * tensor.element_size()))
    return sum(sizes)


def save_incident(root: Path, step: int, rank: int, batches: Sequence[object], states: Sequence[RandomState]) -> Path:
    """Returns a new folder in `root`, which only its owner can read, and which git ignores."""
    contents = {"batches": _plain(list(batches), _own_copy), "random_states": list(map(_plain_state, states))}
    data = io.BytesIO()
    torch.save(contents, data)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / ".gitignore").write_text("*\n")
    folder = _new_folder(root, f"step-{step}-rank-{rank}" if rank else f"step-{step}")
    (folder / _CONTENTS).write_bytes(data.getbuffer())
    # This comes last, so that a folder which a crash has left half done is no incident.
    (folder / _ABOUT).write_text(json.dumps({"format": FORMAT, "step": step, "rank": rank}))
    return folder


def _new_folder(root: Path, name: str) -> Path:
    """Another run may have had a bad step of the same number."""
    for number in count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(mode=0o700)
        except FileExistsError:
            continue
        break
    return folder


def _own_copy(tensor: Tensor) -> Tensor:
    """A batch is often a view of the whole data set, all of which `torch.save` would write."""
    copy = local_part(tensor).detach().to("cpu", copy=True)
    return copy if type(copy) is Tensor else copy.as_subclass(Tensor)


def _plain(value: object, convert: Any, depth: int = 0) -> Any:
    """`value` in the types that a safe load reads, with each tensor given to `convert`."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return convert(torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), convert, depth)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if depth < _DEEPEST and isinstance(value, tuple | list):
        items = [_plain(item, convert, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if depth < _DEEPEST and (fields := _fields(value)) is not None:
        return {_plain_key(key): _plain(item, convert, depth + 1) for key, item in fields.items()}
    return str(value) if isinstance(value, str | os.PathLike) else f"<{type(value).__name__}>"


def _fields(value: Any) -> Any:
    """None for what holds no data of a batch, such as a module or a function."""
    if isinstance(value, dict) or (fields := all_fields_of(value)):
        return value if isinstance(value, dict) else fields
    if callable(getattr(value, "to_dict", None)):  # A graph of torch_geometric, say.
        return value.to_dict()
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if isinstance(item, Tensor | np.ndarray)} or None


def _plain_key(key: object) -> object:
    return key if type(key) in (int, str) else str(key)


def _plain_state(state: RandomState) -> dict[str, Any]:
    devices = {str(device): value for device, value in state.devices.items()}
    return {"python": state.python, "numpy": _with_lists(state.numpy), "cpu": state.cpu, "devices": devices}


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return [str(state.dtype), state.tolist()] if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return np.array(state[1], state[0]) if isinstance(state, list) else state
