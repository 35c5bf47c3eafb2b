"""The stream: every row once a pass, in an order that follows from the seed and the step."""

import math
import os
import random
import subprocess
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count, islice
from multiprocessing import active_children

import pytest
import torch
from helpers import write_jsonl

from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.data import sampler, sources, text_dataset
from ffn_surgery.data.batch import Example
from ffn_surgery.data.dataset import StreamConfig
from ffn_surgery.data.encoder import Encoder
from ffn_surgery.data.left_out import LeftOut
from ffn_surgery.data.sampler import Candidate, Drawn, Sampler
from ffn_surgery.data.stream import Stream, StreamState
from ffn_surgery.data.windows import padded, shuffled, window_batch, windows
from ffn_surgery.recipe import RECIPE

ROUND, CHANGED = 700, 10**6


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

    def augmented(self, batch, layout, generator):
        turn = torch.randint(1, 1000, (), generator=generator)
        return batch | {"input_ids": batch["input_ids"] + CHANGED * turn}

    def check(self, model, batches):
        pass

    def probes(self, model, examples, layout, tokens):
        return []

    def probing(self, model, data, layout, wanted):
        return [window_batch(*padded([torch.full((wanted.tokens,), -1)]))]


@pytest.fixture(params=["text", "rows"])
def kind(request):
    return request.param


@pytest.fixture(params=["local", "hub"])
def place(request, monkeypatch):
    def hub(name, options, buffer_rows):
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
            data = tmp_path / f"{rows.start}-{rows.stop}.jsonl"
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


