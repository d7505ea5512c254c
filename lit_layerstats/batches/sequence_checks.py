"""Checks of shapes, padding, sequence boundaries and positions."""

import numpy as np

from lit_layerstats.batches.problems import Problems
from lit_layerstats.batches.view import View, before, span_of


def check_shapes(view: View, problems: Problems) -> None:
    for text in view.entries.mismatches:
        problems.add("shape_mismatch", None, None, text)
    expected = {"decoder_input_ids": view.labels, "decoder_attention_mask": view.labels}
    for role, other in (expected | {"labels": None if view.objective == "seq2seq" else view.ids}).items():
        if (found := view.entries.tensors.get(role)) is not None and other is not None and found.shape != other.shape:
            text = f"{view.name(role)!r} has shape {list(found.shape)}; expected {list(other.shape)}."
            problems.add("shape_mismatch", None, None, f"{text} Usually only one side was padded, cut or shifted.")
    if (lengths := view.array("context_len")) is not None:
        valid = np.count_nonzero(view.real, axis=1)
        for row in np.flatnonzero((lengths < 0) | (lengths > valid)).tolist():
            text = f"context_len is {lengths[row]}; expected 0 to {valid[row]}, the row's length."
            problems.add("shape_mismatch", row, None, f"{text} Usually the row was cut after its context was measured.")


def check_cumulative_lengths(view: View, problems: Problems) -> None:
    if (bounds := view.array("cu_seqlens")) is None:
        return
    name, tokens = view.name("cu_seqlens"), view.ids.reshape(len(bounds), -1)
    for row, (values, ids) in enumerate(zip(bounds, tokens, strict=True)):
        values = values[: len(values) - int((values[::-1] >= 0).argmax())]  # Rows of them are padded with -1.
        where, end = (row if len(bounds) > 1 else None), int(values.max())
        for fall in np.flatnonzero(np.diff(values) < 0)[:1]:
            text = f"{name!r} falls from {values[fall]} to {values[fall + 1]}; expected it to rise."
            problems.add("sequence_order", where, None, f"{text} Usually it holds lengths, not their running sum.")
        if view.structure.stated_real is not None and len(bounds) == 1:
            is_whole = end in (len(ids), np.count_nonzero(view.real))
        else:
            is_whole = end <= len(ids) and (ids[end:] == (ids[-1] if view.pad is None else view.pad)).all()
        if not is_whole:
            text = f"{name!r} ends at {end}; expected the number of tokens, {len(ids)} with any padding."
            problems.add("shape_mismatch", where, None, f"{text} Usually the tokens were cut after it was made.")


def check_padding(view: View, problems: Problems) -> None:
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


def _check_unmasked_pad_tokens(view: View, problems: Problems) -> None:
    given = view.given
    if given.pad_token_id is None or view.structure.stated_real is None:
        return
    is_pad = view.real & (view.ids == given.pad_token_id)
    if view.objective == "masked" and view.has_token_labels:  # Masking may draw the pad token at random.
        is_pad &= ~view.labelled | (view.labels == view.ids)
    if not is_pad.any():
        return
    outer = is_pad & ~span_of(view.real & ~is_pad)
    if given.pad_may_be_eos:
        outer &= before(outer) & ~view.starts
    elif not given.eos_token_ids:  # One alone may be the end of the text.
        outer &= before(outer) | np.roll(outer & before(outer), -1, 1)
    problems.flag(
        "padding_not_masked",
        outer,
        lambda row, index: (
            f"the pad token {given.pad_token_id} at an end of the row is marked as real; expected it "
            "to be masked. Usually the mask is all ones, or was made before padding."
        ),
        by_run=True,
    )


def check_order(view: View, problems: Problems) -> None:
    if (numbers := view.array("sequence_ids")) is not None:
        previous = view.previous("sequence_ids")
        problems.flag(
            "sequence_order",
            view.starts & ~view.firsts & (numbers < previous),
            lambda row, index: (
                f"sequence {numbers[row, index]} follows sequence {previous[row, index]}; expected "
                "rising ids, each in one stretch. Usually ids weren't offset on joining, or padding got the id 0, not "
                "-1."
            ),
        )


def check_positions(view: View, problems: Problems) -> None:
    role = "within_seq_position_ids" if view.entries.is_multi_sequence else "position_ids"
    if (positions := view.array(role)) is None:
        if view.layout != "padded":
            problems.skip("position_reset", f"the batch has no {role} of the tokens' shape")
        return
    start, previous = view.given.position_start, view.previous(role)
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
    within, found = view.array("within_seq_position_ids"), view.array("global_position_ids")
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
            f"the global position is {found[row, index]}; expected {expected[row, index]}, the position "
            "in the sequence plus the previous sequence's last global position plus 1. Usually lengths were added "
            "instead."
        ),
        by_run=True,
    )
