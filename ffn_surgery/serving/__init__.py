"""Our plugin for vLLM, which runs in that package's environment and imports nothing else of ours.

vLLM serves other families through transformers, from the code in a model's folder.
"""


def register() -> None:
    from vllm import ModelRegistry

    ModelRegistry.register_model("SwiGLUGPT2LMHeadModel", f"{__name__}.gpt2:SwiGLUGPT2LMHeadModel")
