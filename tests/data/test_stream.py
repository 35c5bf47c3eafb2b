"""The stream: every row once a pass, in an order that follows from the seed and the step."""

import os
import random
import subprocess
from collections import Counter
from contextlib import ExitStack
from itertools import count, islice
from multiprocessing import active_children

import pytest
import torch
from helpers import write_jsonl

from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.data import sampler, sources
from ffn_surgery.data.batch import Example
from ffn_surgery.data.dataset import StreamConfig
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.data.sampler import Candidate, Drawn, Sampler
from ffn_surgery.data.stream import Stream, StreamState
from ffn_surgery.data.windows import shuffled, windows

ROUND = 700


class Numbers(Encoder):
    """Row n has the tokens 7n to 7n + 6."""

    tokenizer, length, constants = None, 7, {}

    def __init__(self, data, packs_text, seed):
        self.options = DataOptions(data=data, seed=seed, batch_tokens=35)
        self.packs_text = packs_text

    def token_ids(self, texts):
        return [list(range(7 * int(text[1:]), 7 * int(text[1:]) + 7)) for text in texts]

    def examples(self, row, layout):
        if row["text"][0] == "!":
            raise SurgeryError("A bad row.", "Mend it.")
        inputs = {"input_ids": torch.tensor(self.token_ids([row["text"]]))}
        return [Example(inputs | {"pixels": torch.full((1, 99), os.getpid())}, 7)]

    def check(self, model, batches):
        pass


@pytest.fixture(params=["text", "rows"])
def kind(request):
    return request.param


@pytest.fixture(params=["local", "hub"])
def place(request, monkeypatch):
    def hub(name, options):
        return ({"text": f"n{row:029}"} for row in range(*map(int, name.split("/")))), False

    monkeypatch.setattr(sampler, "STRETCH_BYTES", 1000)
    monkeypatch.setattr(sources, "_dataset", hub)
    return request.param


@pytest.fixture
def opened(kind, place, tmp_path):
    """Each source is a range of rows, and has a weight."""

    def task(rows, seed):
        data = f"{rows.start}/{rows.stop}"
        if place == "local":
            data = tmp_path / f"{rows.start}.jsonl"
            write_jsonl(data, [{"text": f"n{row:029}"} for row in rows])
        return Numbers(data, kind == "text", seed)

    def open_(rows, tokens, seed=0, state=None, **fields):
        weights = rows if isinstance(rows, dict) else {range(rows): 1}
        fields = {"purpose": "recover", "held_out_tokens": 70, "round_tokens": ROUND} | fields
        (folder := tmp_path / f"work {next(numbers)}").mkdir(exist_ok=True)
        config = StreamConfig(tokens=tokens, folder=folder, **fields)
        tasks = {task(each, seed): weight for each, weight in weights.items()}
        stream = stack.enter_context(Stream(config, tasks))
        return stream, tokens_of(stream.start(None, state).held_out)

    numbers = count()
    with ExitStack() as stack:
        yield open_
    assert not list(tmp_path.glob("work */*"))


def tokens_of(batches):
    return [i for b in batches for i in b.at_mask(b.load()["input_ids"][..., None])[:, 0].tolist()]


def ids(steps):
    return [each for step in steps for each in tokens_of(step.batches)]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "tokens"), [(5000, 9100), (1500, 10**9)])
def test_no_token_comes_twice_or_from_the_held_out_rows(rows, tokens, opened):
    stream, held_out = opened(rows, tokens)
    steps = list(stream.steps(3))
    seen, done = ids(steps), [step.done for step in steps]
    assert len(held_out) == 70
    assert len(seen) == len({*seen} - {*held_out})
    assert len(seen) == pytest.approx(min(tokens, 7 * rows - 70), abs=70)
    assert done == sorted({*done})
    assert done[-1] == 1
    assert seen != ids(opened(rows, tokens, seed=1)[0].steps(3))


@pytest.mark.parametrize("place", ["local"])
def test_no_run_fits_on_what_another_run_holds_out(opened):
    runs = (
        opened(400, 2000, purpose="convert", round_tokens=None),
        opened(400, 999, seed=1),
    )
    (train, held_out), (later, held_out_later) = ((ids(s.steps(1)), held) for s, held in runs)
    assert {*held_out} == {*held_out_later}
    assert not {*held_out} & {*train, *later}


@pytest.mark.slow
def test_each_pass_has_every_row_in_another_order(opened):
    stream, held_out = opened(1000, 10**9, passes=3)
    seen = ids(stream.steps(1))
    assert not {*seen} & {*held_out}
    assert Counter(Counter(seen).values())[3] == pytest.approx(6930, abs=150)
    assert max(Counter(seen).values()) == 3
    assert len({*seen[:ROUND]} & {*seen[7000 : 7000 + ROUND]}) < ROUND / 2


