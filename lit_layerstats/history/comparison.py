"""`compare_runs` and its verdict on where two runs first part. The work is in comparing.py, which imports pandas."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from lit_layerstats._wording import counted

if TYPE_CHECKING:
    import pandas as pd

RTOL = 1e-3
LENGTH = "length"
"""The source of the difference that one run ends before the other."""
_MOST_NAMED = 5
_NOUNS = {"grad": "a gradient", "act_grad": "a gradient", "update": "an update", "act": "an output"}


@dataclass(frozen=True)
class Difference:
    """One place where two runs differ: at `step`, the `statistic` of `source` in `scope` is `a` in A and `b` in B."""

    step: int
    source: str
    """One of the monitor's, or "loss" or "lr". It is "length" at the first step that only one run took, and `a` and `b`
    are then their last steps."""
    scope: str
    statistic: str
    a: float | None
    b: float | None
    """None for a run that has no such value. The gap is then infinite."""
    gap: float
    path: str | None = None
    """The module or parameter behind the scope, if there is just one."""

    def __str__(self) -> str:
        if self.source == LENGTH and self.a is not None and self.b is not None:
            shorter, longer = ("A", "B") if self.a < self.b else ("B", "A")
            return f"at step {self.step}: {shorter} ends before it, and {longer} goes on to step {max(self.a, self.b)}"
        series = f"`{self.source}` of {_with_path(self.scope, self.path)}"
        if self.a is None or self.b is None:
            having, lacking = ("A", "B") if self.b is None else ("B", "A")
            noun = _NOUNS.get(self.source, "a value")
            return f"at step {self.step}, in {series}: it has {noun} in {having} and none in {lacking}"
        scalar = {"loss": "the loss", "lr": "the learning rate"}.get(self.source)
        where = f"in {scalar}: it" if scalar else f"in {series}: its {self.statistic}"
        # As many digits as it takes to show the difference.
        digits = next((n for n in range(4, 17) if f"{self.a:.{n}g}" != f"{self.b:.{n}g}"), 17)
        return f"at step {self.step}, {where} is {self.a:.{digits}g} against {self.b:.{digits}g}"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Where two runs first part, and how far they end up apart. `compare_runs` returns one, and it prints as a verdict.

    The runs are called A and B, in the order in which they were given.

    Attributes:
        first: The first difference, or None if the runs agree. It has the `step`, `source`, `scope` and `statistic`,
            the two values `a` and `b`, their relative `gap`, and the `path` of the scope's module or parameter.
        table: A DataFrame with the same fields and a row for each scope, the furthest apart first. A row holds the
            scope's largest gap at the last step at which the scope was compared.
        firsts: Up to four differences, the earliest first: the first in the statistics, in the loss, in the learning
            rate and in the runs' lengths. If the loss or the learning rate differs between two samples, the next
            sample's difference is left out, because its layer may be innocent.
        rtol: The largest relative gap that counted as agreement.
        samples: How many sampled steps were compared.
        losses: At how many steps the loss was compared.
        last_agreement: The last sampled step before `first`, or None.
        unsampled: If the runs may have parted between two samples, the first and the last step of that gap. Otherwise
            None.
        left_out: What wasn't compared, and why.
        hyperparameters: The values in A and in B of each hyperparameter or version that differs.
        unfinished: What became of "A" and of "B", for each that didn't finish.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from lit_layerstats import compare_runs, watch
        >>> for folder, lr in [("slow", 0.01), ("fast", 0.1)]:
        ...     _ = torch.manual_seed(0)
        ...     model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        ...     with watch(model, optimizer, dirpath=folder, verbose=False) as watcher:
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        ...         watcher.step()
        >>> comparison = compare_runs("slow", "fast")
        >>> comparison.first.step, comparison.first.source
        (0, 'update')
        >>> comparison.hyperparameters
        {'optim.lr': (0.01, 0.1)}
    """

    first: Difference | None
    table: "pd.DataFrame"
    firsts: tuple[Difference, ...]
    rtol: float
    samples: int
    losses: int
    last_agreement: int | None
    unsampled: tuple[int, int] | None
    left_out: tuple[str, ...]
    hyperparameters: dict[str, tuple[Any, Any]]
    unfinished: dict[str, str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrate_pickle(state))

    def __str__(self) -> str:
        return "\n".join(summary_of(self) + details_of(self))

    __repr__ = __str__

    def to_json(self) -> str:
        """All the attributes as strict JSON, for another program. A number that isn't finite becomes null."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__} | {
            "first": self.first and asdict(self.first),
            "firsts": [asdict(each) for each in self.firsts],
            "table": self.table.to_dict("records"),
        }
        finite = json.loads(json.dumps(fields), parse_constant=lambda _: None)
        return json.dumps(finite, indent=1)


def compare_runs(
    a: str | os.PathLike[str], b: str | os.PathLike[str], *, rtol: float = RTOL, overlap: bool = False
) -> Comparison:
    """Find the step and the layer at which two runs first part, to learn whether a change altered training.

    A value that only one run has is a difference if both runs sampled its source. A run that ends earlier differs too.

    Args:
        a: A history's folder or a folder above it, as for `load_history`. `RUN@N` is the run as attempt N left it.
        b: The other run's.
        rtol: The largest relative gap that counts as agreement. With 0, every stored number must be equal.
        overlap: Compare only the steps that both runs have, so that their lengths may differ.

    Raises:
        FileNotFoundError: There is no history in or below one of the paths.
        ValueError: The runs have no number in common, or a path holds several runs.

    Example:
        The second run has another activation function in layer 1.

        >>> import torch
        >>> from torch import nn
        >>> from lit_layerstats import compare_runs, watch
        >>> for folder, activation in [("before", nn.Tanh()), ("after", nn.GELU())]:
        ...     _ = torch.manual_seed(0)
        ...     model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        ...     model[1][1] = activation
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        ...     with watch(model, optimizer, dirpath=folder, verbose=False) as watcher:
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        ...         watcher.step()
        >>> print(compare_runs("before", "after"))
        The runs part at step 0, in `act` of layer_1...
    """
    from lit_layerstats.history.comparing import compare
    from lit_layerstats.history.reader import Reader
    from lit_layerstats.history.runs import the_run

    if isinstance(rtol, bool) or not isinstance(rtol, Real) or not 0 <= rtol < math.inf:
        raise ValueError(f"rtol must be a number of 0 or more, such as 1e-3; got {rtol!r}")
    if overlap not in (True, False):
        raise ValueError(f"overlap must be True or False; got {overlap!r}")
    return compare(Reader(the_run(a, "compare")), Reader(the_run(b, "compare")), float(rtol), overlap=overlap)


def summary_of(comparison: Comparison) -> list[str]:
    """The verdict's first lines: where the runs part, and what to do if that isn't known exactly."""
    first = comparison.first
    if first is None:
        return [f"The runs agree within {comparison.rtol:g}, over {_extent(comparison)}."]
    lines = [f"The runs part {first}."]
    if first.source == LENGTH:
        lines.append("To compare only the steps that both have, use `compare --overlap` or `overlap=True`.")
    if comparison.unsampled is not None:
        since, until = comparison.unsampled
        steps = f"Step {since} has" if since == until else f"Steps {since} to {until} have"
        doubt = "the layer is unknown" if first.source == "loss" else "they may have parted there, in another layer"
        lines.append(f"{steps} no sample to compare, so {doubt}.")
        lines.append(f"To learn the layer, repeat both runs through step {first.step} with `every_n_train_steps=1`.")
    return lines


def details_of(comparison: Comparison) -> list[str]:
    """The rest of the verdict."""
    lines = []
    if comparison.first is not None:
        if comparison.last_agreement is not None:
            lines.append(f"Their statistics agreed within {comparison.rtol:g} up to step {comparison.last_agreement}.")
        lines += [f"They also differ {other}." for other in comparison.firsts[1:]]
        apart = comparison.table[comparison.table["gap"] > comparison.rtol].head(3)
        # Where no layer is known, any that is named would be taken for the cause.
        is_layer_unknown = comparison.first.source == "loss" and comparison.unsampled is not None
        if len(apart) and not is_layer_unknown:
            gaps = (
                f"{_with_path(str(row.scope), row.path)} in {row.source} {row.statistic}, {row.gap:.2g}"
                for row in apart.itertuples()
            )
            lines.append(f"Furthest apart at the end, by relative gap: {'; '.join(gaps)}.")
        lines.append(f"Compared: {_extent(comparison)}.")
    lines += [f"{letter} {fate}." for letter, fate in comparison.unfinished.items()]
    if comparison.hyperparameters:
        grouped = names_by_values(comparison.hyperparameters)
        settings = [f"{some_of(names)} ({a} against {b})" for names, (a, b) in grouped]
        lines.append(f"Set differently: {some_of(settings, '; ')}.")
    return lines + [f"Left out: {note}." for note in comparison.left_out]


def names_by_values(settings: Mapping[str, Sequence[Any]]) -> list[tuple[list[str], Sequence[Any]]]:
    """Groups the settings that have the same value in each run, as `lr` and the optimizer's `optim.lr` do.

    The shortest name of a group comes first.
    """
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, values in settings.items():
        groups.setdefault(tuple(map(str, values)), []).append(name)
    return [(sorted(names, key=len), settings[names[0]]) for names in groups.values()]


def some_of(names: list[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more


def _with_path(scope: str, path: object) -> str:
    """A table has NaN for no path."""
    return f"{scope} ({path})" if path and isinstance(path, str) else scope


def _extent(comparison: Comparison) -> str:
    return f"{counted(comparison.samples, 'sampled step')} and the loss at {counted(comparison.losses, 'step')}"


def _migrate_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """A `Comparison` that an earlier release pickled lacks these fields."""
    return {"unfinished": {}, "unsampled": None} | state
