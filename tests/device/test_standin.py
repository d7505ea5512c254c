"""The stand-in refuses and counts what a real device would. Without that, the other tests here would prove nothing."""

import threading

import pytest
import torch

from tests.device.standin import counting


def test_it_computes_what_the_cpu_does(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    assert (x @ x.T).tolist() == [[5, 14], [14, 50]]
    assert x.device.type == device


def test_it_refuses_a_tensor_of_the_cpu_but_takes_a_number(device):
    x = torch.ones(2, device=device)
    assert (x * torch.tensor(3.0)).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


@pytest.mark.only_on("cuda")
def test_it_refuses_tensors_of_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


@pytest.mark.only_on("mps")
def test_mps_has_no_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="mps").double()


def test_it_counts_ops_and_names_the_line_of_each_sync(device):
    x = torch.ones(4, device=device)
    with counting() as counts:
        total = (x.view(2, 2) + 1).sum()
        total.to("cpu", non_blocking=True)
    assert (counts.ops, counts.syncs) == (3, [])
    with counting() as counts:
        total.item()
        x.cpu()
        x[x > 0]
    assert len(counts.syncs) == 3
    assert all(__name__ in each for each in counts.syncs)


def test_its_random_state_is_its_own(device):
    module = getattr(torch, device)
    hosts = torch.get_rng_state()
    its_own = module.get_rng_state()
    first = torch.rand(3, device=device).tolist()
    assert torch.equal(torch.get_rng_state(), hosts)
    assert torch.rand(3, device=device).tolist() != first
    module.set_rng_state(its_own)
    assert torch.rand(3, device=device).tolist() == first


def test_backward_runs_on_another_thread(device):
    threads = []
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert threads != [threading.get_ident()]