def test_a_transform_changes_each_training_row_anew_and_no_other(opened):
    def shifted(row, rng):
        return {"text": f"n{int(row['text'][1:]) + 1000 * rng.randrange(1, 1000)}"}

    stream, held_out = opened(300, 10**9, passes=2, transform=shifted)
    seen = ids(stream.steps(1))
    assert max(held_out) < 7 * 300 < 7000 <= min(seen)
    assert not {each % 7000 for each in seen} & {*held_out}
    assert len({*seen}) > 1.9 * len({each % 7000 for each in seen})


def test_sources_share_every_part_of_the_run_by_their_weights(opened):
    stream, held_out = opened({range(3000): 3, range(3000, 6000): 1}, 7000)
    seen = ids(stream.steps(1))
    assert len(seen) == pytest.approx(7000, rel=0.01)
    for part in (held_out, *(seen[start : start + 350] for start in range(0, 7000, 350))):
        assert sum(each < 21_000 for each in part) / len(part) == pytest.approx(0.75, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_state_leads_to_the_rest_of_the_steps(seed, opened):
    def noisy(row, rng):
        return {"text": f"n{int(row['text'][1:]) + 10_000 * rng.randrange(9)}"}

    rng = random.Random(seed)
    rows = [900, 5000, {range(200): 1, range(200, 900): 2}][seed]
    each, how = rng.randrange(1, 30), {"passes": 1 + seed, "transform": noisy}
    steps = [(ids([step]), *step[1:]) for step in opened(rows, 9000, **how)[0].steps(each)]
    for at in (rng.randrange(len(steps)), len(steps) - 1):
        state = StreamState.model_validate_json(steps[at][2].model_dump_json())
        rest = opened(rows, 9000, state=state, **how)[0].steps(each)
        assert [(ids([step]), *step[1:]) for step in rest] == steps[at + 1 :]


@pytest.mark.parametrize(("kind", "place"), [("rows", "local")])
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_workers_encode_ahead_and_change_nothing(opened):
    alone = ids(opened(2000, 5000)[0].steps(1))
    steps = list(opened(2000, 5000, workers=2)[0].steps(1))
    assert ids(steps) == alone
    encoders = {int(each) for step in steps for each in step.batches[0].load()["pixels"][:, 0]}
    assert len(encoders - {os.getpid()}) == 2 == len(encoders)


@pytest.mark.parametrize(("kind", "place"), [("rows", "local")])
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_workers_outlive_a_schedulers_signal_and_end_with_the_stream(opened):
    before = {*active_children()}
    stream, _ = opened(3000, 14_000, workers=1)
    (worker,) = {*active_children()} - before
    subprocess.run(f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}", shell=True, check=True)
    assert len(ids(stream.steps(1))) == 14_000
    stream.__exit__()
    assert not worker.is_alive()


@pytest.mark.parametrize(("kind", "place"), [("rows", "local")])
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_in_a_row_reaches_the_user_as_it_is(workers, opened):
    with pytest.raises(SurgeryError, match=r"A bad row\.\nMend it\."):
        opened(2000, 5000, workers=workers, transform=lambda row, rng: {"text": "!"})


@pytest.mark.parametrize(("kind", "place"), [("rows", "local")])
def test_the_disk_holds_a_few_rounds_and_not_the_run(opened, tmp_path):
    (stale := tmp_path / "work 0/ffn_surgery.examples.killed").mkdir(parents=True)
    stream, _ = opened(3000, 20_000)
    files = [len(list(tmp_path.rglob("*.npy"))) for _ in stream.steps(20)]
    assert ROUND / 7 < max(files) < 4 * ROUND / 7
    assert not stale.exists()


@pytest.mark.parametrize("place", ["local"])
def test_small_data_sets_the_length_of_the_run(opened):
    assert opened(1500, 10**9)[0].expected_tokens == pytest.approx(7 * 1500, rel=0.15)


def test_an_endless_hub_dataset_is_read_only_as_it_is_needed(monkeypatch):
    def candidates():
        while True:
            read.append(text := b"%020d" % len(read))
            yield Candidate(Drawn(text, {}), text, len(text), text)

    monkeypatch.setattr(sampler, "STRETCH_BYTES", 20_000)
    read, rows = [], Sampler(candidates(), "salt", 10**9, 110)
    rows.begin(10)
    assert len(read) == 1001
    assert len({each.identity for each in islice(rows.rows(count()), 5000)}) == 5000
    assert len(read) <= 6001


def test_shuffling_keeps_every_window_and_mixes_the_batches():
    cut = list(windows(torch.arange(30_000), 29_990, 512, 1024, []))
    mixed = shuffled(cut, "salt")
    assert sorted(row.tolist() for rows, _ in mixed for row in rows) == sorted(
        row.tolist() for rows, _ in cut for row in rows
    )
    assert max(int(rows[:, 0].max() - rows[:, 0].min()) for rows, m in mixed if m.all()) > 10_000
