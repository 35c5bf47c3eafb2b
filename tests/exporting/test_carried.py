"""What of a checkpoint is carried into the output, and what must not be."""

import json

import kinds
import pytest
import tiny
import torch
import transformers
from helpers import contents, edit_json, streamed
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.config import DataOptions
from ffn_surgery.models.load import Loader
from ffn_surgery.models.source import Source
from ffn_surgery.tasks.choose import choose_task

BRIEF = {"tokens": 1000, "held_out_tokens": 128, "max_length": 16, "epochs": 0.1}


def test_code_in_a_modules_folder_neither_runs_nor_is_copied(original_copy, data, tmp_path, out):
    (original_copy / "modules.json").write_text('[{"type": "x.Other", "path": "custom_generate"}]')
    (original_copy / "custom_generate").mkdir()
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef generate(): pass\n"
    (original_copy / "custom_generate/generate.py").write_text(code)
    ffn_surgery.convert(original_copy, out, data=data, **BRIEF)
    assert not (tmp_path / "ran").exists()
    assert not any((out / "custom_generate").iterdir())


def test_a_composite_model_keeps_its_second_tokenizer_and_no_path(tmp_path, out):
    source, options = kinds.checkpoint("image-text", tmp_path)
    tiny.tokenizer().save_pretrained(source / "qformer_tokenizer")
    tower = json.loads((source / "config.json").read_text())["vision_config"]
    edit_json(source / "config.json", vision_config=tower | {"_name_or_path": str(tmp_path)})
    ffn_surgery.convert(source, out, **options, **BRIEF)
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())
    second = transformers.AutoTokenizer.from_pretrained(out / "qformer_tokenizer")
    assert second.get_vocab() == tiny.tokenizer().get_vocab()


def test_the_tokenizer_and_another_heads_old_norm_are_saved_as_they_were(tmp_path, out):
    source, options = kinds.checkpoint("encoder", tmp_path)
    edit_json(source / "tokenizer.json", truncation=None)
    weights, gamma = load_file(source / "model.safetensors"), torch.randn(32)
    weights["cls.predictions.transform.LayerNorm.gamma"] = gamma
    save_file(weights, source / "model.safetensors")
    ffn_surgery.convert(source, out, **options, **BRIEF)
    assert json.loads((out / "tokenizer.json").read_text())["truncation"] is None
    other_head = transformers.AutoModelForMaskedLM.from_pretrained(out, trust_remote_code=True)
    assert torch.equal(other_head.cls.predictions.transform.LayerNorm.weight, gamma)


@pytest.mark.parametrize("timeout", [10, 10**9])
def test_a_file_that_cannot_be_fetched_is_not_taken_to_be_absent(
    timeout, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        constants,
        "HUGGINGFACE_CO_URL_TEMPLATE",
        hub.url + "/{repo_id}/resolve/{revision}/{filename}",
    )
    source = Source("me/model", "a" * 40, False)
    assert source.file("absent.json") is source.file("absent from a mirror") is None
    with pytest.raises(SurgeryError, match=r"Cannot fetch modules\.json"):
        source.file("modules.json")


@pytest.mark.parametrize(("language", "token"), [("english", 301), ("<|de|>", 302)])
def test_whisper_is_fed_the_language_that_it_was_saved_with(language, token, tmp_path):
    source, options = kinds.checkpoint("speech", tmp_path)
    edit_json(source / "generation_config.json", language=language)
    loader = Loader(Source.locate(str(source), None, False))
    task = choose_task(loader, DataOptions(**options, tokens=512))
    for batch in streamed(task, loader.model(torch.device("cpu"))).batches:
        assert (batch.load()["decoder_input_ids"][:, 1] == token).all()
