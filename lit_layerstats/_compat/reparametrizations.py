"""The ways in which torch makes a module's weight from other tensors: pruning, the norms, and parametrizations."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod, identity
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lit_layerstats._compat.features import Feature, ones


class Reparametrization(NamedTuple):
    names: tuple[str, ...]
    """Of the module's parameters that the weight is made from. The last one has the weight's shape, as a rule."""
    compute: Callable[[], Tensor] | None
    """It changes nothing. None where the user's code would have to run, which may draw numbers or keep a count."""
    is_mask: bool = False


class _Maker(NamedTuple):
    inputs: tuple[str, ...]
    make: Callable[[Any], Tensor]
    is_mask: bool = False


class _Fresh:
    """Stands in for a module in its hooks. What they left on the module is from before the optimizer's step."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.makers: dict[str, _Maker] = {}
        """By the name of the tensor that each hook makes."""
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                self.makers[hook._tensor_name] = _Maker((f"{hook._tensor_name}_orig",), hook.apply_mask, is_mask=True)
            elif isinstance(hook, WeightNorm):
                self.makers[hook.name] = _Maker((f"{hook.name}_g", f"{hook.name}_v"), hook.compute_weight)
            elif isinstance(hook, SpectralNorm):
                make = partial(hook.compute_weight, do_power_iteration=False)
                self.makers[hook.name] = _Maker((f"{hook.name}_orig",), make)

    def __getattr__(self, name: str) -> Any:
        return self.makers[name].make(self) if name in self.makers else getattr(self.module, name)

    def parameters_of(self, inputs: Iterable[str]) -> tuple[str, ...]:
        """One hook may make the input of another, as when a norm's parameter is pruned."""
        found = (self.parameters_of(self.makers[name].inputs) if name in self.makers else (name,) for name in inputs)
        return tuple(chain.from_iterable(found))


def reparametrizations(module: nn.Module) -> Iterator[Reparametrization]:
    """The parameters of a parametrization belong to its list, so that is the module to ask."""
    if not REPARAMETRIZATIONS.works():
        return
    if not (vars(module).get("_forward_pre_hooks") or isinstance(module, ParametrizationList)):
        return
    fresh = _Fresh(module)
    used = {name for maker in fresh.makers.values() for name in maker.inputs}
    if isinstance(module, ParametrizationList):
        inputs = ["original"] if module.is_tensor else [f"original{place}" for place in range(module.ntensors)]
        used.update(inputs)
        compute = partial(_evaluate, module, fresh, inputs)
        is_ours = all(type(step).__module__.startswith("torch.") for step in module)
        is_mask = all(type(step).__name__ == "FakeSparsity" for step in module)
        yield Reparametrization(fresh.parameters_of(inputs), compute if is_ours else None, is_mask)
    for name, maker in fresh.makers.items():
        names = fresh.parameters_of(maker.inputs)
        if (is_mask := maker.is_mask and names == maker.inputs) or name not in used:
            yield Reparametrization(names, partial(maker.make, fresh), is_mask)


def _evaluate(steps: Any, fresh: _Fresh, inputs: list[str]) -> Tensor:
    """In eval mode, since in training a spectral norm moves its estimate at each call."""
    values: tuple[Tensor, ...] = tuple(getattr(fresh, name) for name in inputs)
    for step in map(copy.copy, steps):
        step.training = False
        values = (step.forward(*values),)
    return values[0]


def _test_reparametrizations() -> bool:
    module = nn.Module()
    module.register_parameter("weight", nn.Parameter(ones(1)))
    identity(module, "weight")
    return [(found.names, found.is_mask) for found in reparametrizations(module)] == [(("weight_orig",), True)]


REPARAMETRIZATIONS = Feature(
    changed="how it keeps pruned and reparametrized weights",
    lost="those are read only as they are stored",
    self_test=_test_reparametrizations,
)
