"""The checks on the batch name the faults of each kind, and are silent on the healthy training that looks like them."""

import dataclasses
import json
from functools import partial
from itertools import cycle, islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset, default_collate

from lit_layerstats import watch
from lit_layerstats.checks.table import CHECKS
from lit_layerstats.integrations.transformers import LayerStatsCallback
from lit_layerstats.tensors.fingerprints import contents_of, fingerprint
from tests.checks.failures.of_the_data import (
    Drawn,
    Fed,
    bigrams,
    classifier,
    drifting_text,
    loader_of,
    pictures,
    with_restart,
)
from tests.checks.runs import EXHAUSTIVE, SLOW, watched
from tests.models import monitor, trainer
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")
OURS = ("bad_inputs", "repeated_data", "validation_mismatch")
OPTIONS = {"checks": {name: name in OURS for name in CHECKS}, "sources": ("act",)}
QUIET = OPTIONS | {"history": False, "verbose": False}
CPU = torch.device("cpu")
IMAGES, LABELS = pictures(640)
HELD_OUT, ANSWERS = pictures(32, seed=1)
BATCHES = list(zip(IMAGES.split(16), LABELS.split(16), strict=True))


def said(monitor):
    return [finding.name for finding in monitor.findings] + [f"note: {name}" for name in monitor.notes]


def cases(table, quick=(), slow=()):
    return [pytest.param(name, marks=() if name in quick else SLOW if name in slow else EXHAUSTIVE) for name in table]


def as_they_are(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def copies(*numbers):
    return as_they_are([tuple(x.clone() for x in BATCHES[number]) for number in numbers])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Unread(Fed):
    """Trains on the same pictures whatever the loader gives, so that batches may have any form."""

    def training_step(self, batch):
        return super().training_step(BATCHES[0])

    def validation_step(self, batch):
        pass


class Prepared(Fed):
    def __init__(self, prepare, *loaders):
        super().__init__(*loaders)
        self.prepare = prepare

    def training_step(self, batch):
        return super().training_step((self.prepare(batch[0]), batch[1]))


def mark(batch):
    found = fingerprint(contents_of(batch), CPU)
    return None if found is None or found.isnan() else int(found)


def test_a_fingerprint_follows_the_content_and_not_the_memory():
    images, labels = BATCHES[0]
    assert mark([images.clone(), labels.clone()]) == mark((images, labels)) is not None
    assert mark((images.flip(0), labels.flip(0))) != mark((images, labels))
    tokens = torch.randint(3, (2000, 4, 8))
    assert len(set(map(mark, tokens))) == 2000
    assert mark(["a long sentence"] * 8) != mark(["another sentence"] * 8)
    assert mark(images.numpy()) != mark(images.numpy()[::-1])
    assert mark(torch.zeros(64, 64)) is mark(torch.arange(4)) is mark(None) is None


@dataclasses.dataclass
class Holder:
    x: object


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse).*")
def test_a_batch_may_hold_anything():
    images = BATCHES[0][0]
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    odd = [nested, images.to_sparse(), images.to("meta"), images.cfloat(), torch.empty(0, 3), torch.tensor(1.0)]
    plain = [images.bool(), images.bfloat16(), images.double().mT, images[:1].expand(9, -1, -1, -1), images.byte()]
    others = [np.array([object()]), np.ones(3), "text", None, Holder(images * torch.nan), {1: {(): images}}, len]
    batches = [{"x": each, "more": others} for each in odd + plain] + [odd, plain, others]
    run = Unread(as_they_are(batches), as_they_are(batches[5:9]))
    run.transfer_batch_to_device = lambda batch, device, index: batch
    assert watched(run, len(batches), 1, **OPTIONS).findings == []


def black(steps, images=IMAGES):
    images = images.clone()
    for step in steps:
        images[16 * step : 16 * step + 16] = 0
    return images


def named(**columns):
    return DataLoader([dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)], 16)


def collated(collate, *tensors):
    return Unread(loader_of(*tensors or (IMAGES, LABELS), collate_fn=lambda rows: collate(*default_collate(rows))))


