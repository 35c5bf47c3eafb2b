import gzip
import json
import random
import tarfile

import datasets
import pytest
import tiny
import torch
from helpers import write_jsonl

from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions, EvaluateOptions
from ffn_surgery.data.documents import PASSAGE_CHARACTERS, documents, passages, pieces
from ffn_surgery.data.generated import draw
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.sampler import Reservoir
from ffn_surgery.data.sources import open_table
from ffn_surgery.data.windows import benchmark_windows, windows

TEXTS = tiny.sentences(30)
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(source, **options):
    return list(documents(DataOptions(data=source, **options), tiny.tokenizer(), LeftOut()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", "\n".join(LINES).encode()),
        ("WINDOWS.JSONL", "\r\n".join(LINES).encode("utf-8-sig")),
        ("gaps [1].jsonl", "\n\n".join(["", '{"text": ""}', *LINES, '{"text": null}']).encode()),
        ("capital.jsonl", "\n".join(LINES).replace('"text"', '"Text"').encode()),
        ("only.jsonl", "\n".join(LINES).replace('"text"', '"body"').encode()),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("one line.json", json.dumps(TEXTS).encode()),
        ("columns.json", json.dumps({"text": TEXTS}).encode()),
        ("wrapped.json", json.dumps({"data": ROWS}, indent=2).encode()),
        ("packed.jsonl.gz", gzip.compress("\n".join(LINES).encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_as_people_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n \n"])
def test_the_lines_of_a_text_file_are_running_text(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_bytes(newline.join(TEXTS).encode(encoding))
    assert read(tmp_path / "a.txt") == ["\n".join(TEXTS)]


def test_parquet_with_a_column_and_a_prefix(tmp_path):
    table = datasets.Dataset.from_dict({"en": TEXTS, "de": TEXTS[::-1]})
    table.to_parquet(tmp_path / "a.parquet")
    expected = [f"Q: {text}" for text in TEXTS[::-1]]
    assert read(tmp_path / "a.parquet", text_column="DE", prefix="Q: ") == expected


@pytest.mark.parametrize("whole", [True, False])
def test_a_folder_written_by_save_to_disk(whole, tmp_path):
    parts = {"train": ROWS[:20], "validation": ROWS[20:]}
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
    )
    (saved if whole else saved["train"]).save_to_disk(tmp_path)
    assert read(tmp_path) == TEXTS[:20]
    assert not whole or read(tmp_path, split="dev") == TEXTS[20:]


def test_a_single_saved_dataset_is_not_passed_off_as_another_split(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    with pytest.raises(SurgeryError, match="no split `test`"):
        read(tmp_path, split="test")


def with_card(folder, name):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n---\n"
    (folder / "README.md").write_text(card)
    return folder


def test_a_datasets_columns_of_mixed_types_are_decoded(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "name": "c"}]
    rows = [{"text": 'a "b"\nc', "messages": turns}, {"text": 1984, "messages": turns[:1]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(open_table(DataOptions(data=with_card(tmp_path, "a.jsonl"))).rows) == rows


def test_a_webdatasets_pickles_are_not_loaded(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("0.txt", "0.pth"):
            (tmp_path / name).write_text("Some text")
            archive.add(tmp_path / name, name)
    monkeypatch.delattr(torch, "load")
    assert read(with_card(tmp_path, "a.tar"), text_column="txt") == ["Some text"]


def test_a_nested_column_is_found_by_its_last_name(tmp_path):
    rows = [{"translation": {"en": text, "de": "x"}} for text in TEXTS]
    assert read(write_jsonl(tmp_path / "a.jsonl", rows), text_column="en") == TEXTS


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "ku"}]},
        {"chat": [{"from": "human", "value": "ba"}, {"from": "gpt", "value": "ku"}]},
    ],
)
def test_chat_rows_go_through_the_chat_template(row, tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row])) == ["user: ba\nassistant: ku\n"]


def test_a_folder_gives_its_training_split_unless_told_otherwise(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS[:20])
    write_jsonl(tmp_path / "test.jsonl", ROWS[20:])
    assert read(tmp_path) == TEXTS[:20]
    assert read(tmp_path, split="test") == TEXTS[20:]
    with pytest.raises(SurgeryError, match="train, test"):
        read(tmp_path, split="dev")


