"""The plain attributes of modules that training changes and that no state dict holds, such as a counter of steps."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats.capture.modules import own_parameters
from lit_layerstats.checks.elements import element_table, is_readable
from lit_layerstats.layout import Inventory, words
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.summary.deferred import MaybeDeferred, apply, resolve
from lit_layerstats.summary.table import upload
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Training

Value = float | Tensor


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTS = 8
_MOST_TENSORS = 256
_MOST_KEPT = 8
_NUMBERS = (int, float, np.integer, np.floating)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# What the modules of these packages keep beside their state dict is their own book-keeping.
_LIBRARIES = re.compile(r"(transformers|peft|trl|accelerate|deepspeed|bitsandbytes|torchmetrics|torch\.distributed)\b")
_FRAMEWORKS = re.compile(r"(torch|lightning\w*|pytorch_lightning|transformers)\b")
_SET_BY_LIBRARIES = re.compile(r"_?(ds|hf|fsdp)_|_is_|.*_ref_cnt$")
# The words of caches, and of what is added up only to be logged.
_NO_STATE = _words(
    "cache cached caches last latest time timer elapsed acc accuracy correct metric metrics log logged val valid "
    "validation test eval"
)
# The words of what the latest pass has left, unless the name also has a word for a setting or an average.
_OF_A_PASS = _words(
    "loss losses logits output outputs out input inputs activation activations act acts features feats attn attention "
    "probs scores mask batch len length grad grads aux"
)
_OF_A_SETTING = _words("weight scale coef temperature ratio rate prob dropout count counter ema moving")
# A tensor that is first made in training is taken for state only if its name says so.
_STATE = _words("running moving ema mean avg average center centre baseline queue")
_SAVING_METHODS = ("on_save_checkpoint", "on_load_checkpoint", "get_extra_state", "state_dict", "_save_to_state_dict")


@dataclass(frozen=True)
class LostAttribute:
    """After a resume."""

    path: str | None
    """One that is back near its starting value, if there is any."""


@dataclass
class _Starts:
    """A fit's starting values. They are taken after its first step, when what is made on first use is there."""

    shapes_before: dict[str, torch.Size]
    """Of the tensors that were there before that step."""
    stored: Mapping[str, Any]
    """From the checkpoint: by path, the `_moments` at the run's start and when it was saved."""
    numbers: dict[str, float] | None = None
    tensors: list[str] = field(default_factory=list)
    table: MaybeDeferred | None = None
    """A row of elements for each of `tensors`."""
    has_told: bool = False


class UnsavedAttributes(Source):
    """Notes at a checkpoint which numbers and tensors have changed. After a resume it collects which were lost."""

    name = "unsaved_attributes"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._lost = self.declare(Merge.MAX, _MOST_KEPT)

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        attributes = _attributes(training.view.inventory)
        shapes = {path: value.shape for path, value in attributes.items() if isinstance(value, Tensor)}
        self.plan.lasting[self.name] = _Starts(shapes, kept.get(self.name, {}) if is_resumed else {})

    def end_step(self) -> None:
        starts: _Starts | None = self.plan.lasting.get(self.name)
        if starts is None or starts.numbers is not None:
            return
        attributes = _attributes(self.step.training.view.inventory)
        starts.numbers = {path: value for path, value in attributes.items() if not isinstance(value, Tensor)}
        tensors = {path: value for path, value in attributes.items() if isinstance(value, Tensor)}
        starts.tensors = [
            path
            for path, tensor in tensors.items()
            if starts.shapes_before.get(path) == tensor.shape or words.says(path.rpartition(".")[2], _STATE)
        ][:_MOST_TENSORS]
        if starts.tensors:
            starts.table = _table([tensors[path] for path in starts.tensors], self.plan.device)
        if starts.stored:
            # An attribute that is gone counts as one that has been restored.
            now = [attributes.get(path, mean) for path, (_, (mean, _)) in starts.stored.items()]
            then = upload(list(starts.stored.values()), self.plan.device, torch.float32)
            self._lost.value = apply(partial(_are_back_at_the_start, then), _table(now, self.plan.device))

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> str | None:
        starts: _Starts | None = self.plan.lasting.get(self.name)
        if starts is None or starts.numbers is None:
            return None
        inventory = training.view.inventory
        changes = self._changes(starts, _attributes(inventory))
        paths = [path for path in changes if not _is_saved_by_a_hook(path, inventory)]
        kept.pop(self.name, None)
        if not paths:
            return None
        kept[self.name] = {
            path: _moments(torch.tensor(changes[path], device="cpu")).tolist() for path in paths[:_MOST_KEPT]
        }
        if starts.has_told:
            return None
        starts.has_told = True
        more = f" and {len(paths) - _MOST_KEPT} more" if len(paths) > _MOST_KEPT else ""
        return (
            f"Training has changed plain attributes that are in no state dict: {', '.join(paths[:_MOST_KEPT])}{more}. "
            "A resume starts them anew, unless your code restores them. To have one saved, make it a buffer with "
            "register_buffer, or return it from get_extra_state."
        )

    def _changes(self, starts: _Starts, attributes: Mapping[str, Value]) -> dict[str, list[list[float]]]:
        """By path, the elements at the start and now."""
        changes = {}
        for path, start in (starts.numbers or {}).items():
            now = attributes.get(path, start)
            if not isinstance(now, Tensor) and now != start:
                changes[path] = [[start] * _ELEMENTS, [now] * _ELEMENTS]
        rows = [row for row, path in enumerate(starts.tensors) if path in attributes]
        if rows and starts.table is not None:
            table = _table([attributes[starts.tensors[row]] for row in rows], self.plan.device)
            both = resolve(apply(_joined, starts.table, table)).tolist()
            for row, now in zip(rows, both[len(starts.tensors) :], strict=True):
                if not np.allclose(both[row], now, rtol=1e-6, atol=0):
                    changes[starts.tensors[row]] = [both[row], now]
        return changes

    def result(self, merged: Merged) -> LostAttribute | None:
        flags = merged[self._lost]
        if not (flags >= 0).any():
            return None
        if not (flags > 0).any():
            return LostAttribute(None)
        # Where each rank has loaded a state of its own, another's may name more attributes than this one's.
        paths = dict(enumerate(self.plan.lasting[self.name].stored))
        return LostAttribute(paths.get(int(flags.argmax()), "An attribute"))


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """After a fit, the model may have left its device."""
    return torch.cat([first, second.to(first.device)])


