"""`resume_mismatch`, and the note on attributes that no state dict holds."""

import copy
import json
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

from lit_layerstats.checks.elements import element_table
from lit_layerstats.integrations.transformers import LayerStatsCallback
from tests.checks.equal_runs import classify, has_run, names, only, points, small_net, train, watching
from tests.checks.failures.of_the_data import Fed, loader_of, pictures
from tests.checks.runs import watched
from tests.integrations.runs import Scored, hf_trainer
from tests.models import Task, loader, monitor, trainer
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")

CHECK = "resume_mismatch"
adam = partial(torch.optim.Adam, lr=1e-2)
sgd = partial(torch.optim.SGD, lr=0.1)
slow = partial(pytest.param, marks=pytest.mark.slow)


def saved_run(make_optimizer=adam, steps=8, make_model=small_net, loss_of=classify, **options):
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    with watching(CHECK, model, optimizer, **options) as watcher:
        train(model, optimizer, watcher, range(steps), loss_of)
        return state_of(model, optimizer, watcher)


def state_of(model, optimizer, watcher):
    as_json = json.loads(json.dumps(watcher.state_dict()))
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "watcher": as_json})


def load_all(model, optimizer, saved):
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def resumed(saved, load=load_all, make_optimizer=adam, model=None, steps=1, loss_of=classify, watcher_first=False):
    model = model or small_net()
    optimizer = make_optimizer(model.parameters())
    with watching(CHECK, model, optimizer) as watcher:
        if watcher_first:
            watcher.load_state_dict(saved["watcher"])
        load(model, optimizer, saved)
        if not watcher_first:
            watcher.load_state_dict(saved["watcher"])
        train(model, optimizer, watcher, range(100, 100 + steps), loss_of)
    return watcher


@pytest.fixture(scope="module")
def saved():
    return saved_run()


def forget_the_optimizer(model, optimizer, saved):
    model.load_state_dict(saved["model"])


def load_under_other_names(model, optimizer, saved):
    model.load_state_dict({f"module.{name}": value for name, value in saved["model"].items()}, strict=False)
    optimizer.load_state_dict(saved["optimizer"])


def initialise_the_head_again(model, optimizer, saved):
    load_all(model, optimizer, saved)
    model[2].reset_parameters()


def load_an_older_optimizer(model, optimizer, saved):
    load_all(model, optimizer, saved | {"optimizer": saved_run(steps=3)["optimizer"]})


def swap_the_layers_states(model, optimizer, saved):
    load_all(model, optimizer, saved)
    for first, second in zip(model[0].parameters(), model[1].parameters(), strict=True):
        optimizer.state[first], optimizer.state[second] = optimizer.state[second], optimizer.state[first]


@pytest.mark.parametrize("watcher_first", [False, slow(True)])
@pytest.mark.parametrize(
    ("load", "words"),
    [
        (forget_the_optimizer, "starts afresh"),
        (load_under_other_names, "6 of 6 weights"),
        (initialise_the_head_again, "2 of 6 weights aren't what training had when it saved: an element of 2.weight"),
        (load_an_older_optimizer, "count of steps is 5 off"),
        (swap_the_layers_states, "67% of the optimizer's"),
    ],
)
def test_what_was_not_restored_is_named(saved, load, words, watcher_first):
    (finding,) = resumed(copy.deepcopy(saved), load, watcher_first=watcher_first).findings
    assert (finding.name, finding.step) == (CHECK, 8)
    assert words in finding.message


def load_from_half_precision(model, optimizer, saved):
    load_all(model, optimizer, saved | {"model": {name: value.half() for name, value in saved["model"].items()}})


def load_into_bfloat16(model, optimizer, saved):
    load_all(model.bfloat16(), optimizer, saved)


def load_with_other_strides(model, optimizer, saved):
    load_all(model, optimizer, saved)
    model[2].weight.data = model[2].weight.data.T.contiguous().T