TOKENS = torch.randint(50, (640, 12), generator=torch.Generator().manual_seed(0))
SOME_ROWS = torch.arange(640)[:, None, None, None] % 7 > 0
LATE = range(5, 40)
BAD_INPUTS = {
    "one black batch": lambda: Fed(loader_of(black([6]), LABELS)),
    "a decoder that fails more and more": lambda: Fed(loader_of(black(LATE) * SOME_ROWS, LABELS)),
    "black images beside their masks": lambda: Unread(loader_of(black(LATE), IMAGES[:, 0].round().long())),
    "one of two modalities": lambda: Unread(named(input_ids=TOKENS, pixel_values=black(LATE), labels=LABELS)),
    "one buffer for all rows": lambda: Fed(loader_of(IMAGES[::16].repeat_interleave(16, 0), LABELS)),
    "all tokens unknown": lambda: Unread(loader_of(TOKENS * 0 + 3, LABELS)),
    "few rows": lambda: collated(lambda x, y: (x[:3], y[:3])),
}
HEALTHY_INPUTS = {
    "dropped modalities": lambda: Unread(named(image=black([4, 5, 7, 8, 9, 10, 11]), audio=black([6]), y=LABELS)),
    "dropped conditioning": lambda: Unread(named(x=IMAGES, cond_image=black(LATE))),
    "masks and token types": lambda: Unread(named(x=IMAGES, attention_mask=black(LATE), token_type_ids=black(LATE))),
    "empty targets": lambda: Unread(loader_of(IMAGES, black(LATE))),
    "an empty patch now and then": lambda: Fed(loader_of(black([6]) * SOME_ROWS, LABELS)),
    "a dummy": lambda: Unread(loader_of(torch.zeros(640, 8), torch.zeros(640))),
    "one grid for all signals": lambda: Unread(loader_of(IMAGES[:1].expand(640, -1, -1, -1), IMAGES)),
    "a graph with constant nodes": lambda: collated(lambda x, y: (torch.ones(5, 8), (x * 5).long().view(2, -1), y)),
    "short last batches": lambda: Fed(loader_of(IMAGES[:17], LABELS[:17], shuffle=True)),
    "fewer examples than a batch": lambda: Fed(loader_of(IMAGES[:5], LABELS[:5])),
    "a stream of fewer examples": lambda: Fed(DataLoader(Stream(list(zip(*BATCHES[0], strict=True))), 64)),
    "packed": lambda: collated(lambda x, y: (x.view(2, -1), y.view(2, -1)), TOKENS, TOKENS),
    "time-major": lambda: collated(lambda x, y: (x.view(16, 4, 12).transpose(0, 1), y)),
    "in chunks": lambda: collated(lambda x, y: list(zip(x.chunk(4), y.chunk(4), strict=True))),
    "a bag": lambda: collated(lambda x, y: (x[None], y[:1])),
    "scaled in the step": lambda: Prepared(lambda x: x / 255, loader_of(IMAGES * 255, LABELS)),
}


@pytest.mark.parametrize("name", cases(BAD_INPUTS, ["one black batch"], BAD_INPUTS))
def test_inputs_without_content_are_named(name):
    assert said(watched(BAD_INPUTS[name](), 12, 1, **OPTIONS)) == ["bad_inputs"]


@pytest.mark.parametrize("name", cases(HEALTHY_INPUTS, ["dropped modalities"], HEALTHY_INPUTS))
def test_inputs_that_are_rightly_constant_or_short_are_silent(name):
    assert said(watched(HEALTHY_INPUTS[name](), 13, 1, **OPTIONS)) == []


