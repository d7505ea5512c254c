"""A pretrained model beside three baselines, on the same shots: python benchmarks/pretrained.py FILE [OVERRIDE ...]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from few_shot import COMMAND, accuracies, data_of, percent
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from tabulate import tabulate

SWEEP = ["-m", "dataset=labelled", "k_shot=1,4,16", "shuffle_seed=0,1,2"]
FROZEN = ["task_name=frozen", "training.novel.lr=0", "training.novel.max_steps=1", "callbacks=none"]


def counting_accuracy(cell: Path) -> float:
    def texts_and_labels(rows):
        batch = rows.take(range(rows.count))
        kept = (ids[mask > 0] for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True))
        return [" ".join(map(str, ids.tolist())) for ids in kept], batch["labels"]

    data = data_of(cell)
    model = make_pipeline(TfidfVectorizer(token_pattern=r"\d+", ngram_range=(1, 2)), LogisticRegression(C=10))
    return model.fit(*texts_and_labels(data.train)).score(*texts_and_labels(data.test))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            COMMAND,
            *SWEEP,
            f"dataset.path={Path(sys.argv[1]).resolve()}",
            f"ckpt_dir={folder}/c",
            *sys.argv[2:],
        ]
        start = time.perf_counter()
        subprocess.run([*command, "init=pretrained,random"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        subprocess.run([*command, *FROZEN], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        rows = []
        for k in (1, 4, 16):
            cells = [f"novel/run-default/{k}-shot/shuffle_seed-{seed}" for seed in range(3)]
            tuned, random, frozen = (accuracies(folder, t, cells) for t in ("labelled", "labelled-random", "frozen"))
            counted = [counting_accuracy(Path(folder, "c/labelled", cell)) for cell in cells]
            gains = [a - b for a, b in zip(tuned, random, strict=True)]
            rows.append([k, *map(percent, (tuned, random, frozen, counted)), percent(gains, "+")])
    headers = ["k", "fine-tuned", "random", "frozen", "token counts", "fine-tuned minus random"]
    print(tabulate(rows, headers, "github", disable_numparse=True))
    print(f"The 18 cells of fine-tuned and random took {seconds:.0f} s.")


if __name__ == "__main__":
    main()
