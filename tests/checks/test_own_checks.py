"""`extra_checks`, `on_finding` and `stop_on`: in each loop, on two ranks, and through copies and pickles."""

import copy
import io
import json
import math
import pickle
import warnings
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_layerstats import (
    Chart,
    Check,
    Collector,
    Detection,
    Finding,
    LayerStatsMonitor,
    load_history,
    load_scalars,
    make_report,
    watch,
)
from lit_layerstats.checks import step as step_module
from tests.checks import built
from tests.models import ALL_SOURCES, Net, Task, adamw, loader, logged, loss_of, monitor, trainer, with_warnings
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings(r"ignore:lit_layerstats. \[")


def late(step, after=2):
    return "It is late." if step.step >= after else None


class Later:
    def __call__(self, step):
        return late(step)


class ThirdSample(Check):
    threshold = 3

    @dataclass
    class State:
        samples: int = 0

    def examine(self, step):
        self.state.samples += 1
        return self.state.samples >= self.threshold and f"{self.state.samples} samples."


def note_in_file(finding):
    with Path("alerts.txt").open("a") as file:
        print(finding.name, finding.step, file=file)


def fit(watcher, steps=5, **options):
    run = trainer(watcher, max_steps=steps, **options)
    run.fit(Task(), loader())
    return run


