"""`check_isolation`: runs a model to see whether the sequences of a packed row reach one another.

An expert multiplies all of its tokens as one matrix, whose size decides the order of the sums. So in a healthy MoE
layer a neighbour can move an output. But the output's gradient at the neighbour's embeddings is still zero, which is
how a small leak is told from such rounding.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode

from lit_layerstats.batches.analysis import find_problems, report_on
from lit_layerstats.batches.conventions import conventions_of
from lit_layerstats.batches.reading import as_tensor, cut_block_mask, has_position_axes, map_masks
from lit_layerstats.batches.report import BatchReport
from lit_layerstats.batches.view import Flags, Problems, View, after
from lit_layerstats.capture.dispatch import fsdp_version
from lit_layerstats.capture.modules import WRAPPED
from lit_layerstats.sandbox.runner import PARALLEL_WRAPPERS, TOLERANCES, rounding, sandbox_for_check, scale_of
from lit_layerstats.tensors.containers import fields_of

_CODE = "attention_leak"
# Noise is measured once, so a difference must exceed it by a margin.
_NOISE_MARGIN = 4
_TOKENS_FOR_SCALE = 256
_TOKENS_AT_ONCE = 256
_SPECIAL_SETTINGS = ("_token_id", "_token_index")
# As a fraction of the gradient at a sequence's own tokens. Terms that cancel in float32 leave less.
_NEGLIGIBLE = 1e-5
_CHOICES = ("topk", "argmax", "sort", "argsort")

Model = Callable[..., Any]
_Entries = dict[Any, Any]


def check_isolation(model: Model, batch: object, *, atol: float | None = None, **conventions: Any) -> BatchReport:
    """Find out whether a model keeps the sequences of a packed batch apart.

    It runs each sequence alone and beside other tokens, and compares the outputs. See docs/batches.md.

    Args:
        model: Called with the batch's entries, less the labels, as keyword arguments. It must return a tensor of
            [rows, length, ...], alone or in a tuple or mapping. Its weights, buffers, modes and gradients and the
            random state are left as they were.
        batch: The packed batch.
        atol: The greatest difference that counts as rounding. By default it follows the outputs' size and precision.
        conventions: The keyword arguments of `analyze_batch`.

    Returns:
        A `BatchReport`, with the problem `attention_leak` wherever a sequence's outputs depend on its neighbours. If
        the check can't be made, as when no row is packed, the report isn't `ok` and `not_run` says why.

    Example:
        This model sums over the whole row, so the first sequence leaks into the second:

        >>> import torch
        >>> from lit_layerstats import check_isolation
        >>> embedding = torch.nn.Embedding(10, 4)
        >>> def model(input_ids, position_ids):
        ...     return embedding(input_ids).cumsum(dim=1)
        >>> packed = {"input_ids": [[1, 2, 3, 4, 5]], "position_ids": [[0, 1, 2, 0, 1]]}
        >>> [problem.code for problem in check_isolation(model, packed).problems]
        ['attention_leak']
    """
    if atol is not None and not atol >= 0:
        raise ValueError(f"atol must be 0 or more, or None; got {atol!r}")
    view = View(batch, conventions_of(conventions))
    problems = find_problems(view)
    if view.layout == "multi_sequence":
        problems.skip(_CODE, "in the multi-sequence layout, the sequences of a row may see each other")
    elif (view.starts == view.firsts).all():
        if view.layout == "packed":  # The analysis has advised this very function.
            problems.not_run.pop(_CODE, None)
        problems.skip(_CODE, "no row holds more than one sequence")
    else:
        problems.not_run.pop(_CODE, None)
        _compare(_Caller(model, view), atol, problems)
    return report_on(view, problems, required=_CODE)


class _Caller:
    """Calls a model on a batch, or on one sequence of it, for an output at each token.

    It owns copies of the batch's entries on the model's device, for one check.
    """

    def __init__(self, model: Model, view: View) -> None:
        self.view = view
        self.model = model
        self.inner = model
        """The model inside all wrappers, whose signature and config say what it takes."""
        while (wrapped := _wrapped_by(self.inner)) is not None:
            if isinstance(self.inner, PARALLEL_WRAPPERS):
                self.model = wrapped
            self.inner = wrapped
        self.parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
        self.ids = view.entries.ids.long()
        self._entries = _entries_for_model(view, self.parameters[0].device if self.parameters else None)
        self._names = view.entries.names
        self._ids_key = self._names["input_ids"]

    @contextmanager
    def evaluating(self, *, gradients: bool = False) -> Iterator[None]:
        """A sandbox with the model in eval mode. So every pass starts from the same weights and random state."""
        owner = getattr(self.model, "__self__", self.model)
        with sandbox_for_check(self.model, gradients=gradients):
            if isinstance(owner, nn.Module):
                for module in owner.modules():
                    module.training = False
            yield

    def packed(self, ids: Tensor) -> Tensor:
        """The outputs for the batch with other tokens, as [rows, length, values]."""
        own = self._entries[self._ids_key]
        with self.evaluating():
            return self.call(self._entries | {self._ids_key: ids.to(own).view_as(own)})

    def twice(self) -> tuple[Tensor, Tensor]:
        """The outputs for the batch from two passes in a row, the second with other random numbers."""
        with self.evaluating():
            return self.call(), self.call()

    def alone(self, row: int, places: Tensor) -> Tensor:
        """The outputs for a batch of only these tokens, as [tokens, values]."""
        with self.evaluating():
            return self.call(_cut(self._entries, self.view, row, places), (1, len(places)))[0]

    def call(self, entries: _Entries | None = None, shape: tuple[int, ...] | None = None) -> Tensor:
        """One pass, inside `evaluating`. By default it is on the batch as it was given."""
        entries = entries or self._entries
        # A model may write to its inputs, as one that turns image tokens into padding does.
        args, kwargs = self._arguments(entries | {self._ids_key: entries[self._ids_key].clone()})
        return _per_token(self.model(*args, **kwargs), shape or self.view.ids.shape)

    def _arguments(self, entries: _Entries) -> tuple[tuple[Any, ...], _Entries]:
        inner = self.inner
        ids_key = self._ids_key
        parameters = inspect.signature(inner.forward if isinstance(inner, nn.Module) else inner).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        named = {key: value for key, value in entries.items() if takes_any or key in parameters}
        mask_key = self._names.get("attention_mask")
        if mask_key is not None and mask_key not in named:
            named |= {name: entries[mask_key] for name in ("mask", "attn_mask") if name in parameters}
        first = next(iter(parameters.values()), None)
        if first is None or ids_key in parameters or first.kind in (first.VAR_POSITIONAL, first.VAR_KEYWORD):
            return (), named
        if first.name in ("batch", "b", "inputs", "features") and not named:
            return (entries,), {}
        return (entries[ids_key],), {key: value for key, value in named.items() if key != ids_key}


def _wrapped_by(model: Model) -> nn.Module | None:
    if isinstance(model, PARALLEL_WRAPPERS):
        wrapped: nn.Module = model.module
        return wrapped
    children = model.named_children() if isinstance(model, nn.Module) else ()
    return next((child for name, child in children if name in WRAPPED), None)


def _entries_for_model(view: View, device: torch.device | None) -> _Entries:
    def moved(value: Any) -> Any:
        if isinstance(value, BlockMask):
            return value if device is None else value.to(device)
        tensor = as_tensor(value)
        if tensor is not None and (tensor.ndim or isinstance(value, Tensor)):
            return tensor.to(device, copy=True)
        return value

    names = view.entries.names
    left_out = {*view.entries.label_keys, names.get("context"), names.get("context_len")}
    return {
        key: map_masks(value, moved) if key == names.get("attention_mask") else moved(value)
        for key, value in view.entries.fields.items()
        if key not in left_out and value is not None
    }


def _cut(entries: _Entries, view: View, row: int, places: Tensor) -> _Entries:
    """The batch that holds one sequence alone."""
    names = view.entries.names
    alone = {}
    cut = partial(_cut_value, shape=view.ids.shape, row=row, places=places)
    for key, value in entries.items():
        if key == names.get("cu_seqlens") or str(key).startswith("cu_seq"):
            alone[key] = value.new_tensor([0, len(places)]).view(*[1] * (value.ndim - 1), 2)
        elif str(key).startswith(("max_length", "max_seqlen")):
            alone[key] = len(places)
        elif key == names.get("attention_mask"):
            alone[key] = map_masks(value, partial(cut, is_mask=True))
        elif key == names.get("position_ids") and has_position_axes(value, entries[names["input_ids"]]):
            alone[key] = torch.stack([cut(axis) for axis in value])
        elif key == names.get("sequence_ids"):
            alone[key] = torch.zeros_like(cut(value))
        else:
            alone[key] = cut(value)
    return alone


def _cut_value(value: Any, shape: tuple[int, ...], row: int, places: Tensor, is_mask: bool = False) -> Any:
    rows, length = shape
    if isinstance(value, BlockMask):
        return cut_block_mask(value, row, places)
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    if value.shape == (length,):
        return value[places]
    own = value[row : row + 1] if len(value) == rows else value
    if value.ndim > 2 and (is_mask or value.shape[-2:] == (length, length)):
        return own[..., places] if own.shape[-2] == 1 else own[..., places, :][..., places]
    return own[:, places] if value.ndim > 1 and value.shape[1] == length else own


def _per_token(output: object, shape: tuple[int, ...]) -> Tensor:
    """The model's first output with a value for each token, as [rows, length, values]."""
    for value in [output, *fields_of(output).values()]:
        if isinstance(value, Tensor) and value.is_floating_point():
            is_time_first = value.shape[:2] == shape[::-1]
            is_flat = value.shape[:1] == (shape[0] * shape[1],) and not is_time_first
            if value.shape[:2] == shape or is_flat:
                return value.reshape(*shape, -1)
            if is_time_first:
                return value.transpose(0, 1).reshape(*shape, -1)
    raise ValueError(
        f"the model returned a {type(output).__name__} with no floating tensor of shape [{shape[0]}, {shape[1]}, ...]: "
        "pass a function that takes the batch's entries and returns the logits"
    )


