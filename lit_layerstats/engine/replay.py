"""Works out what to say of a step with a NaN, by running its calls again while the weights are still whole."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.capture.autograd import has_gradient_hooks
from lit_layerstats.capture.patches import noting_compiled_calls, paused
from lit_layerstats.checks.finding import Finding
from lit_layerstats.checks.nonfinite import tensors_of
from lit_layerstats.engine.blamed_targets import LossTargets
from lit_layerstats.engine.keeping import KeptCall
from lit_layerstats.layout import Layout
from lit_layerstats.sandbox.nonfinite import Trace, trace
from lit_layerstats.sandbox.origin import Birthplace, Origin, finding_of
from lit_layerstats.sandbox.sandbox import CollectiveReached, StepReached
from lit_layerstats.sandbox.state import RandomState
from lit_layerstats.stats.snapshot import Position
from lit_layerstats.tensors.distributed import Lockstep
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import local_part

_LOOK_AT_THE_BATCH = "Look at that step's batch."
_HOW_TO_REPLAY_TOGETHER = "With stop_on=['nonfinite'] or skip_on=['nonfinite'], all ranks replay a bad step together."


@dataclass(frozen=True)
class BadStep:
    """What was noticed before an optimizer's step, or before an exception."""

    step: int
    position: Position
    calls: Sequence[KeptCall]
    optimizers: Sequence[Any]
    backward_passes: int
    is_loss_bad: bool
    """If not, a gradient is, on this rank or on another."""
    suspect: int = 0
    """The index of the call to try first."""
    differentiated: int = 0
    """How many calls had a finite loss and a backward pass before the bad loss. SAM computes that from their result."""
    targets: LossTargets | None = None
    """Those of the bad loss, if it is one of torch's."""


@dataclass(frozen=True)
class Explanation:
    finding: Finding
    note: str = ""
    """What it adds to the finding of the check `nonfinite`, where it has no origin to put in that one's place."""
    has_origin: bool = False
    is_own: bool = True
    """False if this rank may only have been handed the NaN by another."""
    is_clean: bool = False
    """Whether the step was replayed, and was finite."""
    call: KeptCall | None = None


@dataclass(frozen=True)
class _Replayed:
    call: KeptCall
    trace: Trace
    has_other_masks: bool
    """Whether it drew random numbers, and ran code eagerly that the real step ran compiled."""


def replay(bad: BadStep, model: nn.Module, view: ModelView, *, together: Lockstep | None, advice: str) -> Explanation:
    """`together` is given if all ranks make this call. `advice` tells how the loop can have its loss replayed too."""
    is_together = together is not None
    if not bad.calls:
        return unexplained(bad, "No call of the model was seen that could be run again.", advice)
    # Together, all ranks must make the same calls in the same order.
    calls = bad.calls if is_together else [*bad.calls[bad.suspect :], *bad.calls[: bad.suspect]]
    replayed = []
    try:
        for call in calls:
            backward = not bad.is_loss_bad or call in bad.calls[: bad.differentiated]
            replayed.append(_replay_call(call, model, backward=backward, together=together))
            if together is not None:  # A call whose origin is known may have failed without saying so.
                together.meet("the end of a call")
            if replayed[-1].trace.origin is not None and not (is_together or _was_discarded(replayed[-1], bad)):
                break
    except CollectiveReached as ended:
        if not is_together:
            why = f"One rank can't replay it alone, as it needs {ended.action}."
            return unexplained(bad, why, _HOW_TO_REPLAY_TOGETHER)
        if all(each.trace.origin is None for each in replayed):
            return unexplained(bad, "Its replay was given up, since another rank's had failed or gone another way.")
    except StepReached as ended:
        return unexplained(bad, f"Its replay had found nothing when it had to end, before {ended.action}.")
    for each in sorted(replayed, key=lambda each: _was_discarded(each, bad)):
        origin = each.trace.origin
        # Together, what no op of this rank has made comes from the collectives.
        if origin is not None and not (is_together and origin.place is Birthplace.OUTSIDE and not bad.is_loss_bad):
            explanation = _with_origin(bad, each.call, origin, each.trace.path, view.layout)
            if origin.place is Birthplace.BUFFER and not is_together:
                explanation = _behind_the_buffers(bad, each.call, model, view.layout) or explanation
            return replace(explanation, is_own=not origin.is_from_another_rank)
    return replace(_without_origin(bad, replayed, view, advice), is_clean=True)


