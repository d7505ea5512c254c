"""What the integrations share: `record`, the results that users read, and the plain values that they pickle."""

from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import Tensor

from lit_layerstats.engine.engine import Engine
from lit_layerstats.engine.results import HasResults, Results
from lit_layerstats.engine.settings import Settings
from lit_layerstats.history.folder import without_credentials


class Integration(HasResults):
    """Translates one framework's events for an engine, which it owns for the length of a run."""

    _engine: Engine | None
    _has_recorded_while_compiled = False

    def record(self, name: str, tensor: Tensor, mask: Tensor | None = None) -> None:
        """Log the statistics of any tensor of yours, as `recorded/{name}/rms` and so on.

        It does nothing on a step that isn't sampled. A step's calls with one name are pooled, over micro-batches and
        over the ranks that make them.

        Args:
            name: The middle part of the keys.
            tensor: The values.
            mask: Non-zero where elements count. It matches the tensor's leading dimensions, or broadcasts to it.
        """
        if torch.compiler.is_compiling():  # Reading here would break the graph.
            self._has_recorded_while_compiled = True
            return
        if not (isinstance(name, str) and name and isinstance(tensor, Tensor) and isinstance(mask, Tensor | None)):
            kinds = ", ".join(type(argument).__name__ for argument in (name, tensor, mask))
            raise TypeError(f"record takes a name that isn't empty, a tensor, and a mask tensor or None; got {kinds}")
        if self._engine is not None:
            self._engine.record(name, tensor, mask)

    def _warn_of_compiled_records(self, engine: Engine) -> None:
        """At the end of each step."""
        if self._has_recorded_while_compiled and engine.misses_compiled_records():
            engine.warn_once(
                "record",
                "record() reads nothing inside compiled code: call it outside, or inside a compiled module that is "
                "training, with eager_sampling=True",
            )
        self._has_recorded_while_compiled = False


def to_plain_state(settings: Settings, results: Results, *, is_copy: bool) -> dict[str, Any]:
    """Built-in types alone, so that a safe load of a callback needs no class but the callback's.

    Libraries put pickles of their callbacks into checkpoints, so only a copy or a spawned rank gets a URL's
    credentials.
    """
    arguments = {
        name: list(value) if isinstance(value, tuple) else value for name, value in settings.arguments().items()
    }
    if settings.dirpath is not None and not is_copy and get_spawning_popen() is None:
        arguments["dirpath"] = without_credentials(settings.dirpath)
    state: dict[str, Any] = {"arguments": arguments}
    if results != Results():
        state["results"] = results.to_text()
    return state


def take_plain_state(state: dict[str, Any]) -> tuple[Settings, Results]:
    """Takes out of `state` what `to_plain_state` has put there."""
    results = Results.from_text(state.pop("results")) if "results" in state else Results()
    return Settings.restore(state.pop("arguments")), results
