"""One rank's share of the merge, simulated in one process with no network: python benchmarks/merge.py"""

from functools import partial

import torch
from tabulate import tabulate
from timing import interleaved, machine
from torch import nn

from lit_layerstats.layout import Overrides, discover, take_inventory
from lit_layerstats.metrics.exchange import merge_over_ranks
from lit_layerstats.sources.base import Plan
from lit_layerstats.sources.sampler import SOURCE_TYPES
from lit_layerstats.sources.training import Ranks

READERS = ("weight", "grad", "update", "act", "circumstances")


def merge(plan: Plan, sizes: list[int]) -> None:
    readings = {name: SOURCE_TYPES[name].blank(plan) for name in READERS}
    merge_over_ranks(readings, plan, lambda buffer: sizes.append(buffer.nbytes))


def main() -> None:
    layers = nn.ModuleList(nn.TransformerEncoderLayer(4096, 32, 16384, device="meta") for _ in range(32))
    layout = discover(take_inventory(nn.ModuleDict({"layers": layers})), Overrides())
    print(f"{machine()}; {len(layout.tensors)} tensors in 32 layers, default sources")
    rows = []
    for world in (8, 128, 1024):
        rows.append([f"{world:,}"])
        for is_sharded in (False, True):
            plan, sizes = Plan(layout, Ranks(0, world), torch.device("cpu"), is_sharded, False, None, None, {}), []
            seconds = interleaved({"merge": partial(merge, plan, sizes)}, rounds=7)["merge"].median
            rows[-1].append(f"{sizes[0] / 2**20:.2f} MiB, {seconds * 1e3:.0f} ms")
    print(tabulate(rows, ["ranks", "replicated (DDP)", "sharded"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
