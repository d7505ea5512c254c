"""One of two real ranks runs out of memory in our code. It may cost a sample, but never hangs or changes training."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lit_layerstats import watch
from lit_layerstats.capture.modules import default_store
from lit_layerstats.engine import pipeline, rank_merge
from lit_layerstats.stats import drift
from lit_layerstats.stats.spectrum import Spectra
from lit_layerstats.summary import merging
from lit_layerstats.tensors import distributed, shards
from tests.integrations.test_strategies import Parallel
from tests.models import Net, loader, logged, loss_of, monitor, with_warnings
from tests.ranks import run_on_ranks
from tests.stats.test_weights import Lora

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
QUIET = {"every_n_train_steps": 1, "history": False, "verbose": False, "detail": "tensor"}
SOURCES = ["weight", "grad", "spectrum", "drift"]
# Where the memory runs out, and the sources that the step still has on every rank.
PLACES = {
    "the memory for a gather": (distributed, "collective_device", {"weight", "grad"}),
    "between two gathers": (distributed, "_runs", {"weight", "grad"}),
    "a spectrum": (Spectra, "add", {"weight", "grad", "drift"}),
    "an adapter's drift": (drift, "squared_change", {"weight", "grad", "spectrum"}),
    "before the merge": (merging, "extremes_of", set()),
    "the merge's first copy": (rank_merge, "_on_device", set()),
    "inside the merge": (merging, "sums_of", set()),
}


def running_out(owner, name, rank=1):
    if dist.get_rank() != rank:
        return contextlib.nullcontext()
    return mock.patch.object(owner, name, side_effect=torch.OutOfMemoryError("out of memory"))


def adapted_net():
    torch.manual_seed(0)
    net = Net().requires_grad_(False)
    for layer in net.layers:
        layer.mlp.up = Lora(layer.mlp.up)
    return net


def train(net, failing=contextlib.nullcontext, options=QUIET):
    """The losses, and the values that were logged at each step. The second step runs inside `failing`."""
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.1)
    batch = next(iter(torch.utils.data.DataLoader(loader().dataset, 8)))
    losses, steps = [], []
    with watch(net, optimizer, sources=SOURCES, **options) as watcher:
        for step in range(3):
            loss = loss_of(net, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            before = watcher.latest
            with failing() if step == 1 else contextlib.nullcontext():
                watcher.step(loss)
            losses.append(loss.item())
            steps.append({} if watcher.latest is before else watcher.latest)
    return losses, steps


def sharded(net):
    for module in (*net.layers, net):
        fully_shard(module)
    return net


def sources_in(values):
    """A weight's keys name no source."""
    return {key.split("/")[1] if key.count("/") == 2 else "weight" for key in values if key.startswith("model/")}


def train_failing(place, rank):
    failing = partial(running_out, *PLACES[place][:2], rank)
    return with_warnings(lambda: train(sharded(adapted_net()), failing))


@pytest.mark.parametrize(("place", "rank"), [*((place, 1) for place in PLACES), ("inside the merge", 0)])
def test_a_rank_that_runs_out_of_memory_costs_only_what_it_was_reading(place, rank):
    expected_losses, expected = train(adapted_net())
    results = run_on_ranks(train_failing, 2, place, rank, timeout=60)
    for (losses, steps), _ in results:
        assert losses == pytest.approx(expected_losses, rel=1e-5)
        assert list(map(sources_in, steps)) == [set(SOURCES), PLACES[place][2], set(SOURCES)]
        assert steps[2] == pytest.approx(expected[2], rel=1e-3, abs=1e-6)
    assert any("OutOfMemoryError" in message for message in results[rank][1])
    assert results[0][1]


@contextlib.contextmanager
def late_for_the_first_gather():
    """Rank 0 comes just as rank 1 has given up on `spectrum`, and waits for it at the gather of `drift`."""
    store, compare_notes = default_store(), distributed.compare_notes

    patience = iter([60, 0.1] if dist.get_rank() == 0 else [0.1, 60])

    def impatient(note, ranks, seconds):
        if ranks.rank == 0:
            store.wait(["gave up"])
        try:
            return compare_notes(note, ranks, next(patience))
        finally:
            store.set("gave up", "")

    with mock.patch.object(distributed, "compare_notes", impatient):
        yield


