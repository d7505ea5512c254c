import inspect
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import Callback

from lit_layerstats import LayerStatsMonitor, LayerStatsWarning, load_history
from tests.experiment.cells import DIGITS, NOVEL, results

CELL = "digits/novel/run-default/1-shot/shuffle_seed-0"


def files():
    kept = (path for path in Path().rglob("*") if path.is_file() and ".sweeps" not in path.parts)
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in kept}


def test_the_default_run_learns_and_keeps_everything_in_the_layout(train):
    train("training.base.max_steps=20 training.base.warmup_steps=0 model.depth=2 training.base.batch_size=4")
    assert results("text/base")["loss"] < 4.5  # Guessing among 258 tokens gives 5.55.
    assert {path.name for path in Path().iterdir()} == {"checkpoints", "outputs"}
    cell = Path("checkpoints/text/base")
    assert (cell / "checkpoint-20/model.ckpt").exists()
    assert "model.depth=2" in (cell / ".hydra/overrides.yaml").read_text()
    assert "batch/total_tokens" in (cell / "logs/version_0/metrics.csv").read_text()
    assert load_history(cell)["step"].max() == 19


def test_the_novel_phase_says_how_to_make_its_base(train):
    assert "`lit-layerstats-train dataset=digits training.base.max_steps=6 model.width=8 phase=base`" in train(
        NOVEL, fails=True
    )
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_seeds_pick_the_shots_and_the_training(train):
    train(DIGITS)
    train("-m", NOVEL, "k_shot=1 shuffle_seed=0,1 run=null,0 init=base,scratch")
    first = results(CELL)
    assert (first["k_shot"], first["shuffle_seed"], first["run"], len(first["shots"])) == (1, 0, None, 5)
    other_run, scratch = results(CELL.replace("default", "0")), results(CELL.replace("digits", "digits-scratch"))
    assert first["shots"] == other_run["shots"] == scratch["shots"] != results(CELL[:-1] + "1")["shots"]
    assert first["loss"] != other_run["loss"]

    before, after = (
        torch.load(f"checkpoints/{name}/model.ckpt", weights_only=True)["state_dict"]
        for name in ("digits/base/checkpoint-6", f"{CELL}/checkpoint-4")
    )
    names = [name for name in before if name.startswith("layers.1.") and name.endswith("weight")]
    start, end = (torch.cat([state[name].flatten() for name in names]).double() for state in (before, after))
    assert first["drift"]["layer_1"] == pytest.approx(float((end - start).norm() / start.norm()), rel=1e-5)

    for root in ("checkpoints", "outputs"):
        shutil.rmtree(f"{root}/{CELL}")
    train(NOVEL, "dataset.novel_settings.k_shot=1")
    assert results(CELL) == first


@pytest.mark.slow
def test_a_finished_cell_is_skipped_and_another_config_refused_with_nothing_touched(train):
    train(DIGITS)
    before = files()
    assert "skipped" in train(DIGITS, "logger=none callbacks=none training.novel.lr=1 k_shot=3")
    assert "training.base.lr was 0.003, is now 0.1" in train(DIGITS, "training.base.lr=0.1", fails=True)
    assert "training.base.lr" in train(DIGITS, "training.base.lr=0.1 ckpt_dir=elsewhere", fails=True)
    assert "dataset.held_out=[5, 6, 7, 8, 9]" in train(NOVEL, "dataset.held_out=[1,2]", fails=True)
    assert "held_out" in train(NOVEL, "dataset.held_out=[1,2] init=checkpoints/digits/base", fails=True)
    assert "doesn't fit" in train(NOVEL, "model.depth=3", fails=True)
    assert files() == before


def test_two_jobs_cannot_write_one_cell(train):
    Path("checkpoints/digits/base").mkdir(parents=True)
    with FileLock("checkpoints/digits/base/.lock"):
        assert "another job" in train(DIGITS, fails=True)


