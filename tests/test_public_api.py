"""What programs are written against. A line here may be added to, and never changed."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lit_layerstats
from lit_layerstats import experiment
from lit_layerstats.engine.settings import Settings

OVERRIDES = "layers=None, components=None, exclude=()"
SIGNATURES = {
    "LayerStatsMonitor": "*, sources=('weight', 'grad', 'update', 'act'), every_n_train_steps=None, detail='layer', "
    f"stats=None, {OVERRIDES}, prefix='', histograms=False, mask_key=None, update_memory_mb=256, "
    "eager_sampling=False, record_every_step=False, checks=True, stop_on=(), history=True, dirpath=None, verbose=True, "
    "modules=None, attention_queries=256, extra_checks=None, on_finding=None, "
    "skip_on=(), replay=True, save_batches=None, upload_report=False",
    "BatchMonitor": "*, every_n_train_steps=None, check_first_n_batches=2, strict=False, prefix='batch/', "
    "**conventions",
    "Metric": "name=None, *, cumulative=True, **kwargs",
    "TensorStats": "name=None, **kwargs",
    "HiddenLayerStats": f"name=None, *, sources=('weight',), detail='layer', {OVERRIDES}, **kwargs",
    "BatchStats": "name=None, **conventions",
    "Finding": "name, step, scope, source, value, reference, message, advice, tensor=None, epoch=None, "
    "batch_idx=None, rank=None, op=None, line=None, rows=None, repeats=None, incident=None, chart=None, "
    "code=None, path=None",
    "Detection": "message, advice='', scope=None, tensor=None, key=None, limit=None, *, source=None, value=None, "
    "reference=None, step=None, position=None, rank=None, is_certain=False, causes=None, began=None, reach=None, "
    "is_note=False, is_suspicion=False, chart=None",
    "compute_tensor_stats": "tensor, mask=None",
    "compute_global_hidden_layer_metrics": f"model, *, {OVERRIDES}",
    "compute_layer_metrics": f"model, *, sources=('weight',), detail='layer', {OVERRIDES}",
    "get_all_metrics": "",
    "watch": "model, optimizer=None, *, scaler=None, log=None, auto_step=False, **options",
    "load_history": "path, *, sources=None, detail='tensor', steps=None, stats=None, attempt=None",
    "load_incident": "folder",
    "load_scalars": "path, *, attempt=None",
    "compare_runs": "a, b, *, rtol=0.001, overlap=False",
    "make_report": "*runs, steps=None",
    "analyze_batch": "batch, *, pad_token_id=None, eos_token_id=None, ignore_index=None, vocab_size=None, "
    "tokenizer=None, objective=None, position_start=0, context_labels=False, keys=None",
    "check_isolation": "model, batch, *, atol=None, **conventions",
    "check_wiring": "model, inputs, *, causal=False, autocast=None",
    "trace_nonfinite": "function, /, *args, **kwargs",
    "get_ckpt_path": "config, ckpt_steps=None, *, create=True",
    "get_output_path": "config, ckpt_steps=None, *, create=True",
    "sample_k_shot": "labels, k, seed",
    "manual_average_gradients": "model, accelerator=None, *, group=None",
}


def test_the_public_names():
    assert {*lit_layerstats.__all__, *experiment.__all__} == {
        *SIGNATURES,
        "AttrDict",
        "BatchReport",
        "Chart",
        "Check",
        "Collector",
        "Comparison",
        "Incident",
        "Report",
        "LayerStatsWarning",
        "Watcher",
    }
    fields = {field.name for field in dataclasses.fields(lit_layerstats.BatchReport)}
    assert fields >= {"batch_size", "max_length", "padding_frac", "tensors", "rows", "problems", "not_run"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    parameters = inspect.signature(getattr(lit_layerstats, name, None) or getattr(experiment, name)).parameters
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters.values()])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_a_callbacks_checkpoint_state_of_format_1_loads():
    stored = torch.load(Path(__file__).parent / "release/d6235d3/twelve.ckpt", weights_only=True)["callbacks"]
    layers = next(state for state in stored.values() if "memory" in state)
    assert layers["memory"]["gradient_spike"]["own"]["peaks"]
    batches = {"format": 1, "totals": [10, 8], "is_whole": True}
    monitor = lit_layerstats.LayerStatsMonitor()
    monitor.load_state_dict(layers)
    assert monitor.state_dict() == layers | {"format": 2}
    batch_monitor = lit_layerstats.BatchMonitor()
    batch_monitor.load_state_dict(batches)
    assert batch_monitor.state_dict() == batches


@pytest.mark.slow
def test_importing_loads_nothing_heavy_beyond_what_lightning_does():
    code = "import sys, lightning; old = set(sys.modules); from lit_layerstats import *; print(*set(sys.modules) - old)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"hydra", "pandas", "pyarrow", "numba", "triton", "transformers"}


def test_reading_and_comparing_histories_loads_no_torch():
    history = Path(__file__).with_name("release") / "975d772" / "history"
    code = (
        "import sys; from lit_layerstats import compare_runs, load_history, load_scalars; run = sys.argv[1]; "
        "load_history(run); load_scalars(run); compare_runs(run, run); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, history], text=True).split() == ["False"]


def test_every_loop_takes_the_monitors_arguments_with_its_defaults():
    parameters = inspect.signature(lit_layerstats.LayerStatsMonitor).parameters
    assert {f.name: f.default for f in dataclasses.fields(Settings)} == {n: p.default for n, p in parameters.items()}
