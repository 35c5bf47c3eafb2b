"""A causal language model writes its own calibration text."""

import hashlib
import math

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ffn_surgery.forward import generate
from ffn_surgery.progress import progress
from ffn_surgery.team import Team

# Longer samples cost more for each token, and drift into repetition. Packing covers long positions.
_SAMPLE_LENGTH = 192
# Decoding is bound by reading the weights, so it wants many more rows than a forward pass has.
_BATCHES_AT_ONCE = 12


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row, by the inverse CDF: on a CPU, far faster than `multinomial`."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    uniform = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    index = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return index.clamp(max=logits.shape[-1] - 1)[:, 0]


def sample_tokens(
    model: PreTrainedModel,
    start: int,
    vocabulary: int,
    tokens: int,
    max_length: int,
    batch_tokens: int,
    salt: str,
    team: Team,
) -> Tensor:
    """A stream of samples from the model's own distribution, the same for any size of team."""
    length = min(_SAMPLE_LENGTH, max_length)
    samples = math.ceil(tokens / length)
    rounds = math.ceil(samples / max(1, _BATCHES_AT_ONCE * batch_tokens // length))
    rows = math.ceil(samples / rounds)

    def write(round_: int) -> Tensor:
        seed = int.from_bytes(hashlib.sha256(f"{salt} {round_}".encode()).digest()[:7])
        generator = torch.Generator().manual_seed(seed)

        def force_a_draw(ids: Tensor, logits: Tensor) -> Tensor:
            advance(1)
            chosen = draw(logits, generator)[:, None]
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        # A random first word spreads the samples over more topics than the model would choose.
        first = torch.randint(vocabulary, (rows, 1), generator=generator)
        prompt = torch.cat([torch.full_like(first, start), first], 1).to(model.device)
        mask = torch.ones_like(prompt)
        return generate(model, prompt, attention_mask=mask, logits_processor=[force_a_draw]).cpu()

    # The checkpoint's settings (penalties, beams, stop tokens) would bias or cut the samples.
    settings = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=length - 2, use_cache=True)
    try:
        steps = len(team.share(range(rounds))) * (length - 2)
        with progress("Sampling text", steps) as advance:
            return torch.cat(team.map(write, range(rounds))).flatten()[:tokens]
    finally:
        model.generation_config = settings
