"""A file as people save it gives the clean file's figures, or a message that names the cause."""

import bz2
import csv
import gzip
import json
import lzma
import math

import answers
import kinds
import pandas
import pytest
import tiny
from helpers import write_jsonl

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model, rows = answers.classifier(folder / "model")
    return model, rows, ffn_surgery.evaluate(model, data=write_jsonl(folder / "a.jsonl", rows))


def table(rows, separator="\t", header=("text", "label")):
    lines = [*filter(None, [header]), *(row.values() for row in rows)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


def zstd(content):
    return pytest.importorskip("compression.zstd").compress(content)


def framed(orient, index=None):
    return lambda rows: pandas.DataFrame(rows, index and map(index, rows)).to_json(orient=orient)


FORMS = {
    **{f"{how}.json": framed(how) for how in ("columns", "index", "split", "table", "records")},
    "named rows.json": framed("columns", lambda row: f"id {row['text']}"),
    "named rows by index.json": framed("index", lambda row: f"id {row['text']}"),
    "wrapped.json": lambda rows: json.dumps({"version": "1.0", "data": rows}),
    "tabs.txt": table,
    "own names.txt": lambda rows: table(rows, header=("review", "label")),
    "commas.txt": lambda rows: table(rows, ","),
    "excel.txt": lambda rows: table(rows).replace("\n", "\r\n").encode("utf-16"),
    "no mark.tsv": lambda rows: table(rows).encode("utf-16-le"),
    "western.csv": lambda rows: table(rows, ";").encode("cp1252"),
    "late accent.csv": lambda rows: ("\n" * 200_000 + table(rows, ",")).encode("cp1252"),
    "joined.csv": lambda rows: "".join("\ufeff" + table(p, ",") for p in (rows[:9], rows[9:])),
    "two cases.jsonl": lambda rows: "\n".join(
        json.dumps({key.upper(): row[key] for key in row} if at % 2 else row)
        for at, row in enumerate(rows)
    ),
    "a.tsv.gz": lambda rows: gzip.compress(table(rows).encode("cp1252")),
    "a.tsv.bz2": lambda rows: bz2.compress(table(rows).encode()),
    "a.tsv.xz": lambda rows: lzma.compress(table(rows).encode()),
    "a.tsv.ZST": lambda rows: zstd(table(rows).encode()),
}


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_figures(name, classifier, tmp_path):
    model, rows, clean = classifier
    result = ffn_surgery.evaluate(model, data=written(tmp_path / name, FORMS[name](rows)))
    assert (result.tokens, result.metrics["correct"]) == (clean.tokens, len(rows))


def test_files_whose_headers_differ_in_case_are_one_table(classifier, tmp_path):
    model, rows, _ = classifier
    written(tmp_path / "a.csv", table(rows[:20], ","))
    written(tmp_path / "b.csv", table(rows[20:50], ",", ("Text ", "LABEL")))
    written(tmp_path / "c.csv", table(rows[50:], ",", ("body", "label")))
    result = ffn_surgery.evaluate(model, data=tmp_path)
    assert result.metrics["correct"] == 50
    assert result.skipped_rows == {"it has no column `text`": 10}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.json", "a.csv"])
def test_an_empty_cell_costs_its_own_row_or_label(name, classifier, tmp_path):
    model, rows, _ = classifier
    rows = [{**rows[0], "text": math.nan}, {**rows[1], "label": math.nan}, *rows[2:]]
    if name == "a.jsonl":
        write_jsonl(tmp_path / name, rows)
    else:
        getattr(pandas.DataFrame(rows), f"to_{name[2:]}")(tmp_path / name)
    result = ffn_surgery.evaluate(model, data=tmp_path / name)
    assert (result.examples, result.metrics["correct"]) == (59, 58)
    assert result.skipped_rows == {"it is empty": 1}


def test_a_language_model_counts_nan_and_reads_a_number_as_text(original, tmp_path):
    rows = [{"text": text} for text in (*tiny.sentences(5), math.nan, 1984)]
    odd = ffn_surgery.evaluate(original, data=write_jsonl(tmp_path / "a.jsonl", rows))
    rows[-2:] = {"text": ""}, {"text": "1984"}
    clean = ffn_surgery.evaluate(original, data=write_jsonl(tmp_path / "b.jsonl", rows))
    assert odd.metrics["perplexity"] == clean.metrics["perplexity"]
    assert odd.skipped_rows == {"it is empty": 1}


@pytest.mark.parametrize("columns", [["text"], ["text", "label"], ["label", "text"]], ids=" ".join)
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_stray_quotes_swallow_no_rows(name, separator, columns, classifier, tmp_path):
    model, rows, _ = classifier
    rows = [{column: row[column] for column in columns} for row in rows]
    for opens, closes in ((3, 40), (45, 52)):
        rows[opens]["text"] = '"' + rows[opens]["text"]
        rows[closes]["text"] += '"'
    wanted = ffn_surgery.evaluate(model, data=write_jsonl(tmp_path / "a.jsonl", rows))
    got = ffn_surgery.evaluate(
        model, data=written(tmp_path / name, table(rows, separator, columns))
    )
    assert (got.examples, got.tokens) == (60, wanted.tokens)


@pytest.mark.parametrize("columns", [["text"], ["text", "label"]], ids=" ".join)
@pytest.mark.parametrize("cell", ["ba\nku", "ba, ku\nmi, zo\nfe", "ba\n\nku\n" * 5 + "mi"])
@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_true_cell_of_several_lines_is_one_row(separator, cell, columns, classifier, tmp_path):
    model, rows, _ = classifier
    frame = pandas.DataFrame([*rows, {"text": cell, "label": 0}])[columns]
    path = tmp_path / ("a.csv" if separator == "," else "a.tsv")
    frame.to_csv(path, sep=separator, index=False, quoting=csv.QUOTE_MINIMAL)
    assert ffn_surgery.evaluate(model, data=path).examples == 61


@pytest.mark.parametrize("opening", ["", "text\n", "Reviews\ntext\n", "sep=,\nsentence\n"])
def test_one_column_loses_no_row_and_gains_none(opening, classifier, tmp_path):
    content = opening + "\n".join(
        text.replace(" ", ", ", bool(opening)) for text in tiny.sentences(9)
    )
    assert (
        ffn_surgery.evaluate(classifier[0], data=written(tmp_path / "a.csv", content)).examples == 9
    )


@pytest.mark.parametrize(
    ("name", "form", "message"),
    [
        ("a.txt", lambda rows: table(rows, header=None), "parted by tabs, but no header"),
        ("a.csv", lambda rows: table(rows[1:], ",", None), "has no header: line 1"),
        ("a.json", lambda rows: json.dumps({"train": rows, "test": rows}), "splits: train, test"),
        ("a.csv", lambda rows: table(rows, ",").encode() + b"\xe9,1\n", "Save it as UTF-8"),
        (
            "a.txt",
            lambda rows: "今日は良い天気ですね\n".encode("shift_jis") * 9,
            "Save it as UTF-8",
        ),
        ("a.txt", lambda rows: bytes(range(256)) * 9, "Save it as UTF-8"),
        ("a.jsonl", lambda rows: '{"text": 1}\n{"text": 2}', "numbers in `text`"),
    ],
)
def test_an_ambiguous_file_is_explained(name, form, message, classifier, tmp_path, capsys):
    model, rows, _ = classifier
    assert main(["evaluate", str(model), "--data", str(written(tmp_path / name, form(rows)))]) == 1
    assert message in capsys.readouterr().err


def test_text_with_tabs_can_still_be_text(classifier, original, tmp_path):
    model, rows, _ = classifier
    data = written(tmp_path / "a.txt", table(rows, header=None))
    assert ffn_surgery.evaluate(model, data=data, text_column="text").examples == 60
    whole = "\n\n".join(data.read_text().splitlines(keepends=True))
    assert ffn_surgery.evaluate(original, data=data).tokens == len(tiny.tokenizer().encode(whole))


@pytest.mark.parametrize(
    "lines",
    [
        ["\tA poem", *(f"\t{text}" for text in tiny.sentences(20))],
        ["1 0 2", "3 1 0", "0 0 7", "4 4 4", ""] * 9,
        [
            f"{name}\t{text}"
            for name, text in zip(["Al", "Bo"] * 5, ["Hi", *tiny.sentences(9)], strict=True)
        ],
    ],
    ids=["indented", "matrices", "dialogue"],
)
def test_prose_is_not_taken_for_a_table(lines, original, tmp_path):
    data = written(tmp_path / "a.txt", "\n".join(lines) + "\n")
    whole = "\n\n".join(line and line + "\n" for line in lines)
    assert ffn_surgery.evaluate(original, data=data).tokens == len(tiny.tokenizer().encode(whole))


def test_a_column_of_splits_divides_a_table(classifier, tmp_path):
    model, rows, _ = classifier
    rows = [row | {"Split": "train" if at < 45 else "Test"} for at, row in enumerate(rows)]
    data = kinds.write_csv(tmp_path / "a.csv", rows)
    result = ffn_surgery.evaluate(model, data=data)
    assert (result.metrics["correct"], result.skipped_rows) == (15, {"it is in another split": 45})
    assert ffn_surgery.evaluate(model, data=data, split="train").examples == 45


@pytest.mark.parametrize(
    ("name", "opening", "line"),
    [
        ("dev.txt", "", "{word} {tag}"),
        ("dev.txt", "-DOCSTART- -X- -X- O\n\n", "{word} NNP B-NP {tag}"),
        ("dev.tsv", "word\ttag\n", "{word}\t{tag}"),
        ("dev.conll", "# id = 1\n", "{number}\t{word}\t{tag}\r"),
    ],
)
def test_conll(name, opening, line, tmp_path):
    model, sentences = answers.tagger(tmp_path / "model")
    blocks = (
        "".join(line.format(number=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(words, 1))
        for words in sentences
    )
    result = ffn_surgery.evaluate(model, data=written(tmp_path / name, opening + "\n".join(blocks)))
    assert (result.labelled, result.metrics["f1"], result.metrics["accuracy"]) == (30, 1, 1)


def test_lists_of_words_in_a_csv_file_are_not_taken_for_text(tmp_path):
    model, _ = answers.tagger(tmp_path / "model")
    data = kinds.write_csv(tmp_path / "a.csv", [{"tokens": ["ba", "ku"], "tags": [0, 1]}])
    with pytest.raises(SurgeryError, match="lists of words that were saved as text"):
        ffn_surgery.evaluate(model, data=data)


def test_squads_own_file_is_its_questions(tmp_path):
    model, options = kinds.checkpoint("answers", tmp_path)
    rows = [json.loads(line) for line in options["data"].read_text().splitlines()][:40]
    rows[0]["answers"]["text"] = []
    paragraphs = [
        {
            "context": row["context"],
            "qas": [{"question": row["question"], "answers": [{"text": t} for t in texts]}] * 2,
        }
        for row in rows
        for texts in [row["answers"]["text"]]
    ]
    articles = [{"title": "A", "paragraphs": part} for part in (paragraphs[:9], paragraphs[9:])]
    nested = written(tmp_path / "dev-v2.0.json", json.dumps({"version": "v2.0", "data": articles}))
    flat, own = (
        ffn_surgery.evaluate(model, data=data)
        for data in (write_jsonl(tmp_path / "a.jsonl", rows * 2), nested)
    )
    assert (own.labelled, own.tokens) == (80, flat.tokens)
    assert own.metrics["f1"] == pytest.approx(flat.metrics["f1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("convert: {width: 1}\nseed: 1\nConvert: {seed: 2}", "`convert` twice, on lines 1 and 3"),
        ("convert:\n  max-length: 8\n  max_length: 9", "`max_length` twice"),
        ("max:\n  kl: 1\n  kl: 2", "`kl` twice"),
    ],
)
def test_a_key_given_twice_in_a_config_is_refused(text, message, original, tmp_path):
    with pytest.raises(SurgeryError, match=message):
        ffn_surgery.inspect(original, config=written(tmp_path / "a.yaml", text))
