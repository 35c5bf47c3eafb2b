"""The words that a model knows and its data lacks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from ffn_surgery.models.linears import word_table

# Of a text's tokens. A tokenizer that knows fewer cannot read it.
_MOST_UNKNOWN = 0.05
_WORDS_AT_ONCE = 256


def plain_words(tokenizer: Any, embeddings: int | None) -> Tensor:
    """Every id but those of special and added tokens."""
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    size = min(len(tokenizer), embeddings or len(tokenizer))
    return torch.tensor([word for word in range(size) if word not in special])


def readable(tokenizer: Any, text: str) -> list[int]:
    """Its ids, or none if the tokenizer does not know its letters."""
    try:
        ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    except Exception:
        # One without an unknown token raises whatever its backend does.
        return []
    # GPT-2's unknown token is its end of text, which no text here holds.
    return ids if ids.count(tokenizer.unk_token_id) <= _MOST_UNKNOWN * len(ids) else []


def rarest(words: Tensor, seen: Iterable[Tensor]) -> Tensor:
    """Those that were seen least often, which in a large vocabulary is never."""
    ids = torch.cat([each.flatten() for each in seen])
    counts = ids.bincount(minlength=int(words.max()) + 1)[words]
    return words[counts <= counts.kthvalue(max(1, len(words) // 4)).values]


class Neighbourhoods:
    """Words with close embeddings are of one language, script or subject."""

    def __init__(self, model: Any, words: Tensor, centres: Tensor) -> None:
        self._words, self._centres = words, centres
        table = word_table(model)
        # Without a table, any words are neighbours.
        vectors = torch.ones(len(words), 1) if table is None else table.detach()[words].float()
        self._vectors = functional.normalize(vectors - vectors.mean(0))

    def drawn(self, rows: int, size: int, generator: Generator) -> Tensor:
        """(rows, size): the words closest to each of some centres."""
        chosen = self._centres[torch.randint(len(self._centres), (rows,), generator=generator)]
        places, size = torch.searchsorted(self._words, chosen), min(size, len(self._words))
        nearest = [
            (self._vectors[some] @ self._vectors.T).topk(size).indices.cpu()
            for some in places.split(_WORDS_AT_ONCE)
        ]
        return self._words[torch.cat(nearest)]
