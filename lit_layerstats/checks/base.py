"""What a check is written with: `Check`, the `Detection` that it returns, and `Collector`."""

import math
import re
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches
from numbers import Real
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import RunEnd, SampledStep
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Source, Step
from lit_layerstats.stats.passes import Pass
from lit_layerstats.stats.snapshot import Position
from lit_layerstats.tensors.masks import HIDDEN_BATCH
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import is_partial, local_part

# Shorthands for a check's `causes`. A loss that is given the wrong thing:
IN_THE_LOSS = ("loss_mismatch", "bad_targets")
# Faults that make one step unlike the steps before it:
IN_THE_DATA = ("bad_inputs", "unshuffled_data", "repeated_data", "resume_mismatch")
# Those that are there from the first step, those that then throw a run off its course, and those that let its signal
# fade:
AT_THE_START = ("bad_initialization", "stale_gradients", "double_softmax", *IN_THE_LOSS)
UNSTABLE = (
    *AT_THE_START,
    "unshuffled_data",
    "resume_mismatch",
    "update_too_large",
    "activation_growth",
    "loss_diverged",
)
FADING = (*UNSTABLE, "not_training", "weights_shrinking", "saturation", "dead_units")

# What the monitor keeps on a collector under names that a user might choose too, with the type of each.
_TAKEN_ATTRIBUTES = {"step": Step, "plan": Plan, "channels": list}
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower()


@dataclass(frozen=True)
class Detection:
    """What your check returns to report a fault with advice, a place and a chart.

    A detection is about one sampled step. It becomes a `Finding` once it has lasted for the check's `patience`, unless
    the finding of another check explains it. Most checks need only the first six arguments.

    Args:
        message: What was seen.
        advice: What to do about it.
        scope: Where, such as "layer_3". By default the scope of `key`, or else "model".
        tensor: The path of the parameter or module.
        key: The key that shows it, such as "layer_3/act/rms", or "loss" or "lr". The report draws it.
        limit: The value that the key has crossed.
        source: By default that of `key`.
        value: The number that was seen. By default the step's value of `key`.
        reference: What that was compared with. By default `limit`.
        step: The finding's step, if that is before the sample.
        position: The epoch and the batch of `step`. The monitor knows them for the steps since the previous sample, so
            give them only for an older step.
        rank: The rank on which it happened.
        is_certain: Whether it needs no later sample to confirm it.
        causes: The checks whose faults could explain it, where those aren't its check's usual ones.
        began: The step of its first sign, if the check has been waiting since.
        reach: The last scope that the fault harms, such as "layer_5". Give it only if that scope comes after `scope`.
        is_note: Whether it is true but often meant. Its message is then a line in the closing table and the report, in
            place of the check's earlier note, and it makes no finding.
        is_suspicion: Whether it is too early to tell. It makes no finding however long it lasts, but the symptoms of
            its check that begin with it or later wait until it is confirmed or cleared.
        chart: What the report draws. By default that follows from `key` and `limit`, or from what the check has read.

    Example:
        >>> from lit_layerstats import Detection
        >>> def hot_layer(step):
        ...     if step.get("layer_1/act/rms", 0) > 50:
        ...         return Detection("layer_1 is hot.", advice="Scale the inputs.", key="layer_1/act/rms", limit=50)
        >>> hot_layer({"layer_1/act/rms": 80.0}).message
        'layer_1 is hot.'
    """

    message: str
    advice: str = ""
    scope: str | None = None
    tensor: str | None = None
    key: str | None = None
    limit: float | None = None
    _: KW_ONLY
    source: str | None = None
    value: float | None = None
    reference: float | None = None
    step: int | None = None
    position: Position | None = None
    rank: int | None = None
    is_certain: bool = False
    causes: tuple[str, ...] | None = None
    began: int | None = None
    reach: str | None = None
    is_note: bool = False
    is_suspicion: bool = False
    chart: Chart | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.message, str):
            raise TypeError(f"a Detection's message must be a string; got {self.message!r}")
        for name in ("advice", "scope", "tensor", "key", "source"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"a Detection's {name} must be a string; got {type(getattr(self, name)).__name__}")
        if not isinstance(self.chart, Chart | None):
            raise TypeError(f"a Detection's chart must be a Chart; got {type(self.chart).__name__}")


