"""Every kind of model goes through the same commands, with its own processor and data."""

import json

import kinds
import pytest
import tiny
import torch
import transformers
from helpers import streamed, write_jsonl
from kinds import KINDS, QUICK
from miniature import miniature
from safetensors.torch import load_file, save_file

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.terminal import show
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.surgery.distil import Method, distil
from ffn_surgery.surgery.sensitivity import Calibration, sensitivities
from ffn_surgery.tasks.choose import choose_task

WRITE_OF_MEDIA = "captions", "speech", "ctc"


def prepared(name, folder, **changes):
    source, options = kinds.checkpoint(name, folder)
    loader = Loader(Source.locate(str(source), None, False))
    model = loader.model(torch.device("cpu"))
    task = choose_task(loader, DataOptions(**options | {"tokens": 2500} | changes))
    return (
        model,
        task,
        streamed(task, model, 300),
        ffn_surgery.inspect(source),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_convert_recover_and_evaluate(name, tmp_path, out, capsys):
    source, options = kinds.checkpoint(name, tmp_path)
    options |= {"batch_tokens": 256}
    shown = {"sample": min(options["data"].glob("0.*"))} if name in WRITE_OF_MEDIA else {}
    report = ffn_surgery.convert(source, out, **options, **shown, **QUICK)
    assert KINDS[name].task in report.plan.task
    loss, converted = next(iter(report.stages[0].after.items()))
    assert 0 < converted < 0.05

    recovered = ffn_surgery.recover(
        out,
        tmp_path / "recovered",
        **options,
        tokens=1500,
        held_out_tokens=300,
        evaluations=1,
    )
    stage = recovered.stages[-1]
    assert stage.before[loss] == pytest.approx(converted, rel=1e-2)
    assert getattr(stage.curve[-1], loss) != stage.before[loss]
    # With no --sample, a transcript or a caption would give the data away.
    counts = (1, 0) if shown else (0, 0) if name == "random masks" else (3, 3)
    assert tuple(len(each.samples) for each in recovered.stages) == counts
    for first, second in zip(*(each.samples for each in recovered.stages), strict=False):
        assert (first.input, first.original) == (second.input, second.original)

    result = ffn_surgery.evaluate(tmp_path / "recovered", **options, tokens=700)
    for metric in KINDS[name].metrics.split():
        low, high = result.intervals[metric]
        assert low <= result.metrics[metric] <= high
    show(result)
    printed = capsys.readouterr().out
    assert all(METRICS[metric][0] in printed for metric in KINDS[name].metrics.split())

    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, out))
    assert after.get("id2label") == before.get("id2label")
    assert {path.name for path in source.iterdir()} <= {path.name for path in out.iterdir()}


@pytest.mark.slow
def test_one_tower_is_converted_and_the_other_stays_exact(tmp_path, out):
    source, options = kinds.checkpoint("image-text", tmp_path)
    ffn_surgery.convert(source, out, include="vision_model", **options, **QUICK)
    ffn_surgery.recover(out, tmp_path / "recovered", **options, tokens=1500, held_out_tokens=300)
    before, after = (load_file(f / "model.safetensors") for f in (source, tmp_path / "recovered"))
    assert all(torch.equal(after[key], before[key]) for key in before if key.startswith("text_"))
    vision_only = transformers.AutoModelForImageClassification.from_pretrained(
        out, trust_remote_code=True
    )
    assert sum(name.endswith("gate_proj") for name, _ in vision_only.named_modules()) == 2


def test_a_tower_that_the_data_hardly_varies_is_refused(tmp_path, out):
    source, options = kinds.checkpoint("image-text", tmp_path)
    rows = [{"file_name": f"{index}.png", "caption": "ba"} for index in range(120)]
    kinds.write_csv(options["data"] / "metadata.csv", rows)
    loader = Loader(Source.locate(str(source), None, False))
    model, task = loader.model(torch.device("cpu")), choose_task(loader, DataOptions(**options))
    batches = streamed(task, model, 64).batches * 4
    with pytest.raises(SurgeryError, match="--exclude text_model"):
        on = Calibration(task, batches, ffn_surgery.inspect(source).sites)
        distil(model, on, Dtypes(torch.float32), Method(1))


def test_a_decoders_padding_is_told_from_its_real_tokens(tmp_path):
    model, task, first, plan = prepared("translation", tmp_path)
    found = sensitivities(model, Calibration(task, first.batches, plan.sites))
    assert any(batch.padded for batch in first.batches)
    for index, batch in enumerate(first.batches):
        source, target = batch.load()["attention_mask"].bool().flatten(), batch.mask.flatten()
        for site, wanted in ((plan.sites[0], source), (plan.sites[-1], target)):
            assert torch.equal(found[site].real_rows(index, batch, len(wanted)), wanted)