def _compare(caller: _Caller, atol: float | None, problems: Problems) -> None:
    packed, again = caller.twice()
    noise = float(_gaps_between(packed, again)[torch.from_numpy(caller.view.real)].max())
    del again  # Logits are large.
    passed = _compare_with_alone(caller, packed, atol, noise, problems)
    if passed.any():
        _compare_with_changed(caller, packed, atol, noise, passed, problems)


def _sequences(view: View) -> Iterator[tuple[int, int, Tensor]]:
    """The row, number and places of each sequence that shares its row."""
    for row in np.flatnonzero(np.count_nonzero(view.starts, axis=1) > 1).tolist():
        numbers = view.starts[row].cumsum() - 1
        for number in range(numbers[-1] + 1):
            yield row, number, torch.from_numpy(np.flatnonzero(view.real[row] & (numbers == number)))


def _compare_with_alone(caller: _Caller, packed: Tensor, atol: float | None, noise: float, problems: Problems) -> Flags:
    """Returns the tokens of the sequences that pass."""
    passed = np.zeros_like(caller.view.real)
    for row, number, places in _sequences(caller.view):
        alone = caller.alone(row, places)
        together = packed[row, places]
        tolerance = rounding(alone, caller.parameters) if atol is None else 0.0
        limit = tolerance * scale_of(alone) if atol is None else atol
        gaps = _gaps_between(together, alone, tolerance)
        over = gaps > max(limit, _NOISE_MARGIN * noise)
        if not (alone.isfinite().any() or together.isfinite().any()):
            problems.skip(
                _CODE,
                f"the outputs for sequence {number} of row {row} are all NaN or infinite, so no change in them can be "
                "seen: check the weights with torch.isfinite, and the mask for tokens that see nothing",
            )
        elif over.any():
            text = (
                f"sequence {number}'s outputs differ by up to {gaps.max():.3g} from those it has alone; "
                f"expected at most {limit:.2g}. Usually the model ignores the boundaries: transformers reads them "
                "from position_ids only with use_cache=False and no attention_mask. Positions that don't restart "
                "do it too."
            )
            problems.add(_CODE, row, int(places[over][0]), text, count=int(over.sum()))
        elif _NOISE_MARGIN * noise > limit:
            problems.skip(
                _CODE,
                f"the model is random: two passes on the same batch differ by up to {noise:.3g}. Usually dropout is "
                "on inside a function: call model.eval() first, or pass the module itself",
            )
        else:
            passed[row, places.numpy()] = True
    return passed


