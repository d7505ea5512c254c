"""Checks of labels and token ids."""

import numpy as np

from lit_layerstats.batches.problems import Problems
from lit_layerstats.batches.view import Flags, View, after, before, span_of

_CAUSAL = ("causal", "causal_shifted")
_LABEL_CODES = ("padding_not_masked", "no_targets", "eos_masked", "cross_sequence_target", "double_shift")
_UNKNOWN = "the batch doesn't show its objective: pass objective="


def check_targets(view: View, problems: Problems) -> None:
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
        for row in np.flatnonzero(empty).tolist():
            problems.add(
                "no_targets", row, None, f"{text} Usually truncation cut off the answer after a masked prompt."
            )
    else:
        problems.skip("no_targets", _UNKNOWN)


def check_masking(view: View, problems: Problems) -> None:
    if (labels := view.labels) is None:
        return
    if view.objective == "seq2seq":
        padding = _decoder_padding(view)
    elif view.has_token_labels:
        padding = ~view.span
        if view.objective == "causal_shifted":  # The last padding on the left is followed by a real token.
            padding &= ~after(view.firsts)
            if view.given.eos_token_ids and not view.given.pad_may_be_eos:
                padding |= view.span & ~after(view.span) & (labels == view.pad)
        if view.objective is None and len(np.unique(labels[padding & view.labelled][:1000])) > 1:
            problems.skip("padding_not_masked", _UNKNOWN)  # These may be a decoder's, of the same length by chance.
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


def _decoder_padding(view: View) -> Flags:
    mask, given = view.entries.tensors.get("decoder_attention_mask"), view.given
    if mask is not None and mask.shape == view.labelled.shape:
        return np.asarray(mask == 0)
    if view.pad is None:
        return np.zeros_like(view.labelled)
    padding: Flags = view.labelled & ~span_of(view.labelled & (view.labels != view.pad))
    return padding & before(padding) if view.pad in given.eos_token_ids else padding


def check_next_token_labels(view: View, problems: Problems) -> None:
    if view.labels is not None and view.objective is None:
        for code in ("eos_masked", "cross_sequence_target", "double_shift"):
            problems.skip(code, _UNKNOWN)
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
    sound = ~_check_shift(view, problems, is_shifted)[:, None]
    boundaries = view.starts & ~view.firsts
    crossing = after(boundaries) & view.structure.repeats(1).numpy() if is_shifted else boundaries & view.labelled
    problems.flag(
        "cross_sequence_target",
        sound & crossing,
        lambda row, index: (
            "a sequence's first token is a target of the sequence before it; expected the label "
            f"{view.ignore_index}. Usually labels were joined without masking the boundary."
        ),
    )
    is_eos = np.zeros_like(view.real)
    for token in view.given.eos_token_ids:
        is_eos |= view.ids == token
    if view.given.pad_may_be_eos and not (is_eos & view.real).any():
        problems.skip("eos_masked", "no end token is marked as real: the texts have none, or the mask was made by id")
    # One that ends a masked prompt is rightly masked: only one that follows a target counts.
    ends = is_eos & view.real & ~view.starts & ~before(is_eos)
    problems.flag(
        "eos_masked",
        sound & (after(ends) if is_shifted else ends) & ~view.labelled & before(view.labelled),
        lambda row, index: (
            f"the end-of-sequence token's label is {view.ignore_index}; expected it to be a target, or "
            "the model never learns to stop. Usually pad and end are one token, and labels were masked by id, not by "
            "mask."
        ),
    )


def _check_shift(view: View, problems: Problems, is_shifted: bool) -> Flags:
    """Returns the faulty rows."""
    right = view.structure.repeats(is_shifted).numpy()
    judged, agreeing = (np.count_nonzero(flags & view.real, axis=1) for flags in (view.labelled, right))
    faulty = np.zeros(len(judged), bool)
    causes = {
        (False, 1): "the next token; expected the token itself, since the model shifts labels. Usually the dataset "
        "shifts them as well. If the model doesn't, pass objective='causal_shifted'.",
        (False, 2): "the token two on; expected the token itself. Usually it is shifted twice before the model does.",
        (False, -1): "the token before; expected the token itself. Usually the labels were shifted the wrong way.",
        (True, 2): "the token two on; expected the next one. Usually both the dataset and the collator shift them.",
        (True, 0): "the token itself; expected the next one. Nothing shifts them, so the model learns to copy. If "
        "the model does, pass objective='causal'.",
    }
    for (when, shift), cause in causes.items():
        if when == is_shifted and (agreeing < judged).any():
            if shift < 0:
                wrong = view.labelled & before(view.real) & (view.labels == np.roll(view.ids, 1, 1))
            else:
                wrong = view.structure.repeats(shift).numpy()
            count = np.count_nonzero(wrong, axis=1)
            rows = ~faulty & (count > agreeing) & (2 * count > judged)
            for row in np.flatnonzero(rows).tolist():
                problems.add("double_shift", row, int((wrong[row] & ~right[row]).argmax()), f"each label is {cause}")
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


def check_tokens(view: View, problems: Problems) -> None:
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
