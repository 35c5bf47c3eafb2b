"""vLLM's own GPT-2, with the blocks that `config.swiglu` lists in place of its MLPs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.models.gpt2 import GPT2LMHeadModel
from vllm.model_executor.models.utils import PPMissingLayer, maybe_prefix

from ffn_surgery.modeling_swiglu import FORMAT_VERSION, GATES

# vLLM transposes every matrix that has one of GPT-2's names, and ours are not transposed.
_RENAMED = {".mlp.c_fc.": ".mlp.", ".mlp.c_proj.": ".mlp.down_proj."}


class _Block(nn.Module):
    def __init__(self, spec: dict[str, Any], quant_config: Any, prefix: str) -> None:
        super().__init__()
        features, width = spec["features"], spec["width"]

        def how(name: str) -> dict[str, Any]:
            return {
                "quant_config": quant_config,
                "prefix": f"{prefix}.{name}",
                "return_bias": False,
            }

        self.gate = GATES[spec.get("gate", "swiglu")]
        self.gate_proj = ColumnParallelLinear(features, width, **how("gate_proj"))
        self.up_proj = ColumnParallelLinear(features, width, **how("up_proj"))
        self.down_proj = RowParallelLinear(width, features, **how("down_proj"))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_proj(x)) * self.up_proj(x))


class SwiGLUGPT2LMHeadModel(GPT2LMHeadModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if self.config.swiglu["format_version"] > FORMAT_VERSION:
            raise ValueError("This model is in a newer format. Upgrade ffn_surgery.")
        if not self.config.scale_attn_weights:
            raise ValueError("vLLM would scale this model's attention, and so answer wrongly.")
        self._gated = [
            spec["first"].removesuffix(".mlp.c_fc") for spec in self.config.swiglu["blocks"]
        ]
        for path, spec in zip(self._gated, self.config.swiglu["blocks"], strict=True):
            if not isinstance(layer := self.transformer.get_submodule(path), PPMissingLayer):
                name = maybe_prefix(prefix, f"transformer.{path}.mlp")
                layer.mlp = _Block(spec, vllm_config.quant_config, name)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def renamed(name: str) -> str:
            if name.removeprefix("transformer.").partition(".mlp.")[0] in self._gated:
                for before, after in _RENAMED.items():
                    name = name.replace(before, after)
            return name

        return super().load_weights((renamed(name), tensor) for name, tensor in weights)
