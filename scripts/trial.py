"""Take one model through convert, load the result in plain transformers, and compare outputs."""

import copy
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from miniature import VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedModel

import ffn_surgery
from ffn_surgery.modeling_swiglu import module_at
from ffn_surgery.models.load import Loader
from ffn_surgery.models.probe import Probe
from ffn_surgery.models.source import Source
from ffn_surgery.runtime.forward import unmasked
from ffn_surgery.surgery.site import Plan
from ffn_surgery.surgery.verify import probe_outputs
from ffn_surgery.tasks.causal_lm import CausalLM
from ffn_surgery.tasks.inputs import example_of

OUTPUTS = "outputs.pt"
_TOKENS = 768


@dataclass(frozen=True)
class Trial:
    """Errors in the outputs on a new input: once converted, and with those MLPs taken out."""

    plan: Plan
    loaded: PreTrainedModel
    error: float
    error_without_mlps: float


def trial(model: PreTrainedModel, folder: Path) -> Trial:
    source, out, data = folder / "source", folder / "out", folder / "rows.parquet"
    model.save_pretrained(source)
    loader = Loader(Source.locate(str(source), None, False))
    probe = loader.probe
    plan: Plan = ffn_surgery.inspect(source)
    torch.manual_seed(0)
    if plan.task == CausalLM.name:
        _number_tokenizer().save_pretrained(source)
        words = torch.randint(4, 200, (40, 32)).tolist()
        rows: list[dict[str, Any]] = [{"text": " ".join(map(str, row))} for row in words]
    else:
        count = max(10, math.ceil(1.2 * _TOKENS / example_of(probe, _like(probe)).tokens))
        rows = [
            {
                k: (v[0] if len(v) == 1 else v).tolist()
                for k, v in _like(probe).items()
                if torch.is_tensor(v)
            }
            for _ in range(count)
        ]
    datasets.Dataset.from_list(rows).to_parquet(data)
    settings = {"tokens": _TOKENS, "held_out_tokens": 64, "max_length": 32, "epochs": 1}
    plan = ffn_surgery.convert(source, out, data=data, device="cpu", **settings).plan

    auto = getattr(transformers, loader.classes.autos[0])
    loaded = auto.from_pretrained(out, trust_remote_code=plan.format == "custom").eval()
    hollow = copy.deepcopy(model)
    for site in plan.sites:
        module_at(hollow, site.second).weight.zero_()
    inputs = _like(probe)
    wanted = probe_outputs(model, inputs)
    actual = probe_outputs(loaded, inputs)
    seen = {"auto": auto.__name__, "inputs": inputs, "source": wanted, "out": actual}
    torch.save(seen | {"class": type(model).__name__}, folder / OUTPUTS)
    return Trial(
        plan, loaded, _error(actual, wanted), _error(probe_outputs(hollow, inputs), wanted)
    )


def _like(probe: Probe) -> dict[str, Any]:
    """One new example with the probe's shapes. Special tokens stay where they are."""
    inputs = dict(probe.inputs)
    for name, value in inputs.items():
        if not torch.is_tensor(value):
            continue
        if name.endswith("input_ids"):
            low, high = value[:, :2].min(), value[:, :2].max()
            is_ordinary = (value >= low // 2) & (value < 2 * high)
            value = value.where(
                ~is_ordinary | (value > VOCABULARY // 2),
                torch.randint_like(value, int(low) // 2 + 1, int(high) + 2),
            )
        elif value.is_floating_point() and "mask" not in name and name != "flattened_patches":
            value = torch.randn_like(value)
        inputs[name] = value
    return inputs


def _error(actual: list[Tensor], wanted: list[Tensor]) -> float:
    pairs = [(unmasked(a, b), unmasked(b, b)) for a, b in zip(actual, wanted, strict=True)]
    return sum(float((a - b).norm() / b.norm().clamp(min=1e-9)) for a, b in pairs)


def _number_tokenizer() -> Any:
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(200)}, "1"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="0")
