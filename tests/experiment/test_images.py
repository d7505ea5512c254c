import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lit_layerstats.experiment.data.digits import DigitsData
from lit_layerstats.experiment.data.image_folder import ImageFolderData
from tests.experiment.cells import phase


def images(columns):
    return {image.numpy().tobytes() for image in columns["images"]}


def test_digits_test_images_are_fixed_and_never_shots_or_base_images():
    base, few, many = (DigitsData([5, 6, 7], **p) for p in (phase("base"), phase("novel"), phase("novel", 80, 1)))
    assert (len(few.shots), base.model_arguments["num_classes"]) == (3, 7)
    assert images(few.test) == images(many.test)
    assert not images(many.test) & (images(many.train) | images(base.train))


@pytest.mark.parametrize("name", ["base", "novel"])
def test_tuning_has_validation_images_of_its_own_and_the_same_shots_and_tests(name):
    plain, tuned = (DigitsData([5, 6, 7], **phase(name, 3), is_tuning=is_tuning) for is_tuning in (False, True))
    assert (tuned.shots, images(tuned.test)) == (plain.shots, images(plain.test))
    assert tuned.validation.count > 200
    assert not images(tuned.validation) & (images(tuned.train) | images(tuned.test))
    assert (tuned.fingerprint == plain.fingerprint) == (name == "novel")


@pytest.fixture
def tree():
    generator = np.random.default_rng(0)
    for name in (f"tree/{alphabet}/char{n}" for alphabet in ("A", "b", "C é", "D") for n in range(2)):
        Path(name).mkdir(parents=True)
        for index, (suffix, mode) in enumerate([("png", "1"), ("PNG", "RGBA"), ("Jpg", "L"), ("bmp", "P")]):
            pixels = generator.integers(0, 255, (9 + 7 * index, 20, 3), np.uint8)
            Image.fromarray(pixels).convert(mode).save(f"{name}/{index}.{suffix}")
        for stray in ("notes.txt", "._0.png", "../Thumbs.db", "../../README"):
            Path(name, stray).write_text("stray")
    shutil.copy("tree/A/char0/0.png", "tree/A/cover.png")
    return "tree"


def folder(path, held_out, novel_path=None, **options):
    return ImageFolderData(path, held_out, novel_path, 8, False, True, True, **options)


def test_a_nested_untidy_tree_is_split_by_whole_top_level_folders(tree):
    base, novel = (folder(tree, ["C é"], **phase(name, 2)) for name in ("base", "novel"))
    assert (base.model_arguments["num_classes"], base.train["images"].shape[1:]) == (6 * 4, (1, 8, 8))
    assert novel.shots == [f"C é/char{n}/{file}" for n in range(2) for file in ("0.png", "2.Jpg")]
    assert torch.bincount(novel.test["labels"]).tolist() == [2, 2]


def test_a_second_trees_classes_that_the_base_phase_saw_are_not_novel(tree):
    shutil.copytree(tree, "second")
    assert {shot[0] for shot in folder(tree, ["D"], "second", **phase("novel")).shots} == {"D"}
    with pytest.raises(ValueError, match="2 novel classes"):
        folder(tree, ["D"], "second", **phase("novel", n_way=5))


def test_a_damaged_image_is_named(tree):
    Path("tree/A/char1/2.Jpg").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"char1/2\.Jpg"):
        folder(tree, 0.25, **phase("base"))


