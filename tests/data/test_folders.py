"""Every row of a folder is used or accounted for, and splits never merge."""

import shutil

import answers
import kinds
import numpy as np
import pytest
import tiny
from helpers import write_jsonl

import ffn_surgery
from ffn_surgery.cli import main

WHOLE = {"tokens": 100_000, "epochs": 0.1}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return kinds.checkpoint("photos", tmp_path_factory.mktemp("vit"))[0]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return answers.classifier(tmp_path_factory.mktemp("bert"))[0]


def fill(folder, counts):
    """A name that ends in a slash gets that many pictures, and any other that many rows."""
    rng = np.random.default_rng(0)
    for seed, (name, count) in enumerate(counts.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (folder / name).mkdir(exist_ok=True)
            for number in range(count):
                kinds.write_image(folder / name / f"{number}.png", rng)
        elif name.endswith(".jsonl"):
            write_jsonl(folder / name, [{"text": text} for text in tiny.sentences(count, seed)])
        else:
            (folder / name).write_text("\n".join(tiny.sentences(count, seed)))
    return folder


# What is in a folder, and the rows of its training split and of what `evaluate` reads.
LAYOUTS = [
    ({"harbour.txt": 1, "night_train.txt": 2, "the test of time.txt": 4}, 7, 7),
    ({"dev_diary/a.txt": 1, "recipes/a.txt": 2}, 3, 3),
    ({"train.txt": 1, "test.txt": 2, "unlabelled.txt": 4}, 1, 2),
    ({"imdb_train.jsonl": 1, "imdb_test.jsonl": 2, "extra.jsonl": 4}, 1, 2),
    ({"wiki.train.raw": 1, "wiki.valid.raw": 2, "wiki.test.raw": 4}, 1, 2),
    ({"train-0-of-2.jsonl": 1, "train-1-of-2.jsonl": 2, "test-0-of-1.jsonl": 4}, 3, 4),
    ({"train_sentences.txt": 1, "test_pairs.txt": 2}, 1, 2),
    ({"reviews.txt": 1, "reviews_test.txt": 2}, 1, 2),
    ({"Train/test.txt": 1, "Test/night_train.txt": 2, "docs/a.txt": 4}, 1, 2),
    ({"en/train.txt": 1, "en/test.txt": 2, "de/train.txt": 4, "de/test.txt": 8}, 5, 10),
    ({"train/cat/": 1, "test/cat/": 2, "notes/a.txt": 1, "boxes/a.jsonl": 1}, 1, 2),
    ({"train/": 1, "test/": 2, "extra/": 4, "masks/": 8}, 1, 2),
    ({"train2017/": 1, "val2017/": 2, "annotations/train.jsonl": 4}, 1, 2),
    ({"seg_train/cat/": 1, "seg_test/cat/": 2, "seg_pred/": 4}, 1, 2),
    ({"cat/train/": 1, "cat/test/": 2, "dog/train/": 4, "dog/test/": 8}, 5, 10),
    ({"images/": 1, "more/": 2, "test/": 4}, 3, 4),
    ({"car/": 1, "train/": 2}, 3, 3),
    ({"cat/": 1, "dog/": 2, "annotations/train.jsonl": 4}, 3, 3),
    ({"bullet_train/": 1, "test_tube/": 2, "tabby/": 4}, 7, 7),
    ({"train/train/": 1, "train/bus/": 2, "test/train/": 4}, 3, 4),
]


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "train", "test"), LAYOUTS, ids=lambda c: f"{c}"[:60])
def test_splits(counts, train, test, vit, bert, tmp_path):
    has_pictures = any(name.endswith("/") for name in counts)
    model, data = vit if has_pictures else bert, fill(tmp_path, counts)
    assert ffn_surgery.evaluate(model, data=data, split="train").examples == train
    result = ffn_surgery.evaluate(model, data=data)
    assert result.examples == test
    if has_pictures:
        files = sum(path.is_file() for path in data.rglob("*"))
        assert result.examples + sum(result.skipped_files.values()) == files