def _compare_with_changed(
    caller: _Caller, packed: Tensor, atol: float | None, noise: float, judged: Flags, problems: Problems
) -> None:
    """With the same shapes the same kernels run, so a leak far below half precision's rounding shows."""
    view = caller.view
    tolerance = min(rounding(packed, caller.parameters), TOLERANCES[torch.float32])
    sample = packed.flatten(0, 1)[torch.from_numpy(np.flatnonzero(judged)[:_TOKENS_FOR_SCALE])]
    limit = max(tolerance * scale_of(sample) if atol is None else atol, _NOISE_MARGIN * noise)

    def moves(*, with_edges: bool) -> tuple[Tensor, Flags]:
        moved = _movement(caller, packed, _changeable(caller, with_edges=with_edges))
        return moved, judged & (moved > limit).numpy()

    # An edge may be a boundary token that nobody named, so a change of edges counts only if the gradient agrees.
    moved, leaks = moves(with_edges=atol is None)
    if atol is None and leaks.any():
        reached = _reached_by_gradient(caller, leaks)
        if reached is not None and (reached.any() or _routes_tokens(caller)):
            leaks = reached
        else:
            moved, leaks = moves(with_edges=False)
            if leaks.any() and (reached is not None or _routes_tokens(caller)):
                problems.skip(
                    _CODE,
                    f"other tokens move a sequence's outputs by up to {moved.numpy()[leaks].max():.3g}, but no "
                    "gradient confirms it, so it may be rounding: run the model in float32, or pass atol=",
                )
                return
    for row, number, places in _sequences(view):
        over = torch.from_numpy(leaks)[row, places]
        if over.any():
            text = (
                f"sequence {number}'s outputs move by up to {moved[row, places].max():.3g} when the other sequences' "
                f"tokens change; expected at most {limit:.2g}. Usually a convolution or a recurrent layer runs across "
                "the boundary: such layers read seq_idx or cu_seq_lens_q, if anything, and often only in fused kernels."
            )
            problems.add(_CODE, row, int(places[over][0]), text, count=int(over.sum()))