def plant(*folders, count=4):
    generator = np.random.default_rng(0)
    for name in folders:
        Path(name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(generator.integers(0, 255, (8, 8), np.uint8)).save(f"{name}/{index}.bmp")


@pytest.mark.parametrize(
    "layout", ["t/{split}/{pet}", "t/data/pets_{split}/{pet}", "t/{split}_images/{pet}", "t/{pet}/{split}"]
)
def test_classes_are_split_and_not_the_folders_for_training_and_validation(layout):
    plant(*(layout.format(split=split, pet=pet) for split in ("Train", "val") for pet in ("ant", "bee", "cat", "dog")))
    plant("t/test")
    base, novel = (folder("t", 0.5, **phase(name, 4)) for name in ("base", "novel"))
    assert (base.model_arguments["num_classes"], len(novel.shots)) == (2 * 4, 8)
    assert all(Path("t", shot).exists() and ("cat" in shot or "dog" in shot) for shot in novel.shots)


def test_such_folders_stay_groups_where_they_share_no_class():
    plant("t/train/ant", "t/train/bee", "t/test/cat", "t/test/dog")
    assert {shot[:8] for shot in folder("t", ["test"], **phase("novel")).shots} == {"test/cat", "test/dog"}


@pytest.mark.parametrize("arguments", [("t", ["2020"]), ("t/2019", 0, "t/2020")])
def test_a_class_in_both_phases_is_refused(arguments):
    plant("t/2019/cat", "t/2019/dog", "t/2020/Cat", "t/2020/eel")
    with pytest.raises(ValueError, match=r"both phases.*cat and (2020/)?Cat"):
        folder(*arguments, **phase("novel"))
    assert len(folder(*arguments, **phase("novel"), same_names_differ=True).shots) == 2


def test_folders_that_are_only_numbered_are_different_classes_and_so_are_two_kinds_of_train():
    plant("t/a/0", "t/a/1", "t/a2/train", "t/a2/bullet_train", "t/b/0", "t/b/1")
    assert "a/0 and b/0 count as different classes" in folder("t", ["b"], **phase("novel")).notes[0]
    assert len(folder("t", ["a2"], **phase("novel")).shots) == 2


def test_no_shot_has_a_test_images_pixels_and_an_image_of_two_classes_is_named():
    plant("t/ant", "t/bee", "t/cat", "t/dog", count=7)
    for path in list(Path("t/cat").iterdir()):
        Image.open(path).save(path.with_suffix(".png"))
    shutil.copy("t/cat/6.bmp", "t/dog/stray.bmp")
    shutil.copy("t/ant/0.bmp", "t/dog/z.bmp")
    data = folder("t", 0.5, **phase("novel", 3))
    assert (len(images(data.train)), len(images(data.test)), images(data.train) & images(data.test)) == (6, 6, set())
    assert data.notes == [
        "dropped 6 repeats of earlier examples",
        "dropped 1 example found in two classes: cat/6.bmp and dog/stray.bmp",
        "no score counts 1 novel image of a base class: dog/z.bmp and t/ant/0.bmp",
    ]
    with pytest.raises(ValueError, match=r"'cat' has 6: lower k_shot.*6 repeats"):
        folder("t", 0.5, **phase("novel", 4))


def test_the_base_phase_trains_on_no_test_image_be_it_repeated_or_turned():
    plant("t/ant", "t/bee", "t/cat", count=7)
    shutil.copy("t/ant/1.bmp", "t/ant/7.bmp")
    shutil.copy("t/ant/6.bmp", "t/bee/7.bmp")
    Image.open("t/bee/1.bmp").rotate(90).save("t/bee/8.bmp")
    data = folder("t", ["cat"], **phase("base"))
    assert (data.train.count + data.test.count, images(data.train) & images(data.test)) == (4 * 13, set())


def test_each_file_is_read_once(monkeypatch):
    plant(*(f"t/class{n}" for n in range(8)))
    reads, read = Counter(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.update([path]) or read(path))
    folder("t", 0.5, **phase("novel", n_way=None))
    assert (len(reads), max(reads.values())) == (32, 1)


def test_without_a_base_phase_every_class_is_novel():
    plant("t/ant", "t/bee", "t/cat")
    assert len(folder("t", 0.25, **phase("novel"), every_class_is_novel=True).shots) == 3
    assert len(DigitsData([9], **phase("novel"), every_class_is_novel=True).shots) == 10
