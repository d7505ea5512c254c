"""Faults for the demo: for each check, one that it should name, planted in the built-in language model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LAYER, STEP = 2, 37


def _on_output(model: Any, change: Callable[[Tensor], Tensor]) -> None:
    model.layers[LAYER].register_forward_hook(lambda module, inputs, output: change(output))


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    return x.detach() + (x - x.detach()) * factor


def _change_optimizer(model: Any, change: Callable[[Any], None]) -> None:
    configure = model.configure_optimizers

    def changed() -> Any:
        (optimizer,), _ = configure()
        change(optimizer)
        return optimizer

    model.configure_optimizers = changed


def _nonfinite(model: Any) -> None:
    _on_output(model, lambda x: x + (x - 2).sqrt() if model.global_step == STEP else x)


def _not_in_optimizer(model: Any) -> None:
    def forget(optimizer: Any) -> None:
        group, forgotten = optimizer.param_groups[0], set(model.layers[LAYER].parameters())
        group.update(params=[parameter for parameter in group["params"] if parameter not in forgotten], lr=1e-3)

    _change_optimizer(model, forget)


def _update_too_large(model: Any) -> None:
    _change_optimizer(model, lambda optimizer: optimizer.param_groups[0].update(lr=0.1))


def _updates_lost(model: Any) -> None:
    model.to(torch.bfloat16)
    _change_optimizer(model, lambda optimizer: optimizer.param_groups[0].update(lr=2e-6, initial_lr=2e-6))


FAULTS: dict[str, Callable[[Any], object]] = {
    "nonfinite": _nonfinite,
    "not_in_optimizer": _not_in_optimizer,
    "no_gradient": lambda model: _on_output(model, Tensor.detach),
    "vanishing_gradient": lambda model: _on_output(model, lambda x: _scale_gradient(x, 1e-6)),
    "gradient_spike": lambda m: _on_output(m, lambda x: _scale_gradient(x, 1e3 if m.global_step == STEP else 1)),
    "update_too_large": _update_too_large,
    "updates_lost": _updates_lost,
    "activation_growth": lambda model: _on_output(model, lambda x: x * 1.2 ** max(0, model.global_step - STEP)),
    "dead_units": lambda model: torch.nn.init.constant_(model.layers[LAYER].mlp[0].bias, -20),
}
