"""Charts of all layers, alerts, the uploaded report and Comet's allowance, in every loop."""

import json
import random
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import fsspec
import lightning as L
import pytest
import transformers
import wandb
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

from lit_layerstats import BatchMonitor, LayerStatsMonitor, LayerStatsWarning
from lit_layerstats.integrations.transformers import LayerStatsCallback
from lit_layerstats.sinks import charts, comet
from tests.history.test_credentials import URLS, Vault
from tests.integrations.runs import Scored, hf_trainer
from tests.manual import ROOT, blocks
from tests.models import Recorder, Task, loader, trainer, with_warnings
from tests.sinks.test_console import ALWAYS, stack, train
from tests.sinks.test_loggers import wandb_history, wandb_records

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. \\[")
OPTIONS = {"every_n_train_steps": 1, "checks": False, "verbose": False, "history": True}


def fit(loop, service, **options):
    """Two steps of three layers, logged as that loop's users do it."""
    options = OPTIONS | options
    if loop == "transformers":
        hf_trainer(Scored(), loader(), LayerStatsCallback(**options), max_steps=2, report_to=[service]).train()
    elif loop == "accelerate":
        accelerator = accelerate.Accelerator(cpu=True, log_with=service, project_dir=".")
        accelerator.init_trackers("project")
        train(steps=2, log=accelerator.log, **options)
        accelerator.end_training()
    elif loop == "plain":
        train(steps=2, log=SummaryWriter("board") if service == "tensorboard" else wandb.init(), **options)
    else:
        logger = {"tensorboard": lambda: TensorBoardLogger(".", prefix="run"), "wandb": WandbLogger}.get(service)
        logger = logger() if logger else MLFlowLogger(tracking_uri=f"file:{Path.cwd()}/mlruns")
        if loop == "fabric":
            train(steps=2, log=L.Fabric(accelerator="cpu", loggers=logger).log_dict, **options)
            logger.finalize("success")
        else:
            trainer(LayerStatsMonitor(**options), logger=logger, max_steps=2).fit(Task(), loader())


def layouts():
    """The charts that TensorBoard has, by the last layout of each folder, with the tags that each one draws."""
    found = {}
    for folder in {file.parent for file in Path().rglob("*tfevents*")}:
        events = EventAccumulator(str(folder)).Reload()
        if "custom_scalars__config__" in events.Tags()["tensors"]:
            layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
            for chart in (chart for category in layout.category for chart in category.chart):
                pattern = "|".join(chart.multiline.tag)
                found[chart.title] = [tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)]
    return found


@pytest.mark.parametrize("loop", ["lightning", "transformers", "plain", "fabric", "accelerate"])
def test_tensorboard_has_charts_with_every_layer(loop):
    fit(loop, "tensorboard", detail="tensor", prefix="a.b/", history=False)
    start = "run-a.b/" if loop in ("lightning", "fabric") else "a.b/"
    keys = {"act rms": "act/rms", "grad rms": "grad/rms", "update ratio": "update/ratio", "weight rms": "rms"}
    assert layouts() == {title: [f"{start}layer_{n}/{key}" for n in range(3)] for title, key in keys.items()}


@pytest.mark.parametrize("loop", ["transformers", "fabric", "accelerate"])
def test_tensorboard_gets_histograms_through_a_loops_own_logging_at_the_steps_of_the_values(loop):
    fit(loop, "tensorboard", histograms=True, history=False)
    (folder,) = {file.parent for file in Path().rglob("*tfevents*")}
    events = EventAccumulator(str(folder), {"histograms": 0}).Reload()
    steps = [event.step for event in events.Scalars(("run-" if loop == "fabric" else "") + "layer_0/grad/rms")]
    assert [event.step for event in events.Histograms("layer_0/grad/histogram")] == steps
    assert len(steps) == 2


def test_a_fast_dev_run_whose_logger_has_every_method_gets_no_charts_and_no_warning():
    monitor = LayerStatsMonitor(**OPTIONS, upload_report=True)
    trainer(monitor, fast_dev_run=True).fit(Task(), loader())
    assert (bool(monitor.latest), list(Path().iterdir())) == (True, [])


def test_a_layout_of_the_users_stays_beside_ours():
    with SummaryWriter("board") as writer:
        writer.add_custom_scalars({"mine": {"losses": ["Multiline", ["loss"]]}})
        train(log=writer, sources=["grad"], stats=["absmax"])
    assert layouts().keys() == {"losses", "grad absmax"}


