"""Loads a model of transformers for training."""

import os
from typing import Any

from lit_layerstats._extras import require
from lit_layerstats.experiment.errors import ExperimentError


def load_pretrained(name: str, auto_class: str, what: str) -> tuple[Any, list[str]]:
    """The model in float32 and in training mode, and the names of the tensors that its files don't have."""
    transformers = require("transformers", extra="examples", purpose="a pretrained model")
    # Every cell would print a progress bar, and a report on the heads that aren't used here.
    logs = transformers.logging
    verbosity, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        loader = getattr(transformers, auto_class)
        model, report = loader.from_pretrained(os.path.expanduser(name), output_loading_info=True)
    except (OSError, ValueError) as error:
        raise ExperimentError(f"model.name={name!r} can't be loaded as {what}: {error}") from None
    finally:
        logs.set_verbosity(verbosity)
        if has_bars:
            logs.enable_progress_bar()
    return model.float().train(), sorted(report["missing_keys"])
