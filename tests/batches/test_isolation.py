import pytest
import torch
import transformers
from torch import nn

from lit_layerstats import check_isolation

PACKED = {
    "input_ids": torch.tensor([[464, 3290, 318, 922, 15496, 995, 13]]),
    "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2]]),
}


def places(report):
    return [(problem.code, problem.row, problem.index) for problem in report.problems]


def test_distilgpt2_leaks_unless_it_has_no_cache_and_no_mask():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ones = {"attention_mask": torch.ones(1, 7, dtype=torch.long), "use_cache": False}
    for extra in ({}, ones):
        assert places(check_isolation(model, PACKED | extra)) == [("attention_leak", 0, 4)]
    assert check_isolation(model, PACKED | {"use_cache": False}).ok
    assert check_isolation(lambda **batch: model(**batch, use_cache=False), PACKED).ok
    assert check_isolation(model, PACKED, atol=1e3).ok


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.dropout, self.norm = nn.Embedding(20_000, 4), nn.Dropout(0.5), nn.BatchNorm1d(4).eval()

    def forward(self, tokens, attention_mask=None):
        torch.rand(1)
        x = self.dropout(self.embed(tokens))
        return x.cumsum(1) if attention_mask is None else attention_mask[:, 0].float() @ x


def test_a_model_keeps_its_modes_gradients_and_random_state():
    model = Mixer()
    state = torch.get_rng_state()
    blocks = torch.block_diag(torch.ones(4, 4), torch.ones(3, 3)).tril().bool()[None, None]
    assert check_isolation(model, PACKED | {"attention_mask": blocks}).ok
    assert places(check_isolation(model, PACKED)) == [("attention_leak", 0, 4)]
    assert (model.dropout.training, model.norm.training, model.embed.weight.grad) == (True, False, None)
    assert torch.equal(state, torch.get_rng_state())


def test_one_huge_logit_hides_no_leak():
    model = Mixer().eval()
    assert not check_isolation(lambda input_ids: model(input_ids).index_fill(2, torch.tensor(0), -1e9), PACKED).ok


def test_a_batch_that_is_not_packed_is_listed_as_not_run():
    assert "one sequence" in check_isolation(Mixer(), {"input_ids": PACKED["input_ids"]}).not_run["attention_leak"]


def test_a_model_with_no_output_for_each_token_is_an_error():
    with pytest.raises(ValueError, match="returns the logits"):
        check_isolation(lambda input_ids: input_ids.float().sum(), PACKED)
