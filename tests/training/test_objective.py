"""The loss of recovery, against the same sums written plainly."""

import json
import random
import signal

import kinds
import pytest
import tiny
import torch
import transformers
from clusters import after_step, logged, weights
from helpers import streamed, write_jsonl
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import NO_TARGET
from ffn_surgery.data.stream import Measured
from ffn_surgery.data.windows import window_batch
from ffn_surgery.evaluation import head
from ffn_surgery.evaluation.compare import observations, summary, values_of
from ffn_surgery.evaluation.head import Head, Logits
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime import device as products
from ffn_surgery.runtime.forward import tensors_in
from ffn_surgery.tasks.choose import choose_task
from ffn_surgery.training.vocabulary import VocabularyLoss

SETTINGS = {"tokens": 2000, "held_out_tokens": 300, "batch_tokens": 256, "max_length": 32}
SETTINGS |= {"evaluations": 1, "device": "cpu"}


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 20 * tiny.VOCABULARY)


@pytest.mark.parametrize("seed", range(12))
def test_the_sliced_loss_and_its_gradient_are_autograds(seed, small_slices):
    rng = random.Random(torch.manual_seed(seed).initial_seed())
    rows, (on_kl, on_labels) = rng.randrange(1, 90), [(1, 0), (0, 0.5), (0.2, 0.7)][seed % 3]
    new, old = (
        Logits(torch.randn(rows, 8), torch.randn(384, 8), torch.randn(384) if seed % 2 else None)
        for _ in range(2)
    )
    targets = torch.randint(384, (rows,)).masked_fill(torch.rand(rows) < 0.3, NO_TARGET)
    trained = [each.requires_grad_(True) for each in new[: 1 + seed // 6]]
    log_q, log_p = (functional.linear(*each).log_softmax(-1) for each in (new, old))
    plain = on_kl * functional.kl_div(log_q, log_p, reduction="sum", log_target=True)
    plain = plain + on_labels * functional.nll_loss(log_q, targets, reduction="sum")
    sliced = VocabularyLoss()(new, old, targets, on_kl, on_labels)
    torch.testing.assert_close(sliced, plain)
    gradients = (torch.autograd.grad(3 * loss, trained) for loss in (sliced, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def peaked_logits(seed):
    """Two models that nearly agree, over a long-tailed vocabulary; and a loss that knows it."""
    torch.manual_seed(seed)
    old = Logits(torch.randn(64, 16), 0.2 * torch.randn(20_000, 16), -torch.arange(1, 20_001).log())
    new = old._replace(states=(old.states + 0.2 * torch.randn(64, 16)).requires_grad_())
    text = old.bias.exp().multinomial(100_000, replacement=True)[None]
    return new, old, VocabularyLoss([window_batch(text, torch.ones_like(text, dtype=torch.bool))])


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_of_the_vocabulary_gives_the_whole_loss_and_gradient(seed):
    (new, old, sampled), targets = peaked_logits(seed), torch.arange(64)

    def with_gradient(loss):
        return loss.detach(), torch.autograd.grad(loss, new.states)[0]

    log_q, log_p = (functional.linear(*each).log_softmax(-1) for each in (new, old))
    kl, slope = with_gradient(functional.kl_div(log_q, log_p, reduction="sum", log_target=True))
    drawn = [with_gradient(sampled(new, old, targets, 1, 0, n)) for n in range(40)]
    losses, slopes = map(torch.stack, zip(*drawn, strict=True))
    assert len(losses.unique()) > 30
    assert float(losses.mean()) == pytest.approx(float(kl), rel=0.01)
    assert (slopes[0] - slope).norm() < 0.2 * slope.norm()
    assert (slopes.mean(0) - slope).norm() < 0.04 * slope.norm()
    assert sampled(new, old, targets, 1, 0, 0) == losses[0]


def test_a_sample_makes_neither_models_whole_logits(monkeypatch):
    (new, old, sampled), widths, columns = peaked_logits(0), [], Logits.columns
    monkeypatch.setattr(Logits, "columns", lambda s: widths.append(len(s.weight)) or columns(s))
    sampled(new, old, torch.arange(64), 1, 0)
    assert widths == pytest.approx([RECIPE.sampled_words] * 2, rel=0.1)


def test_a_sample_finds_nothing_to_change_in_a_copy_and_is_not_used_for_labels():
    new, old, sampled = peaked_logits(0)
    copy, targets = old._replace(states=old.states.clone().requires_grad_()), torch.arange(64)
    loss = sampled(copy, old, targets, 1, 0)
    assert loss.abs() < 1e-4
    assert torch.autograd.grad(loss, copy.states)[0].abs().max() < 1e-6
    assert len({sampled(new, old, targets, 1, 0.5, n).item() for n in range(3)}) == 1


@pytest.mark.slow
def test_a_sampled_run_resumes_to_the_same_weights(converted, data, tmp_path, monkeypatch):
    def run(name):
        ffn_surgery.recover(converted, tmp_path / name, data=data, **SETTINGS)
        return logged(tmp_path / name)

    whole_vocabulary = run("whole")
    monkeypatch.setitem(vars(RECIPE), "sampled_words", 96)
    unbroken = run("unbroken")
    stop = after_step(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ffn_surgery.Stopped), stop:
        run("resumed")
    assert run("resumed") == unbroken != whole_vocabulary
    assert sum(unbroken) == pytest.approx(sum(whole_vocabulary), rel=0.15)


@pytest.mark.parametrize("name", ["gpt2", "phi", "cohere", "gemma2"])
def test_a_head_gives_the_models_logits_or_is_not_found(name):
    model = tiny.model(name)
    batch = window_batch(tiny.ids(), torch.ones(2, 16, dtype=torch.bool))
    found = Head.of(model, batch.load())
    # Cohere scales its logits, and Gemma 2 caps them.
    assert (found is None) == (name == "gemma2")
    if found:
        wanted = batch.at_mask(batch.run(model).logits).log_softmax(-1)
        torch.testing.assert_close(found.logits(model, batch).log_probabilities(), wanted)


def test_a_bias_that_is_added_after_the_head_is_kept():
    model = tiny.model("bart", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    model.final_logits_bias.normal_()
    batch = window_batch(tiny.ids(), torch.ones(2, 16, dtype=torch.bool))
    logits = Head.of(model, batch.load()).logits(model, batch)
    torch.testing.assert_close(functional.linear(*logits), batch.at_mask(batch.run(model).logits))


def test_no_tensor_holds_a_whole_batchs_logits(converted, data, out, small_slices):
    rows = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            wide = (t for t in tensors_in(result) if t.shape[-1:] == (tiny.VOCABULARY,))
            rows.extend(t.numel() // tiny.VOCABULARY for t in wide if t.is_floating_point())
            return result

    with Watch():
        ffn_surgery.recover(converted, out, data=data, label_weight=0.5, **SETTINGS)
    # The head's own matrix has 32.
    assert 20 in rows
    assert max(rows) <= 32


def test_a_step_and_a_measurement_are_the_plain_means(converted, data, out, small_slices):
    def check(loop):
        trainer, task, (one, other) = (
            loop.trainer,
            loop.trainer.task,
            loop.stream.measured[0].batches[-2:],
        )
        model, original = trainer.student.model, trainer.teacher.model
        assert other.padded
        seen = observations(task, model, original, [one, other], on_labels=True)
        plain = values_of(summary(task, [one, other], seen))
        assert trainer.measure([Measured(task, [one, other], 2)]) == pytest.approx(
            plain, rel=1e-3, abs=1e-6
        )
        assert plain["label_loss"] == pytest.approx(torch.tensor(plain["perplexity"]).log())
        wanted = 0.999 * plain["kl"] + 0.001 * plain["label_loss"]
        assert float(trainer.accumulate([one, other])) == pytest.approx(wanted, rel=1e-4)
        checked.append(True)

    checked = []
    with after_step(1, check):
        ffn_surgery.recover(converted, out, data=data, label_weight=0.001, **SETTINGS)
    assert checked


@pytest.mark.slow
def test_matching_the_layers_adds_to_the_loss_and_is_zero_for_a_copy(converted, data, tmp_path):
    def first_loss(name, **options):
        ffn_surgery.recover(converted, tmp_path / name, data=data, **SETTINGS, **options)
        return logged(tmp_path / name)[0]

    plain, once, twice = (first_loss(str(weight), hidden_weight=weight) for weight in (0, 1, 2))
    assert 0 < once - plain == pytest.approx(twice - once, rel=1e-3)
    control = {"control": True, "label_weight": 1}
    assert first_loss("a", **control, hidden_weight=1) == pytest.approx(first_loss("b", **control))


@pytest.mark.slow
def test_recomputing_activations_changes_no_weight(converted, data, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "_cpu_has", lambda *features: "avx512_bf16" not in features)
    runs = {}
    for way in (False, True):

        def count(loop, way=way):
            runs[way] = []
            attention = loop.trainer.student.layers[0].attn
            attention.register_forward_hook(lambda *_: runs[way].append(1))

        with after_step(1, count):
            ffn_surgery.recover(
                converted, tmp_path / str(way), data=data, activation_checkpointing=way, **SETTINGS
            )
    assert len(runs[True]) > len(runs[False])
    assert logged(tmp_path / "True") == logged(tmp_path / "False")


LABELLED = "masked", "sentiment", "multi-label", "reranker", "entities", "answers", "translation"


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LABELLED, "photos"])
def test_labels_alone_train_the_model_and_its_control(name, tmp_path, out):
    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, out, **options, **kinds.QUICK | {"tokens": 800, "epochs": 0.1})
    options |= {"tokens": 1500, "held_out_tokens": 300, "label_weight": 1, "evaluations": 1}
    trained, control = (
        ffn_surgery.recover(out, tmp_path / str(way), control=way, **options).stages[-1]
        for way in (False, True)
    )
    assert logged(tmp_path / "True", name="tokens") == logged(tmp_path / "False", name="tokens")
    assert any(logged(tmp_path / "True", name="gradient_norm"))
    assert control.before["kl" if "kl" in control.before else "squared_error"] == 0
    assert control.before["label_loss"] == pytest.approx(trained.before["original_label_loss"])
    assert trained.curve[-1].label_loss != trained.curve[0].label_loss
    assert "swiglu" not in json.loads((tmp_path / "True/config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentiment", "multi-label", "reranker", "entities", "answers"])
def test_the_loss_on_labels_is_the_one_that_transformers_takes(name, tmp_path, out):
    def check(loop):
        task, model = loop.trainer.task, loop.trainer.student.model
        batch = max(loop.stream.measured[0].batches, key=lambda each: each.examples)
        given = {"labels": batch.labels}
        if name == "multi-label":
            given = {"labels": [[float(c in has) for c in range(3)] for has in batch.labels]}
        elif name == "entities":
            places = range(batch.mask.shape[1])
            given = {"labels": [[dict(row).get(at, -100) for at in places] for row in batch.labels]}
        elif name == "answers":
            spans = [answer_span(task.tokenizer, question) for question in batch.labels]
            given = {
                "start_positions": [s[0] for s in spans],
                "end_positions": [s[-1] for s in spans],
            }
        theirs = model(**batch.load(), **{k: torch.tensor(v) for k, v in given.items()}).loss
        labels = task.labels(batch)
        checked.append((labels.loss(task.predict(model, batch)) / labels.size / theirs).item())

    def answer_span(tokenizer, question):
        (row,) = (r for r in rows() if r["context"].strip() == question.context)
        encoding, start = (
            tokenizer(row["question"], row["context"]),
            row["context"].find(question.answers[0]),
        )
        characters = range(start, start + len(question.answers[0]))
        return [encoding.char_to_token(at, sequence_index=1) for at in characters]

    def rows():
        return map(json.loads, options["data"].read_text().splitlines())

    checked, (source, options) = [], kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, out, **options, **kinds.QUICK | {"tokens": 800, "epochs": 0.1})
    with after_step(1, check):
        ffn_surgery.recover(out, tmp_path / "r", **options, tokens=600, label_weight=0.5)
    assert checked == [pytest.approx(1, rel=1e-4)]


def test_a_control_learns_and_loads_as_the_original_does(converted, original, data, out):
    options = SETTINGS | {"data": data, "label_weight": 1, "learning_rate": 1e-3}
    stage = ffn_surgery.recover(converted, out, control=True, **options).stages[-1]
    assert stage.after["label_loss"] < stage.before["label_loss"]
    assert (
        type(transformers.AutoModelForCausalLM.from_pretrained(out)).__name__ == "GPT2LMHeadModel"
    )
    assert 0 < (weights(out) - weights(original)).abs().mean() < 0.01
    assert "kl" not in ffn_surgery.evaluate(out, data=data, tokens=500).metrics


def test_a_stray_label_is_refused_at_the_start_and_skipped_once_a_run_is_under_way(tmp_path):
    source, _ = kinds.checkpoint("sentiment", tmp_path)
    loader = Loader(Source.locate(str(source), None, False))

    def first_round(labels):
        rows = [{"text": t, "label": labels.get(t, 1)} for t in kinds.short_texts(300)]
        options = DataOptions(data=write_jsonl(tmp_path / "rows.jsonl", rows), max_length=32)
        task, model = choose_task(loader, options), loader.model(torch.device("cpu"))
        streamed(task, model, 64, round_tokens=200, labelled=True)
        return task.stream

    clean = first_round({})
    second_round = next(step.state.start for step in clean.steps(1) if step.state.round)
    (drawn,) = clean.datasets[0]._rows_at([second_round])
    stream = first_round({drawn.row["text"]: "maybe"})
    labels = {label for step in stream.steps(1) for label in step.batches[0].labels}
    assert stream.account()["skipped_rows"] == {"their label is not one of the model's": 1}
    assert labels - {None} == {1}
    with pytest.raises(SurgeryError, match="maybe"):
        first_round(dict.fromkeys(kinds.short_texts(300), "maybe"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"), [("encoder", "no labels for"), ("no targets", "no column of labels")]
)
def test_labels_that_are_not_there_are_refused(name, cause, tmp_path, out):
    source, options = kinds.checkpoint(name, tmp_path)
    ffn_surgery.convert(source, out, **options, **kinds.QUICK | {"tokens": 800, "epochs": 0.1})
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.recover(out, tmp_path / "r", **options, tokens=800, label_weight=0.5)
    with pytest.raises(SurgeryError, match="--control needs labels"):
        ffn_surgery.recover(out, tmp_path / "r", **options, control=True)
