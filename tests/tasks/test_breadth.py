"""What is fitted on beside the data, and the probes that show what the data would hide."""

import random

import kinds
import pytest
import tiny
import torch
from helpers import streamed

import ffn_surgery
from ffn_surgery.config import DataOptions
from ffn_surgery.data.generated import FREE, continued
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.runtime.distributed import ONE_PROCESS
from ffn_surgery.tasks import shifts
from ffn_surgery.tasks.choose import choose_task
from ffn_surgery.tasks.texts import openings, probe_texts
from ffn_surgery.tasks.words import Neighbourhoods, rarest


def opened(source, **options):
    loader = Loader(Source.locate(str(source), None, False))
    return choose_task(loader, DataOptions(**options)), loader.model(torch.device("cpu"))


def test_no_probe_shares_four_words_with_an_opening():
    def runs(text):
        words = text.split()
        return {tuple(words[at : at + 4]) for at in range(len(words) - 3)}

    fitted = set().union(*map(runs, openings()))
    assert len(fitted) > 500
    assert not any(fitted & runs(each.text) for each in probe_texts())


def test_neighbourhoods_lie_around_words_that_the_data_lacks():
    model, words = tiny.model("gpt2"), torch.arange(4, 384)
    groups = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))
    model.transformer.wte.weight += 10 * groups.repeat_interleave(8, 0)
    lacking = rarest(words, [torch.arange(200)])
    assert lacking.tolist() == [*range(200, 384)]
    drawn = Neighbourhoods(model, words, lacking).drawn(20, 8, torch.Generator().manual_seed(0))
    assert (drawn // 8 == drawn[:, :1] // 8).all()
    assert drawn.min() >= 200


def test_prompts_of_any_length_are_kept_whole(original):
    task, model = opened(original, max_length=16)
    prompts = torch.tensor([[5, 6, FREE, FREE], [7, 8, 9, 10]])
    ids = continued(model, task, lambda rows, generator: prompts, (2, 16), "", ONE_PROCESS)
    assert ids.shape == (2, 16)
    assert ids[:, :4].where(prompts != FREE, FREE).equal(prompts)
    assert ids.min() >= 0


@pytest.mark.parametrize(
    ("known", "shape"),
    [(shifts.PICTURES, (2, 3, 20, 24)), (shifts.WAVES, (2, 900)), (shifts.SPECTRA, (2, 20, 30))],
)
def test_a_shift_changes_the_signal_and_keeps_its_shape_and_scale(known, shape):
    signal = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for shift in known.values():
        one, again = (shift(signal.clone(), torch.Generator().manual_seed(1)) for _ in range(2))
        assert one.shape == shape
        assert one.equal(again)
        assert (one - signal).std() > 0.1
        assert 0.2 < one.std() < 3
        assert shift(torch.zeros(shape), torch.Generator()).isfinite().all()


@pytest.mark.parametrize("name", ["masked", "reranker", "translation", "photos", "ctc", "speech"])
def test_a_share_of_the_batches_are_new_inputs_without_labels(name, tmp_path):
    source, options = kinds.checkpoint(name, tmp_path)
    task, model = opened(source, **options, tokens=1000, batch_tokens=60)
    batches = streamed(task, model, 100, breadth=0.3, scored=True).batches
    own = {id(batch) for batch in task.stream._first[0].batches}
    plain, probing = ([b for b in batches if (id(b) in own) == is_own] for is_own in (True, False))
    assert sum(batch.tokens for batch in probing) == pytest.approx(300, abs=40)
    assert {label for batch in probing for label in batch.labels} == {None}

    key = next(k for k in plain[0].load() if k.startswith(("input_", "pixel_")))
    changed = [batch.load()[key] for batch in probing]
    assert not any(new.equal(batch.load()[key]) for new in changed for batch in plain)
    if key == "input_ids":
        assert all((ids[:, -1] == task.tokenizer.sep_token_id).all() for ids in changed)


@pytest.mark.slow
def test_probing_keeps_what_narrow_data_loses_and_the_worst_is_shown(original, tmp_path, capsys):
    narrow = tmp_path / "narrow.txt"
    rng = random.Random(0)
    narrow.write_text("\n".join("".join(rng.choices("0123456789+-", k=80)) for _ in range(300)))
    options = tiny.QUICK | {"data": narrow, "tokens": 6000, "held_out_tokens": 1500}
    broad = ffn_surgery.convert(original, tmp_path / "broad", **options).last_fit
    plain = ffn_surgery.convert(original, tmp_path / "plain", breadth=0, **options).last_fit
    assert (broad.breadth, plain.breadth, broad.tokens) == (0.15, 0, plain.tokens)
    on_any_text = [
        tiny.kl(tiny.load(original), tiny.load(tmp_path / n)) for n in ("broad", "plain")
    ]
    assert on_any_text[0] < 0.9 * on_any_text[1]
    assert plain.after["worst_kl"] > 2 * plain.after["kl"]
    assert plain.after["worst_kl"] == pytest.approx(on_any_text[1], rel=0.5)

    worst = plain.differences[0]
    assert plain.after[f"kl on {worst.probe}"] == plain.after["worst_kl"] < worst.distance
    assert worst.original
    assert f"furthest from the original on {worst.probe}" in capsys.readouterr().err
    assert "Where the two models differ most" in (tmp_path / "plain/README.md").read_text()


def test_a_tagger_is_judged_by_its_entities(tmp_path):
    source, options = kinds.checkpoint("entities", tmp_path)
    task, _ = opened(source, **options)
    old = [[None, 1, 2, *[0] * 96, 1, None]]
    new = [[None, 1, 0, *[0] * 96, 1, None]]
    assert task.contrast(new, old)["entity_agreement"].value == 0.5


def test_a_transcriber_is_judged_by_its_words(tmp_path):
    source, options = kinds.checkpoint("ctc", tmp_path)
    task, _ = opened(source, **options)
    old, new = ([task.token_ids([text])[0][1:-1]] for text in ("ba ko mi tu", "ba ko mi ra"))
    assert task.contrast(new, old)["word_difference"].value == 0.25
