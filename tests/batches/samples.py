"""Batches built token by token from the definitions of the layouts, single corruptions of them, and tiny models."""

from itertools import accumulate

import torch
import transformers

PAD, EOS, VOCABULARY = 0, 2, 50


def tiny_model(model_type, kind=transformers.AutoModelForCausalLM, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    specials = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes | heads | specials | settings)
    return kind.from_config(config)


def tokens(length, offset):
    return [3 + (offset + 7 * i) % 40 for i in range(length - 1)] + [EOS]


def stack(rows, pad, left=False):
    width = 1 + max(map(len, rows))
    return torch.tensor([[pad] * (width - len(r)) + r if left else r + [pad] * (width - len(r)) for r in rows])


def multi_sequence(lengths, context):
    columns = {key: [] for key in ("input_ids", "labels", "sequence_ids", "within", "global")}
    for sequences, hidden in zip(lengths, context, strict=True):
        for rows in columns.values():
            rows.append([])
        for number, length in enumerate(sequences):
            within = [i + i // 3 for i in range(length)]
            offset = columns["global"][-1][-1] + 1 if number else 0
            values = [tokens(length, number), [], [number] * length, within, [offset + i for i in within]]
            for rows, more in zip(columns.values(), values, strict=True):
                rows[-1] += more
        columns["labels"][-1] = [PAD] * hidden + columns["input_ids"][-1][hidden:]
    names = ("input_ids", "labels", "sequence_ids", "within_seq_position_ids", "global_position_ids")
    pads = (PAD, PAD, -1, -1, -1)
    batch = {name: stack(rows, pad)[:, :-1] for name, rows, pad in zip(names, columns.values(), pads, strict=True)}
    return batch | {"context": ["MKV" * bool(n) for n in context], "context_len": torch.tensor(context)}


def well_formed(lengths, form, objective, left):
    """The batch, its conventions, and the lengths of its sequences."""
    if form == "multi_sequence":
        return multi_sequence(lengths, [sequences[0] for sequences in lengths]), {"pad_token_id": PAD}, lengths
    lengths = [sequences[:1] for sequences in lengths] if form == "padded" else lengths
    left = left and form != "cu_seqlens"

    def column(of_sequence, pad):
        return stack([[v for i, n in enumerate(row) for v in of_sequence(n, i)] for row in lengths], pad, left)

    numbers, positions = column(lambda n, i: [i] * n, -1), column(lambda n, i: range(n), 0)
    is_shifted = objective == "causal_shifted"
    labels = column(lambda n, i: [*tokens(n, i)[1:], -100] if is_shifted else [-100, *tokens(n, i)[1:]], -100)
    blocks = ((numbers[:, :, None] == numbers[:, None]) & (numbers >= 0)[:, None]).tril()[:, None]
    extras = {
        "padded": {"attention_mask": (numbers >= 0).long()},
        "sequence_ids": {"sequence_ids": numbers, "position_ids": positions},
        "position_ids": {"position_ids": positions},
        "cu_seqlens": {"cu_seqlens": stack([[0, *accumulate(row)] for row in lengths], -1)},
        "mask_4d": {"attention_mask": blocks, "position_ids": positions},
        "numbered_mask": {"attention_mask": numbers + 1},
    }
    conventions = {"pad_token_id": PAD, "eos_token_id": EOS, "vocab_size": VOCABULARY, "objective": objective}
    return {"input_ids": column(tokens, PAD), "labels": labels, **extras[form]}, conventions, lengths


def setting(key, place, value):
    def corrupt(row, lengths):
        row[key][place(lengths)] = value
        return place(lengths)

    return corrupt


def swap_numbers(row, lengths):
    row["sequence_ids"][: lengths[0]] = 9
    return lengths[0]


def shift_labels(row, lengths):
    row["labels"][: lengths[0] - 1] = row["input_ids"][1 : lengths[0]]
    row["labels"][lengths[0] - 1] = -100
    return 0


def mask_all(row, lengths):
    row["labels"][:] = -100


def open_a_pair(row, lengths):
    row["attention_mask"][0, lengths[0] + 1, 0] = True
    return lengths[0] + 1


def lengthen_context(row, lengths):
    row["context_len"].fill_(-1)


CORRUPTIONS = {
    "shape_mismatch": ("multi_sequence", lengthen_context),
    "padding_gap": ("sequence_ids", setting("sequence_ids", lambda n: 2, -1)),
    "sequence_order": ("sequence_ids", swap_numbers),
    "position_reset": ("sequence_ids", setting("position_ids", lambda n: n[0] + 2, 0)),
    "global_position": ("multi_sequence", setting("global_position_ids", lambda n: n[0] + 1, 0)),
    "context_not_masked": ("multi_sequence", setting("labels", lambda n: 2, 9)),
    "padding_not_masked": ("sequence_ids", setting("labels", sum, PAD)),
    "no_targets": ("padded", mask_all),
    "eos_masked": ("position_ids", setting("labels", lambda n: n[0] - 1, -100)),
    "cross_sequence_target": ("cu_seqlens", setting("labels", lambda n: n[0], 4)),
    "double_shift": ("padded", shift_labels),
    "token_out_of_range": ("padded", setting("input_ids", lambda n: 0, VOCABULARY)),
    "attention_leak": ("mask_4d", open_a_pair),
}
