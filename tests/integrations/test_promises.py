"""The monitor changes no bit, costs nothing between samples, holds no memory, and survives its own faults."""

import copy
import gc
import io
import pickle
import traceback
import tracemalloc
import weakref
from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from lit_layerstats import LayerStatsWarning
from lit_layerstats.engine import pipeline
from lit_layerstats.stats.parameters import Grad
from lit_layerstats.summary import Pool
from tests.models import Task, attachments, full_monitor, loader, logged, monitor, trainer
from tests.oracle import assert_matches, reference

SELECTIVE = {
    "use_reentrant": False,
    "context_fn": partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten.sum.default]
    ),
}


def outcome(callbacks, *, compiled=False, **options):
    task = Task(dropout=0.2, **options)
    for layer in task.net.layers if compiled else ():
        layer.compile(backend=compiled)
    trainer(*callbacks, accumulate_grad_batches=2).fit(task, loader(4))
    return [*task.losses, *task.parameters(), torch.get_rng_state()]


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(
    "options",
    [{}, {"checkpointing": SELECTIVE}, {"checkpointing": {"use_reentrant": True}}, {"compiled": "aot_eager"}],
    ids=["plain", "selective", "reentrant", "compiled"],
)
def test_training_is_bit_identical_with_everything_on(options, backend, monkeypatch):
    monkeypatch.setenv("LIT_LAYERSTATS_BACKEND", backend)
    watcher = full_monitor(histograms=True, history=True)
    assert all(map(torch.equal, outcome([watcher], **options), outcome([], **options)))
    assert watcher.latest["layer_1/act_grad/rms"] > 0


@pytest.mark.slow
def test_training_is_bit_identical_under_inductor():
    assert all(map(torch.equal, outcome([full_monitor()], compiled="inductor"), outcome([], compiled="inductor")))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def test_an_unsampled_step_reads_two_numbers_and_has_no_hook_in_the_model():
    class Watching(Task):
        def on_train_batch_end(self, outputs, batch, index):
            marks.append(len(ops.seen))

        def training_step(self, batch):
            attached.append(attachments(self.net))
            return super().training_step(batch)

    runs = []
    for callbacks in ([], [full_monitor(every_n_train_steps=12)]):
        marks, attached = [], []
        with Ops() as ops:
            trainer(*callbacks, max_steps=15, log_every_n_steps=100).fit(Watching(), loader(2))
        runs.append(
            [(Counter(map(str, ops.seen[marks[step - 1] : marks[step]])), attached[step]) for step in range(10, 15)]
        )
    for step, (plain, ours) in enumerate(zip(*runs, strict=True), start=10):
        added = {name.split(".")[1]: count for name, count in (ours[0] - plain[0]).items() if "detach" not in name}
        is_cheap = (added, ours[1]) == ({"sum": 1, "_local_scalar_dense": 2}, plain[1])
        assert is_cheap == (step != 11), added


@pytest.mark.parametrize(("every_step", "expected"), [(False, [1, 1]), (True, [4, 4])])
def test_readings_go_to_the_host_in_one_copy_for_each_logged_step(every_step, expected, monkeypatch):
    """The copy is made on the CPU as on a GPU, so what is logged here has come through it."""
    steps, copies, move, cpu = [], [], pipeline.move_to_host, torch.Tensor.cpu
    monkeypatch.setattr(pipeline, "move_to_host", lambda queue: steps.append(len(queue)) or move(queue))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor.numel()) or cpu(tensor))
    watcher, task = full_monitor(checks=False, record_every_step=every_step), Task()
    trainer(watcher, max_steps=8, log_every_n_steps=4, logger=False).fit(task, loader())
    assert (list(filter(None, steps)), sum(size > 1000 for size in copies)) == (expected, 2)
    assert_matches(watcher.latest, reference(*task.parameters()), "model/")