def test_what_is_left_out_is_counted_and_shown(vit, tmp_path, capsys):
    data = fill(tmp_path, {"a/": 3, "README.md": 1, "b.heic": 1, ".DS_Store": 1, "c.jsonl": 1})
    for name in ("_DSC0001.JPG", "license.png"):
        shutil.copy(data / "a/0.png", data / "a" / name)
    (data / "gone.png").symlink_to("nowhere")
    assert ffn_surgery.evaluate(vit, data=data).skipped_files == {
        "it is hidden": 1,
        "it is a broken link, or no ordinary file": 1,
        "it is of a kind that this model cannot be given": 1,
        "it is a note, such as a README": 1,
        "it is not a metadata file": 1,
    }
    assert "such as " + str(data / "b.heic") in capsys.readouterr().err
    assert main(["evaluate", str(vit), "--data", str(data)]) == 0
    printed = capsys.readouterr().out
    assert "in 5 examples" in printed
    assert "Files skipped because it is hidden: 1" in printed


def test_pictures_that_the_metadata_lacks_are_counted(vit, tmp_path, monkeypatch):
    data = fill(tmp_path / "data", {"train/": 4, "test/": 5})
    names = "./test/0.png", data / "test/1.png", "train/../test/2.png", data / "train/0.png"
    kinds.write_csv(data / "metadata.csv", [{"file_name": name, "label": 1} for name in names])
    monkeypatch.chdir(tmp_path)
    result = ffn_surgery.evaluate(vit, data="data")
    assert (result.labelled, result.skipped_rows) == (3, {"the metadata file does not list it": 2})


def test_tables_may_divide_one_folder_of_pictures(vit, tmp_path):
    data = fill(tmp_path, {"images/": 5})
    for name, numbers in (("train.csv", range(3)), ("test.csv", range(3, 5))):
        kinds.write_csv(data / name, [{"file": f"images/{n}.png", "label": 0} for n in numbers])
    assert ffn_surgery.evaluate(vit, data=data).labelled == 2


def test_links_are_followed_once_and_join_no_splits(vit, tmp_path):
    fill(tmp_path, {"data/train/": 1, "data/test/": 2, "elsewhere/": 4, "private/": 8})
    links = {"a": ".", "b": "..", "c": "../..", "d": "../train", "e": "../../elsewhere", "f": "f"}
    for name, target in links.items():
        (tmp_path / "data/test" / name).symlink_to(target)
    result = ffn_surgery.evaluate(vit, data=tmp_path / "data")
    assert (result.examples, sum(result.skipped_files.values())) == (6, 6)


@pytest.mark.parametrize("by_metadata", [False, True])
def test_pictures_are_told_apart_by_path_and_content(by_metadata, vit, tmp_path, out):
    data = fill(tmp_path / "data", {f"{camera}/images/": 30 for camera in "abcd"})
    shutil.copy(data / "a/images/0.png", data / "d/images/copy.png")
    if by_metadata:
        names = [path.relative_to(data) for path in data.rglob("*.png")]
        data = kinds.write_csv(data / "list.csv", [{"file": name} for name in names + names[:2]])
    stage = ffn_surgery.convert(vit, out, data=data, **WHOLE).stages[0]
    assert stage.tokens + stage.held_out_tokens == 120 * 17
    assert stage.skipped_rows == {"it repeats another row": 1 + 2 * by_metadata}


@pytest.mark.slow
def test_recordings_with_equal_names_are_all_used(tmp_path):
    model, options = kinds.checkpoint("ctc", tmp_path)
    (options["data"] / "metadata.csv").unlink()
    for clip in options["data"].iterdir():
        (folder := tmp_path / "speakers" / clip.stem / "wav").mkdir(parents=True)
        shutil.copy(clip, folder / "take.flac")
    flat, nested = (
        ffn_surgery.convert(model, tmp_path / name, data=data, **WHOLE).stages[0]
        for name, data in (("a", options["data"]), ("b", tmp_path / "speakers"))
    )
    assert nested.tokens == pytest.approx(flat.tokens, rel=0.15)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_language_models_repeats_are_counted(name, original, tmp_path, out):
    data = fill(tmp_path / "data", {name: 100, "README.md": 1})
    lines = (data / name).read_text().splitlines()
    (data / name).write_text("\n".join([*lines, *sorted(lines, key=len)[-7:]]))
    stage = ffn_surgery.convert(original, out, data=data, max_length=32, **WHOLE).stages[0]
    assert stage.skipped_rows == {"it repeats another row": 7}
    assert "Files skipped because it is a note" in (out / "README.md").read_text()