def _gaps_between(first: Tensor, second: Tensor, tolerance: float = 0.0) -> Tensor:
    """The greatest difference at each token, on the host. Values within `tolerance` of one another count as equal."""
    gaps = []
    chunks = [values.flatten(0, -2).split(_TOKENS_AT_ONCE) for values in (first, second)]
    for a, b in zip(*chunks, strict=True):
        is_same = a.isclose(b, rtol=tolerance, atol=0, equal_nan=True)
        gaps.append((a - b).abs().nan_to_num(torch.inf).masked_fill(is_same, 0).amax(1))
    return torch.cat(gaps).view(first.shape[:-1]).cpu().double()


def _halves(view: View) -> Iterator[Flags]:
    """Sets of sequences such that, for any two of a row, some set holds the first and not the second."""
    numbers = view.starts.cumsum(1) - 1
    for bit in range(int(numbers.max()).bit_length()):
        for value in (0, 1):
            yield view.real & ((numbers >> bit) & 1 == value)


def _changeable(caller: _Caller, *, with_edges: bool) -> Flags:
    """The ordinary tokens. A sequence's first and last are its edges, from which a model may read the boundaries."""
    view = caller.view
    ends = view.real & after(view.starts | ~view.real)
    ends[:, -1] = view.real[:, -1]
    inside = view.real & ~view.starts & ~ends
    special = _special_tokens(caller)
    for edge in (view.starts, ends):
        tokens, counts = np.unique(view.ids[edge], return_counts=True)
        special += np.setdiff1d(tokens[counts > 1], view.ids[inside]).tolist()
    return np.asarray((view.real if with_edges else inside) & ~np.isin(view.ids, special))


