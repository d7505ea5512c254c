"""A model's modules and parameters by the paths that they have without wrappers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...] | None
_Slots = dict[tuple[int, str], Tensor]

WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", "_forward_module"})
_WRAPPERS_OF_MODULE = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"})


@dataclass(frozen=True)
class Inventory:
    """Everything in model order. A shared module or a tied parameter appears under each of its paths."""

    modules: dict[str, nn.Module]
    """What a parent calls: the outermost wrapper."""
    bare_modules: dict[str, nn.Module]
    parameters: dict[str, Tensor]
    fsdp_handles: list[Any]
    """Those of FSDP1, each with a flat parameter that stands for many."""

    def shapes(self) -> dict[str, Shape]:
        """Of whole tensors, however they are sharded. None while a lazy module has not made its parameter."""
        unsharded = {
            id(parameter): shape
            for handle in self.fsdp_handles
            for parameter, shape in zip(handle.flat_param._params or (), handle.flat_param._shapes, strict=False)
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
    _visit(model, "", inventory, set(), {})
    return inventory


def _visit(module: nn.Module, path: str, inventory: Inventory, ancestors: set[int], sharded: _Slots) -> None:
    inventory.modules.setdefault(path, module)
    inventory.bare_modules[path] = module
    if (handle := module.__dict__.get("_handle")) is not None and hasattr(handle, "flat_param"):
        inventory.fsdp_handles.append(handle)
        sharded |= _slots_of_fsdp1(handle.flat_param)
    elif hasattr(type(module), "_get_fsdp_state"):
        sharded |= _slots_of_fsdp2(module)
    stem = f"{path}." if path else ""
    for name, parameter in module._parameters.items():
        if parameter is not None and name != "_flat_param":
            # After a forward pass with no backward pass, FSDP leaves gathered copies in its parameters' places.
            inventory.parameters[stem + name] = sharded.get((id(module), name), parameter) if sharded else parameter
    ancestors.add(id(module))
    for name, child in module._modules.items():
        if child is None or id(child) in ancestors or name == "_original_module":
            continue
        wraps = name in WRAPPED or (
            name == "module" and any(kind.__name__ in _WRAPPERS_OF_MODULE for kind in type(module).__mro__)
        )
        _visit(child, path if wraps else stem + name, inventory, ancestors, sharded)
    ancestors.remove(id(module))


def _slots_of_fsdp1(flat: Any) -> _Slots:
    infos = [*flat._param_infos, *flat._shared_param_infos]
    parameters = [*(flat._params or ()), *(flat._shared_params or ())]
    return {(id(info.module), info.param_name): p for info, p in zip(infos, parameters, strict=False)}


def _slots_of_fsdp2(module: Any) -> _Slots:
    state, slots = module._get_fsdp_state(), {}
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for held in group.fsdp_params:
            info = held._module_info
            places = zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)
            for owner, name in places:
                present = owner._parameters.get(name)
                # Until its first forward pass FSDP doesn't know that a parameter was replaced, as `to_empty` does.
                if present is getattr(held, "_unsharded_param", None):
                    slots[id(owner), name] = held.sharded_param
    return slots


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED)