def in_a_plain_loop(steps=5, state=None, **options):
    torch.manual_seed(0)
    net = Net()
    optimizer = adamw(net.parameters())
    with watch(net, optimizer, **{"every_n_train_steps": 1, "history": False, "verbose": False} | options) as watcher:
        if state:
            watcher.load_state_dict(state)
        for batch in [*loader()] * 3:
            if watcher.should_stop or watcher.state_dict()["step"] == steps:
                break
            loss = loss_of(net, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            watcher.step(loss)
    return watcher


def names_and_steps(findings):
    return [(finding.name, finding.step) for finding in findings]


def on_built_steps(*checks, count=4, **arguments):
    run = built.runner(extra_checks=checks, **arguments)
    return [finding for number in range(count) for finding in run.examine(built.step(number))]


def test_a_function_stops_lightning_and_alerts_once():
    alerts = []
    watcher = monitor(extra_checks=[late], on_finding=[alerts.append, alerts.append], stop_on="all")
    run, said = with_warnings(lambda: fit(watcher))
    (finding,) = watcher.findings
    assert (finding.name, finding.message, finding.step, finding.batch_idx) == ("late", "It is late.", 2, 2)
    assert (run.global_step, alerts) == (3, [finding, finding])
    assert said == ["lit_layerstats: [late] It is late. (Step 2.) Stopping, as stop_on asks."]


def test_a_function_stops_a_plain_loop_with_the_built_in_checks_off():
    alerts = []
    watcher = in_a_plain_loop(extra_checks=late, checks=False, on_finding=alerts.append, stop_on=["late"])
    assert (names_and_steps(alerts), watcher.state_dict()["step"]) == ([("late", 2)], 3)


def test_a_function_stops_transformers_trainer():
    transformers = pytest.importorskip("transformers")
    from lit_layerstats.integrations.transformers import LayerStatsCallback

    class Scored(Net):
        def forward(self, input_ids, attention_mask, target):
            return {"loss": (super().forward(input_ids) - target).square().mean()}

    alerts = []
    callback = LayerStatsCallback(extra_checks=[late], on_finding=alerts.append, stop_on="all", verbose=False)
    arguments = transformers.TrainingArguments(
        "out", max_steps=5, report_to=[], save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    run = transformers.Trainer(Scored(), arguments, train_dataset=loader().dataset, callbacks=[copy.deepcopy(callback)])
    run.train()
    assert (names_and_steps(alerts), run.state.global_step) == ([("late", 2)], 2)


def test_a_step_has_every_key_whatever_is_logged():
    seen = []
    task = Task()
    options = {"sources": ALL_SOURCES, "detail": "global", "stats": ["rms"], "prefix": "p/"}
    trainer(monitor(extra_checks=seen.append, **options), max_steps=1).fit(task, loader())
    expected = logged(Task(), loader(), max_steps=1)[0]
    (step,) = seen
    assert {key: step[key] for key in expected} == pytest.approx(expected, nan_ok=True)
    assert dict(step) == pytest.approx(expected, nan_ok=True)
    assert step["p/layer_1/grad/rms"] == expected["layer_1/grad/rms"]
    assert (step.step, step.loss, step.lr) == (0, task.losses[0].item(), 1e-3)
    with pytest.raises(TypeError):
        step["model/rms"] = 0


def test_what_wasnt_measured_is_absent_and_a_lookup_flattens_nothing(monkeypatch):
    monkeypatch.delattr(step_module, "flatten")
    seen = []
    built.runner(extra_checks=seen.append).examine(built.step(0, has_gradient={"layer_1": False}))
    absent = ["layer_1/grad/rms", "layer_9/rms", "layer_1/rsm", "layer_1/weight/rms", "layer_1/attn/entropy", "", 3]
    assert [seen[0].get(key) for key in ["layer_1/rms", *absent]] == [0.25, *[None] * len(absent)]


def test_a_bare_comparison_is_a_check_and_the_loss_can_be_looked_up():
    run = built.runner(extra_checks={"mine": lambda step: step.get("loss", 0) > 2 and step["lr"] == 1e-3}, checks=False)
    assert [len(run.examine(built.step(number, loss=loss))) for number, loss in enumerate([1.0, 3.0])] == [0, 1]


@pytest.mark.parametrize(("count", "is_logged", "said_midway"), [(25, True, 1), (25, False, 0), (3, True, 0)])
def test_a_check_whose_keys_are_never_there_is_one_warning(count, is_logged, said_midway):
    checks = {
        "misspelt": lambda step: step.get("layer1/rms", 0) > 9,
        "has_one": lambda step: step.get("layer_9/rms", 0) + step.get("layer_1/rms", 0) > 9,
    }
    run = built.runner(extra_checks=checks, checks=False)
    steps = [replace(built.step(number), is_logged=is_logged) for number in range(count)]
    _, midway = with_warnings(lambda: [run.examine(step) for step in steps])
    _, at_the_end = with_warnings(lambda: run.conclude(None, is_complete=True))
    (message,) = midway + at_the_end
    assert len(midway) == said_midway
    assert "`misspelt` has asked only for keys that no step so far has had, such as 'layer1/rms'" in message


def test_a_check_sees_the_steps_that_have_a_nan():
    run = built.runner(extra_checks={"mine": lambda step: math.isnan(step.loss) and "NaN."})
    assert [each.name for each in run.examine(built.step(0, loss=math.nan, nan_act=1.0))] == ["nonfinite", "mine"]


def test_a_detections_key_and_limit_make_its_numbers_and_its_chart_in_the_report():
    def weak(step):
        return Detection("Weak.", advice="Look.", key="layer_1/grad/rms", limit=np.float32(100), tensor="layers.1")

    watcher = in_a_plain_loop(1, extra_checks=[weak], history=True, dirpath="history")
    chart = Chart(source="grad", statistic="rms", scope="layer_1", limit=100, bad="low")
    value = watcher.latest["layer_1/grad/rms"]
    expected = Finding("weak", 0, "layer_1", "grad", value, 100, "Weak.", "Look.", "layers.1", chart=chart)
    assert watcher.findings == [expected]
    attrs = load_scalars("history").attrs
    assert [Finding.from_fields(each) for each in attrs["findings"]] == watcher.findings
    assert "weak" in attrs["checks_that_ran"]
    page = make_report("history").html.replace(" ", "")
    assert '"scopes":["layer_1"]' in page
    assert '"levels":[["limit",100.0]],"bad":"low"' in page


def reading_layers(message):
    def check(step):
        return max(step[f"layer_{number}/act/rms"] for number in range(4)) > 0 and message

    return check


@pytest.mark.parametrize(
    ("check", "drawn"),
    [
        (lambda step: step["layer_1/act/rms"] > 0 and "Hot.", ("layer_1", "act", "rms", None)),
        (reading_layers("Look at layer_2/act/rms."), ("layer_2", "act", "rms", None)),
        (reading_layers("layer_0's output is hot."), ("layer_0", "act", "rms", None)),
        (reading_layers("One of them is hot."), (None, None, None, None)),
        (lambda step: Detection("Hot.", value=step["head/grad/rms"], limit=0.001), ("head", "grad", "rms", 0.001)),
    ],
)
def test_a_check_that_names_no_key_gets_the_chart_of_the_one_that_it_read_if_that_is_clear(check, drawn):
    chart = on_built_steps(check)[0].chart
    assert (chart.scope, chart.source, chart.statistic, chart.limit) == drawn


def test_a_number_that_a_check_works_out_is_drawn_beside_its_limit():
    evidence = on_built_steps(lambda step: Detection("Odd.", value=torch.tensor(7.0), limit=5))[0].chart.evidence
    assert (evidence.kind, evidence.rows, evidence.levels) == ("bars", (("value", (7,)),), (("limit", 5),))


def test_a_detections_own_chart_is_the_findings_and_anything_else_is_refused():
    chart = Chart(scalars=("val_loss",), limit=2.0)
    assert on_built_steps(lambda step: Detection("High.", key="loss", chart=chart))[0].chart == chart
    with pytest.raises(TypeError, match="chart must be a Chart; got str"):
        Detection("High.", chart="val_loss")


class Reading(Collector):
    def after_step(self, model):
        return 0.0


class OverItsLimit(Check):
    collectors = (Reading,)

    def examine(self, step):
        return step.read(Reading) >= 70 and Detection("Over.", value=step.read(Reading), limit=69.5)


def test_a_collectors_latest_readings_are_the_chart_through_any_resume():
    steps = [built.step(number, results={Reading: math.nan if number == 60 else number}) for number in range(72)]
    (finding,) = built.findings_of(steps, extra_checks=[OverItsLimit], checks=False)
    evidence = finding.chart.evidence
    assert evidence.columns == tuple(range(23, 71))
    assert evidence.rows == (("Reading", (*range(23, 60), None, *range(61, 71))),)
    assert evidence.levels == (("limit", 69.5),)


def test_of_a_collector_with_many_entries_the_least_and_the_greatest_are_drawn():
    class Many(Reading):
        size = 1000

    class Always(Check):
        collectors = (Many,)

        def examine(self, step):
            return "Many."

    (finding,) = built.findings_of([built.step(0, results={Many: -np.arange(1000.0)})], extra_checks=[Always])
    assert finding.chart.evidence.columns == tuple(f"entry {index}" for index in (*range(12), *range(988, 1000)))


@pytest.mark.parametrize(
    ("check", "name"),
    [
        (partial(late, after=2), "late"),
        (lambda step: late(step), "check_1"),
        (Later, "later"),
        (Later(), "later"),
        (ThirdSample, "third_sample"),
        (ThirdSample(), "third_sample"),
        (f"{__name__}.late", "late"),
    ],
)
def test_each_kind_of_check_has_a_name_that_can_turn_it_off(check, name):
    assert names_and_steps(on_built_steps(check)) == [(name, 2)]
    assert on_built_steps(check, checks={name: False}) == []


def test_an_instance_serves_each_run_with_that_runs_own_state_and_threshold():
    check = ThirdSample()
    assert names_and_steps(on_built_steps(check, checks={"third_sample": 2})) == [("third_sample", 1)]
    assert names_and_steps(on_built_steps(check)) == [("third_sample", 2)]


class NoRule(Check):
    pass


class NoDefault(ThirdSample):
    @dataclass
    class State:
        samples: int


class NoModule(Collector):
    def on_output(self, output):
        return output


class TwoMethods(Collector):
    def on_batch(self, batch):
        return 1

    def after_step(self, model):
        return 2


class WithArgument(Collector):
    def __init__(self, key):
        self.key = key


@dataclass
class Unannotated:
    samples = 0


def subclass(**attributes):
    return type("Mine", (ThirdSample,), attributes)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"extra_checks": [late, partial(late, after=3)]}, "called 'late', as is another"),
        ({"extra_checks": {"nonfinite": late}}, "as is a built-in check"),
        ({"extra_checks": {"a/b": late}}, "can't be called 'a/b'"),
        ({"extra_checks": {"all": late}}, "can't be called 'all'"),
        ({"extra_checks": [3]}, "takes functions of a step"),
        ({"extra_checks": ["hot_layer"]}, "can't be imported"),
        ({"extra_checks": [lambda: None]}, r"must be callable as \(step\)"),
        ({"extra_checks": [NoRule]}, "must define examine"),
        ({"extra_checks": [NoDefault]}, "needs a default"),
        ({"extra_checks": [NoModule]}, "is a collector"),
        ({"extra_checks": [subclass(collectors=(NoModule,))]}, "needs both on_output and `module`"),
        ({"extra_checks": [subclass(collectors=NoModule)]}, "must be a tuple"),
        ({"extra_checks": [subclass(collectors=(WithArgument("x"),))]}, r"collectors = \(WithArgument,\)"),
        ({"extra_checks": [WithArgument("x")]}, "name the class in a check"),
        ({"extra_checks": [subclass(causes=("nan",))]}, "names no check with 'nan'"),
        ({"extra_checks": [subclass(causes="nonfinite")]}, "must be a tuple of names"),
        ({"extra_checks": [subclass(State=Unannotated)]}, "needs an annotation for `samples`"),
        ({"extra_checks": [subclass(collectors=(TwoMethods,))]}, "exactly one of"),
        ({"extra_checks": [late], "checks": {"late": 3}}, "has no threshold"),
        ({"extra_checks": [late], "checks": {"late": False}, "stop_on": ["late"]}, "turns off"),
        ({"stop_on": ["late"]}, "names no check with 'late'"),
        ({"on_finding": [print, 3]}, r"on_finding must be callable as \(finding\)"),
    ],
)
def test_a_wrong_argument_is_an_error_before_training(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        LayerStatsMonitor(**arguments)


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (lambda step: step["layer_9/rms"], "layer_9/rms wasn't measured at step 0"),
        (lambda step: ["Seen."], "returns None, a message or a Detection; got list"),
        (lambda step: Detection("Seen.", scope=3), "scope must be a string"),
        (lambda step: Detection("Seen.", limit="high"), "could not convert"),
    ],
)
def test_a_check_that_fails_is_turned_off_with_one_warning_and_costs_no_other(broken, words):
    calls = []
    findings, said = with_warnings(lambda: on_built_steps(lambda step: calls.append(1) or broken(step), late))
    assert (names_and_steps(findings), len(calls), len(said)) == ([("late", 2)], 1, 1)
    assert words in said[0]
    assert "It is turned off." in said[0]