@pytest.mark.parametrize("watcher_first", [False, slow(True)])
@pytest.mark.parametrize("load", [load_all, load_from_half_precision, load_into_bfloat16, load_with_other_strides])
def test_a_whole_resume_is_silent_in_any_dtype_and_memory_format(saved, load, watcher_first):
    watcher = resumed(copy.deepcopy(saved), load, watcher_first=watcher_first, steps=3)
    assert (watcher.findings, watcher.notes, has_run(CHECK, watcher)) == ([], {}, True)


@pytest.mark.slow
@pytest.mark.parametrize("make_optimizer", [adam, partial(adam, fused=True), sgd, partial(sgd, momentum=0.9)])
@pytest.mark.parametrize("earlier", ["watcher", "model"])
def test_parts_that_are_saved_an_update_apart_are_silent(make_optimizer, earlier):
    model = small_net()
    optimizer = make_optimizer(model.parameters())
    with watching(CHECK, model, optimizer) as watcher:
        train(model, optimizer, watcher, range(8))
        classify(model, 8).backward()
        before = state_of(model, optimizer, watcher)
        optimizer.step()
        after = state_of(model, optimizer, watcher)
    saved = after | {"watcher": before["watcher"]} if earlier == "watcher" else before | {"watcher": after["watcher"]}
    watcher = resumed(saved, make_optimizer=make_optimizer)
    assert (watcher.findings, has_run(CHECK, watcher)) == ([], True)


def resumed_with_hook(saved, hook):
    """`hook` changes the model once all has been loaded."""

    def loss_of(model, step):
        with torch.no_grad():
            hook(model)
        return classify(model, step)

    return resumed(copy.deepcopy(saved), loss_of=loss_of)


def test_weights_that_a_hook_shrinks_after_loading_are_a_note(saved):
    watcher = resumed_with_hook(saved, lambda model: model[2].weight.mul_(0.6))
    assert watcher.findings == []
    assert "changed after loading" in watcher.notes[CHECK]


@pytest.mark.parametrize("watcher_first", [False, slow(True)])
def test_an_average_that_is_swapped_out_after_loading_is_a_note_and_one_that_is_trained_on_is_found(watcher_first):
    def load_and_swap(model, optimizer, saved):
        load_all(model, optimizer, saved)
        for weight, values in zip(model.parameters(), trained, strict=True):
            weight.data.copy_(values)

    model = small_net()
    optimizer = adam(model.parameters())
    with watching(CHECK, model, optimizer) as watcher:
        train(model, optimizer, watcher, range(3))
        of_training = state_of(model, optimizer, watcher)
        trained = [weight.detach().clone() for weight in model.parameters()]
        for weight in model.parameters():
            weight.data.mul_(0.9)
        swapped = state_of(model, optimizer, watcher)
    watcher = resumed(swapped, load_and_swap, watcher_first=watcher_first)
    assert watcher.findings == []
    assert "swaps an average out" in watcher.notes[CHECK]
    assert names(resumed(of_training | {"model": swapped["model"]}, watcher_first=watcher_first)) == [CHECK]
    assert vars(nn.Module)["load_state_dict"].__name__ == "load_state_dict"


@pytest.mark.parametrize("part", [slice(1), slice(None)])
def test_starting_weights_that_are_loaded_again_after_the_checkpoint_are_found(saved, part):
    (finding,) = resumed_with_hook(
        saved, lambda model: model[part].load_state_dict(small_net()[part].state_dict())
    ).findings
    assert "back at the values that the run began with" in finding.message


def test_weights_that_were_not_loaded_are_found_with_an_optimizer_that_has_no_state():
    assert names(resumed(saved_run(sgd, steps=30), load_under_other_names, sgd)) == [CHECK]


def test_small_changes_that_were_not_loaded_are_found_in_bfloat16():
    make_optimizer = partial(adam, lr=5e-4)
    saved = saved_run(make_optimizer, make_model=lambda: small_net().bfloat16())
    assert names(resumed(saved, load_under_other_names, make_optimizer, small_net().bfloat16())) == [CHECK]


def test_an_optimizer_of_another_class_is_a_note(saved):
    watcher = resumed(saved, forget_the_optimizer, sgd)
    assert watcher.findings == []
    assert "another class" in watcher.notes[CHECK]