class Check:
    """The base class for a check of your own, which looks for one kind of fault in each sampled step.

    Define `examine`, and pass your subclass in the monitor's `extra_checks`. See docs/own-checks.md.

    To remember earlier steps, define a nested dataclass `State` whose fields have defaults. Each run gets a new one as
    `self.state`, and a resume restores it. All ranks are shown the same steps, so they come to the same findings.

    Example:
        >>> from dataclasses import dataclass
        >>> from lit_layerstats import Check, Detection, LayerStatsMonitor
        >>> class LossDoubled(Check):
        ...     patience = 3
        ...
        ...     @dataclass
        ...     class State:
        ...         best: float = float("inf")
        ...
        ...     def examine(self, step):
        ...         self.state.best = min(self.state.best, step.loss)
        ...         if step.loss > 2 * self.state.best:
        ...             return Detection("The loss has doubled.", key="loss", limit=2 * self.state.best)
        >>> monitor = LayerStatsMonitor(extra_checks=[LossDoubled])
        >>> LossDoubled.name
        'loss_doubled'
    """

    name: str
    """The name of the check's findings. By default it comes from the class: `hot_layer` for `HotLayer`."""
    threshold: Any = None
    """A number for `examine` to compare with. A user can replace it with `checks={name: number}`."""
    collectors: tuple[type[Source], ...] = ()
    """The subclasses of `Collector` that the check needs. `step.read(TheSubclass)` gives the result of one."""
    patience = 1
    """How many sampled steps in a row must have a detection before there is a finding."""
    min_steps = 0
    """For how many steps the detections must last before there is a finding."""
    cooldown: float = math.inf
    """After a finding and this many clean samples, a detection in another scope is a new finding."""
    causes: tuple[str, ...] = ()
    """The names of the checks whose faults can cause this one. A finding of theirs silences this check."""
    local_causes: tuple[str, ...] = ()
    """Some names from `causes`, whose faults block the gradient. Their findings silence this check only in the layers
    before the fault, since the later layers still get their gradient.
    """
    noted_causes: tuple[str, ...] = ()
    """The names of the checks whose note says why a healthy run has this check's signs. It silences this check too."""
    suppress_steps = 100
    """For how many steps after its last detection a cause still silences this check."""
    skips_after: tuple[str, ...] = ()
    """The names of checks that run earlier. This check isn't shown a step in which one of them has a detection."""
    state: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = snake_case(cls.__name__)

    def can_judge(self, step: SampledStep) -> bool:
        """Whether the step holds what the check reads. If not, the step counts neither for a fault nor against it."""
        return all(step.find(collector) is not None for collector in self.collectors)

    def has_seen_enough(self, step: SampledStep) -> bool:
        """Whether the check could have found its fault by now. Until then, it isn't listed as having run.

        Override this if the check needs more steps than `patience` and `min_steps` say. It is called after `examine`
        and `conclude`.
        """
        return True

    def examine(self, step: SampledStep) -> Detection | str | None:
        """Return what is wrong in this step, as a message or a `Detection`. Return None if all is well.

        Args:
            step: A mapping from each key, such as "layer_1/grad/rms", to its value. It also has the attributes `step`,
                `loss` and `lr`.
        """
        raise NotImplementedError

    def conclude(self, end: RunEnd) -> Detection | str | None:
        """Return a fault that only the end of a run shows. It isn't called if the check has made a finding."""
        return None

    def start_midway(self) -> None:
        """Called if the state is new although the run isn't, as when you add the check at a resume."""

    def chart(self, found: Detection) -> Chart | None:
        """What the report draws for a detection that has no `chart`. With None, it follows from what the check read."""
        return None

    def describe(self, found: Detection) -> str:
        """The finding's message. By now the detection's `step`, `position`, `scope` and numbers are filled in."""
        return found.message


class BuiltInCheck(Check):
    """What the built-in checks share. They pass over a step with a NaN, and a message ends with the step's batch."""

    threshold: float = 0.0
    skips_after: tuple[str, ...] = ("nonfinite",)

    def describe(self, found: Detection) -> str:
        epoch, batch = found.position or (None, None)
        if epoch is None:
            return found.message
        return f"{found.message} Step {found.step} is batch {batch} of epoch {epoch}."


