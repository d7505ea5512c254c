"""Runs a step in the sandbox, and follows a NaN in its loss or gradients back to where it was born."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_layerstats.capture.autograd import running_node
from lit_layerstats.capture.operations import OpMode, Site, around_backward_passes, dense_values, unseen
from lit_layerstats.checks.finding import Finding
from lit_layerstats.sandbox.explanations import only_in_gradients
from lit_layerstats.sandbox.following import _PATH_END, Flow, Follower
from lit_layerstats.sandbox.origin import Birthplace, Origin, describe_call, finding_of
from lit_layerstats.sandbox.sandbox import RunEnded, Sandbox
from lit_layerstats.sandbox.state import RandomState
from lit_layerstats.tensors.containers import fields_of, tensors_in
from lit_layerstats.tensors.shards import is_dtensor, local_part

__all__ = ["Birthplace", "Origin", "Trace", "finding_of", "trace", "trace_nonfinite"]

# Distributions, `binary_cross_entropy`, `multinomial` and users' own assertions refuse bad values with such words.
_REFUSAL = re.compile(r"\b(nans?|infs?)\b|finite|between 0 and 1|invalid values", re.IGNORECASE)


@dataclass(frozen=True)
class Trace:
    origin: Origin | None
    """None if the loss, or the outputs, and the gradients were all finite."""
    loss: float | None
    """None if the run had only outputs. Backward then began at those, with gradients that aren't the real ones."""
    went_backward: bool
    path: tuple[str, ...] = ()
    """From the origin on, as a finding has it."""


