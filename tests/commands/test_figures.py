"""A published figure is of those weights, on rows that were not fitted."""

import json
import shutil

import answers
import kinds
import pytest
import tiny
import torch
import yaml
from clusters import do, work
from helpers import edit_json, write_jsonl

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.commands import convert
from ffn_surgery.training.trainer import Trainer

WHOLE = {"tokens": 100_000, "max_length": 64, "batch_tokens": 4096}
TRAIN, OTHER = tiny.sentences(120, 5), tiny.sentences(120, 6)


def rows_file(path, texts):
    if path.suffix == ".txt":
        path.write_text("\n".join(texts))
        return path
    write = kinds.write_csv if path.suffix == ".csv" else write_jsonl
    return write(path, [{"text": text} for text in texts])


@pytest.fixture(scope="module", params=["language model", "classifier"])
def source(request, original, tmp_path_factory):
    if request.param == "language model":
        return original
    return answers.classifier(tmp_path_factory.mktemp("classifier"))[0]


@pytest.fixture(scope="module")
def fitted(source, tmp_path_factory):
    """On all of TRAIN, but for a few rows."""
    folder = tmp_path_factory.mktemp("fitted")
    data = rows_file(folder / "train.jsonl", TRAIN)
    ffn_surgery.convert(source, folder / "out", data=data, held_out_tokens=200, epochs=0.1, **WHOLE)
    return folder / "out"


def published(model, test, out, **options):
    evaluation = out.with_suffix(".json")
    ffn_surgery.evaluate(model, data=test, **options).write(evaluation)
    ffn_surgery.export(model, out, evaluation=evaluation)
    return (out / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "texts"),
    [("copy.csv", TRAIN[::-1]), ("part.txt", TRAIN[30:50]), ("mix.jsonl", TRAIN[:30] + OTHER)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_training_rows_are_no_test_in_any_guise(name, texts, fitted, tmp_path, out, capsys):
    with pytest.raises(SurgeryError, match="is training data"):
        published(fitted, rows_file(tmp_path / name, texts), out)
    assert "of this data is training data" in capsys.readouterr().err
    assert not out.exists()


def test_a_true_test_is_shown_and_a_few_shared_rows_are_owned_up_to(fitted, tmp_path, out):
    card = published(fitted, rows_file(tmp_path / "a.csv", OTHER), out)
    assert "--data TEST" in card
    assert "this data" not in card
    card = published(out, rows_file(tmp_path / "b.csv", OTHER + TRAIN[:3]), tmp_path / "again")
    assert card.index("% of this data is training data") < card.index("KL from")


def test_the_record_of_rows_is_private_and_its_absence_is_said(fitted, source, tmp_path, out):
    moved = shutil.copytree(fitted, tmp_path / "moved")
    assert [*moved.rglob("*.safetensors")] == [moved / "model.safetensors"]
    with pytest.raises(SurgeryError, match="is training data"):
        published(moved, rows_file(tmp_path / "a.jsonl", TRAIN[::-1]), out, original=source)
    card = published(moved, rows_file(tmp_path / "b.jsonl", OTHER), out, original=source)
    assert "It is not known whether this data shares rows" in card


@pytest.mark.slow
def test_every_round_of_a_recovery_counts_and_so_does_a_checkpoint(fitted, tmp_path, out):
    data = rows_file(tmp_path / "other.jsonl", OTHER)
    job = {"converted": fitted, "out": out, "data": data, **WHOLE, "batch_tokens": 64}
    job |= {"accumulation": 1, "tokens": 6000}
    do(job | {"held_out_tokens": 100, "stop_after": 12})
    ffn_surgery.export(work(out), tmp_path / "early")
    do(job | {"held_out_tokens": 100})
    ffn_surgery.export(out, tmp_path / "late")
    early, late = (ffn_surgery.evaluate(tmp_path / name, data=data) for name in ("early", "late"))
    assert 0.05 < early.fitted_share < 0.8 < late.fitted_share
    assert (
        ffn_surgery.evaluate(tmp_path / "late", data=fitted.with_name("train.jsonl")).fitted_share
        > 0.8
    )


def test_copied_pictures_are_known_by_their_content(tmp_path, out):
    source, options = kinds.checkpoint("photos", tmp_path)
    ffn_surgery.convert(source, out, **options, tokens=100_000, held_out_tokens=64, epochs=0.1)
    (tmp_path / "test").mkdir()
    for number in range(20):
        shutil.copy(options["data"] / f"{number}.png", tmp_path / f"test/new {number}.png")
    assert ffn_surgery.evaluate(out, data=tmp_path / "test").fitted_share >= 0.8


@pytest.mark.slow
def test_run_leaves_out_figures_on_a_copy_of_its_data(original, tmp_path, out, capsys):
    train, test = (str(rows_file(tmp_path / name, TRAIN)) for name in ("a.jsonl", "b.csv"))
    job = {"model": str(original), "out": str(out), "data": train, "evaluate": {"data": test}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | tiny.BRIEF))
    assert ffn_surgery.run(tmp_path / "job.yaml").evaluation is None
    assert "rows that were fitted" in capsys.readouterr().err


@pytest.fixture
def runs_of_tokens(monkeypatch):
    """What the models were really given, as runs of eight tokens."""
    seen = {name: set() for name in ("fitted", "held out", "trained", "measured")}

    def watch(owner, function, name, place):
        def watched(*arguments, real=getattr(owner, function)):  # noqa: B008
            given = getattr(arguments[place], "batches", arguments[place])
            for batch in (batch for each in given for batch in getattr(each, "batches", [each])):
                for ids in batch.load()["input_ids"].tolist():
                    runs = (tuple(ids[at : at + 8]) for at in range(len(ids) - 7))
                    seen[name] |= {run for run in runs if 0 not in run}
            return real(*arguments)

        monkeypatch.setattr(owner, function, watched)

    watch(convert, "operate", "fitted", 1)
    watch(convert, "on_sources", "held out", 2)
    watch(Trainer, "accumulate", "trained", 1)
    watch(Trainer, "measure", "measured", 1)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [(150, 600), (600, 150)])
