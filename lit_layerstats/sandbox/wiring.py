"""`check_wiring`, with its two checks of what an output may depend on: `batch_mixing` and `future_leak`."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from lit_layerstats.checks import Finding
from lit_layerstats.sandbox.dependence import Baseline, Dependence, Output, mixes_by_design, per_example
from lit_layerstats.sandbox.padding_leak import padding_leak
from lit_layerstats.sandbox.precision import check_autocast, precision_loss
from lit_layerstats.sandbox.randomness import random_in_eval
from lit_layerstats.sandbox.runner import (
    BOOKKEEPING,
    DECODER,
    MASK,
    MISFIT_ERRORS,
    PARALLEL_WRAPPERS,
    Arguments,
    Changes,
    Runner,
    Site,
    path_of,
    wiring_finding,
)
from lit_layerstats.sandbox.train_eval import train_eval_gap
from lit_layerstats.tensors.containers import NamedTensors, tensors_in

# The layers that give their input's axes a meaning.
_READERS = (nn.Conv1d, nn.Linear, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)
_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm1d, nn.BatchNorm1d)


def check_wiring(
    model: nn.Module, inputs: object, *, causal: bool = False, autocast: torch.dtype | None = None
) -> list[Finding]:
    """Find faults in a model that leave every statistic healthy, such as a wrong `batch_first` or causal mask.

    It runs the model on variations of one batch. The model, the inputs and the random state are left as they were, also
    if the model raises. See docs/wiring.md. It can find these faults:

    - `batch_mixing`: one example's output depends on another's input. Batch norm's own mixing doesn't count.
    - `future_leak`: with `causal=True`, an output depends on a later position.
    - `train_eval_gap`: the model answers very differently in train and eval mode, and noise isn't why.
    - `padding_leak`: given a mask or lengths, a real output depends on the padding.
    - `random_in_eval`: dropout or other noise stays on in eval mode. Sampling, as by a VAE, doesn't count.
    - `precision_loss`: with `autocast`, one module's output is ruined at that precision.

    Args:
        model: Returns a tensor with a value for each example, alone or in a tuple, mapping or dataclass.
        inputs: A tensor, a tuple of arguments or a dict of keyword arguments, batch first, with at least two
            different examples. Batch norm's statistics are judged against it, so use real data.
        causal: Whether each output position may depend only on the input positions up to its own.
        autocast: `torch.bfloat16` or `torch.float16`, to compare a float32 model with itself under autocast to that
            type. Use rows as long as those of training.

    Returns:
        At most one `Finding` for each fault. Its `tensor` is the path of the first module at fault, or "" for the model
        itself.

    Example:
        This LSTM lacks `batch_first=True`, so it runs across the examples:

        >>> import torch
        >>> from lit_layerstats import check_wiring
        >>> lstm = torch.nn.LSTM(3, 5)
        >>> [finding.name for finding in check_wiring(lstm, torch.randn(4, 6, 3))]
        ['batch_mixing']
    """
    _check_model(model)
    check_autocast(model, autocast)
    while isinstance(model, PARALLEL_WRAPPERS):
        model = model.module
    runner = Runner(model, inputs)
    values = runner.run().outputs
    outputs = per_example(runner, values)
    main = outputs[0].name if outputs else next(name for name, tensor in values.items() if tensor.ndim)
    if not values[main].isfinite().any():
        raise ValueError(
            "the model's output is all NaN or infinite on these inputs, so no change in it could be seen: check "
            "the inputs and the weights with torch.isfinite, and the masks for rows that hide every position"
        )
    sequences = _sequences(runner, outputs, values) if causal else []
    mixing = _batch_mixing(runner, outputs) if outputs else None
    from_the_future = _future_leak(runner, sequences) if causal else None
    gap = train_eval_gap(runner, main, values)
    noise = random_in_eval(runner, main)
    found = [
        mixing,
        from_the_future,
        # Dropout by hand that is on in both modes also looks as if it were scaled wrongly.
        None if gap and noise and gap.tensor == noise.tensor else gap,
        # What lets other examples or later positions through lets the padding through too.
        None if mixing or from_the_future else padding_leak(runner, outputs),
        noise,
        None if autocast is None else precision_loss(runner, autocast),
    ]
    return [finding for finding in found if finding]


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model must be a torch.nn.Module, so that its submodules can be named and its state kept; got a "
            f"{type(model).__name__}. Pass the module itself, or wrap the call in a module's forward"
        )
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is lazy and has no values yet: run the model once before check_wiring")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device and has no values: load the weights before check_wiring")


def _batch_mixing(runner: Runner, outputs: list[Output]) -> Finding | None:
    """An example's output must not move when every other example is replaced.

    The others become copies of the kept example, so that the inputs stay valid and the same kernels run.
    """
    arguments = runner.arguments
    size = arguments.batch_size
    baseline = Baseline(runner, statistics=[])
    # A recurrence across the batch reaches only the examples on one side.
    for example in dict.fromkeys((size - 1, 0, size // 2)):
        # Other lengths can change the output's shape, or not fit the input's. Then only the main input is replaced.
        for tensors in (arguments.batched, [arguments.main]):
            changes = {id(tensor): tensor[example].expand_as(tensor).contiguous() for tensor in tensors}
            with suppress(*MISFIT_ERRORS) if tensors is arguments.batched else nullcontext():
                run = baseline.run(changes)
                if baseline.gap(run, outputs[0], itemgetter(example)) is not None:
                    break
        for output in outputs:
            seen = baseline.dependence(changes, run, output, itemgetter(example), torch.arange(size) == example)
            if seen and not mixes_by_design(runner.modules[seen.path], seen.path):
                return _mixing_finding(runner, example, output, seen)
    return None


def _mixing_finding(runner: Runner, example: int, output: Output, seen: Dependence) -> Finding:
    name = f" {output.name!r}" if output.name else ""
    message = (
        f"The output{name} for example {example} changed by up to {seen.gap:.3g} (its values reach {seen.scale:.3g}) "
        f"when only the other examples in the batch were replaced. Examples first mix in {runner.describe(seen.path)}, "
        "so a prediction depends on what else happens to be in its batch."
    )
    advice = _mixing_advice(runner.modules[seen.path])
    return wiring_finding("batch_mixing", seen.path, seen.gap, seen.limit, message, advice)


def _mixing_advice(module: nn.Module) -> str:
    if getattr(module, "batch_first", None) is False:
        return (
            "It has batch_first=False, so it reads [length, batch, features] and takes the batch for the sequence. "
            "Pass batch_first=True to it, or to the layer that builds it, or transpose its input and output."
        )
    if getattr(module, "batch_first", None) is True:
        return (
            "It has batch_first=True, so it needs [batch, length, features]. Remove any transpose before it, and "
            "check that a mask for each head is expanded with repeat_interleave, not repeat."
        )
    if isinstance(module, nn.Softmax | nn.LogSoftmax | nn.Softmin):
        return f"It has dim={module.dim}, which normalizes across the batch here. Pass the axis meant, usually dim=-1."
    return (
        "Look there for a view or reshape that should be a permute or transpose, or for a softmax, mean, sum or norm "
        "over dim 0, which is the batch. If it compares examples on purpose, ignore this."
    )


@dataclass(frozen=True)
class _Sequence:
    """An input whose positions lie along `axis`, and match those along `output_axis` of an output's [batch, ...]."""

    tensor: Tensor
    axis: int
    output: Output
    output_axis: int


