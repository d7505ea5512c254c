"""What is wrong in batches of tokens, for `bad_targets` and `bad_inputs`.

`analyze_batch` lists all that is unusual. Here a problem is a finding only where it is sure to do harm: a model of
transformers was called with this very batch, its class says how it reads it, and for a problem of the labels, its own
loss was differentiated. A training step may mend a batch, or compute a loss of its own, so all else is a note. With any
other model, labels on padding are a finding if the loss has counted so many targets that they must be among them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lit_layerstats.batches.analysis import decoder_padding, find_problems, unmasked_pad_tokens
from lit_layerstats.batches.conventions import Conventions, conventions_of
from lit_layerstats.batches.excerpt import Excerpt, take_excerpt
from lit_layerstats.batches.from_model import conventions_of_model, is_bidirectional, transformers_models
from lit_layerstats.batches.view import Flags, View, after, before, span_of
from lit_layerstats.checks.base import Detection
from lit_layerstats.checks.evidence import bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss_terms import terms_of
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.stats.passes import Pass, argument_names
from lit_layerstats.tensors.model_view import ModelView

# A fit's first batches are read in full, up to a bound. After them, some rows of one batch in a diagnostic step are.
_FIRST_BATCHES = 4
_VALUES_AT_FIRST = 1 << 19
_VALUES_LATER = 1 << 15
# Small batches are pooled over steps until they have this many rows.
_POOLED_ROWS = 16
# A pad token's id may end a text by chance, and so little padding hardly changes a loss.
_MUCH_PADDING = 0.05
# An answer of fewer tokens than this is a class's name, after which a model needn't learn to stop.
_SHORTEST_TEXT = 4
_NO_CONVENTIONS = conventions_of({})


@dataclass(frozen=True)
class _Kind:
    """One kind of problem. It is seen in `faulty` of `total` places, which its message is given."""

    code: str
    """The name that `analyze_batch` has for it."""
    message: str
    advice: str
    fraction: float | None = None
    """Of the places, how many must be faulty for a finding. With None it is only ever a note."""
    fewest: int = 1
    places: str = "rows"
    """What a finding's chart calls them."""