def unexplained(bad: BadStep, why: str, advice: str = _LOOK_AT_THE_BATCH) -> Explanation:
    """For a step that can't be replayed. Its batch may still show the cause."""
    if bad.is_loss_bad:
        opening = f"The loss went non-finite at step {bad.step}."
    else:
        opening = f"The gradient went non-finite at step {bad.step}, in the backward pass, with a finite loss."
    finding = Finding(
        name="nonfinite",
        step=bad.step,
        scope="model",
        source="act" if bad.is_loss_bad else "grad",
        value=1.0,
        reference=0.0,
        message=f"{opening} {why}".strip(),
        advice=advice,
    )
    call = bad.calls[bad.suspect] if bad.calls else None
    if call is not None and (found := _nan_in(call.batch)):
        key, rows = found
        message = f"{finding.message} Row {rows[0]} of {key} holds a NaN."
        finding = replace(finding, message=message, tensor=key, rows=rows)
    return Explanation(finding, note=why, is_own=bad.is_loss_bad, call=call)


def in_the_weights(step: int, view: ModelView, optimizers: Sequence[Any], *, was_fine: bool) -> Explanation | None:
    """None if all trainable weights are finite. `was_fine` says that the step before had a finite loss."""
    rows = (row for row, weight in enumerate(view.parameters) if weight.requires_grad and not _is_finite(weight))
    row = next(rows, None)
    if row is None:
        return None
    tensor = view.layout.tensors[row]
    setting = likely_setting(view.parameters[row], optimizers)
    if was_fine:
        step -= 1
        message = f"The weight `{tensor.path}` went non-finite at step {step}, after a finite loss."
        advice = "It was born in the optimizer's step or in that tensor's own gradient, unless other code changed it."
    else:
        message = f"The weight `{tensor.path}` was non-finite before step {step}."
        advice = "Check how it was initialised, loaded or changed."
    if was_fine and setting:
        message = f"The weight `{tensor.path}` went non-finite at step {step}, in the optimizer's step."
        advice = setting
    source = "update" if was_fine and setting else "weight"
    return Explanation(Finding("nonfinite", step, tensor.parent, source, 1.0, 0.0, message, advice, tensor.path))


def likely_setting(weight: Tensor, optimizers: Sequence[Any]) -> str | None:
    """The optimizer's setting that would make this weight non-finite from a finite gradient, if it has one."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    group: dict[str, Any] = next(
        (each for each in groups if any(weight is parameter for parameter in each["params"])), {}
    )
    for name in ("lr", "weight_decay", "momentum"):
        if isinstance(value := group.get(name), float | Tensor) and not math.isfinite(value):
            return f"Its {name} is {float(value)}: look at what sets that, such as a scheduler."
    eps = group.get("eps")
    if not isinstance(eps, int | float) or not weight.is_floating_point():
        return None
    if eps == 0:
        return "Its eps is 0, so a gradient of 0 is divided by 0: set eps to 1e-8."
    if not torch.tensor(eps, dtype=weight.dtype, device="cpu"):
        kind = str(weight.dtype).removeprefix("torch.")
        return f"Its eps of {eps:g} is 0 in {kind}: keep the weights in float32 under autocast, or set eps to 1e-4."
    return None


def _replay_call(call: KeptCall, model: nn.Module, *, backward: bool, together: Lockstep | None) -> _Replayed:
    has_drawn = False
    compiled_calls: list[None] = []

    def run() -> object:
        nonlocal has_drawn
        result = call.run()
        has_drawn = RandomState.take(call.random_state.generators) != call.random_state
        return result

    with paused(), noting_compiled_calls(lambda: compiled_calls.append(None)):
        traced = trace(
            run,
            model,
            call.batch,
            held=[call.call.function, *call.call.owners],
            random_state=call.random_state,
            backward=backward or together is not None,
            allow_collectives=together is not None and together.meet,
        )
    return _Replayed(call, traced, has_other_masks=has_drawn and bool(compiled_calls))


def _was_discarded(replayed: _Replayed, bad: BadStep) -> bool:
    """Whether its forward pass had a NaN that reached no loss, as in a loop that passes over such batches itself."""
    return replayed.trace.origin is not None and not (bad.is_loss_bad or replayed.trace.went_backward)


def _behind_the_buffers(bad: BadStep, call: KeptCall, model: nn.Module, layout: Layout) -> Explanation | None:
    """A step that updates a running statistic leaves its NaN there. None if it has no NaN without those."""

    def run() -> object:
        for module, name, values in replacements:  # The sandbox puts the real ones back.
            setattr(module, name, values)
        return call.run()

    replacements = [
        (module, name, buffer.detach().nan_to_num(1.0, math.inf, -math.inf))
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not _is_finite(buffer)
    ]
    held = [call.call.function, *call.call.owners]
    with paused(), suppress(Exception):  # The step may refuse such values, and the buffer is then all that is known.
        traced = trace(run, model, call.batch, held=held, random_state=call.random_state, backward=False)
        origin = traced.origin
        if origin is not None and origin.place in (Birthplace.BATCH, Birthplace.FORWARD):
            note = "The step had left NaNs in buffers, so the replay used 1s."
            return _with_origin(bad, call, origin, traced.path, layout, note)
    return None


def _with_origin(
    bad: BadStep, call: KeptCall, origin: Origin, path: tuple[str, ...], layout: Layout, note: str = ""
) -> Explanation:
    """`note` says why the replay wasn't faithful, if that is known."""
    if note:
        repeats = None
    elif call.was_changed_in_place:
        repeats = None
        note = "The step had changed its batch in place, so the replay began from other values, and may mislead."
    else:
        repeats = True
        note = "It happens again when the step is replayed."
    if origin.place is Birthplace.BATCH:
        keys = [int(key) if key.isdigit() else key for key in filter(None, (origin.tensor or "").split("."))]
        origin = replace(origin, tensor="batch" + "".join(f"[{key!r}]" for key in keys))
    if bad.is_loss_bad and path[-1:] == ("output",) and bad.backward_passes:  # The loop's own code made the loss.
        path = (*path[:-1], "loss")
    scope = _scope_of(origin, layout)
    finding = finding_of(origin, bad.step, scope, note=note, repeats=repeats, code=origin.code, path=path)
    return Explanation(finding, has_origin=True, call=call)