@pytest.fixture
def offline_wandb(monkeypatch):
    wandb.teardown()
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    yield
    wandb.teardown()


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["lightning", "transformers", "plain", "accelerate"])
def test_wandb_gets_an_alert_the_charts_and_the_report(loop, offline_wandb):
    fit(loop, "wandb", extra_checks=ALWAYS, upload_report=True)
    wandb.finish()
    records = wandb_records(".")
    (alert,) = (record.alert for record in records if record.HasField("alert"))
    assert (alert.title.split()[0], alert.text) == ("always", "[always] Look here.")
    (report,) = (record.artifact for record in records if record.artifact.type == "report")
    (file,) = report.manifest.contents
    assert "Look here." in Path(file.local_path).read_text()
    tables = [json.loads(file.read_text())["data"] for file in Path("wandb").glob("offline*/**/grad_rms*.table.json")]
    axis = "train/global_step" if loop == "transformers" else "trainer/global_step"
    rows = [row for row in wandb_history(".") if "layer_0/grad/rms" in row]
    expected = [
        [row.get(axis, row["_step"]), f"layer_{n}", row[f"layer_{n}/grad/rms"]] for n in range(3) for row in rows
    ]
    assert max(tables, key=len) == expected


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["transformers", "fabric", "accelerate"])
def test_wandb_gets_histograms_through_a_loops_own_logging_in_the_rows_of_the_values(loop, offline_wandb):
    fit(loop, "wandb", histograms=True, history=False)
    wandb.finish()
    keys = ("layer_0/grad/rms", "layer_0/grad/histogram.values")
    rows = [[key in row for key in keys] for row in wandb_history(".")]
    assert list(filter(any, rows)) == [[True, True]] * 2


def fake_run():
    return mock.Mock(spec=["define_metric", "log", "alert", "log_artifact", "summary"], id="1", step=0, summary={})


def test_an_alert_waits_for_no_logged_step_and_nothing_is_uploaded_unasked():
    run = fake_run()
    counts = []
    checks = ALWAYS | {"counting": lambda step: counts.append(run.alert.call_count)}
    train(steps=3, log=run, extra_checks=checks, every_n_train_steps=50, history=True)
    assert (counts, run.log_artifact.called) == ([0, 1, 1], False)


def test_a_wandb_run_that_only_the_script_knows_gets_the_alert_and_the_report_but_no_values(monkeypatch):
    run = fake_run()
    monkeypatch.setattr(wandb, "run", run)
    train(extra_checks=ALWAYS, history=True, upload_report=True)
    assert (run.alert.call_count, run.log_artifact.call_count, run.log.call_count) == (1, 1, 0)


