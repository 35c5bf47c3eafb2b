"""KL and cross-entropy over a vocabulary, with no more than a slice of the logits at a time.

A slice's gradient is known as soon as its loss is, so no logits wait for the backward pass.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.data.batch import NO_TARGET, Batch
from ffn_surgery.evaluation.head import Logits
from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.device import uploaded

# A sample of the vocabulary is drawn only if it is this much smaller.
_LEAST_SAVING = 4
# Nor is one drawn if the head has less than this share of the blocks' parameters.
_LEAST_HEAD_SHARE = 0.1


def _loss_and_gradient(
    new: Logits, old: Logits | None, targets: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """By the logits, the gradient of KL(p, q) is q - p, and of cross-entropy q - onehot."""
    on_kl, on_labels = weights
    # Each of p and q is left unnormalised, which spares passes over the slice.
    log_q = _below_zero(new.columns())
    losses = on_q = weights.new_zeros(len(new.states))
    if old is not None:
        log_p = _below_zero(old.columns())
        p = log_p.exp()
        p_total = p.sum(0)
        losses = on_kl * (log_p.sub_(log_q).mul_(p).sum(0) / p_total - p_total.log())
        on_q = on_q + on_kl
    if targets is not None:
        at, on_target = targets.clamp(min=0)[None], on_labels * (targets != NO_TARGET)
        losses, on_q = losses - on_target * log_q.gather(0, at)[0], on_q + on_target
    q = log_q.exp_()
    q_total = q.sum(0)
    slope = q.mul_(on_q / q_total)
    if old is not None:
        slope.addcmul_(p, -on_kl / p_total)
    if targets is not None:
        slope.scatter_add_(0, at, -on_target[None])
    return (losses + on_q * q_total.log()).sum(), slope.to(new.weight.dtype)


def _below_zero(logits: Tensor) -> Tensor:
    return logits.sub_(logits.amax(0))


def chances_of(counts: Tensor, size: int) -> Tensor:
    """Each word's chance to be in a sample of `size`. The commonest are sure to be."""
    chances = counts.double() + RECIPE.even_words_share * counts.double().mean().clamp(min=1e-9)
    for _ in range(30):
        chances = (chances * size / chances.sum()).clamp(max=1)
    return chances.float()


class VocabularyLoss:
    """`batches` say which words are common."""

    def __init__(
        self,
        batches: Sequence[Batch] = (),
        block_parameters: int = 0,
        compiled: bool = False,
    ) -> None:
        self._slice: Callable[..., tuple[Tensor, Tensor]] = (
            torch.compile(_loss_and_gradient) if compiled else _loss_and_gradient
        )
        seen = torch.cat([torch.zeros(0).long(), *(batch.wanted_tokens for batch in batches)])
        self._seen = seen[seen != NO_TARGET]
        # An encoder's tokens are many more than its decoder's predictions.
        tokens_each = sum(batch.tokens for batch in batches) / max(1, len(seen))
        self._least_head = _LEAST_HEAD_SHARE * block_parameters * tokens_each
        self._chances: Tensor | None = None

    def __call__(
        self,
        new: Logits,
        old: Logits | None,
        targets: Tensor,
        on_kl: float,
        on_labels: float,
        seed: int = 0,
    ) -> Tensor:
        """The weighted sum over rows of the KL from `old` and the cross-entropy of `targets`.

        The KL alone is taken on a sample of a large vocabulary, which follows from `seed`.
        """
        if old and not on_labels and self._repays_a_sample(new.weight):
            new, old = self._on_a_sample((new, old), targets, seed)
        device = new.states.device
        weights, targets = (
            uploaded(each, device) for each in (torch.tensor([on_kl, on_labels]), targets)
        )
        loss, by_states = torch.zeros((), device=device), []
        # A head is trained where it is the table of embeddings too.
        by_head = torch.zeros_like(new.weight).float() if new.weight.requires_grad else None
        with torch.no_grad():
            for rows in new.slices():
                made, wanted = new.of(rows), old.of(rows) if old and on_kl else None
                part, slope = self._slice(
                    made, wanted, targets[rows] if on_labels else None, weights
                )
                loss += part
                by_states.append(functional.linear(slope.T, new.weight.T, None))
                if by_head is not None:
                    by_head += functional.linear(slope, made.states.T, None)
        loss = loss + _carrier(new.states, torch.cat(by_states))
        return loss if by_head is None else loss + _carrier(new.weight, by_head)

    def _repays_a_sample(self, head: Tensor) -> bool:
        is_large = len(head) >= _LEAST_SAVING * RECIPE.sampled_words
        return is_large and head.numel() >= self._least_head and bool(len(self._seen))

    def _on_a_sample(self, both: Sequence[Logits], targets: Tensor, seed: int) -> list[Logits]:
        """The batch's own words and some drawn by frequency, each divided by its chance, so that a
        sum over the sample is an unbiased estimate of the whole.
        """
        head = both[0].weight
        if self._chances is None:
            counts = self._seen.bincount(minlength=len(head))[: len(head)]
            self._chances = chances_of(counts, RECIPE.sampled_words)
        chances = self._chances.index_fill(0, targets.clamp(0, len(head) - 1), 1)
        draws = torch.rand(len(chances), generator=torch.Generator().manual_seed(seed))
        words = (draws < chances).nonzero()[:, 0]
        boost, words = (uploaded(each, head.device) for each in (-chances[words].log(), words))
        return [
            Logits(
                states, weight.index_select(0, words), boost + (0 if bias is None else bias[words])
            )
            for states, weight, bias in both
        ]


def _carrier(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Its value is zero, and its gradient by `tensor` is the given one."""
    return ((tensor - tensor.detach()) * gradient).sum()
