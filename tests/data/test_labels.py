"""A column of labels has one reading, chosen from all of it, and doubts come before figures."""

import shutil

import answers
import datasets
import kinds
import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from answers import MOODS
from helpers import write_jsonl
from sklearn.metrics import cohen_kappa_score

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.tasks.statistics import kappa

UNNAMED = ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return answers.classifier(tmp_path_factory.mktemp("labels"))


@pytest.fixture
def case(classifier, tmp_path):
    def make(classes, written, own_names=None):
        """A row of class `i` has the label `written[i]`, and is left out if that is None."""
        model = shutil.copytree(classifier[0], tmp_path / "model")
        answers.rename_classes(model, classes)
        rows = [row | {"label": written[row["label"]]} for row in classifier[1]]
        rows = [row for row in rows if row["label"] is not None]
        if not own_names:
            return model, kinds.write_csv(tmp_path / "a.csv", rows), len(rows)
        stored = datasets.Dataset.from_list(rows)
        stored = stored.cast_column("label", datasets.ClassLabel(names=own_names))
        stored.to_parquet(tmp_path / "a.parquet")
        return model, tmp_path / "a.parquet", len(rows)

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    "reading",
    [
        (MOODS, ["Negative", " NEUTRAL", "positive"]),
        (MOODS, [0.0, "1.000e+00", 2]),
        (UNNAMED, ["label_0", 1, "LABEL_2"]),
        (["1", "2", "3"], [0, 1, 2]),
        (["1", "2", "3"], [1, "02", 3.0]),
        (["-1", "0", "1"], [-1, 0, 1]),
        (["0", "1", "2"], [0, 1, 2]),
        (["a", "A", "NA"], ["a", "A", "NA"]),
        (MOODS, [1, 2, 0], ["Positive", "Negative", "Neutral"]),
        (MOODS, [1, 2, 0], ["pos", "neg", "neu"]),
        (MOODS, [0, 1, 2], ["bad", "fair", "good"]),
        (UNNAMED, [0, 1, 2], ["1", "2", "3"]),
        (["2", "1", "0"], [2, 1, 0], ["0", "1", "2"]),
    ],
    ids=str,
)
def test_the_one_reading_that_fits_is_taken(reading, case, capsys):
    model, data, count = case(*reading)
    assert ffn_surgery.evaluate(model, data=data).metrics["correct"] == count
    assert "chance" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reading", "cause", "cure"),
    [
        ((["1", "2", "3"], [1, 2, None]), "two readings", "names"),
        ((["1", "2", "3"], [None, 1, 2]), "two readings", "indices"),
        ((["2", "1", "0"], [2, 1, 0]), "two readings", "names"),
        ((MOODS, [0, 1, -1]), "-1 could be the first class", "indices"),
        ((MOODS, [0, 1, 2], ["bad", "positive", "good"]), "positive for neutral", "indices"),
        ((MOODS, [1, 2, 3]), "label 3 is not one of the model's", None),
        ((MOODS, ["negative", 1, "positive"]), "is not one of the model's", None),
    ],
    ids=str,
)
def test_any_other_column_gives_no_figure_until_it_is_explained(reading, cause, cure, case, capsys):
    model, data, _ = case(*reading)
    assert "accuracy" not in ffn_surgery.evaluate(model, data=data).metrics
    assert cause in capsys.readouterr().err
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.evaluate(model, data=data, target_column="label")
    if cure:
        assert ffn_surgery.evaluate(model, data=data, labels_are=cure).metrics["accuracy"] == 1


def test_rows_beyond_the_sample_decide_too(classifier, case, tmp_path):
    model, data, _ = case(["1", "2", "3"], [None, 1, 2])
    with data.open("a") as file:
        file.write("ba ku,0\n")
    result = ffn_surgery.evaluate(model, data=data, tokens=64)
    assert result.examples < 10
    assert result.metrics["accuracy"] == 1


def test_minus_one_beside_every_class_is_no_label(classifier, tmp_path, capsys):
    model, rows = classifier
    data = write_jsonl(tmp_path / "a.jsonl", [*rows, {"text": "ba", "label": -1}])
    result = ffn_surgery.evaluate(model, data=data)
    assert (result.examples, result.labelled, result.metrics["accuracy"]) == (61, 60, 1)
    assert "-1 is taken to mean no label" in capsys.readouterr().err


def test_chance_is_said_before_the_figures_in_every_view(case, classifier, tmp_path, out, capsys):
    model, data, _ = case(MOODS, [1, 2, 0])
    texts = write_jsonl(tmp_path / "t.jsonl", [{"text": t} for t in kinds.short_texts(300, 1)])
    ffn_surgery.convert(model, tmp_path / "converted", data=texts, **tiny.BRIEF)
    evaluation = ffn_surgery.evaluate(tmp_path / "converted", data=data)
    assert "original scores at or near chance" in capsys.readouterr().err
    evaluation.write(tmp_path / "e.json")
    assert (
        main(
            [
                "export",
                *map(str, (tmp_path / "converted", out, "--evaluation", tmp_path / "e.json")),
            ]
        )
        == 0
    )
    for view in (
        capsys.readouterr().out,
        *((out / n).read_text() for n in ("README.md", "report.html")),
    ):
        assert view.index("near chance") < view.index("accuracy")

    rows = [{"text": t, "label": n % 3 - 1} for n, t in enumerate(kinds.short_texts(300, 1))]
    with pytest.raises(SurgeryError, match="two readings"):
        data = write_jsonl(tmp_path / "b.jsonl", rows)
        ffn_surgery.recover(out, tmp_path / "again", data=data, label_weight=1, **tiny.BRIEF)


def test_scores_that_run_the_wrong_way_are_doubted(tmp_path, capsys):
    model, options = kinds.checkpoint("reranker", tmp_path)
    assert ffn_surgery.evaluate(model, **options).metrics["spearman"] < 0.2
    assert "near chance" in capsys.readouterr().err


def test_tags_named_by_digits(tmp_path):
    model, sentences = answers.tagger(tmp_path / "model")
    answers.rename_classes(model, ["1", "2", "3"])
    rows = [
        {"tokens": [w for w, _ in words], "tags": [kinds.TAGS.index(t) for _, t in words]}
        for words in sentences
    ]
    result = ffn_surgery.evaluate(model, data=write_jsonl(tmp_path / "a.jsonl", rows))
    assert result.metrics["accuracy"] == result.metrics["kappa"] == 1


@pytest.mark.parametrize("as_flags", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
@torch.no_grad()
def test_flags_or_indices_are_told_by_the_whole_column(classes, as_flags, tmp_path):
    kind = {"problem_type": "multi_label_classification"}
    model, rows = answers.bert(tf.BertForSequenceClassification, MOODS[:classes], **kind), []
    for text in kinds.short_texts(60):
        flags = model(**tiny.encoder_tokenizer()(text, return_tensors="pt")).logits[0] > 0
        labels = flags.int() if as_flags else flags.nonzero()[:, 0]
        rows.append({"text": text, "labels": labels.tolist()})
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    metrics = ffn_surgery.evaluate(answers.save(model, tmp_path / "model"), data=data).metrics
    assert metrics["accuracy"] == metrics["kappa"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_kappa_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=200)
    found = np.where(rng.random(200) < 0.4, labels, rng.integers(3, size=200))
    pairs = np.stack([found, labels], 1)
    assert kappa(pairs).value == pytest.approx(cohen_kappa_score(found, labels))
