"""Masks, labels and positions in the other forms that transformers' models take."""

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from lit_layerstats import BatchStats, analyze_batch, check_isolation
from tests.batches.samples import tiny_model

IDS = torch.tensor([[5, 6, 7, 8, 9, 10, 11], [12, 13, 14, 15, 16, 0, 0]])
NUMBERS = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, -1, -1]])
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 0, 1, 2, 0, 1]])
LENGTHS = [[3, 4], [2, 3]]
CAUSAL = torch.ones(7, 7).tril().bool() & (NUMBERS >= 0)[:, None, None]
BLOCKS = CAUSAL & (NUMBERS[:, :, None] == NUMBERS[:, None])[:, None]


def flex(pairs):
    return create_block_mask(lambda b, h, q, k: pairs[b, 0, q, k], 2, None, 7, 7, "cpu", BLOCK_SIZE=2)


FORMS = {
    "dict": lambda pairs: {"full_attention": pairs, "sliding_attention": torch.where(pairs.triu(-1), 0, -torch.inf)},
    "hybrid": lambda pairs: {"conv": (NUMBERS >= 0).long(), "full_attention": pairs, "linear_attention": None},
    "compressed": lambda pairs: {"sparse": {"sliding_attention": pairs, "compression": pairs[..., :2]}},
    "flex": flex,
    "dict_of_flex": lambda pairs: {"sliding_attention": flex(pairs.triu(-1)), "full_attention": flex(pairs)},
}


def found(batch, **conventions):
    return [(p.code, p.row, p.index) for p in analyze_batch(batch, **conventions).problems]


def lengths(batch, **conventions):
    return [row.sequence_lengths for row in analyze_batch(batch, **conventions).rows]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_of_mask_gives_padding_boundaries_and_leaks(form):
    batch = {"input_ids": IDS, "attention_mask": form(BLOCKS)}
    assert (found(batch), lengths(batch)) == ([], LENGTHS)
    stats = BatchStats()(batch)
    assert (stats["tokens"], stats["sequences"]) == (12, 4)
    leaky = analyze_batch({"input_ids": IDS, "attention_mask": form(CAUSAL), "position_ids": POSITIONS})
    assert leaky.problem_counts == {"attention_leak": 3 * 4 + 2 * 3}
    assert [(p.row, p.index) for p in leaky.problems] == [(0, 3), (1, 2)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_masks_that_transformers_makes_are_clean(attention):
    config = tiny_model(
        "gemma3_text",
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=2,
        attn_implementation=attention,
    ).config
    padding = (NUMBERS >= 0).long().flip(1)
    masks = transformers.masking_utils.create_masks_for_generate(config, torch.zeros(2, 7, 1), padding, None)
    batch = {"input_ids": IDS.flip(1), "attention_mask": masks}
    assert (type(masks), found(batch), lengths(batch)) == (dict, [], [[7], [5]])


def test_no_mask_for_full_attention_beside_a_4d_one_is_plain_causal_attention():
    batch = {"input_ids": IDS[:1], "attention_mask": {"full_attention": None, "chunked_attention": BLOCKS[:1]}}
    assert (found(batch), lengths(batch)) == ([], [[7]])
    assert found(batch | {"position_ids": POSITIONS[:1]}) == [("attention_leak", 0, 3)]
    assert lengths({"input_ids": IDS, "attention_mask": {"full_attention": None}}) == [[7], [7]]


def test_a_mask_of_the_wrong_size_is_named():
    (problem,) = analyze_batch({"input_ids": IDS[:, :6], "attention_mask": {"full_attention": flex(BLOCKS)}}).problems
    assert "'attention_mask'['full_attention'] is a BlockMask of shape [2, 1, 7, 7]" in problem.message


def test_a_block_masks_blocks_count_as_well_as_its_function():
    diagonal = BlockMask.from_kv_blocks(
        torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32), BLOCK_SIZE=3
    )
    assert lengths({"input_ids": IDS[:1, :6], "attention_mask": diagonal}) == [[3, 3]]


def test_a_block_mask_is_counted_without_listing_its_pairs():
    length, size = 1 << 20, 1 << 18
    indices = ((torch.arange(4)[:, None] + torch.arange(4)) % 4).int()[None, None]
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 4, dtype=torch.int32), indices, BLOCK_SIZE=size)
    stats = BatchStats()({"input_ids": torch.ones(1, length, dtype=torch.long), "attention_mask": mask})
    assert (stats["sequences"], stats["seq_len_max"]) == (4, size)