def reads_of_values(*callbacks):
    """How often a fit runs an op that would wait for a GPU. The profiler also sees inside taps, unlike a mode."""
    task = Task(partial(torch.optim.SGD, lr=0.01, momentum=0.9))
    task.net.layers[0].dropout = torch.nn.ReLU()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer(*callbacks, max_steps=3, log_every_n_steps=50).fit(task, loader())
    waits = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "aten::equal")
    return sum(any(name in event.name for name in waits) for event in profile.events())


def test_only_two_numbers_a_step_are_read_back_between_logged_steps(monkeypatch):
    monkeypatch.setenv("LIT_LAYERSTATS_BACKEND", "numba")
    plain = reads_of_values() + 2 * 3
    # These read numbers that are on the host anyway. tests/device holds them to no wait.
    on_the_host = ("bad_targets", "bad_inputs", "unshuffled_data", "loss_mismatch", "accumulation_mismatch")
    on_the_host += ("resume_mismatch",)
    options = {"record_every_step": True, "checks": dict.fromkeys(on_the_host, False)}
    assert reads_of_values(full_monitor(**options)) == plain
    add = Pool.add
    monkeypatch.setattr(
        Pool, "add", lambda pool, row, tensor, *rest: tensor.sum().item() and add(pool, row, tensor, *rest)
    )
    assert reads_of_values(full_monitor(**options)) > plain


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_sampled_steps():
    class Measuring(L.Callback):
        def on_train_batch_end(self, trainer, task, *_):
            task.losses.clear()
            if trainer.global_step == 850:
                tracemalloc.start()
            if trainer.global_step in (100, 900, 1000):
                gc.collect()
                tensors = sum(type(value) is torch.Tensor for value in gc.get_objects())
                sizes.append((tensors, tracemalloc.get_traced_memory()[0]))

    sizes = []
    try:
        trainer(full_monitor(detail="global"), Measuring(), logger=False, max_steps=1000).fit(Task(depth=2), loader())
    finally:
        tracemalloc.stop()
    assert sizes[0][0] == sizes[2][0]
    assert sizes[2][1] - sizes[1][1] < 100_000


def test_no_activation_outlives_its_micro_batch():
    task, outputs, alive = Task(), [], []
    task.net.layers[1].register_forward_pre_hook(lambda *_: alive.append(sum(ref() is not None for ref in outputs)))
    task.net.layers[1].register_forward_hook(lambda module, args, output: outputs.append(weakref.ref(output)))
    logged(task, loader(2), accumulate_grad_batches=4, max_steps=1)
    assert alive == [0, 0, 0, 0]


def test_a_model_saved_in_the_middle_of_a_sampled_step_holds_nothing_of_ours():
    class Saving(Task):
        def on_before_backward(self, loss):
            torch.save(self.net, file := io.BytesIO())
            saved.extend([file.getvalue(), pickle.dumps(self.net), pickle.dumps(copy.deepcopy(self.net))])

    saved = []
    assert logged(Saving(), loader(), max_steps=1) == logged(Task(), loader(), max_steps=1)
    assert [b"lit_layerstats" in data for data in saved] == [False] * 3


def test_a_source_that_fails_costs_one_warning_and_its_own_keys(monkeypatch):
    monkeypatch.setattr(Grad, "read_gradients", lambda *args: 1 / 0)
    with pytest.warns(LayerStatsWarning, match="`grad` failed with ZeroDivisionError") as caught:
        steps = logged(Task(), loader(), monitor())
    (warning,) = [warning.message for warning in caught if warning.category is LayerStatsWarning]
    assert "in <lambda>" in "".join(traceback.format_exception(warning.__cause__))
    assert [("model/rms" in values, "model/grad/rms" in values) for values in steps.values()] == [(True, False)] * 3


def test_an_exception_in_the_step_leaves_nothing_on_the_model():
    class Failing(Task):
        def training_step(self, batch):
            super().training_step(batch)
            raise KeyError("the user's own")

    task = Failing()
    before = attachments(task.net)
    with pytest.raises(KeyError, match="own"):
        logged(task, loader())
    assert attachments(task.net) == before