def test_wandbs_charts_stay_small_and_rare_in_a_long_run(monkeypatch):
    run = fake_run()
    monkeypatch.setattr(charts, "_MOST_POINTS", 30)
    monkeypatch.setattr(charts, "monotonic", lambda: 30.0 * run.log.call_count)
    before = random.getstate()
    train(steps=100, log=run, sources=["weight"])
    sent = [call.args[0].get("all_layers/weight_rms") for call in run.log.call_args_list]
    tables = [chart.table.data for chart in sent if chart]
    assert 3 < len(tables) < 25
    assert [step for step, layer, _ in tables[-1] if layer == "layer_2"] == [0, 16, 32, 48, 64, 80, 96, 99]
    assert random.getstate() == before


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["lightning", "transformers", "accelerate"])
def test_mlflow_gets_the_report_though_its_run_may_have_ended(loop, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri(f"file:{Path.cwd()}/mlruns")
    try:
        fit(loop, "mlflow", extra_checks=ALWAYS, upload_report=True)
    finally:
        mlflow.end_run()
        mlflow.set_tracking_uri(None)
    (report,) = Path().rglob("artifacts/layerstats-report.html")
    assert "Look here." in report.read_text()
    assert {path.name for path in report.parent.iterdir()} == {report.name, "findings"}


def test_mlflow_gets_a_file_only_once_its_thread_has_written_the_values(monkeypatch):
    mlflow = mock.Mock()
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    train(history=True, upload_report=True)
    names = [name for name, _, _ in mlflow.mock_calls]
    assert names[-2:] == ["flush_async_logging", "MlflowClient().log_artifact"]


@pytest.mark.parametrize("url", URLS[:2])
def test_the_report_of_a_history_that_needs_a_login_is_uploaded(url, monkeypatch):
    fsspec.register_implementation("vault", Vault, clobber=True)
    monkeypatch.setattr(Vault, "store", {})
    monkeypatch.setattr(Vault, "pseudo_dirs", [""])
    run = fake_run()
    train(log=run, history=True, dirpath=url.format("run"), upload_report=True, detail="global")
    assert run.log_artifact.call_count == 1


def test_a_run_that_raises_has_its_report_uploaded():
    run = fake_run()
    model = stack()
    model.register_forward_hook(lambda *_: 1 / 0 if run.log.called else None)
    with pytest.raises(ZeroDivisionError):
        train(model, steps=2, log=run, history=True, upload_report=True, detail="global")
    assert run.log_artifact.call_count == 1


@pytest.mark.parametrize(("runs", "words"), [(2, "uploading the report failed.*quota"), (0, "no W&B or MLflow run")])
def test_an_upload_that_cant_be_made_is_one_warning(runs, words):
    loggers = [fake_run() for _ in range(runs)]
    for run in loggers:
        run.log_artifact.side_effect = OSError("quota")
    _, (message,) = with_warnings(lambda: train(log=loggers, history=True, upload_report=True, detail="global"))
    assert re.search(words, message)


def test_an_upload_without_a_history_is_refused():
    with pytest.raises(ValueError, match=r"upload_report=True .* history=False"):
        LayerStatsMonitor(upload_report=True, history=False)


class CometLogger(Recorder):
    """Lightning's needs comet_ml, and is known by its name."""


def test_comet_gets_at_most_half_its_allowance_in_any_minute_and_other_loggers_get_all(monkeypatch):
    logger = CometLogger()
    other = Recorder()
    monkeypatch.setattr(comet, "monotonic", lambda: 2.0 * len(other.steps))
    options = {"log": [logger, other], "stats": "all", "steps": 45}
    watcher, (message,) = with_warnings(lambda: train(stack([1.0] * 8), **options))
    counts = [len(logger.steps.get(step, ())) for step in range(45)]
    assert sum(len(other.steps[step]) for step in range(30)) > 12_000
    assert max(sum(counts[start : start + 30]) for start in range(45)) <= 6000
    assert set(counts) == set(counts[35:]) == {0, len(watcher.latest)}
    assert "only some of the logged steps" in message


def test_a_step_that_is_too_large_for_comet_keeps_its_coarsest_keys(monkeypatch):
    monkeypatch.setattr(comet, "FOR_LAYERS", 20)
    logger = CometLogger()
    with pytest.warns(LayerStatsWarning, match="10 coarsest"):
        train(stack([1.0] * 12), log=logger, detail="tensor", sources=["grad"], stats=["rms"])
    assert "model/grad/rms" in logger.steps[0]
    assert [key.count("/") for key in logger.steps[0]] == [2] * 10


def test_batch_monitor_keeps_to_its_part_of_comets_allowance(monkeypatch):
    monkeypatch.setattr(comet, "FOR_BATCHES", 4)
    monkeypatch.setattr(comet, "monotonic", lambda: 0.0)
    logger = CometLogger()
    with pytest.warns(LayerStatsWarning, match="Comet"):
        trainer(BatchMonitor(check_first_n_batches=0), logger=logger).fit(Task(), loader())
    assert sum(key.startswith("batch/") for values in logger.steps.values() for key in values) == 2


def bare_callback(name, **attributes):
    """One of transformers' own, with a mock in place of its library."""
    kind = getattr(transformers.integrations, name)
    idle = dict.fromkeys(["__init__", "on_train_begin", "on_train_end"], lambda *args, **kwargs: None)
    return type(name, (kind,), idle | {"_initialized": True} | attributes)()


def test_our_keys_stand_outside_train_in_the_other_services_of_report_to(monkeypatch):
    monkeypatch.setattr(comet, "monotonic", lambda: 0.0)
    monkeypatch.setattr(comet, "FOR_LAYERS", 20)
    service = mock.Mock()
    callbacks = [
        bare_callback("CometCallback", _experiment=SimpleNamespace(__internal_api__log_metrics__=service.comet)),
        bare_callback("SwanLabCallback", _swanlab=service.swanlab),
        bare_callback("ClearMLCallback", _clearml=True, _clearml_task=service.clearml),
        LayerStatsCallback(sources=["grad"], stats=["rms"], detail="global", history=False, checks=False),
    ]
    with pytest.warns(LayerStatsWarning, match="Comet"):
        hf_trainer(Scored(), loader(), *callbacks, max_steps=3, logging_steps=1).train()
    for log in (service.comet, service.swanlab.log):
        first = log.call_args_list[0]
        assert ({"model/grad/rms", "train/loss"} <= first.args[0].keys(), first.kwargs["step"]) == (True, 1)
    with_loss = [call.args[0] for call in service.comet.call_args_list if "train/loss" in call.args[0]]
    assert (len(with_loss), "model/grad/rms" in with_loss[-1]) == (3, False)
    reported = [call.kwargs for call in service.clearml.get_logger().report_scalar.call_args_list]
    assert {each["series"] for each in reported if each["title"] == "train"} <= {"loss", "grad_norm", "learning_rate"}
    assert [each["iteration"] for each in reported if each["title"] == "model/grad"] == [1, 2, 3]


@pytest.mark.parametrize("status", [200, 500])
def test_the_manuals_webhook_posts_a_finding_and_a_refusal_is_one_warning(status, monkeypatch):
    posts = []

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

    (code,) = (code for _, code in blocks(ROOT / "docs/own-checks.md") if "urlopen" in code)
    names = {}
    monkeypatch.delenv("CHAT_WEBHOOK_URL", raising=False)
    exec(code, names)
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        monkeypatch.setenv("CHAT_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/hook")
        threading.Thread(target=server.handle_request, daemon=True).start()
        _, messages = with_warnings(lambda: train(steps=2, extra_checks=ALWAYS, on_finding=names["post_to_chat"]))
    assert posts == [{"text": "Step 0: [always] Look here."}]
    assert sum("HTTP Error 500" in message for message in messages) == (status == 500)