@pytest.mark.parametrize(
    "broken",
    [
        lambda step: step["layer_9/rms"],
        lambda step: Detection("Seen.", scope=3),
        lambda step: torch.nn.Linear(2, 2)(torch.ones(3)),
        lambda step: json.loads("{"),
    ],
)
def test_the_warning_names_the_users_innermost_line_and_not_the_librarys(broken):
    _, said = with_warnings(lambda: on_built_steps(lambda step: broken(step)))
    assert f"(at test_own_checks.py:{broken.__code__.co_firstlineno})" in said[0]


def test_the_warning_names_the_line_that_raised_if_no_users_code_led_there():
    _, said = with_warnings(lambda: on_built_steps(lambda step: ["Seen."]))
    assert "(at runner.py:" in said[0]


def test_the_last_line_and_the_report_tell_a_check_that_failed_from_one_that_ran(capsys):
    checks = {"fails": lambda step: step.step and 1 / 0, "works": lambda step: None}
    with_warnings(
        lambda: in_a_plain_loop(2, extra_checks=checks, checks=False, verbose=True, history=True, dirpath="h")
    )
    assert (
        "No findings from 1 check, which the report lists. Turned off after an error: fails.\n"
        in capsys.readouterr().out
    )
    assert "Turned off after an error: fails." in make_report("h").html


