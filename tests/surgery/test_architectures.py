"""Discover, convert, save, load in plain transformers and compare, for many architectures."""

from itertools import pairwise

import pytest
import transformers
from miniature import miniature
from torch import nn
from transformers.pytorch_utils import Conv1D
from trial import trial

import ffn_surgery

pytestmark = pytest.mark.slow

DECODERS = "gpt2 gpt_neox gptj opt bloom falcon phi mpt starcoder2 xglm persimmon arcee apertus"
ENCODERS = (
    "bert roberta distilbert electra deberta-v2 mpnet "
    "xlm-roberta roformer fnet big_bird longformer xlnet"
)
SEQ2SEQ = "t5 bart mbart marian pegasus m2m_100 blenderbot fsmt"
VISION = "vit deit beit dinov2 dinov3_vit swin convnext vit_mae detr yolos videomae"
AUDIO = "whisper wav2vec2 hubert wavlm speech_to_text audio-spectrogram-transformer"
TOWERS = "clip siglip blip blip-2 git llava paligemma qwen2_vl"
EXPERTS = "switch_transformers nllb-moe"
HARD = {
    "xlm": "one activation object serves every layer",
    "flaubert": "one activation object serves every layer",
    "openai-gpt": "one activation object serves every layer",
    "albert": "the layers share their weights",
    "esm": "the activation is a plain function",
    "swinv2": "its position-bias MLP is no feed-forward block",
    "donut-swin": "its second linear is in a module that does not add the residual",
    "minimax_m3_vl": "it fuses each gate_proj with its up_proj as it loads",
    "patchtst": "it reads neither text, images nor audio",
}
CONVERTED = [*f"{DECODERS} {ENCODERS} {SEQ2SEQ} {VISION} {AUDIO} {TOWERS} {EXPERTS}".split(), *HARD]
LEFT_ALONE = {
    **dict.fromkeys(["convnextv2", "segformer", "pvt_v2"], "not pointwise"),
    **dict.fromkeys(["llama", "gemma", "mt5", "modernbert", "mixtral"], "already gated"),
}


def widening_pairs(model):
    """The first linears of what looks like an MLP, judged by shapes and not by a trace."""

    def shape(module):
        return tuple(module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1])

    linears = [
        (path, shape(m)) for path, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)
    ]
    return [
        path
        for (path, (hidden, features)), (_, following) in pairwise(linears)
        if hidden > features and following == (features, hidden)
    ]


def assert_every_mlp_is_in_the_plan(model, plan):
    listed = [*(site.first for site in plan.sites), *(item.path for item in plan.skipped)]
    for path in widening_pairs(model):
        assert any(f".{path}".endswith("." + known.lstrip("/")) for known in listed), path


@pytest.mark.parametrize("model_type", [*CONVERTED, *LEFT_ALONE])
def test_architecture(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this release of transformers")
    has_convolutions = model_type in ("wav2vec2", "hubert", "wavlm")
    model = miniature(model_type, **{"conv_dim": [8] * 7} if has_convolutions else {})
    if model_type in LEFT_ALONE:
        model.save_pretrained(tmp_path)
        plan = ffn_surgery.inspect(tmp_path)
        assert not plan.sites
        assert any(LEFT_ALONE[model_type] in item.reason for item in plan.skipped)
        assert_every_mlp_is_in_the_plan(model, plan)
        return

    result = trial(model, tmp_path)
    assert widening_pairs(model)
    assert_every_mlp_is_in_the_plan(model, result.plan)
    assert result.error < 0.7 * result.error_without_mlps
    assert result.loaded.num_parameters() == result.plan.parameters_after
    assert result.loaded.num_parameters() == pytest.approx(model.num_parameters(), rel=0.005)
    widths = {site.width for site in result.plan.sites}
    gates = [
        m
        for path, m in result.loaded.named_modules()
        if path.endswith(("gate_proj", "wi_0")) and m.out_features in widths
    ]
    assert len(gates) == len(result.plan.sites)


def test_an_expert_that_the_probe_never_reaches_is_converted_too(tmp_path):
    result = trial(miniature("switch_transformers", num_experts=24), tmp_path)
    experts = [site for site in result.plan.sites if site.routed]
    assert experts
    assert len(experts) % 24 == 0
    assert not result.plan.skipped
    assert result.error < 0.7 * result.error_without_mlps
