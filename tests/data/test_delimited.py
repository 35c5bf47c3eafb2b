"""CSV and TSV as people save them."""

import csv
import gzip
import io

import pytest

from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.data.delimited import delimited_rows
from ffn_surgery.data.sources import open_table

HEADER = ["sentence", "label"]
ROWS = [
    ["Well, it is; or not | so.", "1"],
    ['"Quoted," she said', "0"],
    ["two\nlines é", "1"],
    ["NA", "0"],
] * 3


def saved(rows=(HEADER, *ROWS), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


def read(path):
    table = open_table(DataOptions(data=path))
    columns = [table.columns.text(None), table.columns.find("label")]
    return [[row[name] for name in columns if name] for row in table.rows]


FILES = {
    "plain.csv": saved(),
    "WINDOWS.CSV": "\ufeff" + saved().replace("\n", "\r\n"),
    "old mac.csv": saved().replace("\n", "\r"),
    "semicolons.csv": saved(delimiter=";"),
    "hint.csv": "sep=;\n" + saved(delimiter=";"),
    "tabs.csv": saved(delimiter="\t"),
    "tabs.tsv": saved(delimiter="\t"),
    "commas.tsv": saved(),
    "quoted.csv": saved(quoting=csv.QUOTE_ALL),
    "capitals.csv": saved([[" Sentence", "LABEL "], *ROWS]),
    "gaps.csv": saved([[], HEADER, ["", ""], *ROWS, [], [" ", ""]]),
    "title.csv": "Film reviews\n\n" + saved(),
    "padded title.csv": saved([["Film reviews", ""], HEADER, *ROWS], delimiter=";"),
    "pandas.csv": saved([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "trailing.csv": saved([[*row, ""] for row in (HEADER, *ROWS)]),
    "joined.csv": saved([HEADER, *ROWS[:4], HEADER, *ROWS[4:]]),
    "packed.csv.gz": saved(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_clean_files_rows(name, tmp_path):
    content = FILES[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("closer", ['and closes"', 'and "more" too', "and never closes"])
def test_a_quote_in_a_research_tsv_is_just_text(closer, tmp_path):
    rows = [['"It opens', "1"], ["plain", "0"], [closer, "1"]]
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in (HEADER, *rows)))
    assert read(tmp_path / "a.tsv") == rows


def test_one_column_is_not_cut_at_its_punctuation(tmp_path):
    rows = [[f"It is {index}; it is not."] for index in range(9)]
    (tmp_path / "a.csv").write_text(saved([["review"], *rows]))
    assert read(tmp_path / "a.csv") == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sentence,label\na,1\nb,0\nWell, no,1\n", "Line 4 of .* has 3 cells"),
        (b'sentence,label\na,1\n"open,0\nb,1\n', "quotes .* do not pair up"),
        (b"Reviews, 2024\nsentence,label\na,1\n", "Its columns are: Reviews, 2024"),
        (b"text,text\na,b\n", "two columns named `text`"),
        ("sentence,label\nдюжины,1\n".encode("cp1251"), "UTF-8"),
    ],
)
def test_an_ambiguous_file_is_explained(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SurgeryError, match=message):
        read(tmp_path / "a.csv")


def test_decimal_commas_are_not_taken_for_the_separator(tmp_path):
    (tmp_path / "a.csv").write_text("text;score\none;4,5\ntwo;0,25\n")
    assert list(delimited_rows(tmp_path / "a.csv", False)) == [
        {"text": "one", "score": "4,5"},
        {"text": "two", "score": "0,25"},
    ]