def test_a_model_gets_each_sequences_own_part_of_a_dict_of_masks():
    model = tiny_model("gemma3_text", layer_types=["sliding_attention", "full_attention"], attn_implementation="sdpa")
    batch = {"input_ids": IDS, "position_ids": POSITIONS, "attention_mask": FORMS["dict"](BLOCKS)}
    report = check_isolation(model, batch)
    assert (report.ok, report.not_run.get("attention_leak")) == (True, None)


def test_a_model_gets_each_sequences_own_part_of_a_block_mask():
    table = torch.randn(20, 16)

    def model(input_ids, attention_mask):
        x = table[input_ids][:, None]
        return flex_attention(x, x, x, block_mask=attention_mask)[:, 0]

    report = check_isolation(model, {"input_ids": IDS, "attention_mask": flex(BLOCKS)})
    assert (report.ok, report.not_run.get("attention_leak")) == (True, None)


@pytest.mark.parametrize("objective", [None, "causal", "causal_shifted"])
@pytest.mark.parametrize("labels", ["none", "unshifted", "shifted"])
def test_shift_labels_are_the_targets_of_transformers_loss(objective, labels):
    shifted = torch.tensor([[6, 7, -100, 9, 10, 11, -100], [13, -100, 15, 16, -100, -100, -100]])
    beside = {"none": None, "unshifted": IDS, "shifted": shifted}[labels]
    batch = {"input_ids": IDS, "sequence_ids": NUMBERS, "shift_labels": shifted, "labels": beside}
    # Under uniform logits over 20 tokens, each target adds log 20 to the summed loss.
    loss = transformers.loss.loss_utils.ForCausalLMLoss(torch.zeros(2, 7, 20), beside, 20, 1, shift_labels=shifted)
    targets = round(float(loss / torch.tensor(20.0).log()))
    report = analyze_batch(batch, objective=objective)
    assert (report.problems, "double_shift" in report.not_run) == ([], False)
    assert sum(row.targets for row in report.rows) == BatchStats(objective=objective)(batch)["targets"] == targets


def test_faults_in_shift_labels_are_found():
    batch = {"input_ids": [[5, 6, 7, 8]], "position_ids": [[0, 1, 0, 1]]}
    assert found(batch | {"shift_labels": [[6, 7, 8, -100]]}) == [("cross_sequence_target", 0, 1)]
    assert found(batch | {"shift_labels": [[5, 6, 7, 8]]}) == [("double_shift", 0, 0)]
    assert found(batch | {"shift_labels": [[6, -100, 8]]}) == [("shape_mismatch", None, None)]


def test_only_a_causal_loss_reads_shift_labels():
    batch = {"input_ids": [[5, 6, 7]], "labels": [[-100, 9, -100]], "shift_labels": [[6, 7, -100]]}
    assert BatchStats(objective="masked")(batch)["targets"] == 1


def test_the_first_of_four_position_axes_is_the_texts():
    # An image keeps one time for all of its tokens, which must not look like a restart.
    image = torch.tensor([0, 1, 1, 0, 1, 1, 1]).expand(3, 1, 7)
    batch = {"input_ids": IDS[:1], "position_ids": torch.cat([POSITIONS[None, :1], image])}
    assert (found(batch), lengths(batch), BatchStats()(batch)["sequences"]) == ([], [[3, 4]], 2)
    report = analyze_batch(batch | {"position_ids": image})
    assert (report.layout, report.ok) == ("padded", True)
    assert "[4, rows, length]" in report.not_run["attention_leak"]


@pytest.mark.parametrize(("axes", "is_isolated"), [(4, True), (3, False)])
def test_qwen2_vl_keeps_sequences_apart_only_with_four_axes(axes, is_isolated):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    model = tiny_model("qwen2_vl_text", kind=transformers.AutoModel, rope_parameters=rope)
    batch = {"input_ids": IDS[[0, 0]], "position_ids": POSITIONS[[0, 0]].expand(axes, 2, 7), "use_cache": False}
    assert check_isolation(model, batch | {"sequence_ids": NUMBERS[[0, 0]]}).ok == is_isolated
