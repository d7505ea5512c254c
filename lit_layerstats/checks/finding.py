"""One fault, named by its root cause, and the chart that shows it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from lit_layerstats._pickle_migration import public
from lit_layerstats.checks.evidence import Evidence


@public()
@dataclass(frozen=True, kw_only=True)
class Chart:
    """Says what the report draws for a finding: a statistic over the steps, scalars such as the loss, or both.

    A check of your own needs one only where the chart of its detection's `key` and `limit` won't do.

    Example:
        >>> from lit_layerstats import Chart, Detection
        >>> chart = Chart(source="grad", statistic="rms", limit=5.0, bad="high", scalars=("loss", "lr"))
        >>> Detection("The gradient is large.", scope="layer_1", chart=chart).chart.limit
        5.0
    """

    source: str | None = None
    """The source of the statistic to draw, such as "grad". With None, only scalars are drawn."""
    statistic: str | None = None
    """The statistic to draw, such as "rms"."""
    scope: str | None = None
    """The scope to draw, such as "layer_1". With None it is the finding's own."""
    limit: float | None = None
    """A level to draw a line at. It belongs to the statistic, or without one to the first of the scalars."""
    bad: Literal["high", "low"] | None = None
    """Which values are at fault: "high" or "low"."""
    is_limit_shared: bool = True
    """False for a limit that comes from the scope's own past, and so says nothing of the other layers."""
    shows: Literal["scope", "tensor", "matrices"] = "scope"
    """Which tensors the statistic covers. "scope" is all tensors of the scope, "tensor" is only the finding's tensor,
    and "matrices" is the scope without its norms and biases.
    """
    absent: str | None = None
    """What it means that a scope has no value at a sampled step, if that is the fault."""
    scalars: tuple[str, ...] = ()
    """The scalars to draw, by their names in `load_scalars`. Without a statistic, the default is the loss."""
    marks: tuple[tuple[str, float], ...] = ()
    """Further levels beside the limit, each with its label."""
    is_structural: bool = False
    """Whether the fault lies in how the run is put together, so that no number crosses a limit."""
    otherwise: "Chart | None" = None
    """The statistic to draw for a history that lacks this one."""
    evidence: Evidence | None = None
    """A small table of the check's own numbers, which the report draws first. The monitor fills it in."""
    since: int | None = None
    """The step of the fault's first sign, if the check waited for it to last. The monitor fills it in."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Chart":
        """From what `dataclasses.asdict` gave, perhaps by way of JSON. A later release's fields are passed over."""
        known = _known_to(cls, fields)
        known["scalars"] = tuple(known.get("scalars", ()))
        known["marks"] = tuple((label, level) for label, level in known.get("marks", ()))
        if known.get("otherwise") is not None:
            known["otherwise"] = cls.from_fields(known["otherwise"])
        if known.get("evidence") is not None:
            known["evidence"] = Evidence(**_known_to(Evidence, known["evidence"]))
        return cls(**known)


@public()
@dataclass(frozen=True, eq=False)
class Finding:
    """One fault that a check has found in a run: what it is, where and when it was seen, and what to do about it.

    A monitor lists its findings in `findings`, and passes each to `on_finding`. Printing one gives its warning.

    Example:
        >>> import torch
        >>> from lit_layerstats import trace_nonfinite
        >>> finding = trace_nonfinite(torch.log, torch.tensor([[1.0], [-2.0]]))
        >>> finding.name, finding.op, finding.rows
        ('nonfinite', 'log', (1,))
    """

    name: str
    """The name of the check, such as "nonfinite"."""
    step: int
    """The step at which the fault was seen."""
    scope: str
    """Where the fault is, such as "layer_2", "model" or "batch"."""
    source: str
    """The kind of value that shows the fault, such as "grad"."""
    value: float
    """The number that the check saw. It is NaN if the check gave none."""
    reference: float
    """What the check compared `value` with. It is NaN if the check gave nothing."""
    message: str
    """What was seen."""
    advice: str
    """What to do about it."""
    tensor: str | None = None
    """The path of the parameter or module. Like the fields after it, it is None where it isn't known."""
    epoch: int | None = None
    """The epoch of the step."""
    batch_idx: int | None = None
    """The index of the step's batch in its epoch."""
    rank: int | None = None
    """The rank on which the fault began."""
    op: str | None = None
    """The op in which a NaN was born, such as "div". For the backward pass it is the forward op."""
    line: str | None = None
    """Where that op is called, such as "path/model.py:84"."""
    rows: tuple[int, ...] | None = None
    """The rows of the batch that are at fault."""
    repeats: bool | None = None
    """Whether it happened again when the step was replayed."""
    incident: str | None = None
    """The folder in which the step's batches are saved."""
    chart: Chart | None = None
    """What the report draws."""
    code: str | None = None
    """The source text at `line`."""
    path: tuple[str, ...] | None = None
    """The modules that a NaN passed, in order, and last what it reached: "loss", "gradient" or "output".

    "..." stands for the middle of a long path.
    """

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Finding":
        """From what `to_fields` gave, perhaps by way of JSON."""
        chart = Chart.from_fields(fields["chart"]) if fields.get("chart") else None
        tuples = {name: tuple(fields[name]) for name in ("rows", "path") if fields.get(name) is not None}
        return cls(**{**fields, **tuples, "chart": chart})

    def to_fields(self) -> dict[str, Any]:
        """Those that are known, in built-in types."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        """Built-in types alone, so that a safe load needs no class but this one."""
        return self.to_fields()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Finding.from_fields(state)))

    def __str__(self) -> str:
        return f"[{self.name}] {self.message} {self.advice}".rstrip()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Finding) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[object, ...]:
        """A finding with a NaN must equal its own copy from a checkpoint or from another rank."""
        values = (getattr(self, name) for name in self.__dataclass_fields__)
        return tuple(None if isinstance(value, float) and math.isnan(value) else value for value in values)


def _known_to(kind: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind.__dataclass_fields__}
