"""`analyze_batch` against one `cumsum` over each of the batch's tensors: python benchmarks/batches.py"""

from functools import partial

import torch
from tabulate import tabulate
from timing import interleaved, machine

from lit_layerstats import analyze_batch

Batch = dict[str, torch.Tensor]


def batches(rows: int, length: int) -> dict[str, Batch]:
    places = torch.arange(length).expand(rows, length)
    real = places < torch.randint(length * 3 // 4, length, (rows, 1))
    ids, within = torch.randint(3, 50_000, (rows, length)) * real, places % 500
    numbers = torch.where(real, places // 500, -1)
    packed = {"input_ids": ids, "labels": torch.where(real & (within > 0), ids, -100), "sequence_ids": numbers}
    positions = {"within_seq_position_ids": within.where(real, -1), "global_position_ids": places.where(real, -1)}
    return {
        "padded": {"input_ids": ids, "attention_mask": real.long(), "labels": torch.where(real, ids, -100)},
        "packed": packed | {"position_ids": within * real},
        "multi-sequence": packed | positions | {"labels": ids.clone()},
        "every token faulty": {"input_ids": ids + 50_000, "attention_mask": real.long(), "labels": ids + 50_000},
    }


def main() -> None:
    print(machine())
    table: dict[str, list[str]] = {}
    for rows in (64, 640):
        for name, batch in batches(rows, 8192).items():
            analyze = partial(analyze_batch, batch, pad_token_id=0, eos_token_id=2, vocab_size=50_000)
            assert analyze().ok == ("faulty" not in name)
            times = interleaved({"cumsum": lambda b=batch: [t.cumsum(1) for t in b.values()], "ours": analyze})
            ratio = times["ours"].ratio_to(times["cumsum"])
            table.setdefault(name, [name]).append(f"{times['ours'].median * 1e3:.0f} ms, {ratio:.1f}x")
    print(tabulate(table.values(), ["batch", "64 x 8,192", "640 x 8,192"], "github"))


if __name__ == "__main__":
    main()