@pytest.mark.slow
def test_unscaled_pixels_are_a_note():
    monitor = watched(Fed(loader_of(IMAGES * 255, LABELS)), 2, **OPTIONS)
    assert said(monitor) == ["note: bad_inputs"]
    assert "batch[0] unscaled" in monitor.notes["bad_inputs"]


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.45, 0.225)])
def test_pixels_that_are_divided_by_255_twice_are_named_and_other_small_inputs_are_not(mean, std):
    pixels = IMAGES / IMAGES.max()
    twice = (pixels.clamp(min=0) / 255 - mean) / std
    (found,) = watched(Fed(loader_of(twice, LABELS)), 5, **OPTIONS).findings
    assert (found.name, "divided by 255 twice" in found.message) == ("bad_inputs", True)
    assert said(watched(Fed(loader_of((pixels - mean) / 400, LABELS)), 5, **OPTIONS)) == []


def examples(batches):
    return DataLoader([row for batch in batches for row in zip(*batch, strict=True)], 16)


def with_replacement():
    data = TensorDataset(IMAGES[:3], LABELS[:3])
    return DataLoader(data, sampler=RandomSampler(data, replacement=True, num_samples=50))


TWICE = [number // 2 for number in range(40)]
FOUND = ["repeated_data"]
SOURCES = {
    "each batch twice": (lambda: Fed(copies(*TWICE)), FOUND),
    "twice within a step": (lambda: Fed(copies(*TWICE), accumulate_grad_batches=2), FOUND),
    "twice in short epochs": (lambda: Fed(copies(0, 0, 1, 1)), FOUND),
    "the index is ignored": (lambda: Fed(loader_of(IMAGES[[0] * 640], LABELS[[0] * 640])), FOUND),
    "a seed in each step": (lambda: Fed(examples(copies(*[0] * 20))), FOUND),
    "a few seeds": (lambda: Fed(examples(copies(0, 1, 0, 2, 2, 1, 3, 0, 1, 4))), FOUND),
    "a full batch made anew": (lambda: Fed(copies(*[0] * 20)), ["note: repeated_data"]),
    "the same tensors": (lambda: Fed(as_they_are([BATCHES[number] for number in TWICE])), []),
    "epochs of one batch": (lambda: Fed(loader_of(*BATCHES[0])), []),
    "epochs of two batches": (lambda: Fed(examples(BATCHES[:2])), []),
    "a cycle within each epoch": (lambda: Fed(examples(copies(0, 1, 2, 0, 1))), []),
    "with replacement": (lambda: Fed(with_replacement()), []),
    "overfit_batches": (lambda: Fed(copies(*TWICE), copies(0), overfit_batches=10, num_sanity_val_steps=0), []),
    "an index": (lambda: Unread(as_they_are([torch.arange(64) for _ in range(20)])), []),
}


@pytest.mark.parametrize("name", cases(SOURCES, ["each batch twice", "the same tensors"], SOURCES))
def test_batches_that_come_again_count_only_if_the_source_is_at_fault(name):
    build, expected = SOURCES[name]
    assert said(watched(build(), 10, **OPTIONS)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("numbers", "expected"), [([*range(20, 40), *TWICE[:20]], FOUND), (range(40), []), ([0, 1, 2] * 14, [])]
)
def test_a_batch_that_comes_twice_within_later_steps_counts_unless_the_data_is_a_short_cycle(numbers, expected):
    run = Fed(examples(copies(*numbers)), accumulate_grad_batches=4)
    assert said(watched(run, 10, **OPTIONS)) == expected


def drifting(**options):
    return Fed(loader_of(*(x[: 40 * 16] for x in drifting_text(60 * 16))), net=bigrams, **options)


def steady(**options):
    return Fed(loader_of(IMAGES[:192], LABELS[:192]), **options)


AN_EPOCH = {"max_steps": -1, "max_epochs": 1}
RESUMES = {
    "in the first epoch": (steady, {"max_steps": 6}, FOUND),
    "in a later epoch": (steady, {"max_steps": 16}, ["note: repeated_data"]),
    "after an epoch": (steady, AN_EPOCH, []),
    "at an epoch's last step": (steady, {"max_steps": 12}, []),
    "after an epoch with accumulation": (partial(steady, accumulate_grad_batches=4), {"max_steps": 3}, []),
    "after an epoch of drifting data": (drifting, AN_EPOCH, []),
    "with a reloaded loader": (partial(steady, reload_dataloaders_every_n_epochs=1), AN_EPOCH, ["note: repeated_data"]),
    "with reloaded drifting data": (partial(drifting, reload_dataloaders_every_n_epochs=1), AN_EPOCH, FOUND),
}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended")
@pytest.mark.parametrize("name", cases(RESUMES, (), RESUMES))
def test_the_first_batches_after_a_resume_count_only_if_they_are_no_next_epoch(name):
    build, until, expected = RESUMES[name]
    steps = 45 if "drifting" in name else 21
    assert said(watched(with_restart(build, **until), steps, **OPTIONS)) == expected


@pytest.mark.slow
def test_a_loader_that_was_passed_to_fit_is_no_replay_at_its_first_reload():
    loader = drifting().data
    saver = ModelCheckpoint("saved")
    for epochs, callbacks in ((1, [saver]), (2, [])):
        watcher = monitor(**OPTIONS)
        options = {"max_steps": -1, "max_epochs": epochs, "reload_dataloaders_every_n_epochs": 1}
        fit = trainer(watcher, *callbacks, enable_checkpointing=bool(callbacks), limit_val_batches=0, **options)
        fit.fit(drifting(), loader, ckpt_path=saver.best_model_path or None)
    assert (fit.global_step, said(watcher)) == (80, [])


def validated(images, training=IMAGES):
    return Fed(loader_of(training, LABELS), loader_of(images, ANSWERS))


def beside(training, validation):
    return Unread(named(x=IMAGES, **training), named(x=HELD_OUT, **validation))


def with_holes(images, holes):
    return torch.cat([images, holes], 1)


NO_RED = torch.tensor([0.0, 1, 1])[:, None, None]
CHANNELS_LAST = partial(torch.permute, dims=(0, 2, 3, 1))
MISMATCH = ["validation_mismatch"]
VALIDATIONS = {
    "a missing channel": (lambda: validated(HELD_OUT * NO_RED), MISMATCH),
    "channels last": (
        lambda: Unread(loader_of(CHANNELS_LAST(IMAGES)), loader_of(CHANNELS_LAST(HELD_OUT * NO_RED))),
        MISMATCH,
    ),
    "a missing tensor": (lambda: beside({"audio": IMAGES.flatten(1)}, {"audio": torch.zeros(32, 48)}), MISMATCH),
    "not scaled": (lambda: validated(HELD_OUT * 255), MISMATCH),
    "scaled twice": (lambda: validated(HELD_OUT / 255), MISMATCH),
    "dropped in training too": (lambda: validated(HELD_OUT * NO_RED, IMAGES * (SOME_ROWS + NO_RED > 0)), []),
    "dropped in the step": (
        lambda: Prepared(lambda x: F.dropout2d(x, 0.3), loader_of(IMAGES, LABELS), loader_of(HELD_OUT * NO_RED)),
        [],
    ),
    "scaled in the step": (
        lambda: Prepared(lambda x: x / 255, loader_of(IMAGES * 255, LABELS), loader_of(HELD_OUT)),
        [],
    ),
    "another domain": (lambda: validated(3 * HELD_OUT - 2), []),
    "quiet examples first": (lambda: validated(HELD_OUT / 50, IMAGES * (SOME_ROWS + 0.01)), []),
    "a mask among the channels": (
        lambda: Unread(loader_of(with_holes(IMAGES, IMAGES.round())), loader_of(with_holes(HELD_OUT, HELD_OUT * 0))),
        [],
    ),
    "a feature of one site": (
        lambda: Unread(loader_of(IMAGES.flatten(1)), loader_of((HELD_OUT * NO_RED).flatten(1))),
        [],
    ),
    "targets in other units": (lambda: beside({"depth": IMAGES}, {"depth": HELD_OUT * 1000}), []),
}


@pytest.mark.parametrize("name", cases(VALIDATIONS, ["not scaled", "dropped in training too"], VALIDATIONS))
def test_a_validation_counts_only_if_no_training_row_is_like_it(name):
    build, expected = VALIDATIONS[name]
    assert said(watched(build(), 9, **OPTIONS)) == expected


class Scaled(Prepared):
    """Each of its steps multiplies the loader's pictures, which have a scale of their own, by a factor."""

    def __init__(self, loaded, factors, **options):
        training = loader_of(IMAGES[:160] * loaded[0], LABELS[:160])
        super().__init__(lambda x: x * factors[0], training, loader_of(HELD_OUT * loaded[1], ANSWERS))
        self.factor = factors[1]
        self.options |= options

    def validation_step(self, batch):
        self.net(batch[0] * self.factor)


class ScaledOnceTrainingStarts(Scaled):
    def on_train_start(self):
        self.factor = 1 / 255


class FillsIn(Fed):
    def validation_step(self, batch):
        self.net(batch[0] + batch[0].mean(1, keepdim=True))


STEPS_THAT_SCALE = {
    "only validation's data needs it": (lambda: Scaled((1, 255), (1, 1 / 255)), []),
    "forgotten in validation_step": (lambda: Scaled((255, 255), (1 / 255, 1)), MISMATCH),
    "once more in validation_step": (lambda: Scaled((1, 1), (1, 1 / 255)), MISMATCH),
    "in both steps and in one loader": (lambda: Scaled((255, 1), (1 / 255, 1 / 255)), MISMATCH),
    "in both steps": (lambda: Scaled((255, 255), (1 / 255, 1 / 255)), []),
    "not yet in the sanity check": (lambda: ScaledOnceTrainingStarts((255, 255), (1 / 255, 1)), []),
    "no validation before the last step": (lambda: Scaled((1, 255), (1, 1), num_sanity_val_steps=0), MISMATCH),
    "a channel is filled in": (lambda: FillsIn(loader_of(IMAGES, LABELS), loader_of(HELD_OUT * NO_RED)), []),
}


@pytest.mark.parametrize("name", cases(STEPS_THAT_SCALE, list(STEPS_THAT_SCALE)[:2]))
def test_a_validation_is_judged_by_what_the_first_layer_gets_even_after_the_last_step(name):
    build, expected = STEPS_THAT_SCALE[name]
    assert said(watched(build(), 10, **OPTIONS)) == expected


def test_a_validation_that_raises_leaves_nothing_on_the_model():
    run = Scaled((1, 1), (1, None))
    attributes = [set(vars(module)) for module in run.net.modules()]
    with pytest.raises(TypeError, match="NoneType"):
        watched(run, 10, **OPTIONS)
    assert [set(vars(module)) for module in run.net.modules()] == attributes


def plain_loop(batches, passes=1, state=None, net=None):
    """`batches` is called once the watcher is there. Each pass but the last is discarded, as in SAM."""
    net = net or classifier()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
    with watch(net, optimizer, **QUIET) as watcher:
        if state is not None:
            watcher.load_state_dict(json.loads(json.dumps(state)))
        for images, labels in islice(batches(), 10):
            for _ in range(passes):
                optimizer.zero_grad()
                loss = F.cross_entropy(net(images.clone()), labels)
                loss.backward()
            optimizer.step()
            watcher.step(loss)
    return watcher


def workers(data):
    return DataLoader(data, 16, num_workers=2, multiprocessing_context="fork")


def first_batches(loader):
    while True:
        yield next(iter(loader))


LOOPS = {
    "next(iter(loader))": (lambda: first_batches(loader_of(IMAGES, LABELS)), FOUND),
    "workers with one seed": (lambda: workers(Drawn()), FOUND),
    "a stream that isn't split": (lambda: workers(Stream(list(zip(IMAGES, LABELS, strict=True)))), FOUND),
    "black images": (lambda: loader_of(black(LATE), LABELS), ["bad_inputs"]),
    "epochs of one batch": (lambda: first_batches(loader_of(*BATCHES[0])), []),
    "a cycle": (lambda: cycle(BATCHES[:3]), []),
    "a full batch": (lambda: cycle(BATCHES[:1]), ["note: repeated_data"]),
    "several updates on each": (lambda: (b for b in loader_of(IMAGES, LABELS) for _ in "abc"), ["note: repeated_data"]),
}


@pytest.mark.parametrize("name", cases(LOOPS, ["next(iter(loader))", "black images"], LOOPS))
def test_a_plain_loop_is_judged_by_the_models_arguments_and_the_loader_that_it_begins(name):
    batches, expected = LOOPS[name]
    before = vars(DataLoader)["__iter__"]
    assert said(plain_loop(batches)) == expected
    assert vars(DataLoader)["__iter__"] is before


@pytest.mark.slow
def test_a_model_that_is_called_for_each_time_step_may_begin_with_blank_ones():
    net = classifier()
    optimizer = torch.optim.AdamW(net.parameters())
    with watch(net, optimizer, **QUIET) as watcher:
        for images, labels in BATCHES[:5]:
            optimizer.zero_grad()
            F.cross_entropy(sum(net(images * (time > 5)) for time in range(8)), labels).backward()
            optimizer.step()
            watcher.step()
    assert said(watcher) == []


@pytest.mark.slow
def test_two_passes_over_each_batch_are_not_the_doing_of_two_workers():
    assert said(plain_loop(lambda: workers(TensorDataset(IMAGES, LABELS)), passes=2)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "expected"), [(640, FOUND), (160, [])])
