"""Putting back what a forward pass, `train()` or `eval()` changes in a model."""

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats.batches.trial_runs import torch_random_states

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class SavedState:
    """Owns a copy of a model's attributes, tensors and generators, on the CPU, for the length of one check.

    Weights are among them because some forward passes write to them: an embedding with `max_norm`, a codebook.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modes = {module: module.training for module in model.modules()}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._generators: list[tuple[Any, Any]] = []
        self._held = {module: _own_tensors(module) for module in self.modes}
        for module, tensors in self._held.items():
            self._save(vars(module), depth=3)
            for tensor in tensors.values():
                self._save(tensor, depth=0)

    def _save(self, value: object, depth: int) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._tensors and value.layout == torch.strided and not value.is_nested:
                self._tensors[id(value)] = value, value.data, value.detach().to("cpu", copy=True)
        elif isinstance(value, _GENERATORS):
            self._generators.append((value, _state_of(value)))
        elif depth and isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._containers[id(value)] = value, dict(value) if isinstance(value, dict) else list(value)
            for item in value.values() if isinstance(value, dict) else value:
                self._save(item, depth - 1)

    def restore(self) -> None:
        for container, content in self._containers.values():
            if not _holds(container, content):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(content)
        for tensor, memory, values in self._tensors.values():
            # Writing through `.data` keeps a graph that awaits its backward pass valid.
            with torch.inference_mode(tensor.is_inference()):
                if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
                    tensor.data = memory
                if not torch.equal(memory.cpu(), values):
                    memory.copy_(values)
        for generator, state in self._generators:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
        for module, mode in self.modes.items():
            module.training = mode

    def changed_modules(self) -> set[nn.Module]:
        """Those with a floating tensor of their own that is no longer as it was saved."""
        return {
            module
            for module, tensors in self._held.items()
            for name, now in _own_tensors(module).items()
            if now.is_floating_point() and (saved := self._tensors.get(id(tensors.get(name))))
            if not torch.equal(now.cpu(), saved[2])
        }

    def random_state(self) -> object:
        """A value that changes whenever a random number is drawn, globally or from a generator of the model's."""
        states = torch_random_states().values()
        own = [_state_of(generator) for generator, _ in self._generators]
        return [_comparable(state) for state in (*states, *own, random.getstate(), np.random.get_state())]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    plain = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    return plain | dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _holds(container: Any, content: Any) -> bool:
    if isinstance(container, dict):
        return container.keys() == content.keys() and all(container[key] is item for key, item in content.items())
    return list(map(id, container)) == list(map(id, content))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _comparable(state: Any) -> object:
    if isinstance(state, Tensor):
        return state.numpy().tobytes()
    if isinstance(state, dict):
        return repr(state)
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in state]