# Within each table, a cause comes before its symptoms.
_OF_TARGETS = {
    "labels_out_of_range": _Kind(
        "token_out_of_range",
        "{faulty:,} of {total:,} labels lie outside the model's vocabulary, and its forward pass failed.",
        "Mask labels with -100, and call model.resize_token_embeddings(len(tokenizer)) after adding tokens.",
        fraction=0,
        places="labels",
    ),
    "shifted_twice": _Kind(
        "double_shift",
        "In {faulty:,} of {total:,} rows the labels are shifted twice, so each position learns to predict the token "
        "after the next one.",
        "The model shifts `labels` itself: pass labels=input_ids, and shift `shift_labels` by one place only.",
        fraction=0.5,
    ),
    "not_shifted": _Kind(
        "double_shift",
        "In {faulty:,} of {total:,} rows `shift_labels` is not shifted, so the model learns to copy its input.",
        "Give each position the next token, or pass `labels`, which the model shifts itself.",
        fraction=0.5,
    ),
    "shifted_back": _Kind(
        "double_shift",
        "In {faulty:,} of {total:,} rows the labels are shifted the wrong way, so the model learns to copy its input.",
        "The model shifts `labels` itself: pass labels=input_ids.",
        fraction=0.5,
    ),
    "labels_on_padding": _Kind(
        "padding_not_masked",
        "{faulty:,} of {total:,} labels stand on padding. A loss that counts them rewards predicting padding, and "
        "looks better than it is.",
        "Set the labels of padding to -100, as in labels.masked_fill(attention_mask == 0, -100).",
        fraction=_MUCH_PADDING,
        places="labels",
    ),
    "no_targets": _Kind(
        "no_targets",
        "In {faulty:,} of {total:,} rows every label is -100, so they teach nothing.",
        "See whether truncation cuts off the answer after a masked prompt, or the answer's marker is never found.",
        fraction=1,
        fewest=8,
    ),
    "eos_masked": _Kind(
        "eos_masked",
        "{faulty:,} of {total:,} end-of-sequence tokens have the label -100, so the model doesn't learn to stop there.",
        "Mask the labels by the attention mask and not by the pad token's id, or give the tokenizer a pad token of its "
        "own.",
        fraction=1,
        fewest=2,
        places="end-of-sequence tokens",
    ),
    "cross_sequence_target": _Kind(
        "cross_sequence_target",
        "{faulty:,} of {total:,} packed sequences have their first token as a target of the sequence before.",
        "If the sequences are unrelated, set those labels to -100.",
    ),
    "context_not_masked": _Kind(
        "context_not_masked",
        "{faulty:,} of {total:,} tokens are context and have a label.",
        "Unless you train on the context, mask the labels of the first context_len tokens.",
    ),
}
_OF_INPUTS = {
    "ids_out_of_range": _Kind(
        "token_out_of_range",
        "{faulty:,} of {total:,} token ids lie outside the model's vocabulary, and its forward pass failed.",
        "Use the model's own tokenizer, and call model.resize_token_embeddings(len(tokenizer)) after adding tokens.",
        fraction=0,
        places="token ids",
    ),
    "inverted_mask": _Kind(
        "padding_not_masked",
        "In {faulty:,} of {total:,} padded rows the attention mask hides the text and shows the padding.",
        "The model expects 1 on real tokens and 0 on padding: invert the mask.",
        fraction=1,
        places="padded rows",
    ),
    "falling_bounds": _Kind(
        "sequence_order",
        "In {faulty:,} of {total:,} rows the cumulative lengths of the packed sequences fall.",
        "Pass the running sum of the lengths, beginning with 0, and not the lengths.",
        fraction=0,
    ),
    "visible_padding": _Kind(
        "padding_not_masked",
        "{faulty:,} of the {total:,} tokens that the attention mask marks as real are padding, which the text then "
        "attends to.",
        "Make the mask after padding, with 0 on the padding, as the tokenizer does.",
        fraction=_MUCH_PADDING,
        places="unmasked tokens",
    ),
    "attention_leak": _Kind(
        "attention_leak",
        "The 4-D attention mask lets packed sequences see each other, in {faulty:,} pairs among {total:,} tokens.",
        "Unless they share a prefix on purpose, give each sequence a block of its own.",
    ),
    "position_reset": _Kind(
        "position_reset",
        "At {faulty:,} of {total:,} tokens the positions don't start at 0 with a sequence, or don't rise inside one.",
        "Unless the model counts in another way, make the positions and the boundaries from the same lengths.",
    ),
    "global_position": _Kind(
        "global_position",
        "{faulty:,} of {total:,} global positions don't go on from those of the sequence before.",
        "Add the previous sequence's last global position plus 1, and not its length.",
    ),
    "padding_gap": _Kind(
        "padding_gap",
        "{faulty:,} masked tokens stand between the {total:,} real ones.",
        "If those are end tokens, the mask was made from the pad token's id: take the tokenizer's.",
    ),
}
_KINDS = _OF_TARGETS | _OF_INPUTS
# The channel has these counts for each kind, and then the number of rows that were read.
_COUNTS = ("faulty", "sure", "total")
_KEYS = [*((name, count) for name in _KINDS for count in _COUNTS), ("rows", "total")]

TokenCounts = dict[tuple[str, str], int]
"""By a kind's name and one of `_COUNTS`. "sure" counts those of the faulty places that are known to do harm."""


@dataclass
class _Call:
    """Some rows of one batch, and what became of the model's call with them."""

    excerpt: Excerpt | None
    """None once it has been analysed. A graph that the user keeps would keep it too."""
    conventions: Conventions
    is_of_transformers: bool = False
    is_bidirectional: bool = False
    has_returned: bool = False
    has_trained: bool = False
    """Whether the loss that the model returned was differentiated."""
    counted: Excerpt | None = None
    """For any other model: how many targets the loss has taken its mean over."""