@dataclass(frozen=True)
class _Cut:
    """One example with other values at the positions in `changed`. The outputs at those in `kept` must stay."""

    sequence: _Sequence
    example: int
    kept: Tensor
    changed: Tensor
    changes: Changes

    def select(self, output: Tensor) -> Tensor:
        return output.movedim(self.sequence.output_axis, 1)[self.example][self.kept.to(output.device)]


def _future_leak(runner: Runner, sequences: list[_Sequence]) -> Finding | None:
    """Outputs up to a position must not move when the inputs after it are replaced.

    A decoder may see all of its encoder's input, so every sequence that the output depends on must leak.
    """
    baseline = Baseline(runner)
    leaks = []
    for sequence in sequences:
        leak, has_effect = _leak(baseline, sequence)
        if leak and not _is_causal_along_another_axis(baseline, sequence):
            leaks.append(leak)
        elif has_effect:
            return None
    return _leak_finding(runner, *leaks[0]) if leaks else None


def _leak(baseline: Baseline, sequence: _Sequence) -> tuple[tuple[_Cut, Dependence] | None, bool]:
    """The first cut that leaks, and whether the output depends on the sequence at all."""
    has_effect = False
    for cut in _cuts(baseline.arguments, sequence):
        run = baseline.run(cut.changes)
        seen = baseline.dependence(cut.changes, run, sequence.output, cut.select, cut.kept, cut.example)
        if seen:
            return (cut, seen), True
        has_effect |= baseline.gap(run, sequence.output) != 0
    return None, has_effect


