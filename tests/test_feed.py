"""Streamed data: every row once, in an order that follows from the seed and the step."""

import random
from itertools import islice

import pytest
import torch
from helpers import write_jsonl

from ffn_surgery.config import DataOptions
from ffn_surgery.data import deck
from ffn_surgery.data.deck import Card, Deal, Deck
from ffn_surgery.data.tokens import TokenReader
from ffn_surgery.data.windows import shuffled, windows
from ffn_surgery.tasks.batch import Corpus
from ffn_surgery.tasks.causal_lm import window_batch
from ffn_surgery.training.feed import Cursor, Feed

ROUND = 700


@pytest.fixture(params=["local", "hub"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setattr(deck, "STRETCH_BYTES", 1000)
    return write_jsonl(tmp_path / "a.jsonl", []) if request.param == "local" else "someone/corpus"


def feed(source, rows, tokens, folder, seed=0, cursor=Cursor()):  # noqa: B008
    """Row n has the tokens 7n to 7n + 6."""

    def encode(texts):
        return [list(range(7 * int(text), 7 * int(text) + 7)) for text in texts]

    def batches(stream, count):
        return [window_batch(*each) for each in windows(stream, count, 7, 35, [])]

    def later(round_, start, count):
        stream, taken, _ = reader.more(start, count)
        return Corpus(batches(stream, count), [], "", taken=taken)

    options = DataOptions(data=source, tokens=tokens, seed=seed)
    texts = (f"{row:030}" for row in range(rows))
    reader = TokenReader(texts, options, encode, Deal("recover", ROUND, 70, folder=folder))
    first = Corpus(batches(reader.train, ROUND), [], "", {}, 0, reader.deck, reader.taken, later)
    return Feed(first, tokens, ROUND, cursor, lambda work: work()), reader.held_out.tolist()


def ids(steps):
    return [
        i for step in steps for b in step.batches for i in b.inputs["input_ids"][b.mask].tolist()
    ]


@pytest.mark.parametrize(("rows", "tokens"), [(5000, 9100), (1500, 10**9)])
def test_no_token_comes_twice_or_from_the_held_out_rows(rows, tokens, source, tmp_path):
    stream, held_out = feed(source, rows, tokens, tmp_path)
    steps = list(stream.steps(3))
    seen, done = ids(steps), [step.done for step in steps]
    assert len(seen) == len({*seen} - {*held_out})
    assert len(seen) == pytest.approx(min(tokens, 7 * rows - 70), abs=70)
    assert done == sorted({*done})
    assert done[-1] == 1
    assert seen != ids(feed(source, rows, tokens, tmp_path, seed=1)[0].steps(3))


@pytest.mark.parametrize("seed", range(4))
def test_a_cursor_leads_to_the_rest_of_the_steps(seed, source, tmp_path):
    rng = random.Random(seed)
    size, each = (rng.choice([900, 5000]), 9000), rng.randrange(1, 30)
    steps = list(feed(source, *size, tmp_path)[0].steps(each))
    for at in (rng.randrange(len(steps)), len(steps) - 1):
        cursor = Cursor.model_validate_json(steps[at].cursor.model_dump_json())
        rest = list(feed(source, *size, tmp_path, cursor=cursor)[0].steps(each))
        assert ids(rest) == ids(steps[at + 1 :])
        assert [step.done for step in rest] == [step.done for step in steps[at + 1 :]]


def test_small_data_sets_the_length_of_the_run(tmp_path):
    stream, _ = feed(write_jsonl(tmp_path / "a.jsonl", []), 1500, 10**9, tmp_path)
    assert stream.expected_tokens == pytest.approx(7 * 1500, rel=0.15)


def test_an_endless_hub_dataset_is_read_only_as_it_is_needed(tmp_path, monkeypatch):
    def cards():
        while True:
            read.append(text := b"%020d" % len(read))
            yield Card(text, text, len(text), text)

    monkeypatch.setattr(deck, "STRETCH_BYTES", 20_000)
    read, deal = [], Deal("recover", 100, 10, folder=tmp_path)
    dealt = Deck(cards(), DataOptions(data="someone/corpus"), deal, 10**9)
    assert len(read) == 1001
    assert len({*islice(dealt.starting_at(0), 5000)}) == 5000
    assert len(read) <= 6001


def test_shuffling_keeps_every_window_and_mixes_the_batches():
    cut = list(windows(torch.arange(30_000), 29_990, 512, 1024, []))
    mixed = shuffled(cut, "salt")
    assert sorted(row.tolist() for rows, _ in mixed for row in rows) == sorted(
        row.tolist() for rows, _ in cut for row in rows
    )
    assert max(int(rows[:, 0].max() - rows[:, 0].min()) for rows, m in mixed if m.all()) > 10_000
