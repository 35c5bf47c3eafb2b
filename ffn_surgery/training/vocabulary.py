"""KL and cross-entropy over a vocabulary, with no more than a slice of the logits at a time.

The head is frozen, so a slice's gradient is known as soon as its loss is, and nothing of it need be
kept for the backward pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ffn_surgery.tasks.batch import NO_TARGET
from ffn_surgery.tasks.head import Logits


def _loss_and_gradient(
    new: Logits, old: Logits | None, targets: Tensor | None, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """By the logits, the gradient of KL(p, q) is q - p, and of cross-entropy q - onehot."""
    on_kl, on_labels = weights
    log_q, loss = new.log_probabilities(), weights.new_zeros(())
    on_q = weights.new_zeros(len(log_q), 1)
    if old is not None:
        log_p = old.log_probabilities()
        p = log_p.exp()
        loss, on_q = loss + on_kl * log_p.sub_(log_q).mul_(p).sum(), on_q + on_kl
    if targets is not None:
        at, on_target = targets.clamp(min=0)[:, None], on_labels * (targets != NO_TARGET)[:, None]
        loss, on_q = loss - (on_target * log_q.gather(1, at)).sum(), on_q + on_target
    slope = log_q.exp_().mul_(on_q)
    if old is not None:
        slope.addcmul_(p, -on_kl)
    if targets is not None:
        slope.scatter_add_(1, at, -on_target)
    return loss, functional.linear(slope.to(new.weight.dtype), new.weight.T, None)


class VocabularyLoss:
    def __init__(self, compiled: bool = False) -> None:
        self._slice: Callable[..., tuple[Tensor, Tensor]] = (
            torch.compile(_loss_and_gradient) if compiled else _loss_and_gradient
        )

    def __call__(
        self, new: Logits, old: Logits | None, targets: Tensor, on_kl: float, on_labels: float
    ) -> Tensor:
        """The weighted sum over rows of the KL from `old` and the cross-entropy of `targets`."""
        device = new.states.device
        weights, targets = torch.tensor([on_kl, on_labels], device=device), targets.to(device)
        with torch.no_grad():
            plain = new._replace(states=new.states.detach())
            losses, gradients = zip(
                *(
                    self._slice(
                        plain.of(rows),
                        old.of(rows) if old and on_kl else None,
                        targets[rows] if on_labels else None,
                        weights,
                    )
                    for rows in new.slices()
                ),
                strict=True,
            )
        # Its value is zero, and its gradient is the loss's.
        carrier = ((new.states - plain.states) * torch.cat(gradients)).sum()
        return torch.stack(losses).sum() + carrier