def _movement(caller: _Caller, packed: Tensor, chosen: Flags) -> Tensor:
    """[rows, length]: how far each token's outputs move from `packed` when chosen tokens of other sequences change."""
    view = caller.view
    moved = torch.zeros(packed.shape[:2], dtype=torch.float64)
    # Tokens that the batch already holds are valid, whatever the vocabulary.
    tokens = np.unique(view.ids[chosen])
    if len(tokens) > 1:
        others = tokens[(np.searchsorted(tokens, view.ids) + len(tokens) // 2) % len(tokens)]
        for kept in _halves(view):
            outputs = caller.packed(torch.from_numpy(np.where(chosen & ~kept, others, view.ids)))
            moved = moved.maximum(_gaps_between(packed, outputs).where(torch.from_numpy(kept), 0))
    return moved


def _special_tokens(caller: _Caller) -> list[int]:
    """Those of the conventions, the tokenizer and a transformers config, which names the tokens of images too."""
    view = caller.view
    given = view.given
    config = getattr(getattr(caller.inner, "__self__", caller.inner), "config", None)
    found = [view.pad, *given.eos_token_ids, *getattr(given.tokenizer, "all_special_ids", ())]
    for settings in (config, getattr(config, "text_config", None)):
        for name, value in getattr(settings, "__dict__", {}).items():
            if name.endswith(_SPECIAL_SETTINGS):
                found += value if isinstance(value, list | tuple) else [value]
    return [token for token in found if isinstance(token, int)]


class _EmbeddingWatcher(TorchFunctionMode):
    """Adds a zero to each embedding of the tokens, at which gradients can be taken, and notes any choice by score."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self._ids = ids
        self.zeros: list[Tensor] = []
        self.has_chosen: bool = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _CHOICES and args and args[0].is_floating_point():
            self.has_chosen = True
        if func is nn.functional.embedding and torch.is_grad_enabled():
            indices = args[0].cpu().long()
            is_time_first = torch.equal(indices, self._ids.T)
            if is_time_first or torch.equal(indices.flatten(), self._ids.flatten()):
                zero = result.new_zeros(*self._ids.shape, result.shape[-1], requires_grad=True)
                self.zeros.append(zero)
                return result + (zero.transpose(0, 1) if is_time_first else zero.view_as(result))
        return result


def _reached_by_gradient(caller: _Caller, suspects: Flags) -> Flags | None:
    """Of the suspect tokens, those whose sequence's outputs depend on another's; None if the model has no gradient."""
    view = caller.view
    watcher = _EmbeddingWatcher(caller.ids)
    modules = caller.model.modules() if isinstance(caller.model, nn.Module) else ()
    # A backward pass through FSDP would reduce gradients over the ranks.
    if any(map(fsdp_version, modules)):
        return None
    # Some kernels have no backward pass, and its memory may not be there.
    with suppress(RuntimeError, ValueError, FloatingPointError), caller.evaluating(gradients=True):
        with watcher:
            outputs = caller.call()
        if not watcher.zeros:
            return None
        reached = np.zeros_like(suspects)
        numbers = view.starts.cumsum(1)
        if any(_leaking_rows(outputs, watcher.zeros, kept, view.real).any() for kept in _halves(view)):
            for number in np.unique(numbers[suspects]):
                kept = view.real & (numbers == number)
                reached |= kept & _leaking_rows(outputs, watcher.zeros, kept, view.real)[:, None]
        return reached & suspects
    return None


def _routes_tokens(caller: _Caller) -> bool:
    """Whether the model picks the greatest of some scores, as a router of experts does."""
    watcher = _EmbeddingWatcher(caller.ids)
    with caller.evaluating(), watcher:
        caller.call()
    return watcher.has_chosen


def _leaking_rows(outputs: Tensor, zeros: Sequence[Tensor], kept: Flags, real: Flags) -> Flags:
    """The rows in which the outputs of the kept tokens have a gradient at other real tokens."""
    # Random weights, since a plain sum of normalised outputs is constant.
    generator = torch.Generator(outputs.device).manual_seed(0)
    weights = torch.empty_like(outputs).uniform_(-1, 1, generator=generator)
    weights *= torch.from_numpy(kept).to(outputs.device)[..., None]
    gradients = torch.autograd.grad(outputs, zeros, weights, retain_graph=True)
    sizes = np.max([gradient.abs().amax(-1).cpu().double().numpy() for gradient in gradients], 0)
    if not np.isfinite(sizes[real]).all():
        raise FloatingPointError("the gradient is not finite")
    own = np.where(kept, sizes, 0).max(1)
    others = np.where(real & ~kept, sizes, 0).max(1)
    return np.asarray(others > _NEGLIGIBLE * own)
