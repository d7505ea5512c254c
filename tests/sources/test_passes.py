"""Which forward passes count, and in what order their layers ran."""

import torch

from lit_layerstats.engine import engine
from tests.models import Net
from tests.sources.running import one_step

IDS = torch.arange(12).view(2, 6) % 11


def test_a_snapshot_has_the_order_in_which_the_layers_ran(monkeypatch):
    snapshots = []
    assemble = engine.assemble
    monkeypatch.setattr(engine, "assemble", lambda *given: snapshots.append(assemble(*given)) or snapshots[-1])
    net = Net()
    one_step(net, lambda: net.layers[0](net.layers[2](net.embed(IDS))).sum())
    assert snapshots[0].run_order == ("layer_2/mlp", "layer_2", "layer_0/mlp", "layer_0")