def trace_nonfinite(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Finding | None:
    """Find the operation and the line where a NaN or an infinity begins, by calling `function(*args, **kwargs)`.

    If the result is a loss that needs a gradient, or holds one, the gradients are looked at too. The call leaves
    weights, buffers, gradients and random states as they were. The first dimension of the arguments counts the rows.

    Args:
        function: A model, or any function that computes with tensors.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        The finding, or None if all was finite.

    Example:
        >>> import torch
        >>> from lit_layerstats import trace_nonfinite
        >>> finding = trace_nonfinite(torch.log, torch.tensor([[1.0], [-2.0]]))
        >>> finding.message
        '`log` took the log of -2, for row 1 of the batch.'
    """
    if not callable(function):
        raise TypeError(
            f"trace_nonfinite needs something to call, and got a {type(function).__name__}: "
            "pass the function and its arguments, as in trace_nonfinite(model, x)"
        )
    values = [function.__self__ if inspect.ismethod(function) else function, *args, *kwargs.values()]
    models = [value for value in values if isinstance(value, nn.Module)]
    inputs = [value for value in args if not isinstance(value, nn.Module)]
    by_key = {str(place): value for place, value in enumerate(inputs)} | kwargs
    batch = inputs[0] if len(inputs) == 1 and not kwargs else by_key
    tracer = _Tracer(models[0] if len(models) == 1 else None, batch, counts_every_leaf=True)
    sandbox = Sandbox(function, *models, batch, gradients=True)
    traced = tracer.trace(partial(function, *args, **kwargs), sandbox, from_loss=True, from_outputs=False)
    origin = traced.origin
    return None if origin is None else finding_of(origin, None, code=origin.code, path=traced.path)


def trace(
    run: Callable[[], object],
    model: nn.Module | None,
    batch: object,
    *,
    held: Sequence[object] = (),
    random_state: RandomState | None = None,
    backward: bool,
    allow_collectives: bool | Callable[[str], bool] = False,
) -> Trace:
    """Calls `run` once in a sandbox, and follows its bad values.

    `RunEnded` and the run's own errors pass through, unless the origin is known by then. It is also known if the error
    is a refusal of a bad value, as a distribution's is.

    Args:
        run: It returns a loss, something that holds one, or a model's outputs. It may go backward itself.
        model: It names the modules, weights and buffers.
        batch: The very tensors that `run` uses, by which the keys and the rows are told.
        held: What else the run may change.
        random_state: The state from which the run begins.
        backward: Whether to go backward, if the run hasn't, and its loss is finite.
        allow_collectives: As for `Sandbox`. Where all ranks make this call, each goes backward whatever it has found.
    """
    sandbox = Sandbox(
        model, batch, *held, run, gradients=True, random_state=random_state, allow_collectives=allow_collectives
    )
    tracer = _Tracer(model, batch, must_finish=bool(allow_collectives))
    return tracer.trace(run, sandbox, from_loss=backward, from_outputs=backward)


def is_refusal(error: BaseException) -> bool:
    """Whether it says that some code has met a NaN or an infinity, as a distribution's check of its arguments does."""
    return not isinstance(error, RunEnded) and _REFUSAL.search(str(error)) is not None


class _Tracer:
    """One run, and the flow that has reached its loss, or else the earliest that has reached a gradient."""

    def __init__(
        self, model: nn.Module | None, batch: object, *, must_finish: bool = False, counts_every_leaf: bool = False
    ) -> None:
        tensors = tensors_in(batch, in_objects=True)
        data = {key: tensor for key, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
        self._follower = Follower(model, data, _Tracer._follow.__code__)
        self._must_finish = must_finish
        self._counts_every_leaf = counts_every_leaf or model is None
        self._in_forward: Flow | None = None
        self._in_gradients: Flow | None = None
        self._loss: float | None = None
        self._went_backward = False
        self._is_own_pass = False

    def trace(self, run: Callable[[], object], sandbox: Sandbox, *, from_loss: bool, from_outputs: bool) -> Trace:
        try:
            with sandbox, around_backward_passes(self._reading_gradients), OpMode(self._follower.handle):
                self._follow(run, sandbox, from_loss, from_outputs)
        except Exception:
            if self._in_forward is None and self._in_gradients is None:
                raise
        return Trace(self._origin(), self._loss, self._went_backward, self._path())

    def _path(self) -> tuple[str, ...]:
        flow = self._in_forward or self._in_gradients
        if flow is None:
            return ()
        modules = flow.modules
        if len(modules) == 2 * _PATH_END:
            modules = (*modules[:_PATH_END], "...", *modules[_PATH_END:])
        first = flow.birth.site.module if flow.birth.site else None
        if first and first not in modules:
            modules = (first, *modules)
        if flow is self._in_gradients:
            return (*modules, "gradient")
        return (*modules, "output" if self._loss is None else "loss")

    def _follow(self, run: Callable[[], object], sandbox: Sandbox, from_loss: bool, from_outputs: bool) -> None:
        try:
            result = run()
        except Exception as error:
            if is_refusal(error):
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                self._read_outputs(list(tensors_in(dict(frame.f_locals)).values()))
            raise
        loss = _loss_in(result)
        outputs = []
        if isinstance(loss, float):
            self._read_number(loss)
        elif loss is not None:
            self._read_loss(loss)
        elif not self._went_backward:
            outputs = list(tensors_in(result, in_objects=True).values())
            self._read_outputs(outputs)
        del result  # Its other tensors, such as the logits, aren't kept through a real step's backward pass either.
        if self._went_backward or (self._in_forward is not None and not self._must_finish):
            return
        root = loss if from_loss else None
        if loss is None and from_outputs:
            root = _surrogate_loss(outputs)
        if isinstance(root, Tensor) and root.requires_grad:
            self._is_own_pass = True
            sandbox.backward(root, lambda parameter, gradient: self._read_gradient(gradient))

    @contextmanager
    def _reading_gradients(self, roots: Sequence[Tensor], leaves: Sequence[Tensor]) -> Iterator[None]:
        is_outermost = running_node() is None  # Reentrant checkpointing makes passes inside the pass.
        self._went_backward = True
        if is_outermost and not self._is_own_pass:
            for root in filter(_is_scalar, roots):
                self._read_loss(root)
            self._read_outputs(roots)
        with ExitStack() as hooks:
            for leaf in leaves:
                if isinstance(leaf, nn.Parameter) or (is_outermost and self._counts_every_leaf):
                    hooks.enter_context(leaf.register_hook(self._read_gradient))
            yield

    def _read_loss(self, loss: Tensor) -> None:
        loss = local_part(loss)
        with unseen():
            values = dense_values(loss)
            self._loss = None if values is None else float(values.item())
        self._found(self._follower.flows_in(loss))

    def _read_number(self, loss: float) -> None:
        self._loss = loss
        if not math.isfinite(loss):
            known = self._follower.number_flow
            self._found([known] if known else self._follower.flows_in(torch.tensor(loss)))

    def _read_outputs(self, outputs: Sequence[Tensor]) -> None:
        flows = [flow for output in outputs for flow in self._follower.flows_in(local_part(output))]
        self._found([flow for flow in flows if not flow.birth.is_mask])

    def _found(self, flows: list[Flow]) -> None:
        if flows and self._in_forward is None and self._in_gradients is None:
            self._in_forward = flows[0]
            self._follower.is_on = False

    def _read_gradient(self, gradient: Tensor | None) -> None:
        if gradient is None or self._in_forward is not None:
            return
        for flow in self._follower.flows_in(gradient)[:1]:
            known = self._in_gradients
            if known is not None and known.birth is flow.birth:
                self._in_gradients = known.merged(flow)
            elif known is None or _precedence(flow) < _precedence(known):
                self._in_gradients = flow

    def _origin(self) -> Origin | None:
        flow = self._in_forward or self._in_gradients
        if flow is None:
            return None
        birth = flow.birth
        site = birth.site
        line = site.line if site else None
        explanation = birth.explanation
        sequel = _sequel(flow)
        if flow is self._in_gradients and birth.place not in (Birthplace.BACKWARD, Birthplace.OUTSIDE):
            sequel.append("It reached the gradients, though the forward pass ended finite.")
            if birth.place in (Birthplace.BATCH, Birthplace.FORWARD):
                explanation = only_in_gradients(explanation)
        spares_none = flow.rows is not None and len(flow.rows) == self._follower.rows.count
        return Origin(
            place=birth.place,
            op=site.op if site else None,
            line=str(line) if line else None,
            code=line.text() if line else None,
            module=(site.module or None) if site else None,
            tensor=birth.tensor,
            rows=tuple(sorted(flow.rows)) if flow.rows and not spares_none else None,
            words=explanation.words,
            path=flow.modules,
            advice=explanation.advice,
            sequel=" ".join(sequel),
        )


def _precedence(flow: Flow) -> tuple[bool, int]:
    """What this rank did itself says more than what it got from another."""
    return flow.birth.place is Birthplace.OUTSIDE, flow.birth.number


def _sequel(flow: Flow) -> list[str]:
    """Sentences on the other lines that had a part in it."""
    site = flow.birth.site
    if site is None:
        return []
    sentences = []
    if site.backward_line:
        sentences.append(f"That was in {_describe(Site(site.op, site.backward_line, None))}.")
    mask = flow.mask
    if mask and mask.tensor:
        sentences.append(f"The infinity comes from `{mask.tensor}`.")
    elif mask and mask.place is Birthplace.FORWARD and mask.site and mask.site.line != site.line:
        sentences.append(f"The infinity comes from {_describe(mask.site)}.")
    if flow.turned_nan and flow.turned_nan.line != site.line:
        sentences.append(f"The infinity became a NaN in {_describe(flow.turned_nan)}.")
    return sentences


def _describe(site: Site) -> str:
    line = site.line
    return describe_call(site.op, str(line) if line else None, line.text() if line else None, site.module)


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape in ((), (1,))


def _loss_in(result: Any) -> Tensor | float | None:
    fields = fields_of(result)
    loss = fields["loss"] if "loss" in fields else result  # noqa: SIM401  Not every mapping has a `get` that works.
    if isinstance(loss, float) or _is_scalar(loss):
        return loss  # type: ignore[no-any-return]
    scalars = [value for value in fields.values() if _is_scalar(value) and value.requires_grad]
    return scalars[0] if len(scalars) == 1 and not isinstance(result, Mapping) else None


def _surrogate_loss(outputs: Sequence[Tensor]) -> Tensor | None:
    """It gives each output a fixed gradient, of about the size that a mean would, and one that float16 can hold."""
    total = None
    for output in outputs:
        if not output.requires_grad:
            continue
        values = torch.atleast_2d(output.to_local() if is_dtensor(output) else output)  # type: ignore[attr-defined]
        # Equal gradients would cancel in a softmax or a norm.
        weights = torch.linspace(1, 2, values.shape[-1], device=values.device) * max(1 / output.numel(), 2**-14)
        term = (values.sum(tuple(range(values.dim() - 1))).real * weights).sum().cpu()
        total = term if total is None else total + term
    return total
