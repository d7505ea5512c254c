import json
from pathlib import Path

import pytest
import torch

from lit_layerstats.experiment.data.text import TextData
from lit_layerstats.experiment.models.pretrained import PretrainedLanguageModel
from tests.models import monitor, trainer
from tests.oracle import assert_matches, reference

pytestmark = pytest.mark.slow
NAME = "distilbert/distilgpt2"


def fine_tune(*callbacks):
    torch.manual_seed(0)
    data = TextData(None, None, "lines", 64, NAME, phase="base", novel_settings={}, batch_size=2, seed=0)
    training = {"lr": 5e-5, "weight_decay": 0.01, "warmup_steps": 0, "max_steps": 4}
    model = PretrainedLanguageModel(NAME, row_length=64, training=training)
    fit = trainer(*callbacks, max_steps=4)
    fit.fit(model, datamodule=data)
    return model, [values["train_loss"] for values in fit.logger.steps.values()]


def test_distilgpt2_fine_tunes_bit_identically_and_its_statistics_match_float64():
    model, losses = fine_tune(watcher := monitor(update_memory_mb=None))
    assert losses == fine_tune()[1]
    weights = {name: p for name, p in model.model.transformer.h.named_parameters() if name.endswith("weight")}
    for scope, word in (("global", ""), ("attention", "attn."), ("mlp", "mlp."), ("norm", "ln_")):
        members = [parameter for name, parameter in weights.items() if word in name]
        assert_matches(watcher.latest, reference(*members), f"global_{scope}/")
        assert_matches(watcher.latest, reference(*(p.grad for p in members)), f"global_{scope}/grad/")


@pytest.mark.filterwarnings("ignore:.*is estimated")
def test_the_app_fine_tunes_it_on_a_users_file(train):
    Path("notes.txt").write_text("\n".join(f"The answer to question {i} is {i * i}." for i in range(40)))
    train(f"model=hf model.name={NAME} dataset.path=notes.txt training.base.max_steps=2 dataset.row_length=32")
    assert json.loads(Path("outputs/text/base/results.json").read_text())["loss"] < 6  # Guessing gives 10.8.
