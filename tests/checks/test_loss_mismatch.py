"""Losses that are given the wrong thing are named, and those that only look so are silent."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributions import Categorical, Normal

from lit_layerstats import watch
from lit_layerstats.checks.table import CHECKS
from lit_layerstats.integrations.transformers import LayerStatsCallback

pytestmark = pytest.mark.filterwarnings("ignore:lit_layerstats. (\\[|FOUND NO)", "ignore:Using a target size")
ALONE = {"history": False, "verbose": False, "checks": {name: name == "loss_mismatch" for name in CHECKS}}
GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(12, 4, generator=GENERATOR)
LABELS = torch.arange(12) % 6
SOFT = torch.randn(12, 6, generator=GENERATOR).softmax(1)
Y = torch.randn(12, generator=GENERATOR)
YES = (Y > 0).float()
SQUARE = torch.randn(12, 12, generator=GENERATOR)


def ctc(scores):
    return F.ctc_loss(scores, torch.tensor([[1, 2], [3, 0], [4, 5]]), [4, 4, 4], [2, 1, 2])


def kl(scores, targets=SOFT):
    return F.kl_div(scores, targets, reduction="batchmean")


def gathered(scores, labels=LABELS):
    return -F.nll_loss(scores, labels, reduction="none")


def quantile_loss(quantiles, targets):
    errors = F.smooth_l1_loss(quantiles, targets, reduction="none")
    return (errors * (torch.linspace(0.1, 0.9, 12)[:, None] - (targets < quantiles).float()).abs()).mean()


# Each takes the [12, 6] output of a linear layer.
MISTAKES = {
    "nll_loss of logits": (lambda x: F.nll_loss(x, LABELS), "nll_loss is given raw scores"),
    "NLLLoss of a ReLU": (lambda x: nn.NLLLoss()(x.relu(), LABELS), "nll_loss is given raw scores"),
    "nll_loss of pixels": (lambda x: F.nll_loss(x.view(2, 6, 6).mT, LABELS.view(2, 6)), "raw scores"),
    "nll_loss under a mask": (lambda x: (-gathered(x) * YES).sum() / YES.sum(), "raw scores"),
    "nll_loss with mixup": (lambda x: 0.3 * F.nll_loss(x, LABELS) + 0.7 * F.nll_loss(x, LABELS.roll(1)), "raw scores"),
    "nll_loss of a softmax": (lambda x: F.nll_loss(x.softmax(1), LABELS), "probabilities of 6 classes"),
    "a sum of such losses": (lambda x: sum([F.nll_loss(x.softmax(1), LABELS)]), "probabilities of 6 classes"),
    "log_softmax over the batch": (lambda x: F.nll_loss(x.log_softmax(0), LABELS), "another dimension"),
    "log_softmax over time": (
        lambda x: F.nll_loss(x.view(3, 4, 6).log_softmax(1).flatten(0, 1), LABELS),
        "another dim",
    ),
    "ctc_loss of logits": (lambda x: ctc(x.view(4, 3, 6)), "ctc_loss is given raw scores"),
    "ctc_loss of a softmax": (lambda x: ctc(x.view(4, 3, 6).softmax(2)), "ctc_loss is given probabilities"),
    "ctc_loss over time": (lambda x: ctc(x.view(3, 4, 6).log_softmax(1).transpose(0, 1)), "another dimension"),
    "kl_div of logits": (lambda x: kl(x / 2), "kl_div is given the raw scores"),
    "kl_div of a softmax": (lambda x: kl(x.softmax(1)), "kl_div is given probabilities"),
    "kl_div over the batch": (lambda x: kl(x.log_softmax(0)), "along another"),
    "soft labels last": (lambda x: F.cross_entropy(x.view(3, 4, 6), SOFT.view(3, 4, 6)), "along another"),
    "cross_entropy of one output": (lambda x: F.cross_entropy(x[:, :1], YES[:, None]), "over 1 class"),
    "softmax of one output": (lambda x: F.binary_cross_entropy(x[:, :1].softmax(1), YES[:, None]), "over 1 class"),
    "logits after a ReLU": (lambda x: F.binary_cross_entropy_with_logits(x.relu()[:, 0], YES), "output of a ReLU"),
    "mse_loss of a column": (lambda x: F.mse_loss(x[:, :1], Y), "all 12 rows"),
    "a column of targets": (lambda x: F.smooth_l1_loss(x[:, 0], Y[:, None]), "all 12 rows"),
    "l1_loss of images": (lambda x: F.l1_loss(x.view(12, 1, 2, 3), SOFT.view(12, 2, 3)), "all 12 rows"),
    "a root by hand": (lambda x: (Y - x[:, :1]).pow(2).mean().sqrt(), "all 12 rows"),
    "a likelihood": (lambda x: -Normal(x[:, :1], x[:, 1:2].exp()).log_prob(Y).mean(), "all 12 rows"),
    "rewards and a column of values": (lambda x: F.mse_loss(x[:, :1], Y + x[:, 1:2].detach()), "all 12 rows"),
    "one logit for one-hot pairs": (
        lambda x: F.binary_cross_entropy_with_logits(x[:, :1].expand(12, 2), F.one_hot(YES.long()).float()),
        "says 1/2",
    ),
    "one output for one-hot labels": (lambda x: F.mse_loss(x[:, :1], F.one_hot(LABELS).float()), "says 1/6"),
    "binary cross-entropy by hand": (lambda x: -(YES * x[:, :1].sigmoid().log()).mean(), "Two factors"),
    "a column of advantages": (lambda x: -(Categorical(logits=x).log_prob(LABELS) * Y[:, None]).mean(), "Two factors"),
}
MEANT = {
    "nll_loss": lambda x: F.nll_loss(x.log_softmax(1), LABELS),
    "a logarithm by hand": lambda x: F.nll_loss((x.softmax(1) + 1e-3).log(), LABELS),
    "a focal loss": lambda x: F.nll_loss((1 - x.softmax(1)) ** 2 * x.log_softmax(1), LABELS),
    "bfloat16": lambda x: F.nll_loss(x.bfloat16().log_softmax(1).float(), LABELS),
    "some of the classes": lambda x: F.nll_loss(x.log_softmax(1)[:, :3], LABELS % 3),
    "classes first": lambda x: F.nll_loss(x.T.log_softmax(0).T, LABELS),
    "gathered scores": lambda x: gathered(x).mean(),
    "gathered values": lambda x: F.mse_loss(gathered(x), Y),
    "a margin of gathered scores": lambda x: (gathered(x, LABELS.roll(1)) - gathered(x)).mean(),
    "cross-entropy by hand": lambda x: F.nll_loss(x, LABELS) + x.logsumexp(1).mean(),
    "an absolute error": lambda x: 2 * (1 + F.nll_loss(x.softmax(1), LABELS)),
    "an absolute error of each row": lambda x: (1 - gathered(x.softmax(1))).mean(),
    "a symmetric cross-entropy": lambda x: 0.1 * F.cross_entropy(x, LABELS) + 4 * F.nll_loss(x.softmax(1), LABELS),
    "an expected reward": lambda x: -(gathered(x.softmax(1)) * Y.exp()).mean(),
    "ctc_loss": lambda x: ctc(x.view(3, 4, 6).log_softmax(2).transpose(0, 1)),
    "ctc_loss with priors": lambda x: ctc(x.view(4, 3, 6).log_softmax(2) - SOFT[0].log()),
    "kl_div": lambda x: kl(x.log_softmax(1)),
    "kl_div of each column": lambda x: kl(x.log_softmax(0), SOFT.softmax(0)),
    "soft labels both ways": lambda x: F.cross_entropy((x @ x.T).T, SQUARE.softmax(1).T),
    "a constant target": lambda x: F.mse_loss(x[:, :1], torch.ones(12)),
    "several heads": lambda x: (x.repeat(1, 2) - Y[:, None]).square().mean(),
    "several targets of each row": lambda x: (x[:, :1] - SQUARE).square().mean(),
    "several raters' votes": lambda x: F.binary_cross_entropy_with_logits(x[:, :1].expand(12, 12), SQUARE.gt(0) * 1.0),
    "pairwise ranking": lambda x: (x[:, :1] - x[:, 0] - (Y[:, None] - Y)).square().mean(),
    "quantiles": lambda x: quantile_loss(x[:, :1], Y),
    "a matrix of distances": lambda x: (x[:, None] - SOFT).square().sum(-1).mean(),
    "masked distances": lambda x: ((x[:, :1] - Y).square() * (LABELS[:, None] == LABELS)).mean(),
    "nearest targets": lambda x: (x[:, :1] - Y).square().amin(1).mean() + F.mse_loss(x, SOFT),
    "an energy distance": lambda x: (x[:, :1] - Y).abs().mean() - (x[:, :1] - x[:, 1]).abs().mean() / 2,
    "a mixture": lambda x: -Normal(x[:, :1], 1).log_prob(Y).logsumexp(0).mean() + F.mse_loss(x, SOFT),
    "a weight for each row": lambda x: ((x - SOFT).square() * Y.exp()[:, None]).mean(),
}


def watched(loss_of):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with watch(net, optimizer, sources=["weight"], **ALONE) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            loss = loss_of(net(INPUTS))
            loss.backward()
            optimizer.step()
            watcher.step(loss)
    return watcher.findings


@pytest.mark.parametrize("name", MISTAKES)
def test_a_loss_that_is_given_the_wrong_thing_is_named(name):
    loss_of, words = MISTAKES[name]
    (found,) = watched(loss_of)
    assert words in found.message


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant_is_silent(name):
    assert watched(MEANT[name]) == []


def test_a_broadcast_is_named_under_autocast_and_a_scaled_loss():
    def loss_of(x):
        with torch.autocast("cpu", torch.bfloat16):
            return 1024 * F.mse_loss(x @ SOFT[:1].T, Y)

    assert [found.name for found in watched(loss_of)] == ["loss_mismatch"]


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)

    def forward(self, inputs, labels):
        return {"loss": nn.MSELoss()(self.head(inputs), labels)}


@pytest.mark.slow
def test_a_broadcast_inside_a_model_is_named_under_the_trainer_of_transformers(tmp_path):
    settings = {"max_steps": 3, "report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=6, **settings)
    rows = [{"inputs": inputs, "labels": label} for inputs, label in zip(INPUTS, Y.tolist(), strict=True)]
    callback = LayerStatsCallback(**ALONE)
    transformers.Trainer(Regressor(), arguments, train_dataset=rows, callbacks=[callback]).train()
    assert ["all 6 rows" in found.message for found in callback.findings] == [True]
