"""--data, more than once."""

import shlex

import pytest
import tiny
import yaml
from helpers import contents, write_jsonl

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.config import ConvertOptions
from ffn_surgery.report import repeat


def read(options):
    return [(each.data, each.split, weight) for each, weight in options.for_each_source()]


@pytest.mark.parametrize(
    "data",
    [
        ["a,b.txt,weight=3", "c,split=dev"],
        ["a,b.txt, Weight=3", "c, split=dev, weight=1"],
        [{"data": "a,b.txt", "weight": 3}, {"data": "c", "split": "dev"}],
    ],
)
def test_flags_keywords_and_files_give_the_same_sources(data, tmp_path):
    (config := tmp_path / "job.yaml").write_text(yaml.safe_dump({"data": data}))
    for given in ({"data": data}, {"config": config}):
        options = ConvertOptions.resolve(model="m", out="o", split="all", **given)
        assert read(options) == [("a,b.txt", "all", 3), ("c", "dev", 1)]


def test_a_mapping_gives_weights_and_a_path_is_never_cut(tmp_path):
    (odd := tmp_path / "rows,weight=2").mkdir()
    for data, wanted in (({"a": 2, "b": 0.5}, [("a", 2), ("b", 0.5)]), ([odd], [(str(odd), 1)])):
        found = read(ConvertOptions.resolve(model="m", out="o", data=data))
        assert [(name, weight) for name, _, weight in found] == wanted


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (["a", "b,wieght=2"], "Did you mean `weight`"),
        (["a", "b,weight=0"], "`weight` is '0'"),
        (["a", "b,weight=nan"], "`weight` is 'nan'"),
        ([{"weight": 1}], "`data` is None"),
        ("", "`data` is ''"),
        ([], "lists no source"),
    ],
)
def test_a_slip_in_a_source_is_named(data, cause):
    with pytest.raises(SurgeryError, match=cause):
        ConvertOptions.resolve(model="m", out="o", data=data)


def test_the_same_data_twice_is_refused(original, data, tmp_path, out):
    (copy := tmp_path / "copy.jsonl").write_bytes(data.read_bytes())
    with pytest.raises(SurgeryError, match=r"copy\.jsonl holds the same data"):
        ffn_surgery.convert(original, out, data=[data, copy], **tiny.QUICK)


@pytest.mark.slow
def test_each_source_has_its_own_figures_in_every_command(original, data, tmp_path, out, capsys):
    rows = [{"note": "a note", "body": text.upper()} for text in tiny.sentences(600, 1)]
    other = f"{write_jsonl(tmp_path / 'private.jsonl', rows)},weight=3,text_column=body"
    words = ["convert", str(original), str(out), f"--data={data}", f"--data={other}"]
    assert main([*words, *tiny.QUICK_FLAGS]) == 0
    assert "source 2" in capsys.readouterr().out

    options = {"max_length": 32, "tokens": 2000, "held_out_tokens": 256}
    report = ffn_surgery.recover(out, tmp_path / "both", data=[data, other], **options)
    first, second = report.stages
    assert [each.share for each in first.sources] == [0.25, 0.75]
    parts = [first.after[f"kl on source {number}"] for number in (1, 2)]
    assert parts[0] != parts[1]
    assert first.after["kl"] == pytest.approx(0.25 * parts[0] + 0.75 * parts[1], rel=0.01)
    assert first.after["worst_kl"] >= max(parts)
    # The same rows stay held out, even of a source that comes back alone.
    assert second.before["kl on source 2"] == pytest.approx(parts[1], rel=1e-3)
    alone = ffn_surgery.recover(
        out, tmp_path / "one", data=other, **options | {"held_out_tokens": 192}
    )
    assert alone.last_fit.before["kl"] == pytest.approx(parts[1], rel=1e-3)

    assert not any(b"private" in each for each in contents(tmp_path / "both").values())
    assert "TRAIN2,weight=3,text_column=body" in shlex.split(repeat.commands(report)[1])
    tested = ffn_surgery.evaluate(out, data=[data, other], tokens=1000, max={"kl on source 2": 0})
    assert tested.missed[0].startswith("kl on source 2 is")
    assert tested.fitted_share > 0
