"""A mapping for configs and model outputs."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch.utils import _pytree


class AttrDict(dict[Any, Any]):
    """A dict for configs and model outputs, whose entries are also attributes.

    You can also read an entry by its position, and several by a slice. Nested dicts become AttrDicts, in lists and
    tuples too. A key that is also a method's name, such as "items", is read by key only. If any key is a number, as in
    `id2label`, then a number is always a key and never a position.

    Example:
        >>> from lit_layerstats.experiment import AttrDict
        >>> output = AttrDict(loss=0.5, extras={"step": 3})
        >>> output.extras.step, output[0], output[:1]
        (3, 0.5, (0.5,))
    """

    def __init__(self, other: Any = (), /, **entries: Any) -> None:
        super().__init__()
        self.update(other, **entries)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and not any(isinstance(name, Number) for name in self)):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _wrapped(value))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this AttrDict has no {name!r}; its keys are {list(self)}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    def __or__(self, other: Any) -> "AttrDict":
        return type(self)({**self, **other}) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: Any) -> "AttrDict":
        return type(self)({**other, **self}) if isinstance(other, Mapping) else NotImplemented

    def __ior__(self, other: Any) -> "AttrDict":
        self.update(other)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({super().__repr__()})"

    def update(self, other: Any = (), /, **entries: Any) -> None:
        for key, value in dict(other, **entries).items():
            self[key] = value

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> "AttrDict":
        return type(self)(self)

    def to_dict(self) -> dict[Any, Any]:
        """Plain dicts at every depth."""
        return {key: _unwrapped(value) for key, value in self.items()}

    def to_tuple(self) -> tuple[Any, ...]:
        """The values in order, None included."""
        return tuple(self.values())


def _wrapped(value: Any) -> Any:
    if _needs_wrapping(value):
        return AttrDict(value) if isinstance(value, dict) else type(value)([_wrapped(item) for item in value])
    return value


def _needs_wrapping(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_needs_wrapping(item) for item in value)
    return isinstance(value, dict) and not isinstance(value, AttrDict)


def _unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    return value.to_dict() if isinstance(value, AttrDict) else value


# DDP and FSDP find an output's tensors, and rebuild it, through this registry.
_pytree.register_pytree_node(
    AttrDict,
    lambda mapping: (list(mapping.values()), list(mapping)),
    lambda values, keys: AttrDict(zip(keys, values, strict=True)),
    serialized_type_name="lit_layerstats.experiment.AttrDict",
)
