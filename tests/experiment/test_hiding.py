import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.experiment.cells import results

MODEL = """
from dataclasses import dataclass
import lightning as L
import torch

@dataclass
class Account:
    login: str

class Data(L.LightningDataModule):
    def __init__(self, source):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader([1.0])

    test_dataloader = train_dataloader

class Net(L.LightningModule):
    def __init__(self, key, headers, account, fails):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        if self.hparams.fails:
            raise RuntimeError(f"{self.hparams.key} is refused by {self.trainer.datamodule.hparams.source}")
        return self.weight * batch

    def test_step(self, batch):
        self.log("loss", float(len(self.hparams.key) + len(self.hparams.account.login)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
"""
NET = """
_target_: private_net.Net
key: ${oc.env:WORD}
headers: ["Bearer ${model.key}"]
account: {_target_: private_net.Account, login: "${oc.env:WORD}"}
fails: false
"""
OWN = "--config-dir conf dataset=d model=d training.base.max_steps=2 checkpoint_every_n_steps=1"
SECRETS = (b"marmalade", b"tangerine", b"clementine")


def files_with_a_secret():
    found = []
    for path in (*Path("checkpoints").rglob("*"), *Path("outputs").rglob("*")):
        content = str(path).encode() + (path.read_bytes() if path.is_file() else b"")
        if path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        if any(secret in content for secret in SECRETS):
            found.append(str(path))
    return found


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setenv("WORD", "marmalade")
    monkeypatch.setenv("COPIED", "clementine")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("private_net.py").write_text(MODEL)
    for group, text in (("model", NET), ("dataset", "_target_: private_net.Data\nsource: null")):
        Path("conf", group).mkdir(parents=True)
        Path("conf", group, "d.yaml").write_text(text)
    yield f"{OWN} dataset.source=postgresql://me:tangerine@localhost/db"
    sys.modules.pop("private_net", None)


@pytest.mark.filterwarnings("ignore:.*FOUND NO HIDDEN LAYERS")
@pytest.mark.parametrize(
    "how",
    [
        "",
        pytest.param(
            "-m 'task_name=t-${model.key}' hydra.job.env_copy=[COPIED] hydra.output_subdir=.hydra logger=tensorboard",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_model_gets_a_secret_and_no_stored_file_does(train, own, monkeypatch, how):
    train(own, how)
    assert files_with_a_secret() == []
    assert json.loads(next(Path("outputs").rglob("results.json")).read_text())["loss"] == 2 * len("marmalade")
    assert "key: ${oc.env:WORD}" in next(Path("checkpoints").glob("*/base/.hydra/config.yaml")).read_text()
    assert torch.load(next(Path().rglob("model.ckpt")), weights_only=False)["hyper_parameters"]["fails"] is False
    assert "skipped" in train(own, how)
    if not how:
        monkeypatch.setenv("WORD", "clementine")
        refusal = train(own, fails=True)
        assert "model.key has another value" in refusal
        assert not any(secret.decode() in refusal for secret in SECRETS)


def test_a_failure_is_stored_without_the_secrets_in_its_message(train, own):
    with pytest.raises(RuntimeError):
        train(own, "model.fails=true callbacks=none")
    assert "*** is refused by postgresql://localhost/db" in Path("outputs/d/base/failure.json").read_text()
    assert files_with_a_secret() == []


@pytest.mark.slow
def test_a_cell_that_states_a_value_is_the_one_that_now_hides_it(train, monkeypatch):
    Path("marmalade").write_text("one\ntwo\nthree")
    run = "training.base.max_steps=1 model.width=8 callbacks=none"
    train(run, "dataset.path=marmalade dataset.documents=lines task_name=marmalade")
    monkeypatch.setenv("WORD", "marmalade")
    monkeypatch.setenv("UNIT", "lines")
    hiding = "'dataset.path=${oc.env:WORD}' 'dataset.documents=${oc.env:UNIT}' 'task_name=${oc.env:WORD}'"
    assert "skipped" in train(run, hiding)
    train(run, hiding, "task_name=new")
    assert "marmalade" not in json.dumps(results("new/base"))
    Path("marmalade").write_text("one\ntwo\nfour")
    assert "contents" in train(run, hiding, fails=True)