class Crash(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise MemoryError("out of memory")


@pytest.mark.filterwarnings("ignore:.*abandons steps")
@pytest.mark.parametrize("interval", [2, 100])
@pytest.mark.slow
def test_a_cell_that_crashed_ends_as_if_it_had_not(train, interval):
    with pytest.raises(MemoryError):
        train(DIGITS, f"checkpoint_every_n_steps={interval} +callbacks.crash._target_={__name__}.Crash")
    assert "out of memory" in Path("outputs/digits/base/failure.json").read_text()
    assert ("resumes from step 2" in train(DIGITS)) == (interval == 2)
    train(DIGITS, "task_name=whole")
    assert results("digits/base")["loss"] == results("whole/base")["loss"]
    assert sorted(set(load_history("checkpoints/digits")["step"])) == list(range(6))
    assert not Path("outputs/digits/base/failure.json").exists()


@pytest.mark.slow
def test_a_cut_off_checkpoint_is_passed_over_for_the_one_before(train):
    train(DIGITS, "checkpoint_every_n_steps=2")
    whole = results("digits/base")
    for step in (4, 6):
        os.truncate(f"checkpoints/digits/base/checkpoint-{step}/model.ckpt", 2000)
    assert "has no finished run" in train(NOVEL, fails=True)
    assert "checkpoint-6" in train(NOVEL, "init=checkpoints/digits/base", fails=True)
    with pytest.warns(LayerStatsWarning, match="abandons"):
        printed = train(DIGITS)
    assert (printed.count("is cut off"), printed.count("resumes from step 2")) == (2, 1)
    assert results("digits/base") == whole


@pytest.mark.slow
def test_a_path_is_the_same_however_it_is_written_and_from_wherever(train, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("a.txt").write_text("\n".join(f"line {n}" for n in range(30)))
    run = "training.base.max_steps=2 model.width=8 callbacks=none ckpt_dir=~/ck inference.output_dir=~/out"
    train("-m", run, "dataset.path=a.txt")
    assert sorted(map(str, Path().iterdir())) == ["a.txt", "home"]
    assert Path("home/ck/text/base/checkpoint-2/model.ckpt").exists()
    assert "skipped" in train(run, "dataset.path=./a.txt")
    monkeypatch.chdir("home")
    assert "skipped" in train(run, "dataset.path=../a.txt")
    Path("a.txt").write_text("another\nfile")
    assert "contents" in train(run, "dataset.path=a.txt", fails=True)


@pytest.mark.slow
def test_a_checkpoint_that_is_called_pretrained_is_still_a_path(train):
    train(DIGITS)
    shutil.copytree("checkpoints/digits/base", "pretrained")
    assert "taken as the checkpoint" in train(NOVEL, "k_shot=1 init=pretrained")
    assert len(results(CELL)["shots"]) == 5


@pytest.mark.slow
def test_infer_evaluates_any_checkpoint_and_trains_nothing(train):
    assert "mode=train" in train(DIGITS, "mode=infer", fails=True)
    train(DIGITS, "checkpoint_every_n_steps=3")
    trained = results("digits/base")
    assert "[3, 6]" in train(DIGITS, "mode=infer inference.ckpt_steps=4", fails=True)
    train(DIGITS, "mode=infer inference.ckpt_steps=3")
    train(DIGITS, "mode=infer")
    assert results("digits/base") == trained
    assert results("digits/base/checkpoint-3")["loss"] != trained["loss"]


@pytest.mark.parametrize(
    ("typo", "words"),
    [
        ("k_shots=5", "no key k_shots"),
        ("phase=novle", "base or novel"),
        ("dataset=digit", "digits"),
        ("-m dataset=digits phase=novel init=scratch k_shot=1,two", "k_shot must be a whole number"),
        ("training.base.lr=fast", "must be a number"),
        ("model.width=wide", "model.width"),
        ("+model.dept=2", "did you mean depth"),
        ("trainer.precision=17", "17"),
        ("callbacks.layer_stats.detail=layers", "detail must be"),
        ("dataset=image_folder", "dataset.path has no value"),
        ("dataset.path=nowhere.txt", "nowhere.txt"),
        ("dataset=digits model=language_model", "suits the dataset"),
        ("model._target_=no.such.Model", "can't be imported"),
        ("task_name=../up", "leave its folder"),
        ("dataset=digits phase=novel init=scratch k_shot=500", "lower k_shot"),
        ("-m training.base.lr=0.1,0.2", "different training.base.lr"),
        ("+training.base.learning_rate=0.1", "weight_decay"),
        ("init=missing.ckpt", "missing.ckpt"),
        ("init=pretrained", "needs a pretrained model"),
        (f"task_name={'x' * 300}", "too long"),
        (f"ckpt_dir={__file__}/below", "is no folder"),
        ("~inference", "no inference.output_dir"),
        ("score=accuracy", "no score 'accuracy'"),
        ("-m hydra/launcher=joblib trainer.devices=2", "trainer.devices=1"),
    ],
)
@pytest.mark.slow
def test_a_typo_is_one_line_before_any_training(train, typo, words):
    assert words in train(typo, fails=True)
    assert not list(Path().iterdir())


def test_the_text_novel_phase_takes_k_documents_of_a_second_file(train):
    Path("mes protéines (1).fa").write_text("".join(f">{i}\nMKV{'LA' * i}\n" for i in range(12)))
    small = "training.base.max_steps=2 training.novel.max_steps=2 model.width=8 dataset.row_length=16"
    train(small, "logger=tensorboard")
    train(small, "phase=novel k_shot=3 'dataset.novel_path=mes protéines (1).fa' logger=wandb logger.offline=true")
    shots = results("text/novel/run-default/3-shot/shuffle_seed-0")["shots"]
    assert [shot % 2 for shot in shots] == [0] * 3


def test_a_byte_order_mark_that_hides_a_package_line_is_named(train):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/wide.yaml").write_text("# @package _global_\nmodel: {width: 8}\n", encoding="utf-8-sig")
    assert "byte order mark" in train("--config-dir mine model=wide", fails=True)


def test_a_users_own_hydra_app_can_pull_in_the_callback(tmp_path):
    text = "defaults: [{callbacks: layer_stats}, _self_]\r\n\r\nhydra: {searchpath: ['pkg://lit_layerstats.conf']}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = compose("mine", ["callbacks.layer_stats.sources=[grad]"])
    assert isinstance(instantiate(config.callbacks.layer_stats), LayerStatsMonitor)
    assert set(inspect.signature(LayerStatsMonitor).parameters) <= set(config.callbacks.layer_stats)


def test_a_cell_that_drops_steps_is_another_experiment(train):
    train(DIGITS)
    assert "callbacks.layer_stats.skip_on" in train(DIGITS, "callbacks.layer_stats.skip_on=[loss_spike]", fails=True)