class Collector(Source):
    """The base class for gathering a number that your `Check` needs, from the batch, a module's output or the model.

    Define `on_batch`, `on_output` or `after_step`, and return a number, a tensor or None from it. All elements that you
    return in a sampled step are reduced to one number, over micro-batches and ranks too. The check gets that number
    from `step.read(TheSubclass)`. See docs/own-checks.md.

    The three methods run without gradients. They must change neither their argument nor the random state.

    Example:
        >>> from lit_layerstats import Check, Collector, LayerStatsMonitor
        >>> class LargestInput(Collector):
        ...     reduce = "max"
        ...
        ...     def on_batch(self, batch):
        ...         return batch["images"].abs()
        >>> class UnscaledImages(Check):
        ...     collectors = (LargestInput,)
        ...
        ...     def examine(self, step):
        ...         return step.read(LargestInput) > 100 and "The images aren't scaled."
        >>> monitor = LayerStatsMonitor(extra_checks=[UnscaledImages])
    """

    reduce: ClassVar[Literal["mean", "sum", "max", "min"]] = "mean"
    """How a step's elements become one number: "mean", "sum", "max" or "min"."""
    size: ClassVar[int] = 1
    """With more than 1, a last dimension of this size is kept, and the result is a NumPy array."""
    module: ClassVar[str | None] = None
    """The path, as in `named_modules()`, of the module whose outputs `on_output` is shown."""

    is_public = False
    needs_diagnostic_step = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__name__
        if cls.reduce not in ("mean", "sum", "max", "min"):
            raise ValueError(f"{cls.name}.reduce must be 'mean', 'sum', 'max' or 'min'; got {cls.reduce!r}")
        if not isinstance(cls.size, int) or cls.size < 1:
            raise ValueError(f"{cls.name}.size must be a positive whole number; got {cls.size!r}")
        for attribute in _TAKEN_ATTRIBUTES:
            if hasattr(cls, attribute):
                raise TypeError(_taken_message(cls.name, attribute))

    def on_batch(self, batch: Any) -> Tensor | float | None:
        """For each micro-batch. Outside Lightning, `batch` is a dict of the arguments of the model's `forward`."""
        return None

    def on_output(self, output: Any) -> Tensor | float | None:
        """For each call of `module` in a forward pass that training uses."""
        return None

    def after_step(self, model: nn.Module) -> Tensor | float | None:
        """Once, after the optimizer's step."""
        return None

    def __init__(self, plan: Plan | None = None, view: ModelView | None = None, **others: object) -> None:
        if not isinstance(plan, Plan) or view is None or others:
            raise TypeError(instance_message(self.name))
        super().__init__(plan, view)
        # The sums, then the count. Beside extremes, the sums count NaNs, which a maximum over ranks may drop.
        self._sums_channel = self.declare(Merge.SUM, self.size + 1)
        self._maxima_channel = self.declare(Merge.MAX, self.size)

    def __setattr__(self, attribute: str, value: object) -> None:
        kind = _TAKEN_ATTRIBUTES.get(attribute)
        if kind is not None and attribute in vars(self) and not isinstance(value, kind):
            raise AttributeError(_taken_message(self.name, attribute))
        super().__setattr__(attribute, value)

    @classmethod
    def is_asked_for(cls, request: object) -> bool:
        return False

    def clear(self) -> None:
        self._sums = Accumulator(Merge.SUM, [self.size + 1], self.plan.device)
        self._maxima = Accumulator(Merge.MAX, [self.size], self.plan.device)

    def start_batch(self) -> None:
        if self.module is None:
            return
        modules = self.step.training.view.inventory.modules
        if self.module not in modules:
            ending = [path for path in modules if path.endswith(f".{self.module}")]
            close = ending or get_close_matches(self.module, modules, 1)
            advice = f"did you mean {close[0]!r}?" if close else "give a path of model.named_modules()"
            raise ValueError(f"the model has no module {self.module!r}; {advice}")
        self.step.taps.tap(self, modules[self.module], None, self._see_output)

    def see_batch(self, batch: object) -> None:
        if batch is not None and batch is not HIDDEN_BATCH:
            self._add(self.on_batch(batch), Pass.TRAINED)

    def _see_output(self, output: object, forward: Pass) -> None:
        if self._sums.wants(0, forward):
            self._add(self.on_output(output), forward)

    def end_step(self) -> None:
        self._add(self.after_step(self.step.training.view.inventory.bare_modules[""]), Pass.TRAINED)
        self._sums_channel.value = self._sums.result()
        self._maxima_channel.value = self._maxima.result()

    def result(self, merged: Merged) -> Any:
        sums = merged[self._sums_channel][:-1]
        count = merged[self._sums_channel][-1]
        if not count:
            return None
        if self.reduce in ("mean", "sum"):
            values = sums / count if self.reduce == "mean" else sums.copy()
        else:
            values = np.where(sums > 0, math.nan, merged[self._maxima_channel])
            values = -values if self.reduce == "min" else values
        return float(values[0]) if self.size == 1 else values

    def _add(self, value: object, forward: Pass) -> None:
        if value is None:
            return
        rows = self._as_rows(value)
        if not len(rows):
            return
        wide = torch.float32 if rows.is_mps else torch.float64
        if self.reduce in ("mean", "sum"):
            sums = rows.sum(0, dtype=wide)
        else:
            maxima = rows.amax(0).to(wide) if self.reduce == "max" else -rows.amin(0).to(wide)
            sums = maxima.isnan().to(wide)
            self._maxima.add(0, forward, torch.where(maxima.isnan(), -math.inf, maxima))
        self._sums.add(0, forward, torch.cat([sums, sums.new_full((1,), len(rows))]))

    def _as_rows(self, value: object) -> Tensor:
        if isinstance(value, Real | np.ndarray | np.generic):
            value = torch.from_numpy(np.array(value, np.float64))
        if not isinstance(value, Tensor):
            raise TypeError(f"a collector returns a number, a tensor or None; got {type(value).__name__}")
        if is_partial(value):
            raise TypeError("a collector can't return a Partial DTensor: return the elements, which are then reduced")
        values = local_part(value).detach()
        if self.size > 1 and values.shape[-1:] != (self.size,):
            raise ValueError(f"the last dimension must be of the collector's size, {self.size}; got {values.shape}")
        return values.reshape(-1, self.size)


def instance_message(collector: str) -> str:
    return (
        f"the monitor makes each run's {collector} itself: name the class in a check, as in `collectors = "
        f"({collector},)`, and give it class attributes in place of arguments"
    )


def _taken_message(collector: str, attribute: str) -> str:
    return (
        f"the collector {collector} can't have a `{attribute}` of its own, since the monitor uses that attribute: "
        "choose another name, and keep what must be remembered in the check's State"
    )