def _moments(elements: Tensor) -> Tensor:
    """The mean and the mean deviation. A checkpoint gets no elements, since an attribute may be a buffer of data."""
    mean = elements.mean(-1, keepdim=True)
    return torch.cat([mean, (elements - mean).abs().mean(-1, keepdim=True)], -1).nan_to_num(0, 0, 0)


def _are_back_at_the_start(then: Tensor, now: Tensor) -> Tensor:
    distances = (then - _moments(now)[:, None]).abs().sum(2)
    flags = (distances[:, 0] < distances[:, 1] / 2).double()
    return nn.functional.pad(flags, (0, _MOST_KEPT - len(flags)))


def _table(values: Sequence[Value], device: torch.device) -> MaybeDeferred:
    tensors = [each if isinstance(each, Tensor) else torch.tensor([each], device="cpu") for each in values]
    return element_table(tensors, _ELEMENTS, device)


def _attributes(inventory: Inventory) -> dict[str, Value]:
    """By path, the numbers and tensors that may be state. Nothing is asked of a device."""
    found: dict[str, Value] = {}
    seen = set()
    for path, module in inventory.bare_modules.items():
        kind: type = type(module)
        ignored = _ignored_names(kind)
        if ignored is None or id(module) in seen:
            continue
        seen.add(id(module))
        attributes = _defaults(kind) | vars(module)
        for name in sorted(attributes.keys() - ignored):
            value = _as_value(attributes[name])
            if value is None or not _may_be_state(name):
                continue
            # Weight norm, spectral norm and pruning make the weight anew for each call.
            if isinstance(value, Tensor) and not own_parameters(module).keys().isdisjoint(
                [f"{name}_orig", f"{name}_g"]
            ):
                continue
            found[f"{path}.{name}" if path else name] = value
    return found


def _as_value(value: object) -> Value | None:
    if isinstance(value, _NUMBERS):
        # NaN equals nothing, JSON has no infinity, and Python's integers have no limit.
        return float(value) if -1e38 < value < 1e38 else None
    if type(value) is not Tensor or value.requires_grad:
        return None
    is_counter = value.dtype in (torch.int32, torch.int64) and value.layout is torch.strided and not value.is_nested
    return value if is_readable(value) or (is_counter and not value.is_meta and value.numel() > 0) else None


@lru_cache(maxsize=4096)
def _may_be_state(name: str) -> bool:
    if _SET_BY_LIBRARIES.match(name) or words.says(name, _NO_STATE):
        return False
    return not words.says(name, _OF_A_PASS) or words.says(name, _OF_A_SETTING)


@lru_cache(maxsize=1024)
def _defaults(kind: type) -> dict[str, object]:
    """The numbers in the bodies of the user's classes, which an instance has until it sets its own."""
    bases = [base for base in reversed(kind.__mro__) if not _FRAMEWORKS.match(base.__module__)]
    attributes = {name: value for base in bases for name, value in vars(base).items() if not name.startswith("__")}
    return {name: value for name, value in attributes.items() if isinstance(value, _NUMBERS)}


@lru_cache(maxsize=1024)
def _ignored_names(kind: type) -> frozenset[str] | None:
    """The attributes that a class has from torch or a framework for their own use; None if all of them are such."""
    is_metric = any(base.__module__.startswith("torchmetrics.") for base in kind.__mro__)
    if is_metric or _LIBRARIES.match(kind.__module__) or issubclass(kind, torch.jit.ScriptModule):
        return None
    bases = [base for base in kind.__mro__ if _FRAMEWORKS.match(base.__module__)]
    set_by_bases = {name for base in bases for name in _names_in(vars(base).get("__init__"))}
    return _OF_EVERY_MODULE | {name for name in set_by_bases if name.startswith("_")}


def _is_saved_by_a_hook(path: str, inventory: Inventory) -> bool:
    """Whether a method with which the user's classes save more than tensors names it, in its module or one around."""
    name = path.rpartition(".")[2]
    while path:
        path = path.rpartition(".")[0]
        kinds = type(inventory.bare_modules.get(path)).__mro__
        for kind in (each for each in kinds if not _FRAMEWORKS.match(each.__module__)):
            for method in _SAVING_METHODS:
                named = set(_names_in(vars(kind).get(method)))
                # One that looks attributes up by name may save any of them.
                if not named.isdisjoint([name, "getattr", "setattr", "vars", "__dict__"]):
                    return True
    return False


def _names_in(function: object) -> Iterator[str]:
    """The attributes and the strings that a function's code mentions."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        else:
            yield from _names_in(constant)