def test_evaluate_reads_a_split_that_was_not_fitted_on(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS[:20])
    write_jsonl(tmp_path / "dev.jsonl", ROWS[20:])
    assert list(open_table(EvaluateOptions(converted="c", data=tmp_path)).rows) == ROWS[20:]


def test_stray_files_do_not_hide_a_folders_text(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    (tmp_path / "the test of time.txt").write_text("a story")
    (tmp_path / "settings.json").write_text('{"text": "no"}')
    (tmp_path / "empty.txt").touch()
    assert read(tmp_path) == ["\n".join([*TEXTS, "a story"])]


def test_a_hub_name_is_streamed_with_its_configuration(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    load_dataset, calls = datasets.load_dataset, []

    def stand_in_for_the_hub(path, name, **arguments):
        calls.append((path, name, arguments))
        return load_dataset(str(tmp_path), **arguments)

    monkeypatch.setattr(datasets, "load_dataset", stand_in_for_the_hub)
    assert sorted(read("owner/corpus", data_config="en")) == sorted(TEXTS)
    assert calls == [("owner/corpus", "en", {"streaming": True})]


@pytest.mark.parametrize("document", [" ".join(tiny.sentences(900)), "字" * 30_000], ids=len)
def test_a_long_row_is_cut_without_loss(document):
    cut = list(passages(document))
    assert "".join(cut) == document
    assert max(map(len, cut)) <= PASSAGE_CHARACTERS


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer, tiny.encoder_tokenizer])
def test_a_test_text_has_the_same_tokens_in_pieces_as_whole(tokenizer):
    def ids(text):
        return tokenizer()(text, add_special_tokens=False, verbose=False).input_ids

    cut = list(pieces(text := " \n\n".join(tiny.sentences(4000))))
    assert len(cut) > 3
    assert [i for lead, piece in cut for i in ids(lead + piece)[len(ids(lead)) :]] == ids(text)


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_ignores_order_and_repeats_and_spans_the_file(seed):
    texts = tiny.sentences(1000, seed)
    samples = Reservoir("salt", 5000), Reservoir("salt", 5000)
    for sample, stream in zip(
        samples, (texts, random.Random(seed).sample(texts * 2, 2000)), strict=True
    ):
        for text in stream:
            sample.offer(text, text.encode(), len(text))
    drawn = list(samples[0])
    assert drawn == list(samples[1])
    assert 5000 <= sum(map(len, drawn)) < 5000 + len(drawn[-1])
    assert 300 < sum(map(texts.index, drawn)) / len(drawn) < 700


@pytest.mark.parametrize("seed", range(10))
def test_windows_hold_every_token_once_and_reach_the_last_position(seed):
    rng = random.Random(seed)
    stream, opening = torch.arange(rng.randrange(4000, 6000)), [9999] * rng.randrange(2)
    max_length = rng.choice([8, 100, 512])
    cut = list(windows(stream, 10**6, max_length, rng.choice([1, 300, 1024]), opening))
    body = slice(len(opening), None)
    assert torch.equal(torch.cat([ids[:, body][mask[:, body]] for ids, mask in cut]), stream)
    assert max(ids.shape[1] for ids, _ in cut) == max_length
    assert all(row[: len(opening)].tolist() == opening for ids, _ in cut for row in ids)


def test_a_small_budget_is_spread_over_the_stream_without_overlap():
    taken = torch.cat(
        [ids[mask] for ids, mask in windows(torch.arange(80_000), 9999, 512, 1024, [])]
    )
    assert len(taken) == len(taken.unique()) == 9999
    assert (taken // 10_000).bincount().min() > 500


@pytest.mark.parametrize("tokens", [64, 999, 5000, 10**6])
def test_benchmark_windows_lie_end_to_end_or_evenly_apart(tokens):
    cut = benchmark_windows(torch.arange(5000), tokens, 128, 512, [])
    rows = [row[real] for ids, mask in cut for row, real in zip(ids, mask, strict=True)]
    assert len(torch.cat(rows).unique()) == sum(map(len, rows)) == min(tokens, 5000)
    assert all(row[0] % 128 == 0 for row in rows)
    assert tokens == 64 or rows[-1][0] > 4000


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.0, 0.1, 0.6, 0.3, 0.0])
    drawn = draw(probabilities.log().expand(20_000, -1), torch.Generator().manual_seed(0))
    assert torch.allclose(drawn.bincount(minlength=5) / 20_000, probabilities, atol=0.01)
    assert set(drawn.tolist()) == {1, 2, 3}