@pytest.mark.parametrize("how", ["same", "moved", "more rows", "another format"])
def test_no_row_crosses_between_held_out_and_fitted(
    how, first, then, source, runs_of_tokens, tmp_path, out
):
    texts, converted = tiny.sentences(200, 7), tmp_path / "converted"
    data = rows_file(tmp_path / "a.jsonl", texts)
    ffn_surgery.convert(source, converted, data=data, held_out_tokens=first, epochs=0.1, **WHOLE)
    if how == "moved":
        shutil.rmtree(work(converted))
    elif how == "more rows":
        data = rows_file(tmp_path / "b.jsonl", texts + OTHER)
    elif how == "another format":
        data = rows_file(tmp_path / "b.txt", texts)
    options = {"original": source, "held_out_tokens": then, "evaluations": 1, **WHOLE}
    # Still more than one pass.
    options["tokens"] = 20_000
    stage = ffn_surgery.recover(converted, out, data=data, **options).stages[-1]
    seen = runs_of_tokens
    assert all(seen.values())
    assert not seen["measured"] & (seen["fitted"] | seen["trained"])
    assert not seen["held out"] & seen["trained"]
    assert not stage.fitted_share


@pytest.mark.slow
def test_more_is_held_out_where_the_record_shows_rows_that_were_not_fitted(
    source, data, runs_of_tokens, tmp_path, out
):
    options = {"data": data, "tokens": 1000, "max_length": 64}
    ffn_surgery.convert(source, tmp_path / "converted", held_out_tokens=100, epochs=0.1, **options)
    report = ffn_surgery.recover(tmp_path / "converted", out, held_out_tokens=900, **options)
    assert report.stages[-1].held_out_tokens == pytest.approx(900, abs=64)
    again = ffn_surgery.recover(out, tmp_path / "again", held_out_tokens=900, **options)
    before, after = again.stages[-1].before, report.stages[-1].after
    assert before == pytest.approx({name: after[name] for name in before})
    assert not runs_of_tokens["measured"] & (runs_of_tokens["fitted"] | runs_of_tokens["trained"])


@pytest.mark.slow
def test_held_out_rows_that_can_only_be_fitted_ones_are_owned_up_to(fitted, tmp_path, out):
    def is_fitted(text):
        return ffn_surgery.evaluate(fitted, data=rows_file(tmp_path / "a.txt", [text])).fitted_share

    data = rows_file(tmp_path / "b.jsonl", [*filter(is_fitted, TRAIN[:16])])
    stage = ffn_surgery.recover(fitted, out, data=data, tokens=512, max_length=64).stages[-1]
    assert stage.fitted_share == 1
    assert "was fitted on these held-out rows" in (out / "README.md").read_text()


@pytest.fixture
def retrained(converted, tmp_path):
    model = tiny.load(converted)
    with torch.no_grad():
        model.transformer.ln_f.weight[0] += 0.5
    shutil.copy(converted / "report.json", tiny.save(model, tmp_path / "retrained"))
    return tmp_path / "retrained"


def test_figures_of_earlier_weights_are_left_out_for_good(
    retrained, converted, original, data, tmp_path, out
):
    stage = json.loads((converted / "report.json").read_text())["stages"][0]
    old = f"{stage['after']['kl']:.4f}", stage["samples"][0]["input"], "when refined"
    assert all(figure in (converted / "README.md").read_text() for figure in old)
    ffn_surgery.export(retrained, tmp_path / "first")
    ffn_surgery.export(tmp_path / "first", out)
    for view in ("README.md", "report.html"):
        assert "weights were changed" in (text := (out / view).read_text())
        assert not any(figure in text for figure in old)

    options = {"data": data, "original": original, **tiny.BRIEF}
    stage = ffn_surgery.recover(retrained, tmp_path / "recovered", **options).stages[-1]
    card = (tmp_path / "recovered/README.md").read_text()
    assert "weights were changed" in card
    assert f"{stage.after['kl']:.4f}" in card


def test_an_evaluation_does_not_outlive_its_weights(converted, tmp_path, out):
    assert "--data TEST" in published(converted, rows_file(tmp_path / "a.txt", OTHER), out)
    model = tiny.load(out)
    model.transformer.ln_f.weight.data[0] += 0.5
    model.save_pretrained(out)
    assert ffn_surgery.export(out, tmp_path / "later").evaluation is None


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_saving_again_is_no_change(dtype, converted, tmp_path, out):
    ffn_surgery.export(converted, tmp_path / "first", dtype=dtype, max_shard_size="50KB")
    saved = tiny.save(tiny.load(tmp_path / "first"), tmp_path / "saved")
    shutil.copy(tmp_path / "first/report.json", saved)
    assert not any(stage.weights_changed for stage in ffn_surgery.export(saved, out).stages)


def test_an_earlier_releases_figures_are_not_vouched_for(converted_copy, out):
    stages = json.loads((converted_copy / "report.json").read_text())["stages"]
    del stages[0]["run_id"], stages[0]["weights_sha256"]
    recovered = stages[0] | {"command": "recover", "held_out_tokens": 9999}
    edit_json(converted_copy / "report.json", stages=[*stages, recovered])
    ffn_surgery.export(converted_copy, out)
    card = (out / "README.md").read_text()
    assert "did not record which weights" in card
    assert "was fitted on these held-out rows" in card