def test_a_run_that_is_not_resumed_and_a_state_with_no_elements_leave_the_check_unrun(saved):
    older = {name: value for name, value in saved["watcher"].items() if name != "kept"}
    watcher = resumed(saved | {"watcher": older}, lambda *_: None)
    assert (watcher.findings, has_run(CHECK, watcher)) == ([], False)
    assert saved["watcher"]["memory"][CHECK]["has_run"] is False


def test_elements_from_an_earlier_checkpoint_are_not_compared(saved):
    watcher = resumed(saved | {"watcher": saved["watcher"] | {"step": 20}}, lambda *_: None)
    assert (watcher.findings, has_run(CHECK, watcher)) == ([], False)


class ScheduleFree(torch.optim.SGD):
    """In eval mode the model has other weights than those that are trained."""

    def set_mode(self, train_mode):
        for group in self.param_groups:
            if group.get("train_mode", True) != train_mode:
                for weight in group["params"]:
                    weight.data.mul_(1.5 if train_mode else 1 / 1.5)
            group["train_mode"] = train_mode


def test_a_schedule_free_optimizer_may_be_saved_in_eval_mode():
    def load(model, optimizer, saved):
        load_all(model, optimizer, saved)
        optimizer.set_mode(True)

    make_optimizer = partial(ScheduleFree, lr=1e-2, momentum=0.9)
    model = small_net()
    optimizer = make_optimizer(model.parameters())
    with watching(CHECK, model, optimizer) as watcher:
        train(model, optimizer, watcher, range(3))
        optimizer.set_mode(False)
        saved = state_of(model, optimizer, watcher)
    watcher = resumed(saved, load, make_optimizer, watcher_first=True)
    assert (watcher.findings, watcher.notes, has_run(CHECK, watcher)) == ([], {}, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "is_loaded", "has_note"),
    [
        (partial(LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 10)), True, False),
        (partial(LambdaLR, lr_lambda=lambda step: (step + 1) / 30), True, False),
        (partial(StepLR, step_size=13), True, False),
        (partial(LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 10)), False, True),
        (partial(LambdaLR, lr_lambda=lambda step: 1 - step / 30), False, True),
    ],
)
def test_a_schedule_that_starts_again_is_a_note_and_one_that_goes_on_is_not(schedule, is_loaded, has_note):
    saved = None
    for steps in (range(12), range(12, 16)):
        model = small_net()
        optimizer = adam(model.parameters())
        scheduler = schedule(optimizer)
        with watching(CHECK, model, optimizer) as watcher:
            if saved:
                load_all(model, optimizer, saved)
                watcher.load_state_dict(saved["watcher"])
            if saved and is_loaded:
                scheduler.load_state_dict(saved["scheduler"])
            train(model, optimizer, watcher, steps, after_step=scheduler.step)
            saved = state_of(model, optimizer, watcher) | {"scheduler": scheduler.state_dict()}
    assert watcher.findings == []
    assert ("starts again" in watcher.notes.get(CHECK, "")) == has_note


class Annealed(nn.Module):
    """Its outputs are large until it has counted some steps."""

    def __init__(self):
        super().__init__()
        self.net = small_net()
        self.calls = 0
        self.running_mean = torch.zeros(8)
        self.positions = torch.arange(8.0)
        self.hidden = None
        self.last_scale = 0.0

    def forward(self, x):
        self.calls += 1
        self.running_mean = 0.9 * self.running_mean + 0.1 * x.mean(0)
        self.positions = torch.arange(8.0)
        self.hidden = x
        self.last_scale = float(x.std())
        return self.net(x) + (self.calls < 7) * torch.tensor([9.0, 0, 0, 0])


def test_the_note_lists_what_training_has_changed_and_no_cache_or_activation():
    (note,) = saved_run(make_model=Annealed, steps=3)["watcher"]["notes"].values()
    assert "no state dict: calls, running_mean." in note


def test_a_checkpoint_has_no_element_of_an_attribute_that_holds_data():
    def remember(model, step):
        model.buffer.copy_(points(step)[0][0])
        return classify(model, step)

    model = small_net()
    model.buffer = torch.zeros(8)
    stored = saved_run(make_model=lambda: model, steps=2, loss_of=remember)["watcher"]["kept"]["unsaved_attributes"]
    assert not torch.isin(torch.tensor(stored["buffer"]), torch.cat([points(0)[0], points(1)[0]])).any()


