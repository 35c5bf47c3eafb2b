import random

import kinds
import pytest
import torch
from helpers import streamed

import ffn_surgery
from ffn_surgery.config import ConvertOptions
from ffn_surgery.data.batch import count_tokens
from ffn_surgery.data.variety import varied_first
from ffn_surgery.data.windows import windows
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.tasks.choose import choose_task


def narrow_and_broad(seed):
    """Four texts in five use the same 20 words."""
    rng = random.Random(seed)
    sizes = (rng.choice([20, 20, 20, 20, 5000]) for _ in range(1000))
    return [rng.choices(range(size), k=rng.randint(5, 30)) for size in sizes]


@pytest.mark.parametrize("seed", range(3))
def test_the_first_texts_have_more_different_words(seed):
    texts = narrow_and_broad(seed)
    order = varied_first(texts, 3000)
    assert sorted(order) == list(range(len(texts)))

    def words(indices):
        return len(set([word for index in indices for word in texts[index]][:3000]))

    assert words(order) > 2 * words(range(len(texts)))
    assert varied_first(texts, 10**6) == list(range(len(texts)))


def test_the_choice_is_spread_over_all_the_texts():
    texts = [[index % 7] * 9 + [index if index % 100 == 0 else 0] for index in range(3200)]
    assert len({index // 400 for index in varied_first(texts, 3200)[:320]}) == 8


@pytest.mark.parametrize("tokens", [1, 700, 3000, 10**6])
def test_varied_windows_are_runs_of_the_stream_that_never_overlap(tokens):
    stream = torch.randperm(5000, generator=torch.Generator().manual_seed(0))
    places = stream.argsort()
    cut = windows(stream, tokens, 300, 512, [], varied=True)
    runs = [places[row[real]] for ids, mask in cut for row, real in zip(ids, mask, strict=True)]
    assert all((run.diff() == 1).all() for run in runs)
    assert len(torch.cat(runs).unique()) == sum(map(len, runs)) == min(tokens, 5000)


def test_varied_windows_pass_over_repetition():
    stream = torch.arange(8192).where(torch.arange(8192) % 256 >= 192, 0)
    plain, varied = (
        torch.cat([ids for ids, _ in windows(stream, 1024, 32, 64, [], varied)])
        for varied in (False, True)
    )
    assert (len(plain.unique()), len(varied.unique())) == (1, 1024)


def test_variety_changes_neither_the_budget_nor_the_held_out_rows(tmp_path):
    source, given = kinds.checkpoint("sentiment", tmp_path)
    loader = Loader(Source.locate(str(source), None, False))
    task = choose_task(
        loader, ConvertOptions.resolve(model=source, out="out", **given, tokens=1500)
    )
    model = loader.model(torch.device("cpu"))
    fair, varied = (streamed(task, model, 200, round_tokens=size) for size in (1500, None))

    def rows(batches):
        return {tuple(row) for batch in batches for row in batch.load()["input_ids"].tolist()}

    assert rows(varied.held_out) == rows(fair.held_out)
    assert not rows(varied.batches) & rows(varied.held_out)
    assert count_tokens(varied.batches) == pytest.approx(1500, abs=70)
    # Some rows are joined in twos.
    assert len(rows(varied.batches)) < len(rows(fair.batches))


@pytest.mark.parametrize(("name", "factor"), [("translation", 2), ("speech", 1), ("sentiment", 1)])
def test_each_stack_of_a_text_encoder_decoder_gets_the_default_budget(name, factor, tmp_path):
    source, _ = kinds.checkpoint(name, tmp_path)
    default, given = (
        ffn_surgery.inspect(source, **options).estimate.disk
        for options in ({}, {"tokens": factor * 128_000})
    )
    assert default == given