def test_an_alert_that_raises_is_one_warning_and_the_others_are_still_called():
    alerts = []
    options = {"extra_checks": [late, ThirdSample], "on_finding": [lambda finding: 1 / 0, alerts.append]}
    _, said = with_warnings(lambda: in_a_plain_loop(**options))
    assert (len(alerts), sum("ZeroDivisionError" in message for message in said)) == (2, 1)


def test_a_resume_restores_the_state_and_repeats_no_finding_or_alert():
    alerts = []
    options = {"extra_checks": {"early": partial(late, after=0), "third": ThirdSample}, "on_finding": alerts.append}
    saver = ModelCheckpoint(".", "two", every_n_train_steps=2)
    trainer(monitor(**options), saver, max_steps=2, enable_checkpointing=True).fit(Task(), loader())
    torch.load("two.ckpt", weights_only=True)
    resumed = monitor(**options)
    trainer(resumed, max_steps=4).fit(Task(), loader(), ckpt_path="two.ckpt")
    assert names_and_steps(alerts) == [("early", 0), ("third", 2)]
    assert resumed.findings == alerts


def test_a_state_comes_back_in_its_own_types():
    @dataclass
    class Inner:
        pair: tuple[int, float]

    class Keeps(Check):
        @dataclass
        class State:
            recent: deque[float] = field(default_factory=lambda: deque(maxlen=2))
            by_step: dict[int, Inner] = field(default_factory=dict)
            lists: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
            counts: Counter[str] = field(default_factory=Counter)
            seen: set[str] = field(default_factory=set)
            array: np.ndarray | None = None

        def examine(self, step):
            state = self.state
            state.recent.append(np.float32(step.step))
            state.by_step[step.step] = Inner((step.step, math.inf))
            state.lists[f"odd {step.step % 2}"].append(step.step)
            state.counts[str(step.step)] += 1
            state.seen.add("one")
            state.array = np.ones(1) if state.array is None else 2 * state.array

    check = Keeps()
    memory = None
    for number in range(3):
        run = built.runner(memory, extra_checks=check)
        run.examine(built.step(number))
        memory = json.loads(json.dumps(run.memory()))
    by_step = {number: Inner((number, math.inf)) for number in range(3)}
    lists = {"odd 0": [0, 2], "odd 1": [1]}
    assert check.state == Keeps.State(deque([1, 2]), by_step, lists, Counter("012"), {"one"}, np.array([4.0]))


