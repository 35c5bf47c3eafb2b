"""Causal language models: rows are running text, and the loss is the next token's KL."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.data.batch import Batch, Example, Probe, Sample
from ffn_surgery.data.dataset import Dataset
from ffn_surgery.data.encoder import Layout, Wanted
from ffn_surgery.data.files import Row
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.tasks import probes, probing
from ffn_surgery.tasks.losses import NEXT_TOKEN_KL
from ffn_surgery.tasks.samples import openings
from ffn_surgery.tasks.task import TokenTask


class CausalLM(TokenTask):
    name = "causal language modelling"
    loss = NEXT_TOKEN_KL
    even = packs_text = True

    @cached_property
    def length(self) -> int:
        return self.max_length(self.config.get_text_config())

    @cached_property
    def opening(self) -> Sequence[int]:  # type: ignore[override]
        """The special tokens, if any, that the tokenizer puts before every text."""
        plain = self.tokenizer("a", add_special_tokens=False).input_ids
        return list(takewhile(lambda token: token not in plain, self.tokenizer("a").input_ids))[:2]

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        ids = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        self.checked_ids(torch.tensor([max(each, default=0) for each in ids]))
        return ids

    def examples(self, row: Row, layout: Layout) -> list[Example]:
        ends = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        ids = self.token_ids([row["text"]])[0] + [end for end in ends if end is not None][:1]
        return [Example({"input_ids": self.checked_ids(torch.tensor([ids]).long())}, len(ids))]

    def probing(
        self, model: Any, data: Sequence[Batch], layout: Layout, wanted: Wanted
    ) -> list[Batch]:
        with explained("The original cannot write probing text", "Give --breadth 0."):
            return probing.written(self, model, data, wanted)

    def probes(
        self, model: Any, examples: Sequence[Example], layout: Layout, tokens: int
    ) -> list[Probe]:
        return probes.of_running_text(self, tokens)

    def samples(self, given: Sequence[str], data: Dataset) -> list[Sample]:
        return openings(given, self._prompt)

    def _prompt(self, text: str) -> Tensor:
        return torch.tensor([*self.opening, *self.token_ids([text])[0]])

    @torch.no_grad()
    def check(self, model: Any, batches: Sequence[Batch]) -> None:
        ids = torch.arange(self.length, device=model.device)[None] % 64 + 4
        cause = f"The model fails on a window of {self.length} tokens"
        with explained(cause, "Lower --max-length."):
            model.base_model(input_ids=ids, use_cache=False)
        ids = ids[:, :8].repeat(2, 1)
        ids[1, -1] += 1
        one, other = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        if self.loss.between(one, other).sum() > 1e-3:
            raise SurgeryError(
                f"This {type(model).__name__} looks at later tokens, so it is not causal.",
                "Save it from the class that it was trained as, such as its masked LM.",
            )
