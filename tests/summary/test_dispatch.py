import multiprocessing

import pytest
import torch

from lit_layerstats import LayerStatsWarning
from lit_layerstats.summary import Column, summarize
from lit_layerstats.summary.kernels import dispatch


@pytest.mark.parametrize(("name", "message"), [("triton", "can't read tensors on cpu"), ("cupy", "set it to 'torch'")])
def test_a_forced_back_end_that_cannot_run_raises(monkeypatch, name, message):
    monkeypatch.setenv("LIT_LAYERSTATS_BACKEND", name)
    with pytest.raises((RuntimeError, ValueError), match=message):
        summarize([torch.ones(2)])


def test_a_kernel_that_will_not_compile_is_one_warning_and_torch_takes_over(monkeypatch):
    def broken(work):
        raise OSError("no compiler")

    monkeypatch.setitem(dispatch._loaded, "numba", broken)
    with pytest.warns(LayerStatsWarning, match="no compiler"):
        summarize([torch.ones(2)])
    assert summarize([torch.tensor([1.0, 3.0])])[0, Column.MEAN] == 2


def _exit_with_the_mean():
    raise SystemExit(int(summarize([torch.full((1 << 21,), 7.0)])[0, Column.MEAN]))


def test_a_forked_worker_can_use_the_kernel_after_its_parent_has(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    summarize([torch.ones(1 << 21)])
    worker = multiprocessing.get_context("fork").Process(target=_exit_with_the_mean, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 7