class RealTokens(Collector):
    def on_batch(self, batch):
        return batch["attention_mask"].bool()


class LeastTarget(Collector):
    reduce = "min"

    def on_batch(self, batch):
        return batch["target"]


class Features(Collector):
    module = "net.layers.0"
    reduce = "sum"
    size = 9

    def on_output(self, output):
        return output


class NanOnTheLastRank(Collector):
    reduce = "max"

    def after_step(self, model):
        return math.nan if model.global_rank == model.trainer.world_size - 1 else 1


class Reads(Check):
    collectors = (RealTokens, LeastTarget, Features, NanOnTheLastRank)

    def examine(self, step):
        self.results = [step.read(collector) for collector in self.collectors]


def collect(devices):
    check = Reads()
    options = {"strategy": "ddp" if devices > 1 else "auto", "devices": devices, "accumulate_grad_batches": 2}
    task = Task(checkpointing={"use_reentrant": False})
    trainer(monitor(extra_checks=check), max_steps=1, **options).fit(task, loader(4 // devices))
    return np.hstack(check.results)


def expected_collection():
    batch = next(iter(loader()))
    net = Task().net
    features = net.layers[0](net.embed(batch["input_ids"])).detach().sum((0, 1))
    numbers = [batch["attention_mask"].double().mean(), batch["target"].min(), *features, math.nan]
    return pytest.approx([float(number) for number in numbers], rel=1e-5, nan_ok=True)


def test_collectors_cover_all_micro_batches_and_no_recomputation():
    assert collect(1).tolist() == expected_collection()


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_collectors_are_merged_over_ranks():
    assert [each.tolist() for each in run_on_ranks(collect, 2, 2)] == [expected_collection()] * 2


def test_a_collector_of_a_module_that_isnt_there_is_one_warning_with_the_fix():
    class Short(Features):
        module = "layers.0"

    watcher = monitor(extra_checks=[subclass(collectors=(Short,)), late])
    _, said = with_warnings(lambda: fit(watcher, 3))
    assert ["did you mean 'net.layers.0'?" in message for message in said] == [True, False]
    assert names_and_steps(watcher.findings) == [("late", 2)]


@pytest.mark.parametrize("make", [lambda: RealTokens(), lambda: RealTokens(3), lambda: RealTokens(size=3)])
def test_making_a_collector_by_hand_is_an_error_with_the_fix(make):
    with pytest.raises(TypeError, match=r"name the class in a check, as in `collectors = \(RealTokens,\)`"):
        make()


def test_a_collector_with_a_step_of_its_own_is_told_to_rename_it():
    with pytest.raises(TypeError, match=r"Counts can't have a `step` of its own.*choose another name"):
        type("Counts", (Collector,), {"step": 0})

    class Sets(Collector):
        def on_batch(self, batch):
            self.step = 0

    watcher = monitor(extra_checks=[subclass(collectors=(Sets,)), late])
    _, said = with_warnings(lambda: fit(watcher, 3))
    assert "Sets can't have a `step` of its own" in said[0]
    assert f"(at test_own_checks.py:{Sets.on_batch.__code__.co_firstlineno + 1})" in said[0]
    assert names_and_steps(watcher.findings) == [("late", 2)]


def stop_on_ranks(failing_rank):
    def unsteady(step):
        assert dist.get_rank() != failing_rank
        return late(step)

    alerts = []
    watcher = monitor(extra_checks=[unsteady], on_finding=alerts.append, stop_on="all")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fit(watcher, 9, strategy="ddp", devices=2).global_step, len(watcher.findings), len(alerts)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("failing_rank", "expected"),
    [(None, [(3, 1, 1), (3, 1, 0)]), (1, [(3, 1, 1), (3, 0, 0)]), (0, [(3, 0, 0), (3, 1, 1)])],
)
def test_ranks_stop_together_even_if_the_check_fails_on_one(failing_rank, expected):
    assert run_on_ranks(stop_on_ranks, 2, failing_rank) == expected


@pytest.mark.slow
def test_spawned_ranks_get_the_checks_and_hand_the_findings_back():
    pytest.importorskip("cloudpickle")
    watcher = monitor(extra_checks=[ThirdSample(), lambda step: late(step, 1)], on_finding=note_in_file)
    fit(watcher, 3, strategy="ddp_spawn", devices=2)
    assert names_and_steps(watcher.findings) == [("check_2", 1), ("third_sample", 2)]
    assert Path("alerts.txt").read_text() == "check_2 1\nthird_sample 2\n"


def through_a_safe_load(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    with torch.serialization.safe_globals([LayerStatsMonitor, Finding]):
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("send", "kept"),
    [
        (copy.deepcopy, ["late", "third_sample", "later", "check_4"]),
        (lambda value: pickle.loads(pickle.dumps(value)), ["late", "third_sample", "later"]),
        (lambda value: through_a_safe_load(through_a_safe_load(value)), ["late", "third_sample"]),
    ],
    ids=["deepcopy", "pickle", "safe load"],
)
def test_a_copy_keeps_the_checks_that_it_can_and_warns_of_the_others(send, kept):
    checks = [late, ThirdSample, Later(), lambda step: late(step)]
    twin = send(monitor(extra_checks=checks, on_finding=note_in_file, stop_on=["later", "check_4"]))
    _, said = with_warnings(lambda: fit(twin, 3))
    assert Path("alerts.txt").read_text().split()[::2] == kept
    assert sum("was unpickled without" in message for message in said) == len(checks) - len(kept)
    assert send(twin.findings) == send(twin).findings == twin.findings


def test_loading_a_monitor_imports_and_calls_nothing_that_the_file_names():
    paths = {"a": "no_such_module:check", "b": {"path": "pathlib:Path"}}
    twin = LayerStatsMonitor.__new__(LayerStatsMonitor)
    twin.__setstate__({"prefix": "", "arguments": {"extra_checks": paths, "history": False, "verbose": False}})
    _, said = with_warnings(lambda: fit(twin, 1))
    assert ["was unpickled without" in message for message in said] == [True, True]


def test_a_config_of_lightning_cli_names_checks_by_their_paths():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser()
    parser.add_class_arguments(LayerStatsMonitor, "monitor")
    checks = [f"{__name__}.late", {"class_path": f"{__name__}.ThirdSample"}]
    options = {"extra_checks": checks, "on_finding": f"{__name__}.note_in_file", "stop_on": "all", "history": False}
    config = parser.parse_string(parser.dump(parser.parse_object({"monitor": options})))
    assert fit(parser.instantiate(config).monitor).global_step == 3
    assert Path("alerts.txt").read_text() == "late 2\nthird_sample 2\n"


def odd(step):
    return Detection(f"Step {step.step} is <odd>.", advice="Never mind.", is_note=True) if step.step % 2 else None


def test_a_note_is_shown_and_stored_and_neither_warns_nor_stops(capsys):
    watcher = monitor(extra_checks=[odd], stop_on="all", history=True, dirpath="run", verbose=True)
    run, said = with_warnings(lambda: fit(watcher))
    notes = {"odd": "Step 3 is <odd>. Never mind."}
    assert (run.global_step, said, watcher.findings) == (5, [], [])
    assert watcher.notes == load_scalars("run").attrs["notes"] == pickle.loads(pickle.dumps(watcher)).notes == notes
    assert "Note (odd): Step 3 is <odd>. Never mind." in capsys.readouterr().out
    assert "Never mind." in make_report("run").html


def test_a_finding_takes_the_place_of_its_checks_note():
    def worsening(step):
        return Detection("It is bad.", is_note=step.step < 2)

    watcher = monitor(extra_checks=[worsening])
    fit(watcher)
    assert ([finding.step for finding in watcher.findings], watcher.notes) == ([2], {})


def test_the_first_ten_steps_after_a_resume_are_sampled_and_not_stored():
    seen = []

    def spy(step):
        seen.append((step.step, step.resumed_at))

    options = {"log_every_n_steps": 15}
    fit(monitor(history=True, dirpath="run"), 15, **options).save_checkpoint("saved.ckpt")
    watcher = monitor(extra_checks=[spy], history=True, dirpath="run")
    trainer(watcher, max_steps=30, **options).fit(Task(), loader(), ckpt_path="saved.ckpt")
    assert seen == [(step, 15) for step in (*range(15, 25), 29)]
    assert sorted(set(load_history("run")["step"])) == [*range(10), 14, 29]
