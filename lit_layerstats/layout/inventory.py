"""A model's modules and parameters by the paths that they have without wrappers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...] | None

WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module"})
_WRAPPERS_OF_MODULE = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"})
FLAT_PARAMETER = "_flat_param"


@dataclass(frozen=True)
class Inventory:
    """Everything in model order. A shared module or a tied parameter appears under each of its paths."""

    modules: dict[str, nn.Module]
    """What a parent calls: the outermost wrapper."""
    bare_modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    flat_parameters: list[Any]
    """Those of FSDP1, each of which stands for many."""

    def shapes(self) -> dict[str, Shape]:
        """Of whole tensors, however they are sharded. None while a lazy module has not made its parameter."""
        unsharded = {
            id(parameter): shape
            for flat in self.flat_parameters
            for parameter, shape in zip(flat._params or (), flat._shapes, strict=False)
        }
        return {
            path: None
            if torch.nn.parameter.is_lazy(parameter)
            else tuple(unsharded.get(id(parameter), getattr(parameter, "ds_shape", parameter.shape)))
            for path, parameter in self.parameters.items()
        }


def take_inventory(model: nn.Module) -> Inventory:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    inventory = Inventory({}, {}, {}, [])
    _visit(model, "", inventory, set())
    return inventory


def _visit(module: nn.Module, path: str, inventory: Inventory, ancestors: set[int]) -> None:
    inventory.modules.setdefault(path, module)
    inventory.bare_modules[path] = module
    if (handle := module.__dict__.get("_handle")) is not None and hasattr(handle, FLAT_PARAMETER[1:]):
        inventory.flat_parameters.append(handle.flat_param)
    stem = f"{path}." if path else ""
    for name, parameter in module._parameters.items():
        if parameter is not None and name != FLAT_PARAMETER:
            inventory.parameters[stem + name] = parameter
    ancestors.add(id(module))
    for name, child in module._modules.items():
        if child is None or id(child) in ancestors or name == "_original_module":
            continue
        wraps = name in WRAPPED or (
            name == "module" and any(kind.__name__ in _WRAPPERS_OF_MODULE for kind in type(module).__mro__)
        )
        _visit(child, path if wraps else stem + name, inventory, ancestors)
    ancestors.remove(id(module))


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED)