@dataclass
class _Progress:
    """What outlasts a step on this rank."""

    batches: int = 0
    waiting: list[_Call] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)


class Tokens(Source):
    """Counts the problems in some rows of the token batches. It owns those rows until they have reached the host.

    Rows whose copy from a GPU hasn't ended with their own step are analysed in the next diagnostic step.
    """

    name = "token batches"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        self._channel = self.declare(Merge.SUM, len(_KEYS))
        self._progress: _Progress = plan.lasting.setdefault(self.name, _Progress())
        self._paths = transformers_models(view.inventory.bare_modules)

    def clear(self) -> None:
        self._calls: list[_Call] = []
        self._open_call: _Call | None = None

    def start_batch(self) -> None:
        inventory = self.step.training.view.inventory
        for path in self._paths:
            if path in inventory.modules:
                before_call = partial(self._before_call, inventory.bare_modules[path])
                self.step.taps.tap(self, inventory.modules[path], before_call, self._after_call)

    def see_batch(self, batch: object) -> None:
        if not self._paths:
            self._open_call = self._take(batch, _NO_CONVENTIONS) if self._wants_batch() else None

    def before_backward(self, loss: Tensor | None) -> None:
        call = self._open_call
        if call is None or call.is_of_transformers:
            return
        self._open_call = None
        for term in terms_of(loss)[:1]:
            is_plain_mean = term.function == "nll_loss" and term.reduction == "mean" and term.own_weights is None
            if is_plain_mean and (total := term.total_weight) is not None:
                call.counted = Excerpt({"targets": total})

    def _wants_batch(self) -> bool:
        return not self._calls or self._progress.batches < _FIRST_BATCHES

    def _take(self, batch: object, conventions: Conventions) -> _Call | None:
        most_values = _VALUES_AT_FIRST if self._progress.batches < _FIRST_BATCHES else _VALUES_LATER
        excerpt = take_excerpt(batch, conventions, most_values)
        if excerpt is None:
            return None
        self._progress.batches += 1
        self._calls.append(_Call(excerpt, conventions))
        return self._calls[-1]

    def _before_call(self, model: Any, arguments: Any, forward: Pass) -> None:
        self._open_call = None
        if not (forward.has_gradients and self._wants_batch()):
            return
        args, kwargs = arguments
        batch = dict(zip(argument_names(model), args, strict=False)) | kwargs
        conventions = conventions_of_model(model)
        if conventions.objective is None:  # The labels may be classes, or be read in any other way.
            batch = {key: value for key, value in batch.items() if "labels" not in key}
        self._open_call = self._take(batch, conventions)
        if self._open_call is not None:
            self._open_call.is_of_transformers = True
            self._open_call.is_bidirectional = is_bidirectional(model)

    def _after_call(self, output: Any, forward: Pass) -> None:
        call = self._open_call
        self._open_call = None
        if call is None:
            return
        call.has_returned = True
        loss = output[0] if isinstance(output, tuple) and output else getattr(output, "loss", None)
        if isinstance(loss, Tensor) and loss.requires_grad and loss.ndim <= 1:
            loss.register_hook(partial(_note_gradient, call))

    def end_step(self) -> None:
        progress = self._progress
        calls = [*progress.waiting, *self._calls][-2 * _FIRST_BATCHES :]
        progress.waiting = []
        for call in calls:
            batch = call.excerpt.batch() if call.excerpt else None
            if batch is None or (call.counted is not None and call.counted.batch() is None):
                progress.waiting.append(call)
            else:
                progress.counts.update(_count_problems(batch, call))
                call.excerpt = None
        if calls:
            self._channel.value = np.array([progress.counts[key] for key in _KEYS], np.float64)
        if progress.counts["rows", "total"] >= _POOLED_ROWS:
            progress.counts.clear()

    def result(self, merged: Merged) -> TokenCounts | None:
        counts = dict(zip(_KEYS, map(int, merged[self._channel]), strict=True))
        return counts if counts["rows", "total"] else None


def _note_gradient(call: _Call, gradient: Tensor | None) -> None:
    call.has_trained |= gradient is not None