def test_the_class_token_weighs_most_in_the_last_layer(tmp_path):
    model, task, first, plan = prepared("photos", tmp_path)
    found = sensitivities(model, Calibration(task, first.batches, plan.sites))
    sizes = found[plan.sites[-1]].sizes.reshape(-1, 17)
    assert sizes[:, 0].all()
    assert not sizes[:, 1:].any()


@pytest.mark.parametrize(("name", "tokens"), [("photos", 17), ("speech", 50)])
def test_patches_and_frames_count_as_tokens(name, tokens, tmp_path):
    batch = prepared(name, tmp_path)[2].held_out[0]
    assert tokens <= batch.tokens / batch.examples < tokens + 25 * (name == "speech") + 1


@pytest.mark.parametrize(
    ("name", "ids", "length"), [("sentiment", "input_ids", 64), ("speech", "decoder_input_ids", 48)]
)
def test_short_rows_still_cover_the_last_position(name, ids, length, tmp_path):
    first = prepared(name, tmp_path)[2]
    assert max(batch.load()[ids].shape[1] for batch in first.batches) == length
    assert max(batch.load()[ids].shape[1] for batch in first.held_out) < length


def test_whisper_is_told_the_language_or_detects_it(tmp_path):
    for language, tokens in (("German", {302}), (None, {301, 302})):
        (folder := tmp_path / str(language)).mkdir()
        fed = (
            prepared("speech", folder, language=language)[2].held_out[0].load()["decoder_input_ids"]
        )
        assert {*fed[:, 1].tolist()} <= tokens
        assert fed[0, 2:4].tolist() == [303, 304]


def test_a_multilingual_model_is_told_which_language_to_write(tmp_path, out):
    source, options = kinds.checkpoint("translation", tmp_path)
    letters = sorted({*"▁:".join(tiny.sentences(50))} - {" "})
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *letters])
    }
    tokenizer = transformers.NllbTokenizer(vocabulary, [])
    for part in (miniature("m2m_100"), tokenizer):
        part.save_pretrained(source)
    with pytest.raises(SurgeryError, match="--language"):
        ffn_surgery.convert(source, out, **options)
    loader = Loader(Source.locate(str(source), None, False))
    task = choose_task(loader, DataOptions(**options, language="deu_Latn", tokens=512))
    batch = streamed(task, loader.model(torch.device("cpu")), 64).batches[0]
    assert tokenizer.convert_ids_to_tokens(batch.load()["decoder_input_ids"][0, :2]) == [
        "</s>",
        "deu_Latn",
    ]


def test_skipped_and_truncated_rows_are_counted(tmp_path, out):
    source, _ = kinds.checkpoint("sentiment", tmp_path)
    texts = [*kinds.short_texts(150), " ".join(tiny.sentences(20)), "", " ", ""]
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    (stage,) = ffn_surgery.convert(source, out, data=data, **QUICK | {"tokens": 9999}).stages
    assert (stage.skipped_rows, stage.truncated_rows) == ({"it is empty": 3}, 1)


def test_rows_held_out_are_the_same_whatever_the_budget_and_never_fitted(tmp_path):
    def rows(batches):
        return {tuple(row.tolist()) for batch in batches for row in batch.load()["input_ids"]}

    (tmp_path / "b").mkdir()
    one = prepared("sentiment", tmp_path, tokens=99_999)[2]
    other = prepared("sentiment", tmp_path / "b", tokens=512, seed=3)[2]
    assert rows(one.held_out) == rows(other.held_out)
    assert not rows(one.held_out) & (rows(one.batches) | rows(other.batches))


def test_weights_of_other_heads_are_kept(tmp_path, out):
    source, options = kinds.checkpoint("masked", tmp_path)
    pooler = {
        "bert.pooler.dense.weight": torch.randn(32, 32),
        "bert.pooler.dense.bias": torch.randn(32),
    }
    weights = {
        key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()
    }
    save_file(weights | pooler, source / "model.safetensors", metadata={"format": "pt"})
    ffn_surgery.convert(source, out, **options, **QUICK)
    ffn_surgery.export(out, tmp_path / "again")
    model = transformers.AutoModel.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert torch.equal(model.pooler.dense.weight, pooler["bert.pooler.dense.weight"])


def test_an_encoder_saved_without_its_pooler_converts_and_is_found_again(tmp_path, out):
    source, options = kinds.checkpoint("encoder", tmp_path)
    weights = {
        k: t.clone()
        for k, t in load_file(source / "model.safetensors").items()
        if "pooler" not in k
    }
    save_file(weights, source / "model.safetensors", metadata={"format": "pt"})
    ffn_surgery.convert(source, out, **options, **QUICK)
    assert ffn_surgery.evaluate(out, **options, tokens=300).metrics["cosine"] > 0.99
