"""`load_history` and `load_scalars`. They import pandas and pyarrow only when they are called."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from lit_layerstats.history.format import DETAILS

if TYPE_CHECKING:
    import pandas as pd

    from lit_layerstats.history.reader import Reader


def load_history(
    path: str | os.PathLike[str],
    *,
    sources: str | Sequence[str] | None = None,
    detail: str = "tensor",
    steps: tuple[int | None, int | None] | None = None,
    stats: str | Sequence[str] | None = None,
    attempt: int | None = None,
) -> "pd.DataFrame":
    """Load a run's statistics as a DataFrame, for your own plots and queries.

    It also works while the run is going, and after a crash. Only what is asked for is read, so memory follows the
    selection.

    Args:
        path: The history's folder or a folder above it; a local path or an fsspec URL. `RUN@N` means `attempt=N`.
        sources: Such as `["grad"]`. None loads all.
        detail: The finest scopes to load: "global", "layer" or "tensor".
        steps: `(first, last)`, both included. None leaves that end open.
        stats: Such as `["rms"]`. None loads all.
        attempt: The run as it stood when this attempt ended. The first fit is attempt 0, and each resume is the next.
            None loads the latest.

    Returns:
        A row per step, source and scope, sorted by step. The columns are `step`, `source`, `scope`, `stack`, `layer`,
        `component` and one per statistic. What doesn't apply to a row, or wasn't measured, is missing (NaN or NA).
        A damaged part is named in a warning and skipped. `attrs` has the `attempt` that was loaded, the numbers of all
        `attempts`, and under `abandoned` the first and last step that each earlier attempt has and this one lacks.

    Raises:
        FileNotFoundError: There is no history in or below `path`.
        ValueError: `path` holds several runs, or the history lacks what you ask for, or its format is too new.

    Example:
        >>> import torch
        >>> from lit_layerstats import load_history, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer, dirpath="first-run", verbose=False) as watcher:
        ...     for _ in range(3):
        ...         loss = model(torch.ones(2, 4)).square().mean()
        ...         optimizer.zero_grad()
        ...         loss.backward()
        ...         optimizer.step()
        ...         watcher.step(loss)
        >>> history = load_history("first-run", sources=["grad"], stats=["rms"])
        >>> history[history.scope == "layer_1"].step.tolist()
        [0, 1, 2]
    """
    from lit_layerstats.history.frames import statistics_frame
    from lit_layerstats.history.reader import Reader, Selection
    from lit_layerstats.history.runs import the_run

    if detail not in DETAILS:
        raise ValueError(f"detail must be one of {', '.join(map(repr, DETAILS))}; got {detail!r}")
    selection = Selection(
        steps=check_steps(steps),
        sources=_names("sources", sources),
        details=DETAILS[: DETAILS.index(detail) + 1],
        statistics=_names("stats", stats),
    )
    reader = Reader(the_run(path, "load_history", attempt))
    frame = statistics_frame(reader, selection)
    frame.attrs.update(_attempts(reader))
    return frame


def load_scalars(path: str | os.PathLike[str], *, attempt: int | None = None) -> "pd.DataFrame":
    """Load a run's loss, learning rate and logged numbers as a DataFrame, with a row for each step, sampled or not.

    Args:
        path: As for `load_history`.
        attempt: As for `load_history`.

    Returns:
        The columns `step`, `epoch`, `batch_idx`, `loss` (the mean over micro-batches and ranks), `lr` (the largest that
        the step used) and `loss_scale`, then one for each number that was logged, such as `val_loss`. In a run in
        which `skip_on` has dropped steps, `step_skipped` is 1 on those. What isn't known for a step is missing. `attrs`
        has the run's `model`, `hyperparameters`, `versions`, `checks`, `checks_that_ran`, `findings` and `notes`, and
        what `load_history` says of the attempts. A history that has no scalars gives no rows.

    Example:
        >>> import torch
        >>> from lit_layerstats import load_scalars, watch
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with watch(model, optimizer, dirpath="second-run", verbose=False) as watcher:
        ...     for _ in range(3):
        ...         loss = model(torch.ones(2, 4)).square().mean()
        ...         optimizer.zero_grad()
        ...         loss.backward()
        ...         optimizer.step()
        ...         watcher.step(loss)
        >>> load_scalars("second-run").lr.tolist()
        [0.1, 0.1, 0.1]
    """
    from lit_layerstats.history.frames import scalars_frame
    from lit_layerstats.history.reader import Reader
    from lit_layerstats.history.runs import the_run

    reader = Reader(the_run(path, "load_scalars", attempt))
    frame = scalars_frame(reader)
    about = reader.about()
    for name in ("model", "hyperparameters", "versions", "checks", "checks_that_ran", "notes"):
        frame.attrs[name] = getattr(about, name)
    frame.attrs.update(_attempts(reader), findings=reader.findings())
    return frame


def check_steps(steps: Any) -> tuple[float, float]:
    """The user's `steps`, with an infinity for each open end."""
    ends = (None, None) if steps is None else steps
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    if not is_pair or not all(isinstance(end, Integral | None) for end in ends):
        raise ValueError(f"steps must be (first, last), two whole numbers or None for an open end; got {steps!r}")
    first = -math.inf if ends[0] is None else ends[0]
    last = math.inf if ends[1] is None else ends[1]
    if first > last:
        raise ValueError(f"steps must be (first, last), and {first} comes after {last}")
    return first, last


def _attempts(reader: "Reader") -> dict[str, Any]:
    attempts = reader.attempts()
    return {
        "attempt": max(attempts) if reader.run.attempt is None else reader.run.attempt,
        "attempts": attempts,
        "abandoned": {steps.attempt: (steps.first_step, steps.last_step) for steps in reader.abandoned()},
    }


def _names(argument: str, given: Any) -> tuple[str, ...] | None:
    if given is None or (isinstance(given, str) and given == "all"):
        return None
    names = tuple(given) if hasattr(given, "__iter__") and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be a name, a list of names or None; got {given!r}")
    return tuple(dict.fromkeys(names))
