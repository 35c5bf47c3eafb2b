"""For runtimes.py: run a model in vLLM, and put its logits in place of the ids in a file.

Without a GPU, vLLM's wheel has no kernels. Its config, registry, model and weight loader then run,
with torch's attention in place of its own, and its engine does not.
"""

import os
import sys
import tempfile
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

_SETTINGS = {"trust_remote_code": True, "dtype": "float32", "enforce_eager": True}


def in_the_engine(folder: str, ids: list[int]) -> Any:
    from vllm import LLM, SamplingParams

    engine = LLM(folder, max_logprobs=-1, **_SETTINGS)
    prompts = [{"prompt_token_ids": ids[: end + 1]} for end in range(len(ids))]
    answers = engine.generate(prompts, SamplingParams(max_tokens=1, temperature=0, logprobs=-1))
    rows = (each.outputs[0].logprobs[0] for each in answers)
    return [[row[word].logprob for word in sorted(row)] for row in rows]


def _attend(layer: Any, *parts: torch.Tensor, **_: Any) -> torch.Tensor:
    heads = (each.reshape(len(each), -1, layer.head_size).transpose(0, 1) for each in parts[:3])
    query, key, value = heads
    attended = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=layer.impl.scale
    )
    return attended.transpose(0, 1).flatten(1)


@torch.no_grad()
def without_kernels(folder: str, ids: list[int]) -> Any:
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader import get_model

    # Only the engine needs it.
    with patch("vllm.triton_utils.HAS_TRITON", True):
        config = EngineArgs(folder, **_SETTINGS).create_engine_config()
    with tempfile.TemporaryDirectory() as place, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{place}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        # vLLM's GPT-2 asks for this kernel as it builds the MLPs that we replace.
        with patch.object(torch.ops._C, "gelu_new", None, create=True):
            model = get_model(vllm_config=config)
        with patch.object(Attention, "forward", _attend), set_forward_context(None, config):
            return model.compute_logits(model(torch.tensor(ids), torch.arange(len(ids))))


if __name__ == "__main__":
    folder, path = sys.argv[1:]
    run = in_the_engine if torch.cuda.is_available() else without_kernels
    np.save(path, torch.as_tensor(run(folder, np.load(path).tolist())).numpy())