def problem_of_targets(step: SampledStep) -> Detection | None:
    """The gravest problem of the labels: a detection, a note, or None, also where no token batch was read."""
    return _gravest(step, _OF_TARGETS)


def problem_of_inputs(step: SampledStep) -> Detection | None:
    """As `problem_of_targets`, for the token ids, the masks and the positions."""
    return _gravest(step, _OF_INPUTS)


def _gravest(step: SampledStep, names: Iterable[str]) -> Detection | None:
    counts = step.find(Tokens)
    if counts is None:
        return None
    found = [_detection(name, counts) for name in names if counts[name, "faulty"]]
    return min(found, key=lambda detection: detection.is_note, default=None)


def _detection(name: str, counts: TokenCounts) -> Detection:
    kind = _KINDS[name]
    faulty, sure, total = (counts[name, count] for count in _COUNTS)
    is_harmful = kind.fraction is not None and sure >= max(kind.fewest, kind.fraction * total)
    seen = kind.message.format(faulty=faulty, total=total)
    places = {f"with the problem {kind.code}": faulty, "without it": total - faulty}
    return Detection(
        f"{seen} It is the problem `{kind.code}` of analyze_batch and BatchMonitor, which give the places.",
        advice=kind.advice,
        source="loss",
        value=faulty / max(total, 1),
        reference=kind.fraction,
        is_certain=is_harmful,
        is_note=not is_harmful,
        chart=Chart(evidence=bars(f"the {kind.places} that were read", places)) if is_harmful else None,
    )


@dataclass(frozen=True)
class _Seen:
    name: str
    faulty: int
    total: int
    is_sure: bool = False


def _count_problems(batch: dict[str, Tensor], call: _Call) -> TokenCounts:
    view = _view_of(batch, call.conventions)
    counts = {("rows", "total"): len(view.ids)}
    for seen in _problems_in(view, call):
        counts[seen.name, "faulty"] = seen.faulty
        counts[seen.name, "sure"] = seen.faulty * seen.is_sure
        counts[seen.name, "total"] = seen.total
    return counts


def _view_of(batch: dict[str, Tensor], conventions: Conventions) -> View:
    """A config's pad token is often a default that the data doesn't use. It is dropped if it stands inside a text."""
    if conventions.pad_token_id is not None and not conventions.pad_may_be_eos:
        is_text = batch["input_ids"].numpy() != conventions.pad_token_id
        if (span_of(is_text) & ~is_text).any():
            conventions = replace(conventions, pad_token_id=None)
    return View(batch, conventions)


def _count(flags: Any) -> int:
    return int(np.count_nonzero(flags))


def _problems_in(view: View, call: _Call) -> Iterator[_Seen]:
    if call.is_of_transformers and not call.has_returned:
        yield from _out_of_range(view)
    inverted = _inverted_mask(view, call)
    yield inverted
    if inverted.faulty and inverted.faulty == inverted.total:  # All else would be read from the wrong tokens.
        return
    problems = find_problems(view)
    rows = len(view.ids)
    tokens = _count(view.real)
    pad_tokens = unmasked_pad_tokens(view) & (view.ids != view.pad).any(1, keepdims=True)
    yield _visible_padding(view, call, pad_tokens)
    yield _Seen("falling_bounds", problems.kinds["falling_bounds"], rows, call.is_of_transformers)
    for name in ("attention_leak", "position_reset", "global_position", "padding_gap", "context_not_masked"):
        yield _Seen(name, problems.counts[name], tokens)
    if view.labels is None or view.objective is None:
        return
    yield _Seen(
        "no_targets", 0 if view.objective == "masked" else problems.counts["no_targets"], rows, call.has_trained
    )
    yield _Seen("cross_sequence_target", problems.counts["cross_sequence_target"], len(view.start_places))
    yield _labels_on_padding(view, call, pad_tokens)
    if call.is_of_transformers:
        yield _masked_ends(view, call, problems.counts["eos_masked"])
    if call.has_trained:  # A loss of the user's own may well need labels that are shifted.
        for name in ("shifted_twice", "not_shifted", "shifted_back"):
            yield _Seen(name, problems.kinds[name], _count(view.targets.any(1)), is_sure=True)


