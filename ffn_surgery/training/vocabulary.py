"""KL and cross-entropy over a vocabulary, with no more than a slice of the logits at a time.

The head is frozen, so a slice's gradient is known as soon as its loss is, and nothing of it need be
kept for the backward pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.data.batch import NO_TARGET
from ffn_surgery.evaluation.head import Logits
from ffn_surgery.recipe import RECIPE

# A sample of the vocabulary is drawn only if it is this much smaller.
_LEAST_SAVING = 4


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
    gradient = functional.linear(slope.to(new.weight.dtype).T, new.weight.T, None)
    return (losses + on_q * q_total.log()).sum(), gradient


def _below_zero(logits: Tensor) -> Tensor:
    return logits.sub_(logits.amax(0))


def _on_likely_words(
    new: Logits, old: Logits, size: int, generator: torch.Generator
) -> tuple[Logits, Logits]:
    """Both sets of logits over a sample of the words, each divided by its chance of being drawn.

    This is priority sampling: a sum over the sample is an unbiased estimate of the whole,
    and a word that is likely in any row is sure to be in it.
    """
    p = _below_zero(old.columns()).exp_()
    scales = p.sum(0).square().reciprocal()
    importance = (p.square_() @ scales).float().sqrt()
    importance += RECIPE.even_words_share * importance.mean()
    noise = 1 - torch.rand(len(importance), generator=generator)
    priorities, words = (importance / noise.to(importance.device)).topk(size + 1)
    words = words[:-1]
    boost = -(importance[words] / priorities[-1]).clamp(max=1).log()

    def narrowed(logits: Logits) -> Logits:
        bias = boost if logits.bias is None else boost + logits.bias[words]
        return Logits(logits.states, logits.weight[words], bias)

    return narrowed(new), narrowed(old)


class VocabularyLoss:
    def __init__(self, compiled: bool = False) -> None:
        self._slice: Callable[..., tuple[Tensor, Tensor]] = (
            torch.compile(_loss_and_gradient) if compiled else _loss_and_gradient
        )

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
        device = new.states.device
        weights, targets = torch.tensor([on_kl, on_labels], device=device), targets.to(device)
        plain = new._replace(states=new.states.detach())
        generator = torch.Generator().manual_seed(seed)

        @torch.no_grad()
        def of_slice(rows: slice) -> tuple[Tensor, Tensor]:
            made, wanted = plain.of(rows), old.of(rows) if old and on_kl else None
            size = max(RECIPE.least_words, RECIPE.words_for_each_row * len(made.states))
            if wanted and not on_labels and _LEAST_SAVING * size <= len(new.weight):
                made, wanted = _on_likely_words(made, wanted, size, generator)
            return self._slice(made, wanted, targets[rows] if on_labels else None, weights)

        losses, gradients = zip(*map(of_slice, new.slices()), strict=True)
        # Its value is zero, and its gradient is the loss's.
        carrier = ((new.states - plain.states) * torch.cat(gradients)).sum()
        return torch.stack(losses).sum() + carrier
