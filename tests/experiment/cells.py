"""What the tests of the app share."""

import json
from pathlib import Path

DIGITS = "dataset=digits training.base.max_steps=6 training.novel.max_steps=4 model.width=8"
NOVEL = f"{DIGITS} phase=novel"


def results(cell):
    return json.loads(Path("outputs", cell, "results.json").read_text())


def phase(name, k=1, seed=0, **more):
    return {"phase": name, "novel_settings": {"k_shot": k, "shuffle_seed": seed, **more}, "batch_size": 4, "seed": 0}


def every(rows):
    return rows.take(range(rows.count))


def write_pets(path="pets.csv", count=12):
    rows = [f"{pet} {pet} {pet} {n},{pet}\n" for n in range(count) for pet in ("cat", "dog", "fish")]
    Path(path).write_text("".join(["text,label\n", *rows]))