def test_a_plain_loop_that_resumes_replays_its_data_unless_its_loader_had_ended(rows, expected):
    net = classifier()
    batches = partial(loader_of, IMAGES[:rows], LABELS[:rows])
    assert said(plain_loop(batches, state=plain_loop(batches, net=net).state_dict(), net=net)) == expected


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = classifier()

    def forward(self, pixel_values, labels):
        return {"loss": F.cross_entropy(self.net(pixel_values), labels)}


def under_transformers(images, held_out=HELD_OUT, checkpoint=None, **options):
    settings = {"per_device_train_batch_size": 16, "max_steps": 10, "eval_strategy": "steps", "eval_steps": 5}
    settings |= {"save_steps": 5, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    callback = LayerStatsCallback(**QUIET)
    transformers.Trainer(
        WithLoss(),
        transformers.TrainingArguments("out", **settings | options),
        train_dataset=named(pixel_values=images, labels=LABELS).dataset,
        eval_dataset=named(pixel_values=held_out, labels=ANSWERS).dataset,
        callbacks=[callback],
    ).train(checkpoint)
    return said(callback)


@pytest.mark.slow
def test_transformers_trainer_shows_its_batches_validations_and_resumes():
    assert under_transformers(IMAGES * 0, HELD_OUT * 0) == ["bad_inputs"]
    assert under_transformers(IMAGES, HELD_OUT * 255) == MISMATCH
    assert under_transformers(IMAGES, HELD_OUT * 255, eval_steps=10) == MISMATCH
    assert under_transformers(IMAGES) == []
    assert under_transformers(IMAGES, checkpoint="out/checkpoint-5") == []
    assert under_transformers(IMAGES, checkpoint="out/checkpoint-5", ignore_data_skip=True) == FOUND


def on_ranks(case):
    rank = dist.get_rank()
    images = black([6]) if case == "black" and rank == 1 else IMAGES.roll(rank, 0)
    data = copies(*[number + rank for number in TWICE]) if case == "twice" else loader_of(images, LABELS)
    held_out = HELD_OUT * (255 if case == "scale" else 1)
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    found = watched(Fed(data, loader_of(held_out[rank::2]), **options), 10, **OPTIONS).findings
    return [(finding.name, finding.step, finding.message) for finding in found]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "name"), list(zip(("black", "twice", "scale"), OURS, strict=True)))
def test_all_ranks_come_to_the_same_finding(case, name):
    first, second = run_on_ranks(on_ranks, 2, case)
    assert first == second
    assert [found[0] for found in first] == [name]
