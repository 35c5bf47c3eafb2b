"""A causal language model writes its own text."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ffn_surgery.data.encoder import Encoder
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.forward import generate
from ffn_surgery.runtime.progress import progress

# Decoding is bound by reading the weights, so it wants many more rows than a forward pass has.
_BATCHES_AT_ONCE = 12
# Pads a prompt that is shorter than others.
FREE = -1

# Gives these many rows of ids.
type Prompts = Callable[[int, torch.Generator], Tensor]


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row, by the inverse CDF: on a CPU, far faster than `multinomial`."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    uniform = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    index = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return index.clamp(max=logits.shape[-1] - 1)[:, 0]


def sample_tokens(model: Any, task: Encoder, tokens: int, salt: str, world: World) -> Tensor:
    """A stream of samples from the model's own distribution."""
    tokenizer, length = task.tokenizer, min(RECIPE.generated_length, task.length)
    starts = *task.opening, tokenizer.eos_token_id, tokenizer.bos_token_id, 0
    start = next(token for token in starts if token is not None)
    vocabulary = min(len(tokenizer), model.config.get_text_config().vocab_size)

    def prompts(rows: int, generator: torch.Generator) -> Tensor:
        # A random first word spreads the samples over more topics than the model would choose.
        first = torch.randint(vocabulary, (rows, 1), generator=generator)
        return torch.cat([torch.full_like(first, start), first], 1)

    samples = continued(model, task, prompts, (math.ceil(tokens / length), length), salt, world)
    return samples.flatten()[:tokens]


def continued(
    model: Any, task: Encoder, prompts: Prompts, shape: tuple[int, int], salt: str, world: World
) -> Tensor:
    """(samples, length), or a few more rows. They are the same for any world size."""
    samples, length = shape
    rounds = math.ceil(samples / max(1, _BATCHES_AT_ONCE * task.options.batch_tokens // length))
    rows = math.ceil(samples / rounds)

    def write(round_: int) -> Tensor:
        seed = int.from_bytes(hashlib.sha256(f"{salt} {round_}".encode()).digest()[:7])
        generator = torch.Generator().manual_seed(seed)
        given = prompts(rows, generator).to(model.device)
        # Prompts differ in length, so the rest of a longer one is fed as if it were drawn.
        shared = given[:, (given != FREE).all(0)]
        steps = length - shared.shape[1]

        def force_a_draw(ids: Tensor, logits: Tensor) -> Tensor:
            advance(1 / steps)
            chosen = draw(logits, generator)
            if (at := ids.shape[1]) < given.shape[1]:
                chosen = chosen.where(given[:, at] == FREE, given[:, at])
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0.0)

        model.generation_config = GenerationConfig(max_new_tokens=steps, use_cache=True)
        mask = torch.ones_like(shared)
        return generate(model, shared, attention_mask=mask, logits_processor=[force_a_draw]).cpu()

    # The checkpoint's settings (penalties, beams, stop tokens) would bias or cut the samples.
    settings = model.generation_config
    try:
        with progress("Sampling text", len(world.shard(range(rounds)))) as advance:
            return torch.cat(world.map(write, range(rounds)))
    finally:
        model.generation_config = settings
