"""`analyze_batch`, and its checks of a batch's shapes, padding, positions, attention masks, labels and tokens.

A check is a function that adds to `Problems`, and a line in `find_problems`. A problem's text says what was found,
what was expected, and what usually causes it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lit_layerstats.batches.conventions import conventions_of
from lit_layerstats.batches.reading import as_tensor, has_position_axes, pairs_among
from lit_layerstats.batches.report import BatchReport, Strips, describe_conventions, describe_rows, describe_tensors
from lit_layerstats.batches.view import Flags, Integers, Problems, View, after, before, span_of
from lit_layerstats.tensors.containers import Key
from lit_layerstats.tensors.masks import open_pairs

_CAUSAL = ("causal", "causal_shifted")
_LABEL_CODES = ("padding_not_masked", "no_targets", "eos_masked", "cross_sequence_target", "double_shift")
_UNKNOWN_OBJECTIVE = "the batch doesn't show its objective: pass objective="
# How many pairs of a query and a key are looked at together.
_PAIRS_AT_ONCE = 1 << 22

# By whether the labels should be shifted, and by how far they are: what each label is then, and why.
_WRONG_SHIFTS = {
    (False, 1): (
        "the next token; expected the token itself, since the model shifts labels. "
        "Usually the dataset shifts them as well. If the model doesn't, pass objective='causal_shifted'."
    ),
    (False, 2): "the token two on; expected the token itself. Usually it is shifted twice before the model does.",
    (False, -1): "the token before; expected the token itself. Usually the labels were shifted the wrong way.",
    (True, 2): "the token two on; expected the next one. Usually both the dataset and the collator shift them.",
    (True, 0): (
        "the token itself; expected the next one. The labels are not shifted, so the model learns to copy. "
        "If the model shifts them, pass objective='causal'."
    ),
}

_KINDS_OF_SHIFT = {-1: "shifted_back", 0: "not_shifted", 1: "shifted_twice", 2: "shifted_twice"}


def analyze_batch(
    batch: object,
    *,
    pad_token_id: int | None = None,
    eos_token_id: int | Collection[int] | None = None,
    ignore_index: int | None = None,
    vocab_size: int | None = None,
    tokenizer: Any = None,
    objective: str | None = None,
    position_start: int = 0,
    context_labels: bool = False,
    keys: Mapping[str, Key] | None = None,
) -> BatchReport:
    """Find what is wrong with a language model's batch, such as labels on padding or labels that are shifted twice.

    The batch may be padded or packed. A convention that you don't give comes from the tokenizer or from the batch. A
    check that still lacks one is listed under `not_run`. See docs/batches.md.

    Args:
        batch: A dict, `BatchEncoding` or dataclass, on any device. It is not changed.
        pad_token_id: The token that fills rows.
        eos_token_id: The token, or tokens, that end a text.
        ignore_index: The label that the loss skips: -100, or in the multi-sequence layout the pad token.
        vocab_size: One more than the greatest valid id.
        tokenizer: Gives the ids above, and decodes rows.
        objective: "causal" (the model shifts the labels), "causal_shifted", "masked", "seq2seq" or "token".
        position_start: The position of a sequence's first token.
        context_labels: Whether the first `context_len` tokens may be targets.
        keys: The names that your batch uses, as in `{"input_ids": "tokens"}`.

    Returns:
        A `BatchReport`. Print it to see the batch and its problems.

    Example:
        These labels are shifted already, and a causal model would shift them again:

        >>> from lit_layerstats import analyze_batch
        >>> report = analyze_batch({"input_ids": [[5, 6, 7]], "labels": [[6, 7, -100]]}, objective="causal")
        >>> [problem.code for problem in report.problems]
        ['double_shift']
    """
    arguments = {name: value for name, value in locals().items() if name != "batch"}
    view = View(batch, conventions_of(arguments))
    return report_on(view, find_problems(view))


def find_problems(view: View) -> Problems:
    problems = Problems()
    _check_shapes(view, problems)
    _check_cumulative_lengths(view, problems)
    _check_padding(view, problems)
    _check_order(view, problems)
    _check_positions(view, problems)
    _check_attention(view, problems)
    _check_targets(view, problems)
    _check_masking(view, problems)
    _check_next_token_labels(view, problems)
    _check_tokens(view, problems)
    return problems


def report_on(view: View, problems: Problems, required: str | None = None) -> BatchReport:
    """`required` is the code of a check without which the report is not `ok`."""
    rows, length = view.ids.shape
    return BatchReport(
        layout=view.layout,
        batch_size=rows,
        max_length=length,
        padding_frac=float((view.ids.size - np.count_nonzero(view.real)) / view.ids.size),
        tensors=describe_tensors(view),
        rows=describe_rows(view),
        problems=problems.listed,
        problem_counts=dict(problems.counts),
        not_run=problems.not_run,
        conventions=describe_conventions(view),
        _strips=Strips(view),
        _required=required,
    )


def _check_shapes(view: View, problems: Problems) -> None:
    for text in view.entries.mismatches:
        problems.add("shape_mismatch", None, None, text)
    partners = {
        "decoder_input_ids": view.labels,
        "decoder_attention_mask": view.labels,
        "labels": None if view.objective == "seq2seq" else view.ids,
    }
    for role, other in partners.items():
        found = view.entries.tensors.get(role)
        if found is not None and other is not None and found.shape != other.shape:
            text = f"{view.name(role)!r} has shape {list(found.shape)}; expected {list(other.shape)}."
            problems.add("shape_mismatch", None, None, f"{text} Usually only one side was padded, cut or shifted.")
    if (lengths := view.array("context_len")) is not None:
        valid = np.count_nonzero(view.real, axis=1)
        for row in np.flatnonzero((lengths < 0) | (lengths > valid)).tolist():
            text = f"context_len is {lengths[row]}; expected 0 to {valid[row]}, the row's length."
            problems.add("shape_mismatch", row, None, f"{text} Usually the row was cut after its context was measured.")


def _check_cumulative_lengths(view: View, problems: Problems) -> None:
    if (bounds := view.array("cu_seqlens")) is None:
        return
    name = view.name("cu_seqlens")
    tokens = view.ids.reshape(len(bounds), -1)
    for row, (values, ids) in enumerate(zip(bounds, tokens, strict=True)):
        values = values[: len(values) - int((values[::-1] >= 0).argmax())]  # Rows of them are padded with -1.
        where = row if len(bounds) > 1 else None
        end = int(values.max())
        falls = np.flatnonzero(np.diff(values) < 0)
        if len(falls):
            fall = falls[0]
            text = f"{name!r} falls from {values[fall]} to {values[fall + 1]}; expected it to rise."
            problems.add("sequence_order", where, None, f"{text} Usually it holds lengths, not their running sum.")
            problems.kinds["falling_bounds"] += 1
        if view.structure.stated_real is not None and len(bounds) == 1:
            is_whole = end in (len(ids), np.count_nonzero(view.real))
        else:
            pad = ids[-1] if view.pad is None else view.pad
            is_whole = end <= len(ids) and (ids[end:] == pad).all()
        if not is_whole:
            text = f"{name!r} ends at {end}; expected the number of tokens, {len(ids)} with any padding."
            problems.add("shape_mismatch", where, None, f"{text} Usually the tokens were cut after it was made.")


def _check_padding(view: View, problems: Problems) -> None:
    problems.flag(
        "padding_gap",
        view.span & ~view.real,
        lambda row, index: (
            "padding stands between real tokens; expected it only at the ends of a row. "
            "Usually the mask was made from the token ids, or padded sequences were joined."
        ),
        by_run=True,
    )
    positioned = np.zeros_like(view.real)
    for role in view.entries.tensors.keys() & {"within_seq_position_ids", "global_position_ids"}:
        positioned |= view.array(role) >= 0
    problems.flag(
        "padding_not_masked",
        positioned & ~view.span,
        lambda row, index: "padding has a position; expected -1. Usually the positions were padded with 0.",
        by_run=True,
    )
    _check_unmasked_pad_tokens(view, problems)


def unmasked_pad_tokens(view: View) -> Flags:
    """The pad tokens at the ends of rows that the batch marks as real."""
    given = view.given
    if given.pad_token_id is None or view.structure.stated_real is None:
        return np.zeros_like(view.real)
    is_pad = view.real & (view.ids == given.pad_token_id)
    if view.objective == "masked" and view.has_token_labels:  # Masking may draw the pad token at random.
        is_pad &= ~view.labelled | (view.labels == view.ids)
    outer: Flags = is_pad & ~span_of(view.real & ~is_pad)
    if given.pad_may_be_eos:
        outer &= before(outer) & ~view.starts
    elif not given.eos_token_ids:  # One alone may be the end of the text.
        outer &= before(outer) | np.roll(outer & before(outer), -1, 1)
    return outer


def _check_unmasked_pad_tokens(view: View, problems: Problems) -> None:
    problems.flag(
        "padding_not_masked",
        unmasked_pad_tokens(view),
        lambda row, index: (
            f"the pad token {view.pad} at an end of the row is marked as real; expected it to be masked. "
            "Usually the mask is all ones, or was made before padding."
        ),
        by_run=True,
    )


def _check_order(view: View, problems: Problems) -> None:
    if (numbers := view.array("sequence_ids")) is not None:
        previous = view.previous("sequence_ids")
        problems.flag(
            "sequence_order",
            view.starts & ~view.firsts & (numbers < previous),
            lambda row, index: (
                f"sequence {numbers[row, index]} follows sequence {previous[row, index]}; expected rising ids, each in "
                "one stretch. Usually ids weren't offset on joining, or padding got the id 0, not -1."
            ),
        )


def _check_positions(view: View, problems: Problems) -> None:
    role = "within_seq_position_ids" if view.entries.is_multi_sequence else "position_ids"
    if (positions := view.array(role)) is None:
        if view.layout != "padded":
            problems.skip("position_reset", f"the batch has no {role} of the tokens' shape")
        return
    start = view.given.position_start
    previous = view.previous(role)
    unreset = view.starts & (positions != start)
    if view.layout == "padded":  # Counting through left padding is what models do by default.
        unreset &= positions != start + np.arange(positions.shape[1])
    falling = view.real & ~view.starts & (positions <= previous)

    def describe(row: int, index: int) -> str:
        if unreset[row, index]:
            return (
                f"a sequence starts at position {positions[row, index]}; expected {start}. Usually positions were "
                "counted along the packed row. If this model counts from elsewhere, pass position_start."
            )
        return (
            f"position {positions[row, index]} follows {previous[row, index]} inside one sequence; expected it to "
            "rise. Usually positions and boundaries were made from different lengths."
        )

    problems.flag("position_reset", unreset | falling, describe)
    if "global_position_ids" in view.entries.tensors and len(view.start_places):
        _check_global_positions(view, problems, unreset | falling)


def _check_global_positions(view: View, problems: Problems, reported: np.ndarray) -> None:
    within = view.array("within_seq_position_ids")
    found = view.array("global_position_ids")
    is_first = view.firsts.ravel()[view.start_places]
    offsets = np.where(is_first, 0, view.previous("global_position_ids").ravel()[view.start_places] + 1)
    expected = within + view.spread(offsets)
    faulty = view.real & (found != expected)
    if faulty.any():  # A sequence whose own positions are wrong has been reported for that.
        faulty &= ~view.spread(np.logical_or.reduceat(reported.ravel(), view.start_places))
    problems.flag(
        "global_position",
        faulty,
        lambda row, index: (
            f"the global position is {found[row, index]}; expected {expected[row, index]}, "
            "the position in the sequence plus the previous sequence's last global position plus 1. "
            "Usually lengths were added instead."
        ),
        by_run=True,
    )


def _check_attention(view: View, problems: Problems) -> None:
    mask = view.entries.tensors.get("attention_mask")
    if view.entries.block_masks or (mask is not None and mask.ndim == 4):
        for row in range(len(view.ids)):
            _check_attention_of_row(view, row, problems)
    elif view.layout == "packed":
        problems.skip("attention_leak", "there is no 4-D mask to read: run check_isolation on the model")
    elif view.layout == "padded" and _image_positions_restart(view):
        problems.skip(
            "attention_leak",
            f"{view.name('position_ids')!r} restarts inside a row, but transformers reads no boundaries from the "
            "positions of images: put the text's positions before them, for a shape of [4, rows, length]",
        )


def _check_attention_of_row(view: View, row: int, problems: Problems) -> None:
    real = view.real[row]
    numbers = view.starts[row].cumsum(dtype=np.int32)
    seen = np.zeros_like(real)
    count = 0
    first = None
    for queries, pairs in _open_pairs(view, row):
        seen |= pairs.any(0)
        if view.layout != "packed":
            continue
        leaks = pairs & real & (numbers[queries, None] != numbers)
        count += int(np.count_nonzero(leaks))
        if first is None and count:
            line, key = divmod(int(leaks.argmax()), len(real))
            first = int(queries[line]), key
    padding = seen & ~real
    if padding.any():
        text = "the 4-D mask lets real tokens see this padding; expected it closed. Usually the mask is only causal."
        problems.add("padding_not_masked", row, int(padding.argmax()), text)
    if first is not None:
        text = (
            f"the mask lets this token see index {first[1]} of another sequence, and opens {count} pairs of that kind "
            "in the row; expected none. Usually it is a plain causal mask, not a block for each sequence."
        )
        problems.add("attention_leak", row, first[0], text, count=count)


def _open_pairs(view: View, row: int) -> Iterator[tuple[Integers, Flags]]:
    """The row's real tokens, some at a time, and which keys each sees in any layer."""
    length = view.ids.shape[1]
    mask = view.entries.tensors.get("attention_mask")
    dense = np.zeros(1, bool)
    if mask is not None and mask.ndim == 4:
        dense = open_pairs(mask.expand(len(view.ids), -1, -1, -1)[row : row + 1])[0].numpy()
    for queries in torch.from_numpy(np.flatnonzero(view.real[row])).split(max(1, _PAIRS_AT_ONCE // length)):
        pairs = np.broadcast_to(dense, (length, length))[queries.numpy()]
        if len(queries):
            for blocks in view.entries.block_masks:
                pairs |= pairs_among(blocks, row, queries, torch.arange(length)).any(0).cpu().numpy()
        yield queries.numpy(), pairs


def _image_positions_restart(view: View) -> bool:
    """Only a sequence's first token is at the start on every axis."""
    positions = as_tensor(view.entries.given("position_ids"))
    if positions is None or "position_ids" in view.entries.tensors:
        return False
    if not has_position_axes(positions, view.entries.ids):
        return False
    at_start = (positions == view.given.position_start).all(0).cpu().numpy()
    return bool((view.real & at_start & before(view.real & ~at_start)).any())


def _check_targets(view: View, problems: Problems) -> None:
    if view.labels is None:
        for code in _LABEL_CODES:
            problems.skip(code, "the batch has no usable labels for its tokens")
        return
    empty = ~view.targets.any(1)
    text = f"every label that the loss reads is {view.ignore_index}; expected at least one target."
    if view.objective == "masked":
        if empty.all():
            problems.add("no_targets", None, None, f"{text} Usually nothing was masked, and the loss is NaN.")
    elif view.objective is not None or empty.all():
        cause = "Usually truncation cut off the answer after a masked prompt."
        for row in np.flatnonzero(empty).tolist():
            problems.add("no_targets", row, None, f"{text} {cause}")
    else:
        problems.skip("no_targets", _UNKNOWN_OBJECTIVE)


def _check_masking(view: View, problems: Problems) -> None:
    if (labels := view.labels) is None:
        return
    if view.objective == "seq2seq":
        padding = decoder_padding(view)
    elif view.has_token_labels:
        padding = ~view.span
        if view.objective == "causal_shifted":  # The last padding on the left is followed by a real token.
            padding &= ~after(view.firsts)
            if view.given.eos_token_ids and not view.given.pad_may_be_eos:
                padding |= view.span & ~after(view.span) & (labels == view.pad)
        if view.objective is None and len(np.unique(labels[padding & view.labelled][:1000])) > 1:
            # These may be a decoder's labels, of the same length by chance.
            problems.skip("padding_not_masked", _UNKNOWN_OBJECTIVE)
            return
    else:
        return
    problems.flag(
        "padding_not_masked",
        padding & view.labelled,
        lambda row, index: (
            f"padding has the label {labels[row, index]}; expected {view.ignore_index}. "
            "Usually the labels were copied or padded without masking, and the model learns to predict padding."
        ),
        by_run=True,
    )
    if view.context is not None and view.has_token_labels and not view.given.context_labels:
        problems.flag(
            "context_not_masked",
            view.context & view.labelled,
            lambda row, index: (
                f"the context has the label {labels[row, index]}; expected {view.ignore_index}. Usually "
                "context_len and the masking disagree. To train on the context, pass context_labels=True."
            ),
            by_run=True,
        )


def decoder_padding(view: View) -> Flags:
    """In the shape of the labels."""
    mask = view.entries.tensors.get("decoder_attention_mask")
    given = view.given
    if mask is not None and mask.shape == view.labelled.shape:
        return np.asarray(mask == 0)
    if view.pad is None:
        return np.zeros_like(view.labelled)
    padding: Flags = view.labelled & ~span_of(view.labelled & (view.labels != view.pad))
    return padding & before(padding) if view.pad in given.eos_token_ids else padding


def _check_next_token_labels(view: View, problems: Problems) -> None:
    if view.labels is not None and view.objective is None:
        for code in ("eos_masked", "cross_sequence_target", "double_shift"):
            problems.skip(code, _UNKNOWN_OBJECTIVE)
    if view.objective in (*_CAUSAL, "seq2seq") and not view.given.eos_token_ids:
        problems.skip("eos_masked", "pass eos_token_id= or tokenizer=")
    if view.objective == "seq2seq":
        _check_decoder_ends(view, problems)
    if view.objective not in _CAUSAL or not view.has_token_labels:
        return
    is_shifted = view.objective == "causal_shifted"
    if is_shifted and view.entries.objective is None:
        problems.skip("double_shift", "the labels are shifted, which is wrong if the model shifts too: pass objective=")
    # Where the shift is wrong, every other label is in the wrong place for that reason.
    rightly_shifted = ~_check_shift(view, problems, is_shifted)[:, None]
    boundaries = view.starts & ~view.firsts
    if is_shifted:  # The label before a boundary is then the next sequence's first token.
        is_next_token = view.structure.repeats(1).numpy()
        crossing = after(boundaries) & is_next_token
    else:
        crossing = boundaries & view.labelled
    problems.flag(
        "cross_sequence_target",
        rightly_shifted & crossing,
        lambda row, index: (
            "a sequence's first token is a target of the sequence before it; expected the label "
            f"{view.ignore_index}. Usually labels were joined without masking the boundary."
        ),
    )
    _check_end_tokens(view, problems, rightly_shifted, is_shifted)


def _check_end_tokens(view: View, problems: Problems, rightly_shifted: Flags, is_shifted: bool) -> None:
    is_eos = np.zeros_like(view.real)
    for token in view.given.eos_token_ids:
        is_eos |= view.ids == token
    if view.given.pad_may_be_eos and not (is_eos & view.real).any():
        problems.skip("eos_masked", "no end token is marked as real: the texts have none, or the mask was made by id")
    # One that ends a masked prompt is rightly masked: only one that follows a target counts.
    ends = is_eos & view.real & ~view.starts & ~before(is_eos)
    problems.flag(
        "eos_masked",
        rightly_shifted & (after(ends) if is_shifted else ends) & ~view.labelled & before(view.labelled),
        lambda row, index: (
            f"the end-of-sequence token's label is {view.ignore_index}; "
            "expected it to be a target, or the model never learns to stop. "
            "Usually pad and end are one token, and labels were masked by id, not by mask."
        ),
    )


def _check_shift(view: View, problems: Problems, is_shifted: bool) -> Flags:
    """Find the rows whose labels mostly fit another shift than the objective's, and return them."""
    # The token after a sequence's last one isn't in the batch, so any label may be right there.
    is_known = view.real & after(view.real & ~view.starts) if is_shifted else view.real
    right = view.structure.repeats(is_shifted).numpy()
    judged = np.count_nonzero(view.labelled & is_known, axis=1)
    agreeing = np.count_nonzero(right & is_known, axis=1)
    faulty = np.zeros(len(judged), bool)
    if not (agreeing < judged).any():
        return faulty
    for (should_be_shifted, shift), cause in _WRONG_SHIFTS.items():
        if should_be_shifted != is_shifted:
            continue
        if shift < 0:
            wrong = view.labelled & before(view.real) & (view.labels == np.roll(view.ids, 1, 1))
        else:
            wrong = view.structure.repeats(shift).numpy() & is_known
        count = np.count_nonzero(wrong, axis=1)
        rows = ~faulty & (count > agreeing) & (2 * count > judged)
        for row in np.flatnonzero(rows).tolist():
            problems.add("double_shift", row, int((wrong[row] & ~right[row]).argmax()), f"each label is {cause}")
        problems.kinds[_KINDS_OF_SHIFT[shift]] += int(rows.sum())
        faulty |= rows
    return faulty


def _check_decoder_ends(view: View, problems: Problems) -> None:
    if view.labels is None:
        return
    is_last = view.labelled & ~after(span_of(view.labelled))
    is_eos = np.isin(view.labels, view.given.eos_token_ids)
    if (is_last & is_eos).any():
        problems.flag(
            "eos_masked",
            before(is_last) & ~(is_eos.any(1, keepdims=True)),
            lambda row, index: (
                f"the labels stop with {view.ignore_index}; expected the end-of-sequence token first, as "
                "in other rows. Usually labels were masked by id, not by mask."
            ),
        )


def _check_tokens(view: View, problems: Problems) -> None:
    size = view.given.vocab_size
    if size is None:
        problems.skip("token_out_of_range", "only negative ids were looked for: pass vocab_size= or tokenizer=")
    _check_range(view, problems, "input_ids", size, view.real | (view.ids != view.given.pad_token_id))
    _check_range(view, problems, "labels", None if view.objective == "token" else size, view.labelled)
    unknown = view.given.special("unk")
    if view.given.tokenizer is None:
        problems.skip("unknown_token", "pass tokenizer=")
    if unknown is None or unknown in (view.pad, view.given.special("bos"), *view.given.eos_token_ids):
        return
    is_unknown = view.ids == unknown
    if view.objective == "masked" and view.has_token_labels:  # Masking may draw it at random, or hide it.
        is_unknown = np.where(view.labelled, view.labels == unknown, is_unknown)
    problems.flag(
        "unknown_token",
        view.real & is_unknown,
        lambda row, index: (
            f"this is the unknown token {unknown}; expected a token of the vocabulary. Usually the text "
            "has characters, or a case, that the tokenizer lacks."
        ),
    )


def _check_range(view: View, problems: Problems, role: str, size: int | None, counted: Flags) -> None:
    if (values := view.array(role)) is None:
        return
    outside = values < 0 if size is None else (values < 0) | (values >= size)
    expected = "0 or more" if size is None else f"0 to {size - 1}"
    problems.flag(
        "token_out_of_range",
        outside & counted,
        lambda row, index: (
            f"{view.name(role)!r} has {values[row, index]}; expected {expected}. Usually the tokenizer "
            f"has tokens that the model lacks, or labels are masked with another value than {view.ignore_index}."
        ),
    )
