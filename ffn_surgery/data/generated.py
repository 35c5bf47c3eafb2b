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
from ffn_surgery.runtime.device import free_memory
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.forward import generate
from ffn_surgery.runtime.progress import progress
from ffn_surgery.runtime.room import fits, largest_that_fits

# Decoding is bound by reading the weights, so it wants many more rows than a forward pass has.
_BATCHES_AT_ONCE = 12
# Of a device's free memory.
_CACHE_SHARE = 0.5
# Pads a prompt that is shorter than others.
FREE = -1

# Gives these many rows of ids.
type Prompts = Callable[[int, torch.Generator], Tensor]


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row, by the inverse CDF: on a CPU, far faster than `multinomial`."""
    return _at_quantiles(logits, torch.rand(len(logits), generator=generator).to(logits.device))


def _at_quantiles(logits: Tensor, quantiles: Tensor) -> Tensor:
    cumulative = logits.float().softmax(-1).cumsum(-1)
    index = torch.searchsorted(cumulative, quantiles[:, None] * cumulative[:, -1:], right=True)
    return index.clamp(max=logits.shape[-1] - 1)[:, 0]


def _cache_bytes(model: Any, length: int) -> int:
    """Of one row's keys and values in float32, if no head shares them."""
    config = model.config.get_text_config()
    features, layers = (getattr(config, name, 1) for name in ("hidden_size", "num_hidden_layers"))
    return 2 * 4 * length * (features or 1) * (layers or 1)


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

    at_once = int(
        min(rows, max(1, _CACHE_SHARE * free_memory(model.device) / _cache_bytes(model, length)))
    )

    def write(round_: int) -> Tensor:
        nonlocal at_once
        seed = int.from_bytes(hashlib.sha256(f"{salt} {round_}".encode()).digest()[:7])
        generator = torch.Generator().manual_seed(seed)
        given = prompts(rows, generator)
        # Prompts differ in length, so the rest of a longer one is fed as if it were drawn.
        shared = int((given != FREE).all(0).sum())
        # Drawn first, so that the text does not depend on how many rows fit at once.
        uniforms = torch.rand(length - shared, rows, generator=generator).T
        written: list[Tensor] = []

        def attempt(size: int) -> bool:
            parts = zip(given.split(size), uniforms.split(size), strict=True)
            return fits(lambda: written.append(torch.cat([go_on(*each, shared) for each in parts])))

        at_once = largest_that_fits(at_once, attempt)
        return written[0]

    def go_on(given: Tensor, uniforms: Tensor, shared: int) -> Tensor:
        given, uniforms = given.to(model.device), uniforms.to(model.device)

        def force_a_draw(ids: Tensor, logits: Tensor) -> Tensor:
            advance(len(ids) / rows / (length - shared))
            chosen = _at_quantiles(logits, uniforms[:, (at := ids.shape[1]) - shared])
            if at < given.shape[1]:
                chosen = chosen.where(given[:, at] == FREE, given[:, at])
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0.0)

        model.generation_config = GenerationConfig(max_new_tokens=length - shared, use_cache=True)
        mask = torch.ones_like(start := given[:, :shared])
        return generate(model, start, attention_mask=mask, logits_processor=[force_a_draw]).cpu()

    # The checkpoint's settings (penalties, beams, stop tokens) would bias or cut the samples.
    settings = model.generation_config
    try:
        with progress("Sampling text", len(world.shard(range(rounds)))) as advance:
            return torch.cat(world.map(write, range(rounds)))
    finally:
        model.generation_config = settings
