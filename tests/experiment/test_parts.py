import copy
import hashlib
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lit_layerstats.experiment import AttrDict, get_ckpt_path, get_output_path, manual_average_gradients, sample_k_shot
from tests.ranks import run_on_ranks


def config(**changes):
    novel = SimpleNamespace(novel_settings=SimpleNamespace(k_shot=5, shuffle_seed=0))
    values = {"ckpt_dir": "c", "task_name": "t", "phase": "novel", "run": None, "dataset": novel}
    return SimpleNamespace(inference=SimpleNamespace(output_dir="o"), **values | changes)


def test_paths_follow_the_layout_and_zero_is_a_value():
    assert get_ckpt_path(config(), create=False) == "c/t/novel/run-default/5-shot/shuffle_seed-0"
    assert get_ckpt_path(config(phase="warm", dataset=None), 0, create=False) == "c/t/warm/checkpoint-0"
    assert os.listdir() == []
    assert get_output_path(config(run=0), 7) == "o/t/novel/run-0/5-shot/shuffle_seed-0/checkpoint-7"
    assert os.listdir("o/t/novel") == ["run-0"]


@pytest.mark.parametrize("change", [{"task_name": "../x"}, {"task_name": "/x"}, {"phase": ".."}, {"run": "1/../../.."}])
def test_a_part_that_would_leave_its_folder_is_refused(change):
    with pytest.raises(ValueError, match="leave its folder"):
        get_ckpt_path(config(**change))


def test_shots_are_nested_ascending_and_fixed_by_the_seed():
    labels = [index % 3 for index in range(30)]
    order = sorted(range(30), key=lambda index: hashlib.sha256(f"4/{index}".encode()).digest())
    for k in (1, 3, 10):
        expected = sorted(i for label in range(3) for i in [i for i in order if labels[i] == label][:k])
        for form in (
            labels,
            np.array(labels),
            torch.tensor(labels),
            list(map(str, labels)),
            pd.DataFrame({"y": labels}),
        ):
            assert sample_k_shot(form, k, 4) == expected
    with pytest.raises(ValueError, match="class 0 has 10"):
        sample_k_shot(labels, 11, 0)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([0.0, float("nan")], "example 1 has no label"),
        (torch.tensor([0, 1, torch.nan]), "example 2 has no label"),
        (pd.Series(["a", None], dtype="string"), "example 1 has no label"),
        (pd.DataFrame({"x": [1], "y": [2]}), "one column"),
    ],
)
def test_labels_that_are_missing_or_several_are_refused(labels, words):
    with pytest.raises(ValueError, match=words):
        sample_k_shot(labels, 1, 0)


def test_a_number_is_no_position_among_keys_that_are_numbers():
    names = AttrDict(id2label={1: "cat", 2: "dog"}).id2label
    assert names[1] == "cat"
    with pytest.raises(KeyError):
        names[0]


def test_an_attr_dict_is_read_by_key_attribute_position_and_slice():
    plain = {"loss": None, "inner": {"a": 1}, "many": [{"b": 2}]}
    values = AttrDict(plain)
    assert (values.inner.a, values["many"][0].b, values[0], values[-1]) == (1, 2, None, [{"b": 2}])
    assert values[:2] == values.to_tuple()[:2] == (None, {"a": 1})
    assert repr(values.to_dict()) == repr(plain)
    values.later = {"c": 3}
    for other in (pickle.loads(pickle.dumps(values)), copy.deepcopy(values), values.copy(), {} | values, values | {}):
        assert (other, other.later.c) == (values, 3)
    assert not hasattr(values, "absent")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared, self.sometimes, self.never = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, with_more=True):
        x = self.sometimes(self.shared(x)) if with_more else self.shared(x)
        return AttrDict(loss=x.square().sum(), extras={"x": x})


def test_an_attr_dict_passes_through_compile():
    output = torch.compile(Net(), backend="eager", fullgraph=torch.__version__ >= "2.7")(torch.ones(3))
    assert (type(output), output[0]) == (AttrDict, output.extras.x.square().sum())


def gradients_both_ways():
    by_hand, by_ddp, rank = Net(), Net(), dist.get_rank()
    for net in (by_hand, nn.parallel.DistributedDataParallel(by_ddp, find_unused_parameters=True)):
        net(torch.full((3,), rank + 1.0), with_more=rank == 1).loss.backward()
    manual_average_gradients(by_hand)
    return [[p.grad if p.grad is None else p.grad.tolist() for p in net.parameters()] for net in (by_hand, by_ddp)]


@pytest.mark.xdist_group("ranks")
def test_manual_averaging_gives_the_gradients_of_ddp():
    for by_hand, by_ddp in run_on_ranks(gradients_both_ways, 2):
        assert by_hand == by_ddp
        assert [gradient is None for gradient in by_hand] == [False] * 4 + [True] * 2


def test_manual_averaging_does_nothing_on_one_process():
    (net := Net())(torch.ones(3)).loss.backward()
    before = net.shared.weight.grad.clone()
    manual_average_gradients(net, SimpleNamespace(num_processes=1))
    assert torch.equal(net.shared.weight.grad, before)
