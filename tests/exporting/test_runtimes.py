"""Files for other runtimes. scripts/runtimes.sh runs those that are too large for this suite."""

import copy
import json
import sys

import ctranslate2
import gguf
import kinds
import numpy as np
import pytest
import tiny
import torch
import transformers
from grafts import grafted
from miniature import miniature
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.dynamic_module_utils import get_imports

import ffn_surgery
from ffn_surgery import SurgeryError


@pytest.mark.parametrize(("name", "gate"), [("gpt2", "swiglu"), ("gpt_neox", "reglu")])
def test_a_language_model_in_ctranslate2(name, gate, tmp_path, out):
    model = grafted(tiny.model(name), tmp_path / "custom", gate=gate)
    ffn_surgery.export(tmp_path / "custom", out, format="ctranslate2")
    logits = ctranslate2.Generator(str(out / "ctranslate2")).forward_batch(tiny.ids().tolist())
    assert np.allclose(np.array(logits), model(tiny.ids()).logits.detach(), atol=1e-3)


def test_an_encoder_in_ctranslate2(tmp_path, out):
    encoder, tokenizer = kinds.KINDS["sentiment"].build()
    model = grafted(encoder, tmp_path / "custom", tokenizer=tokenizer).bert
    ffn_surgery.export(tmp_path / "custom", out, format="ctranslate2")
    ids = tiny.ids() % 300
    theirs = ctranslate2.Encoder(str(out / "ctranslate2")).forward_batch(ids.tolist())
    assert np.allclose(np.array(theirs.pooler_output), model(ids).pooler_output.detach(), atol=1e-3)


def test_a_setting_that_ctranslate2_ignores_is_found(tmp_path, out):
    grafted(tiny.model("gpt2", scale_attn_by_inverse_layer_idx=True), tmp_path / "custom")
    with pytest.raises(SurgeryError, match="outputs are not ours"):
        ffn_surgery.export(tmp_path / "custom", out, format="ctranslate2")
    assert not out.exists()


def test_whisper_is_refused_by_us_and_by_their_converter(tmp_path, out):
    model, tokenizer, _ = kinds.whisper()
    grafted(model, tmp_path / "custom", tokenizer=tokenizer)
    with pytest.raises(SurgeryError, match="fixed activation"):
        ffn_surgery.export(tmp_path / "custom", out, format="ctranslate2")
    converter = ctranslate2.converters.TransformersConverter(
        str(tmp_path / "custom"), trust_remote_code=True
    )
    with pytest.raises(Exception, match="SwiGLU"):
        converter.convert(str(out))


def test_gguf_holds_the_padded_weights_and_the_words(tmp_path, out):
    grafted(miniature("gpt_neox"), tmp_path / "custom")
    ffn_surgery.export(tmp_path / "custom", out, format="gguf")
    file, model = gguf.GGUFReader(out / "model.gguf"), tiny.load(out)
    tensors = {each.name: torch.tensor(each.data) for each in file.tensors}
    assert len(tensors) == len(model.state_dict())
    assert tensors["blk.1.ffn_down.weight"].equal(model.model.layers[1].mlp.down_proj.weight)
    assert file.fields["stablelm.feed_forward_length"].contents() == 96
    words = tiny.tokenizer().convert_ids_to_tokens(range(tiny.VOCABULARY))
    assert file.fields["tokenizer.ggml.tokens"].contents() == words


@pytest.mark.parametrize(
    ("name", "template", "cause"),
    [("gpt2", None, "StableLM form"), ("gpt_neox", "$A", "tokenizers")],
)
def test_gguf_refuses_what_llama_cpp_would_get_wrong(name, template, cause, tmp_path, out):
    tokenizer = template and tiny.encoder_tokenizer(template)
    grafted(tiny.model(name), tmp_path / "custom", tokenizer=tokenizer)
    with pytest.raises(SurgeryError, match=cause):
        ffn_surgery.export(tmp_path / "custom", out, format="gguf")


def test_a_folder_has_what_transformers_4_reads(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": ["ba"]})
    model = grafted(
        tiny.model("gpt_neox", rope_parameters=rope), tmp_path / "custom", tokenizer=tokenizer
    )
    model.save_pretrained(tmp_path / "tuned")
    ffn_surgery.export(tmp_path / "custom", tmp_path / "native", format="native")

    def stored(name, file="config.json"):
        return json.loads((tmp_path / name / file).read_text()).items()

    for name in ("custom", "tuned"):
        assert stored(name) >= {"rotary_emb_base": 500, "rotary_pct": 0.5}.items()
        assert tiny.load(tmp_path / name).config.rope_parameters == rope
    assert stored("native") >= {"rope_theta": 500, "partial_rotary_factor": 0.5}.items()
    older = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["ba"]}
    assert stored("native", "tokenizer_config.json") >= older.items()
    assert (
        "ba" in transformers.AutoTokenizer.from_pretrained(tmp_path / "native").all_special_tokens
    )


def test_the_shipped_code_needs_only_torch_and_transformers(converted):
    needed = {name for path in converted.glob("*.py") for name in get_imports(path)}
    assert needed - sys.stdlib_module_names == {"torch", "transformers"}


def test_vllm_finds_the_renaming_of_the_head(tmp_path):
    grafted(tiny.model("gpt_neox"), tmp_path / "custom")
    transformers.AutoModel.from_pretrained(tmp_path / "custom", trust_remote_code=True)
    assert get_checkpoint_conversion_mapping("SwiGLUGPTNeoXForCausalLM")


def test_a_job_finds_a_format_that_cannot_be_had_before_it_converts(original, tmp_path, out):
    (job := tmp_path / "job.yaml").write_text("export: {format: gguf}")
    with pytest.raises(SurgeryError, match="StableLM form"):
        ffn_surgery.run(job, model=original, out=out)
    assert not out.with_name("out.work").exists()