@pytest.mark.parametrize("rows", [60, 300])
def test_a_budget_beyond_the_data_is_spent_evenly_and_never_on_held_out_rows(rows, opened):
    stream, held_out = opened(rows, 6000, passes=math.inf, labelled=True)
    steps = list(stream.steps(1))
    seen = ids(steps)
    assert len(seen) == pytest.approx(6000, rel=0.02)
    assert steps[-1].done == 1
    assert held_out
    assert {*seen} == {*range(7 * rows)} - {*held_out}
    uses = sorted(Counter(seen).values())
    assert uses[len(uses) // 20] >= 0.6 * uses[-len(uses) // 20]
    assert seen[:100] != seen[len({*seen}) :][:100]


@pytest.mark.parametrize("kind", ["rows"])
def test_only_rounds_with_repeats_are_changed_and_never_labelled_or_held_out_rows(opened):
    stream, held_out = opened(300, 4200, passes=math.inf)
    seen = ids(stream.steps(1))
    assert max(held_out + seen[: 2 * ROUND]) < CHANGED <= min(seen[-3 * ROUND :])
    assert not {each % CHANGED for each in seen} & {*held_out}
    assert len({*seen}) > 4000
    assert max(ids(opened(300, 4200, passes=math.inf, labelled=True)[0].steps(1))) < CHANGED


@pytest.mark.parametrize(("kind", "place"), [("text", "local")])
@pytest.mark.parametrize("rows", [50, 200])
def test_the_original_writes_what_would_take_too_many_passes(rows, opened, monkeypatch):
    def write(model, task, tokens, salt, world):
        salts.append(salt)
        return torch.full([tokens], CHANGED)

    salts = []
    monkeypatch.setattr(text_dataset, "sample_tokens", write)
    monkeypatch.setitem(vars(RECIPE), "most_text_passes", 3)
    seen = ids(opened(rows, 7000, passes=math.inf)[0].steps(1))
    assert len(seen) == 7000
    assert len(salts) == len({*salts}) == 10
    for half in (seen[:3500], seen[3500:]):
        assert sum(each < CHANGED for each in half) == pytest.approx(3 * 7 * rows / 2, rel=0.05)


@pytest.mark.parametrize("kind", ["rows"])
def test_targets_are_written_once_for_all_the_passes(opened, monkeypatch):
    def answered(self, model, examples):
        written.extend(int(each.inputs["input_ids"][0, 0]) for each in examples)
        return [replace(each, unanswered=None) for each in examples]

    written, examples = [], Numbers.examples
    monkeypatch.setattr(Numbers, "answered", answered)
    monkeypatch.setattr(
        Numbers, "examples", lambda *given: [replace(examples(*given)[0], unanswered=True)]
    )
    seen = ids(opened(60, 3500, passes=math.inf)[0].steps(1))
    assert len(seen) == 3500
    assert sorted(written) == [*range(0, 7 * 60, 7)]


def test_passes_over_rows_that_are_all_barred_come_to_an_end(opened, kind):
    (dataset,) = opened(300, 7000, passes=math.inf)[0].datasets
    assert not dataset._take(dataset._from(0), 100, LeftOut(), lambda row: None)


def test_further_passes_over_a_long_source_keep_to_its_last_stretches(monkeypatch):
    monkeypatch.setattr(sampler, "STRETCH_BYTES", 100)
    monkeypatch.setattr(sampler, "STRETCHES_KEPT", 3)
    texts = [b"%010d" % number for number in range(100)]
    candidates = (Candidate(Drawn(text, {}), text, 10, text) for text in texts)
    rows, seen = Sampler(candidates, "salt", 10**9, 1, math.inf), []
    rows.begin(1)
    for rows.floor in range(160):
        seen += [each.identity for each in rows.rows([rows.floor])]
    assert sorted(seen[:100]) == texts
    assert sorted(seen[100:130]) == sorted(seen[130:]) == texts[70:]
    assert len(rows._stretches) <= 4


def test_sources_share_every_part_of_the_run_by_their_weights(opened):
    stream, held_out = opened({range(3000): 3, range(3000, 6000): 1}, 7000)
    seen = ids(stream.steps(1))
    assert len(seen) == pytest.approx(7000, rel=0.01)
    for part in (held_out, *(seen[start : start + 350] for start in range(0, 7000, 350))):
        assert sum(each < 21_000 for each in part) / len(part) == pytest.approx(0.75, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_state_leads_to_the_rest_of_the_steps(seed, opened):
    rng = random.Random(seed)
    rows = [900, 5000, {range(200): 1, range(200, 900): 2}, 90][seed]
    each, how = rng.randrange(1, 30), {"passes": math.inf if seed else 1}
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
def test_a_fault_in_a_row_reaches_the_user_as_it_is(workers, opened, monkeypatch):
    examples = Numbers.examples
    monkeypatch.setattr(Numbers, "examples", lambda self, *_: examples(self, {"text": "!"}, None))
    with pytest.raises(SurgeryError, match=r"A bad row\.\nMend it\."):
        opened(2000, 5000, workers=workers)


@pytest.mark.parametrize(("kind", "place"), [("rows", "local")])
def test_the_disk_holds_a_few_rounds_and_not_the_run(opened, tmp_path):
    (stale := tmp_path / "work 0/ffn_surgery.examples.killed").mkdir(parents=True)
    stream, _ = opened(3000, 20_000)
    files = [len(list(tmp_path.rglob("*.npy"))) for _ in stream.steps(20)]
    assert ROUND / 7 < max(files) < 4 * ROUND / 7
    assert not stale.exists()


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


def test_probing_takes_its_share_out_of_every_round(opened):
    stream, held_out = opened(5000, 4 * ROUND, breadth=0.25)
    seen = ids(stream.steps(1))
    assert len(seen) == pytest.approx(4 * ROUND, abs=28)
    assert seen.count(-1) == ROUND
    assert seen[: len(seen) // 2].count(-1) == pytest.approx(ROUND / 2, rel=0.5)
    assert -1 not in held_out
    assert stream.account()["breadth"] == 0.25


@pytest.mark.parametrize("place", ["local"])
@pytest.mark.parametrize("order", [1, -1])
def test_no_source_trains_on_what_another_holds_out(order, opened):
    overlapping = dict.fromkeys([range(300), range(60, 200)][::order], 1)
    stream, _ = opened(overlapping, 9 * ROUND, passes=math.inf)
    held_out = [{*tokens_of(each.batches)} for each in stream.measured]
    seen = {each % CHANGED for each in ids(stream.steps(1))}
    assert all(held_out)
    assert len(seen) > 1500
    assert not seen & set().union(*held_out)


@pytest.mark.parametrize("place", ["local"])
def test_a_light_source_is_measured_on_more_than_it_counts_for(opened):
    weights = {range(2000): 24, range(3000, 5000): 1}
    stream, held_out = opened(weights, ROUND, held_out_tokens=840)
    assert len(tokens_of(stream.measured[1].batches)) == 210
    assert sum(each >= 21_000 for each in held_out) == 35
