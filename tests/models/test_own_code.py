"""Checkpoints that bring their own modeling code."""

import shutil

import pytest
import tiny
from helpers import edit_json
from transformers import AutoTokenizer

import ffn_surgery
from ffn_surgery import SurgeryError

CODE = """
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel

Path({marker!r}).touch()


class HomeConfig(GPT2Config):
    model_type = "home"


class HomeForCausalLM(GPT2LMHeadModel):
    config_class = HomeConfig
"""
AUTO_MAP = {"AutoConfig": "home.HomeConfig", "AutoModelForCausalLM": "home.HomeForCausalLM"}


@pytest.fixture
def marker(original_copy, tmp_path):
    """A file that appears if the code in `original_copy` runs."""
    marker = tmp_path / "ran"
    (original_copy / "home.py").write_text(CODE.format(marker=str(marker)))
    edit_json(original_copy / "config.json", auto_map=AUTO_MAP)
    return marker


@pytest.mark.slow
def test_own_code_runs_only_when_asked_and_travels_with_the_export(
    marker, original_copy, data, out
):
    edit_json(original_copy / "config.json", model_type="home", architectures=["HomeForCausalLM"])
    with pytest.raises(SurgeryError, match="--trust-remote-code"):
        ffn_surgery.convert(original_copy, out, data=data, **tiny.QUICK)
    assert not marker.exists()

    ffn_surgery.convert(original_copy, out, data=data, trust_remote_code=True, **tiny.QUICK)
    with pytest.raises(SurgeryError, match="--trust-remote-code"):
        ffn_surgery.evaluate(out, data=data)
    recovered = out.with_name("recovered")
    ffn_surgery.recover(out, recovered, data=data, tokens=2000, trust_remote_code=True)
    shutil.rmtree(original_copy)
    assert type(tiny.load(recovered)).__name__ == "HomeForCausalLM"


def test_code_that_is_not_needed_neither_runs_nor_travels(marker, original_copy, data, out):
    own_tokenizer = {"AutoTokenizer": [None, "home.HomeTokenizer"]}
    edit_json(original_copy / "tokenizer_config.json", auto_map=own_tokenizer)
    ffn_surgery.convert(original_copy, out, data=data, **tiny.QUICK)
    assert len(AutoTokenizer.from_pretrained(out, trust_remote_code=True)) == tiny.VOCABULARY
    assert not marker.exists()
    assert not (out / "home.py").exists()


def test_the_code_in_a_converted_folder_is_not_run(converted_copy, original, data, tmp_path, out):
    marker = tmp_path / "ran"
    for name in ("modeling_swiglu.py", "swiglu_classes.py"):
        (converted_copy / name).write_text(CODE.format(marker=str(marker)))
    ffn_surgery.recover(converted_copy, out, original=original, data=data, tokens=2000)
    assert not marker.exists()
