"""Real training runs of three kinds of model, on digits and on text, and ways to spoil and to watch them."""

import warnings
from functools import cache, partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lit_layerstats import load_scalars
from tests.models import monitor, trainer
from tests.prose import paragraphs

SLOW = (pytest.mark.slow,)
EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)
FOR_ANY_MODEL = (
    "activation_growth",
    "bad_initialization",
    "double_softmax",
    "gradient_spike",
    "loss_spike",
    "no_gradient",
    "nonfinite",
    "not_in_optimizer",
    "not_training",
    "stale_gradients",
    "unregistered_parameters",
    "update_too_large",
    "updates_lost",
    "vanishing_gradient",
    "weights_shrinking",
)
FOR_LONG_RUNS = {"loss_diverged", "representation_collapse", "router_collapse"}


@cache
def digits():
    data = load_digits()
    return TensorDataset(torch.tensor(data.images / 16, dtype=torch.float32)[:, None], torch.tensor(data.target))


@cache
def text():
    ids = torch.tensor(list("\n".join(paragraphs()).encode("ascii", "ignore")))
    rows = ids[: len(ids) // 33 * 33].view(-1, 33)
    return TensorDataset(rows[:, :-1], rows[:, 1:])


class Stack(nn.Module):
    def __init__(self, stem, layers, head):
        super().__init__()
        self.stem = stem
        self.layers = nn.ModuleList(layers)
        self.head = head

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class TransformerBlock(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x):
        h = self.norm1(x)
        future = x.new_ones(x.shape[1], x.shape[1]).triu(1).bool()
        x = x + self.attention(h, h, h, attn_mask=future, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


def mlp(depth=4, activation=nn.ReLU):
    layers = [nn.Sequential(nn.Linear(64, 64), activation()) for _ in range(depth)]
    return Stack(nn.Sequential(nn.Flatten(), nn.Linear(64, 64)), layers, nn.Linear(64, 10)), digits


def conv(depth=4):
    def block():
        return Residual(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1))

    head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(192, 10))
    return Stack(nn.Conv2d(1, 12, 3, padding=1), [block() for _ in range(depth)], head), digits


def transformer(depth=4, block=TransformerBlock):
    head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128))
    return Stack(nn.Embedding(128, 32), [block() for _ in range(depth)], head), text


KINDS = {"transformer": transformer, "convolutional": conv, "MLP": mlp}
adam = partial(torch.optim.AdamW, lr=1e-3)


class Run(L.LightningModule):
    def __init__(self, kind, optimizer=adam, schedule=None, seed=0, batch_size=16, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.data = kind()
        self.optimizer = optimizer
        self.schedule = schedule
        self.batch_size = batch_size
        self.options = options

    def training_step(self, batch):
        inputs, targets = batch
        logits = self.net(inputs)
        return F.cross_entropy(getattr(logits, "logits", logits).flatten(0, -2).float(), targets.flatten())

    def train_dataloader(self):
        return DataLoader(self.data(), self.batch_size, sampler=RandomSampler(self.data(), num_samples=64 * 10**4))

    def configure_optimizers(self):
        optimizer = self.optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]


def with_loss(run, loss):
    run.training_step = lambda batch: loss(*batch)
    return run


def with_batches(run, change):
    run.on_after_batch_transfer = lambda batch, index: change(*batch)
    return run


def on_output(run, change):
    """Changes the output of layer 2."""
    run.net.layers[2].register_forward_hook(lambda module, inputs, output: change(output))


def on_gradient(run, change):
    """Changes the gradient of layer 2's output."""

    def hook(output):
        output = output.clone()
        output.register_hook(change)
        return output

    on_output(run, hook)


def watched(run, steps, every=10, **options):
    """The monitor that has seen the end of a run. With `every=1` the checks see each step.

    A run may have `options` for the Trainer. One that has `restarted()` is first trained with the further options in
    its `until_restart`, and what that method returns then goes on from the checkpoint, under a new monitor.
    """

    def fit(module, checkpoint=None, **limits):
        watcher = monitor(record_every_step=every == 1, **options)
        settings = {"max_steps": steps, "log_every_n_steps": max(every, 10), "logger": False}
        fitter = trainer(watcher, **settings | module.options | limits)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"lit_layerstats: (\[|a copy|FOUND NO)")
            fitter.fit(module, ckpt_path=checkpoint)
        return fitter, watcher

    if not hasattr(run, "restarted"):
        return fit(run)[1]
    fit(run, **run.until_restart)[0].save_checkpoint("restart.ckpt")
    return fit(run.restarted(), "restart.ckpt")[1]


def findings(run, steps, every=10, **options):
    return watched(run, steps, every, **options).findings


def assert_silent(run, steps, every, checks=None):
    """Silence counts only from checks that ran: `checks`, or all that have something to read in this model."""
    checks = checks or checks_for(run, steps)
    assert findings(run, steps, every, history=True, dirpath="silent") == []
    assert checks - set(load_scalars("silent").attrs["checks_that_ran"]) == set()


def checks_for(run, steps):
    """The checks that must run, as the model's modules tell.

    A run names in `aims_at` any further ones, and in `shows_nothing_to` those that it gives too little to read.
    """
    checks = set(FOR_ANY_MODEL)
    for name, module in run.named_modules():
        if isinstance(module, nn.ReLU):
            checks.add("dead_units")
        if isinstance(module, nn.Tanh | nn.Sigmoid):
            checks.add("saturation")
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) or (isinstance(module, nn.Dropout) and module.p > 0):
            checks.add("eval_mode")
        if isinstance(module, nn.Linear) and run.batch_size > 2 and name != "net":
            checks.add("representation_collapse")
        if name.endswith(("attention", "attn")):
            checks.add("attention_collapse")
        if name.endswith("experts"):
            checks.add("router_collapse")
    if run.automatic_optimization:
        checks.add("loss_diverged")
    checks |= set(getattr(run, "aims_at", ()))
    checks -= set(getattr(run, "shows_nothing_to", ()))
    return checks if steps > 150 else checks - FOR_LONG_RUNS