def _out_of_range(view: View) -> Iterator[_Seen]:
    """Only for a call that has failed. A model that has run on its ids had a use for them."""
    size = view.given.vocab_size
    if size is None:
        return
    outside = _count((view.ids < 0) | (view.ids >= size))
    yield _Seen("ids_out_of_range", outside, view.ids.size, is_sure=True)
    if view.labels is not None and view.objective != "token" and not outside:
        labels = view.labels[view.labelled]
        yield _Seen("labels_out_of_range", _count((labels < 0) | (labels >= size)), len(labels), is_sure=True)


def _inverted_mask(view: View, call: _Call) -> _Seen:
    """The mask shows a run of pad tokens and nothing else. Rows that are all text or all padding don't tell."""
    if view.structure.stated_real is None:
        return _Seen("inverted_mask", 0, 0)
    pad = view.given.pad_token_id
    if pad is None:
        pad = _only_token_shown(view)
    if pad is None:
        return _Seen("inverted_mask", 0, 0)
    is_pad = view.ids == pad
    is_padded = (is_pad & before(is_pad)).any(1) & ~is_pad.all(1)
    is_inverted = is_padded & view.real.any(1) & ~(view.real & ~is_pad).any(1)
    return _Seen("inverted_mask", _count(is_inverted), _count(is_padded), call.is_of_transformers)


def _only_token_shown(view: View) -> int | None:
    """Many configs name no pad token. It is the one that a mask shows, if that hides many and shows no other."""
    shown = np.unique(view.ids[view.real])
    return int(shown[0]) if len(shown) == 1 and len(np.unique(view.ids[~view.real])) >= _SHORTEST_TEXT else None


def _visible_padding(view: View, call: _Call, pad_tokens: Flags) -> _Seen:
    """Under causal attention no text sees the padding on its right."""
    is_on_the_left = np.logical_and.accumulate(view.ids == view.pad, axis=1)
    visible = pad_tokens if call.is_bidirectional else pad_tokens & is_on_the_left
    return _Seen("visible_padding", _count(visible), _count(view.real), call.is_of_transformers)


def _labels_on_padding(view: View, call: _Call, pad_tokens: Flags) -> _Seen:
    """A single label next to the text doesn't count: it teaches the model to begin or to stop."""
    if view.objective == "seq2seq":
        # With no pad token from the model, a decoder's can't be told from its source's.
        is_known = view.given.pad_token_id is not None or "decoder_attention_mask" in view.entries.tensors
        text = view.labelled & ~(decoder_padding(view) & is_known)
    elif view.has_token_labels:
        text = view.real & ~pad_tokens
    else:
        return _Seen("labels_on_padding", 0, 0)
    span = span_of(text)
    faulty = view.targets & ~(span | before(span) | after(span)) & text.any(1, keepdims=True)
    # A class for padding is easy to learn and takes little from the others.
    is_sure = (call.has_trained or _has_counted_padding(view, call, text)) and view.objective != "token"
    return _Seen("labels_on_padding", _count(faulty), _count(view.targets), is_sure)


def _has_counted_padding(view: View, call: _Call, text: Flags) -> bool:
    """The loss has counted more labels than the text has: all of the batch's, but for one a row that a shift drops."""
    arrived = call.counted.batch() if call.counted else None
    if arrived is None:
        return False
    counted = int(arrived["targets"])
    return counted > _count(view.labelled & text) and 0 <= _count(view.labelled) - counted <= len(view.ids)


def _masked_ends(view: View, call: _Call, masked: int) -> _Seen:
    """A model learns to stop as long as some end tokens are targets."""
    assert view.labels is not None
    learnt = _count(view.targets & np.isin(view.labels, view.given.eos_token_ids))
    are_texts = _count(view.targets) >= _SHORTEST_TEXT * masked
    return _Seen("eos_masked", masked, masked + learnt, call.has_trained and are_texts)
