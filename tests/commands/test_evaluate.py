"""Metrics against the field's own libraries, and limits."""

import json
import random

import jiwer
import kinds
import numpy as np
import pytest
import sacrebleu
import tiny
import torch
import transformers
from helpers import write_jsonl
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.data.labels import number
from ffn_surgery.tasks import statistics
from ffn_surgery.tasks.classification import Classification
from ffn_surgery.tasks.seq2seq import Seq2Seq
from ffn_surgery.tasks.speech import SpeechSeq2Seq


def garbled(seed):
    rng, references = random.Random(seed), [text[:-1] for text in tiny.sentences(40, seed)]
    return [
        " ".join(w for w in text.split() if rng.random() > 0.2) for text in references
    ], references


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_those_of_the_fields_libraries(seed):
    written, references = garbled(seed)
    pairs = list(zip(written, references, strict=True))
    assert Seq2Seq.text_score(None, pairs)["bleu"].value == pytest.approx(
        sacrebleu.corpus_bleu(written, [references]).score
    )
    shouted = [(text.upper() + "!", reference) for text, reference in pairs]
    assert SpeechSeq2Seq.text_score(None, shouted)["wer"].value == pytest.approx(
        jiwer.wer(references, written)
    )
    answers, labels = np.random.default_rng(seed).integers(30, size=(2, 60))
    assert Classification.score(None, answers, labels)["f1"].value == pytest.approx(
        f1_score(labels, answers, average="macro")
    )
    assert statistics.spearman(answers, labels).value == pytest.approx(
        spearmanr(answers, labels)[0]
    )


def test_an_interval_has_the_textbook_width_and_a_paired_one_is_narrower():
    values = np.random.default_rng(0).normal(size=2000)
    low, high = statistics.mean(values).interval()
    assert high - low == pytest.approx(2 * 1.96 / 2000**0.5, rel=0.12)
    assert statistics.mean(values + 1).minus(statistics.mean(values)).interval() == pytest.approx(
        (1, 1)
    )


def test_neighbours_survive_a_rotation_and_not_a_shuffle():
    vectors = torch.nn.functional.normalize(
        torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    ).numpy()
    turned, shuffled = (
        statistics.vector_agreement(list(v), list(vectors))
        for v in (vectors[:, ::-1], vectors[::-1])
    )
    assert turned["neighbour_overlap"].value == 1
    assert shuffled["neighbour_overlap"].value < 0.15


def test_perplexity_follows_the_published_protocol(original, tmp_path):
    lines = [" \n" if index % 3 else f" {text} \n" for index, text in enumerate(tiny.sentences(40))]
    (tmp_path / "test.txt").write_text("".join(lines), encoding="utf-8")
    text = "\n\n".join(line if line.strip() else "" for line in lines)
    model, windows = tiny.load(original), torch.tensor(tiny.tokenizer()(text).input_ids).split(64)
    losses = [model(ids[None], labels=ids[None]).loss.item() for ids in windows]
    expected = np.exp(np.average(losses, weights=[len(ids) - 1 for ids in windows]))
    result = ffn_surgery.evaluate(original, data=tmp_path / "test.txt")
    assert result.metrics["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert "kl" not in result.metrics


def test_accuracy_is_that_of_the_pipeline_and_counts_repeated_rows(tmp_path):
    source, _ = kinds.checkpoint("sentiment", tmp_path)
    texts = kinds.short_texts(50) * 2
    said = [
        each["label"] for each in transformers.pipeline("text-classification", str(source))(texts)
    ]
    other = {"LABEL_0": "label_1", "LABEL_1": "0"}
    labels = [*(other[label] for label in said[:30]), "", *said[31:]]
    data = kinds.write_csv(
        tmp_path / "a.csv", [{"Text": t, "Label": x} for t, x in zip(texts, labels, strict=True)]
    )
    result = ffn_surgery.evaluate(source, data=data)
    assert (result.examples, result.labelled, result.metrics["correct"]) == (100, 99, 69)


def test_entity_f1_is_seqevals_on_each_words_first_token(tmp_path):
    source, options = kinds.checkpoint("entities", tmp_path)
    rows = [json.loads(line) for line in options["data"].read_text().splitlines()]
    model = transformers.AutoModelForTokenClassification.from_pretrained(source)

    def tags(words):
        encoded = tiny.encoder_tokenizer()(words, is_split_into_words=True, return_tensors="pt")
        best = model(**encoded).logits[0].argmax(-1)
        return [kinds.TAGS[best[encoded.word_to_tokens(word).start]] for word in range(len(words))]

    expected = entity_f1([row["ner_tags"] for row in rows], [tags(row["tokens"]) for row in rows])
    assert ffn_surgery.evaluate(source, **options).metrics["f1"] == pytest.approx(expected)


def test_labels_that_are_not_the_models_give_no_accuracy(tmp_path):
    source, _ = kinds.checkpoint("sentiment", tmp_path)
    rows = [
        {"text": text, "label": 1 + index % 2} for index, text in enumerate(kinds.short_texts(20))
    ]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    assert "accuracy" not in ffn_surgery.evaluate(source, data=data).metrics
    with pytest.raises(SurgeryError, match="label 2 is not one of the model's"):
        ffn_surgery.evaluate(source, data=data, target_column="label")


def test_scores_may_have_a_decimal_comma_unless_it_is_ambiguous():
    assert [number(text) for text in ("2,5", " 2.5", "0,125", 3)] == [2.5, 2.5, 0.125, 3]
    with pytest.raises(SurgeryError, match="decimal point"):
        number("1,234")


@pytest.mark.parametrize(
    ("limits", "status", "message"),
    [
        ("--max kl=1 --min agreement=0.1 --max perplexity_change=500", 0, "perplexity"),
        ("--max kl=1 --max perplexity=1", 3, "above the limit of 1"),
        ("--min agreement=1.5", 3, "below the limit of 1.5"),
        ("--min bleu=20", 3, "bleu was not measured"),
        ("--min acuracy=0.9", 1, "Did you mean `accuracy`"),
        ("--max kl", 1, "kl=0.1"),
    ],
)
def test_limits_set_the_exit_status(limits, status, message, converted, data, capsys):
    assert (
        main(["evaluate", str(converted), "--data", str(data), "--tokens", "300", *limits.split()])
        == status
    )
    assert message in "".join(capsys.readouterr())