def test_what_the_model_saves_itself_is_not_listed():
    class Saving(Annealed):
        def get_extra_state(self):
            return {"calls": self.calls, "mean": self.running_mean}

    assert "notes" not in saved_run(make_model=Saving, steps=3)["watcher"]


@pytest.mark.slow
def test_a_loss_that_jumps_because_a_counter_was_lost_is_a_finding():
    saved = saved_run(make_model=Annealed, steps=30, every_n_train_steps=10)
    (finding,) = resumed(saved, model=Annealed(), steps=5).findings
    assert "calls, which training had changed" in finding.message


@pytest.mark.slow
def test_a_new_stage_on_other_data_is_a_note():
    def other_labels(model, step):
        x, labels = points(step)
        return F.cross_entropy(model(x), (labels + 1) % 4)

    watcher = resumed(saved_run(steps=60, every_n_train_steps=10), steps=6, loss_of=other_labels)
    assert watcher.findings == []
    assert "the loss has gone from" in watcher.notes[CHECK]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [(160, {}, [CHECK]), (320, {}, []), (160, {"reload_dataloaders_every_n_epochs": 1}, [])],
)
def test_a_loss_that_leaves_its_level_is_a_finding_if_nothing_speaks_of_a_new_stage(rows, options, expected):
    def run_on(count, first_class):
        images, labels = pictures(count)
        return Fed(loader_of(images, (labels + first_class) % 4, shuffle=True), **options)

    run = run_on(160, 0)
    run.until_restart = {"max_steps": -1, "max_epochs": 4}
    run.restarted = partial(run_on, rows, 1)
    watcher = watched(run, 46, checks=only(CHECK)["checks"])
    assert names(watcher) == expected
    assert ("a new stage" in watcher.notes.get(CHECK, "")) == (not expected)


class Penalised(Fed):
    def __init__(self, factor):
        super().__init__(loader_of(*pictures(160), shuffle=True))
        self.factor = factor

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss if self.factor is None else loss + self.factor * self.net(batch[0]).exp().mean()


@pytest.mark.slow
@pytest.mark.parametrize("earlier_factor", [None, 0.001])
def test_a_term_that_is_added_or_weighed_more_at_a_resume_is_a_note(earlier_factor):
    run = Penalised(earlier_factor)
    run.until_restart = {"max_steps": -1, "max_epochs": 4}
    run.restarted = partial(Penalised, 5.0)
    watcher = watched(run, 46, checks=only(CHECK)["checks"])
    assert watcher.findings == []
    assert "other terms than before" in watcher.notes[CHECK]


@pytest.mark.slow
def test_a_loss_that_jumps_with_lost_weights_gets_no_note_of_its_own():
    watcher = resumed(saved_run(steps=60, every_n_train_steps=10), load_under_other_names, steps=6)
    assert (names(watcher), watcher.notes) == ([CHECK], {})


def test_each_tensor_gives_a_row_of_its_own_elements_whatever_its_type_and_size():
    tensors = [torch.full((3, 50), 1.0), torch.tensor([2.0, 3.0]).half(), torch.tensor(4.0)]
    assert element_table(tensors, 4, torch.device("cpu")).tolist() == [[1] * 4, [2, 3, 2, 3], [4] * 4]


@pytest.mark.slow
def test_a_checkpoint_of_many_tensors_stays_small():
    def make_model():
        return nn.ParameterDict({f"weight{number}": torch.randn(16) for number in range(2100)})

    saved = saved_run(sgd, 1, make_model, lambda model, step: model["weight0"].sum())
    assert len(json.dumps(saved["watcher"]["kept"]["saved_elements"])) < 2100 * 30