def train_late():
    return with_warnings(lambda: train(sharded(adapted_net()), late_for_the_first_gather))[0][1]


def test_a_late_rank_never_joins_another_gather_than_its_own():
    for steps in run_on_ranks(train_late, 2, timeout=60):
        assert list(map(sources_in, steps)) == [set(SOURCES), {"weight", "grad"}, set(SOURCES)]


def step_of_the_stop():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    batch = next(iter(loader()))
    options = QUIET | {"every_n_train_steps": 1000, "record_every_step": True, "stop_on": ["nonfinite"]}
    with mock.patch.object(pipeline, "MOST_QUEUED_BYTES", 100_000), watch(net, optimizer, **options) as watcher:
        for step in range(40):
            loss = loss_of(net, batch) * (torch.nan if step >= 16 else 1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with running_out(merging, "extremes_of") if step == 14 else contextlib.nullcontext():
                watcher.step(loss)
            if watcher.should_stop:
                break
    return step


def stop_after_a_lost_sample():
    return with_warnings(step_of_the_stop)[0]


def test_ranks_stop_together_after_one_has_lost_a_sample():
    first, second = run_on_ranks(stop_after_a_lost_sample, 2, timeout=60)
    assert 16 <= first == second < 36


def test_samples_reach_the_host_when_the_device_has_no_room_to_join_them():
    values = {"sums": torch.tensor([1.0, 2.0]), "count": torch.tensor(3)}
    with mock.patch.object(torch, "cat", wraps=torch.cat, side_effect=[torch.OutOfMemoryError(), mock.DEFAULT]):
        rank_merge.move_to_host([values])
    assert {name: array.tolist() for name, array in values.items()} == {"sums": [1.0, 2.0], "count": 3.0}


def train_with_a_cap():
    with mock.patch.object(distributed, "MOST_GATHERED_BYTES", 4 * 11 * 9):
        return with_warnings(lambda: train(sharded(adapted_net()))[1][-1])


def test_a_matrix_over_the_cap_is_never_gathered():
    values, said = run_on_ranks(train_with_a_cap, 2)[0]
    norm = torch.linalg.matrix_norm(adapted_net().embed.weight, 2)
    assert values["embedding/spectrum/spectral_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert "layer_0/spectrum/spectral_norm" not in values
    assert ["gathering one would take over" in message for message in said] == [True]


def fit_in_sequence_parallel():
    options = {"strategy": ModelParallelStrategy(1, 2), "devices": 2}
    with running_out(shards.Partials, "__init__"):
        return with_warnings(lambda: logged(Parallel(sequence=True), loader(8, replicas=2), monitor(), **options))[0]


def test_partial_gradients_are_summed_by_all_ranks_or_by_none():
    for steps in run_on_ranks(fit_in_sequence_parallel, 2, timeout=60):
        assert [sources_in(values) & {"weight", "grad"} for values in steps.values()] == [{"weight"}] * 3


def spectra_on_a_mesh(data, tensor):
    options = {"strategy": ModelParallelStrategy(data, tensor), "devices": data * tensor, "max_steps": 1}
    watcher = monitor(sources=["spectrum"], detail="tensor")
    task = Parallel()
    values = logged(task, loader(8 // data, replicas=tensor), watcher, **options)[0]
    weights = [getattr(task.net.layers[1].mlp, name).weight.full_tensor() for name in ("up", "down")]
    found = [values[f"layer_1/mlp/mlp.{name}/spectrum/spectral_norm"] for name in ("up", "down")]
    return found, [torch.linalg.matrix_norm(weight, 2).item() for weight in weights]


def test_a_matrix_that_is_cut_twice_is_gathered_as_torch_gathers_it():
    for found, expected in run_on_ranks(spectra_on_a_mesh, 4, 2, 2):
        assert found == pytest.approx(expected, rel=1e-4)


def keys_after_meetings():
    counts = []
    for _ in range(2):
        for _ in range(5):
            with distributed.preparing("count", [], distributed.Ranks(dist.get_rank(), 2)):
                pass
        dist.barrier()
        counts.append(default_store().num_keys())
        dist.barrier()
    return counts


def test_the_ranks_store_doesnt_grow_with_their_meetings():
    for earlier, later in run_on_ranks(keys_after_meetings, 2):
        assert later == earlier
