"""Images and audio, in folders and in data sets."""

import sys

import datasets
import kinds
import numpy as np
import pytest
import soundfile
from PIL import Image

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.data.media import decode_audio, decode_image
from ffn_surgery.data.sources import open_table


def rows_of(source, **options):
    return list(open_table(DataOptions(data=source, **options), media=True).rows)


def photos(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name, "PNG")
    return folder


def test_subfolders_are_splits_or_classes(tmp_path):
    split = photos(
        tmp_path / "a",
        "train/cat/1.png",
        "train/dog/test.JPG",
        "val/cat/2.png",
        "train/cat/._1.png",
    )
    assert [row["label"] for row in rows_of(split)] == ["cat", "dog"]
    assert [row["file"].name for row in rows_of(split, split="validation")] == ["2.png"]
    vehicles = photos(tmp_path / "b", "bus/1.png", "car/1.png", "train/1.png")
    assert [row["label"] for row in rows_of(vehicles)] == ["bus", "car", "train"]


def test_metadata_as_a_spreadsheet_saves_it(tmp_path):
    photos(tmp_path, "train/1.png", "test/2.png")
    text = "File_Name;Label\r\ntrain\\1.png;0\r\n;\r\ntest/2.png;1\r\n"
    (tmp_path / "Metadata.csv").write_bytes(text.encode("utf-8-sig"))
    assert rows_of(tmp_path) == [{"File_Name": tmp_path / "train/1.png", "Label": "0"}]
    assert len(rows_of(tmp_path / "Metadata.csv")) == 2


@pytest.mark.parametrize("form", ["parquet", "save_to_disk"])
def test_images_and_audio_inside_a_data_set(form, tmp_path):
    rng = np.random.default_rng(0)
    kinds.write_image(tmp_path / "a.png", rng)
    kinds.write_clip(tmp_path / "a.flac", rng)
    cells = {
        kind: [{"bytes": (tmp_path / name).read_bytes(), "path": name}]
        for kind, name in (("image", "a.png"), ("audio", "a.flac"))
    }
    features = datasets.Features(
        image=datasets.Image(),
        audio=datasets.Audio(),
        label=datasets.ClassLabel(names=["no", "yes"]),
    )
    stored = datasets.Dataset.from_dict(cells | {"label": [1]}).cast(features)
    path = tmp_path / ("a.parquet" if form == "parquet" else "saved")
    (stored.to_parquet if form == "parquet" else stored.save_to_disk)(path)
    (row,) = rows_of(path)
    assert decode_image(row["image"], 3) == decode_image(tmp_path / "a.png", 3)
    assert np.array_equal(
        *(decode_audio(clip, 16_000, 30)[0] for clip in (row["audio"], tmp_path / "a.flac"))
    )
    assert (row["label"], row["label"].name) == (1, "yes")


def test_stereo_audio_is_mixed_resampled_and_cut(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([tone(44_100) / 2, tone(44_100) * 0], 1), 44_100)
    samples, cut = decode_audio(tmp_path / "a.wav", 16_000, 30)
    assert not cut
    assert np.allclose(samples[200:-200], tone(16_000)[200:-200] / 4, atol=1e-3)
    samples, cut = decode_audio(tmp_path / "a.wav", 16_000, 1)
    assert (len(samples), cut) == (16_000, True)


@pytest.mark.parametrize(
    ("mode", "colour"), [("L", 128), ("RGBA", (128, 128, 128, 255)), ("I;16", 32_800)]
)
def test_other_colour_modes_become_rgb(mode, colour, tmp_path):
    Image.new(mode, (4, 4), colour).save(tmp_path / "a.png")
    assert decode_image(tmp_path / "a.png", 3).getpixel((0, 0)) == (128, 128, 128)


def test_a_corrupt_or_missing_image_is_skipped_and_counted(tmp_path):
    source, options = kinds.checkpoint("photos", tmp_path)
    (options["data"] / "3.png").write_bytes(b"not a picture")
    (options["data"] / "4.png").unlink()
    result = ffn_surgery.evaluate(source, **options)
    assert result.skipped_rows == {"the image cannot be decoded": 1, "the file is missing": 1}
    assert result.examples == 158


@pytest.mark.slow
def test_clips_need_no_transcripts(tmp_path, out):
    source, options = kinds.checkpoint("speech", tmp_path)
    (options["data"] / "metadata.csv").unlink()
    report = ffn_surgery.convert(source, out, **options, **kinds.QUICK)
    assert 0 < report.stages[0].after["kl"] < 0.05


@pytest.mark.parametrize(
    ("kind", "library", "extra"), [("photos", "PIL", "vision"), ("ctc", "soxr", "audio")]
)
def test_a_missing_extra_is_named(kind, library, extra, tmp_path, out, monkeypatch):
    source, options = kinds.checkpoint(kind, tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SurgeryError, match=f"`{extra}` extra"):
        ffn_surgery.convert(source, out, **options)


def test_text_for_an_image_model_is_refused(tmp_path, data, out):
    with pytest.raises(SurgeryError, match="folder of image files"):
        ffn_surgery.convert(kinds.checkpoint("photos", tmp_path)[0], out, data=data)