def _without_origin(bad: BadStep, replayed: list[_Replayed], view: ModelView, advice: str) -> Explanation:
    if not all(each.call.call.is_whole and each.trace.loss is not None for each in replayed):
        if any(each.call.was_changed_in_place for each in replayed):
            return unexplained(bad, "The step changed its batch in place, so it can't be replayed as it was.")
        what = "outputs" if bad.is_loss_bad else "outputs and gradients"
        why = f"The model's {what} were finite when its calls were replayed, so the NaN arose after the model."
        if bad.targets is not None and (row := bad.targets.first_bad_row()) is not None:
            why += f" Row {row} of the loss's targets isn't finite."
            advice = "Mend or drop that example where the data is loaded."
        return unexplained(bad, why, advice)
    if reason := _why_unfaithful(bad, replayed, view):
        return unexplained(bad, f"Its replay was finite, but not the same computation: {reason}.")
    explanation = unexplained(
        bad,
        "It doesn't happen again when the step is replayed with the same batch, weights and random state.",
        "That points at a kernel or the hardware, unless the step depends on state that it has itself changed.",
    )
    return replace(explanation, finding=replace(explanation.finding, repeats=False))


def _why_unfaithful(bad: BadStep, replayed: list[_Replayed], view: ModelView) -> str | None:
    if any(each.call.was_changed_in_place for each in replayed):
        return "the step changed its batch in place"
    if any(each.call.is_stale for each in replayed):
        return "another optimizer has stepped since"
    if any(each.has_other_masks for each in replayed):
        return "compiled code draws other dropout masks"
    if bad.backward_passes > len(replayed):
        return "some backward passes came from code that wasn't kept"
    if not bad.is_loss_bad and any(map(has_gradient_hooks, view.parameters)):
        return "it leaves out the hooks on the parameters' gradients"
    return None


def _scope_of(origin: Origin, layout: Layout) -> str:
    if origin.place is Birthplace.BATCH:
        return "batch"
    path = origin.tensor or origin.module
    if not path:
        return "model"
    around = [output for output in layout.outputs if is_within(path, output.path)]
    layers = chain(
        (each.scope for each in around if not each.component), (each.scope for each in around if each.is_module)
    )
    parents = {tensor.parent for tensor in layout.tensors if is_within(tensor.path, path)}
    return next(layers, parents.pop() if len(parents) == 1 else "model")


def _is_finite(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or weight.is_meta or not weight.is_floating_point() or weight.itemsize < 2:
        return True
    values = local_part(weight).detach()
    # The extremes show a NaN too, and take no memory.
    return not values.numel() or all(map(math.isfinite, values.aminmax()))


def _nan_in(batch: object) -> tuple[str, tuple[int, ...]] | None:
    for key, values in tensors_of(batch):
        if values.is_floating_point() and values.itemsize > 1 and values.dim():
            rows = values.isnan().reshape(len(values), -1).any(1).nonzero().flatten().tolist()
            if rows:
                return key, tuple(rows)
    return None