class SwapsAtTheEndOfAnEpoch(L.Callback):
    """The checkpoint has other weights in the model, and those that are trained come back as the next epoch starts."""

    trained = None

    def on_train_epoch_end(self, trainer, task):
        self.trained = copy.deepcopy(task.state_dict())
        task.load_state_dict({name: value * 0.8 for name, value in self.trained.items()})

    def on_train_epoch_start(self, trainer, task):
        if self.trained:
            task.load_state_dict(self.trained)

    def state_dict(self):
        return {"trained": self.trained}

    def load_state_dict(self, state):
        self.trained = state["trained"]


def averaging():
    callbacks = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging")
    return callbacks.WeightAveraging()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_callback", "saving", "options"),
    [
        (L.Callback, {}, {}),
        (L.Callback, {"every_n_train_steps": 3}, {}),
        (L.Callback, {"save_on_train_epoch_end": False}, {"accumulate_grad_batches": 3, "val_check_interval": 2}),
        (L.Callback, {}, {"precision": "bf16-mixed"}),
        (averaging, {}, {}),
        (SwapsAtTheEndOfAnEpoch, {"save_on_train_epoch_end": True}, {}),
    ],
)
def test_lightnings_resumes_are_silent(make_callback, saving, options):
    saver = ModelCheckpoint("saved", save_top_k=-1, **saving)
    options = {"max_steps": -1, "max_epochs": 3, "num_sanity_val_steps": 0, **options}
    fit = trainer(monitor(**only(CHECK)), make_callback(), saver, enable_checkpointing=True, **options)
    fit.fit(Task(), loader(), loader(count=8))
    for path in sorted(Path("saved").iterdir())[1:3]:
        watcher = monitor(**only(CHECK))
        trainer(watcher, make_callback(), **options | {"max_epochs": 4}).fit(Task(), loader(), ckpt_path=path)
        assert (watcher.findings, has_run(CHECK, watcher)) == ([], True)
        assert not watcher.notes or make_callback is SwapsAtTheEndOfAnEpoch


@pytest.mark.slow
def test_a_checkpoint_that_is_saved_after_the_fit_has_the_note_too():
    class Counting(Task):
        updates = 0

        def on_train_batch_end(self, *_):
            self.updates += 1

    watcher = monitor(**only(CHECK))
    fit = trainer(watcher)
    fit.fit(Counting(), loader())
    assert watcher.notes == {}
    fit.save_checkpoint("last.ckpt")
    assert "no state dict: updates." in watcher.notes["unsaved_attributes"]


@pytest.mark.slow
@pytest.mark.parametrize("save_only_model", [False, True])
def test_transformers_resume_without_its_optimizer_is_found(save_only_model):
    for steps, resumes in ((4, None), (6, True)):
        callback = LayerStatsCallback(**only(CHECK))
        options = {"save_strategy": "steps", "save_steps": 4, "save_only_model": save_only_model}
        hf_trainer(Scored(), loader(), callback, max_steps=steps, **options).train(resumes)
    assert (names(callback), callback.notes, has_run(CHECK, callback)) == ([CHECK] * save_only_model, {}, True)


def resume_on_ranks(is_sharded):
    from torch.distributed.fsdp import fully_shard

    def make_model():
        return fully_shard(small_net()) if is_sharded else nn.parallel.DistributedDataParallel(small_net())

    def initialise_again(model, optimizer, saved):
        load_all(model, optimizer, saved)
        for weight in model.parameters():
            nn.init.constant_(weight, 0.5)

    saved = saved_run(make_model=make_model)
    of_rank_zero = [saved["watcher"]]
    dist.broadcast_object_list(of_rank_zero)
    saved["watcher"] = of_rank_zero[0]
    loads = (load_all, initialise_again, forget_the_optimizer)
    found = [resumed(copy.deepcopy(saved), load, model=make_model()).findings for load in loads]
    return found, saved["watcher"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_verdict_of_the_rank_that_saved_reaches_all_and_another_world_size_is_not_compared(is_sharded):
    (found, state), (of_other_rank, _) = run_on_ranks(resume_on_ranks, 2, is_sharded)
    assert found == of_other_rank
    assert [[finding.source for finding in each] for each in found] == [[], ["weight"], ["optim"]]
    assert resumed({"watcher": state}, lambda *_: None).findings == []