def _is_causal_along_another_axis(baseline: Baseline, sequence: _Sequence) -> bool:
    """Whether the positions lie elsewhere: along an axis where the past reaches the future, and never the reverse."""
    shape = baseline.shape_of(sequence.output)
    for axis, size in enumerate(sequence.tensor.shape):
        if axis not in (0, sequence.axis) and size > 1 and shape[axis : axis + 1] == (size,):
            other = replace(sequence, axis=axis, output_axis=axis)
            cut = next(_cuts(baseline.arguments, other, backwards=True))
            moves_later = baseline.gap(baseline.run(cut.changes), other.output, cut.select)
            if moves_later and not _leak(baseline, other)[0]:
                return True
    return False


def _cuts(arguments: Arguments, sequence: _Sequence, *, backwards: bool = False) -> Iterator[_Cut]:
    rows = sequence.tensor.movedim(sequence.axis, 1)
    real = _real_positions(arguments, rows)
    example = int(real.sum(1).argmax())
    places = real[example].nonzero()[:, 0]
    others = _other_values(rows, example, real[example])
    count = len(places)
    # A leak within blocks of positions doesn't cross every cut, but does cross one of two that are neighbours.
    numbers = [min(max(number, 1), count - 1) for number in (count // 2, count // 2 + 1, 2, count - 1)]
    for number in dict.fromkeys(numbers):
        later = torch.arange(rows.shape[1]) >= places[number]
        changed = real[example] & (~later if backwards else later)
        kept = real[example] & ~changed
        # A single position of padding can't be told from a token, so the first is not watched.
        kept[0] &= bool(kept.sum() == 1)
        new = sequence.tensor.detach().clone()
        new.movedim(sequence.axis, 1)[example, changed] = others[changed]
        yield _Cut(sequence=sequence, example=example, kept=kept, changed=changed, changes={id(sequence.tensor): new})


def _other_values(rows: Tensor, example: int, real: Tensor) -> Tensor:
    """Other values for each position of the example. They come from the batch, so the model can take them."""
    own = rows[example]
    if rows.is_floating_point() or rows.is_complex() or rows.ndim > 2:
        neighbour = rows[example - 1]
        is_same = (neighbour == own).reshape(len(own), -1).all(1).reshape(-1, *[1] * (own.ndim - 1))
        return torch.where(is_same, own.roll(1, 0), neighbour)
    tokens: Tensor = own[real].long().unique()
    tokens = tokens if len(tokens) > 1 else rows.long().unique()
    return tokens[(torch.searchsorted(tokens, own.long().contiguous()) + 1) % len(tokens)].to(own.dtype)


def _leak_finding(runner: Runner, cut: _Cut, seen: Dependence) -> Finding:
    position = int(cut.changed.nonzero()[0])
    message = (
        f"The outputs before position {position} changed by up to {seen.gap:.3g} (their values reach {seen.scale:.3g}) "
        f"when only the inputs from position {position} on were replaced. Later positions first reach earlier ones in "
        f"{runner.describe(seen.path)}, so in training the model can read what it should predict: its loss will look "
        "too good, and it will do badly once the future isn't there."
    )
    advice = _leak_advice(runner.modules[seen.path])
    return wiring_finding("future_leak", seen.path, seen.gap, seen.limit, message, advice)


def _leak_advice(module: nn.Module) -> str:
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "Pad only on the left, by dilation * (kernel_size - 1), and give the convolution padding=0."
    if isinstance(module, nn.RNNBase) and module.bidirectional:
        return "Pass bidirectional=False: the backward direction reads the sequence from its end."
    if isinstance(module, _NORMS):
        return "Its statistics span positions. Normalize each position over its features, as LayerNorm(width) does."
    if isinstance(module, nn.MultiheadAttention):
        return (
            "Pass it a causal mask that is True or -inf strictly above the diagonal, as "
            "nn.Transformer.generate_square_subsequent_mask(length) is."
        )
    return (
        "If it attends, check that it has a causal mask that lets position i see only j <= i, neither shifted by one "
        "nor transposed. Otherwise look for padding on the right, a mean, softmax or norm over positions, or a view "
        "that should be a transpose."
    )


def _sequences(runner: Runner, outputs: list[Output], values: NamedTensors) -> list[_Sequence]:
    """The inputs that the first output with positions may be causal in."""
    arguments = runner.arguments
    arrays = {name: t for name, t in arguments.tensors.items() if t.ndim > 1 and len(t) == arguments.batch_size}
    arrays = {name: t for name, t in arrays.items() if not (MASK.search(name) or BOOKKEEPING.search(name))}
    arrays = {name: t for name, t in arrays.items() if t.unique().numel() > 2} or arrays
    arrays = {name: t for name, t in arrays.items() if DECODER.search(name)} or arrays
    reader, read_shape = _first_reader(runner)
    shapes = [output.by_example(values, arguments.batch_size)[0].shape for output in outputs]
    for output, shape in zip(outputs, shapes, strict=True):
        found = {}
        for tensor in arrays.values():
            axis = _position_axis(tensor, reader, read_shape)
            if axis is None:
                continue
            length = tensor.shape[axis]
            if length > 1 and length in shape[1:]:
                output_axis = axis if shape[axis : axis + 1] == (length,) else shape.index(length, 1)
                found[id(tensor)] = _Sequence(tensor=tensor, axis=axis, output=output, output_axis=output_axis)
        if found:
            return list(found.values())
        if output.name == "logits":
            break
    given = ", ".join(f"{name!r} of {list(tensor.shape)}" for name, tensor in arguments.tensors.items())
    raise ValueError(
        f"causal=True needs a position axis, of length 2 or more, in both an input and the output; got {given} and "
        f"an output of {list(shapes[0]) if shapes else 'pairs of examples'}. Pass inputs of [batch, length, ...] to a "
        "module that returns a value for each position, or use causal=False"
    )


def _first_reader(runner: Runner) -> tuple[nn.Module | None, tuple[int, ...]]:
    """The first layer that gives its input's axes a meaning, and the shape that it gets."""
    seen: list[tuple[nn.Module | None, tuple[int, ...]]] = []

    def visit(site: Site, value: Any) -> None:
        module = runner.modules[path_of(site.call)]
        if not seen and isinstance(module, _READERS):
            tensors = tensors_in(value).values() if site.call else [runner.arguments.main]
            seen.extend((module, tensor.shape) for tensor in tensors)

    runner.run(visit=visit)
    return seen[0] if seen else (None, ())


def _position_axis(tensor: Tensor, reader: nn.Module | None, shape: tuple[int, ...]) -> int | None:
    if isinstance(reader, nn.Linear) and tensor.is_floating_point() and tensor.ndim == 2 and shape == tensor.shape:
        return None
    has_channels = isinstance(reader, nn.Conv1d) and tensor.is_floating_point() and tensor.ndim == 3
    return 2 if has_channels and shape[1] == tensor.shape[1] != tensor.shape[2] else 1


def _real_positions(arguments: Arguments, rows: Tensor) -> Tensor:
    """[batch, length], False at what may be padding in `rows`, which is [batch, length, ...].

    Padding on the left has nothing that it may attend to, so attention spreads it over all positions, later ones too.
    """
    flat = rows.reshape(*rows.shape[:2], -1).cpu()
    real = ~(_repeats_first(flat) | _repeats_first(flat.flip(1)).flip(1))
    real[real.sum(1) < 2] = True
    for name, mask in arguments.tensors.items():
        is_binary = mask.shape == real.shape and bool(((mask == 0) | (mask == 1)).all())
        if is_binary and (MASK.search(name) or mask.dtype == torch.bool):
            flags = mask.bool().cpu()
            # A row with no padding shows which value marks the real positions.
            whole = flags[(flags == flags[:, :1]).all(1)]
            marks_real = whole[0, 0] if len(whole) else "pad" not in name.lower()
            narrowed = real & (flags == marks_real)
            if narrowed.sum(1).max() > 1:
                real = narrowed
    return real


def _repeats_first(flat: Tensor) -> Tensor:
    run = (flat == flat[:, :1]).all(2).cumprod(1).bool()
    return run & run[:, 1:2]
