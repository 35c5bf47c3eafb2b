"""Models whose answer is a vector: sentence embedders, backbones and dual encoders."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ffn_surgery.data.batch import Batch, Example
from ffn_surgery.data.encoder import Layout
from ffn_surgery.data.files import Row
from ffn_surgery.data.labels import number
from ffn_surgery.models.sentence import SentenceHead
from ffn_surgery.tasks.inputs import PAIR_NAMES
from ffn_surgery.tasks.losses import COSINE
from ffn_surgery.tasks.outputs import Outputs
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.statistics import Statistics, mean, similarities, spearman, vector_agreement
from ffn_surgery.tasks.task import labelled

PARTNER_OUTPUTS = "image_embeds", "audio_embeds", "video_embeds"


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=-1)


class _Vectors(RowTask):
    """Each text of a pair is an example of its own, and a score says how alike the two are."""

    pair_names = PAIR_NAMES
    target_names = "score", "similarity", "label"
    hides_input = True

    def for_samples(self, layout: Layout) -> Layout:
        return replace(layout, texts=layout.texts[:1], target=None)

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        batches = map(self.alone, examples)
        vectors = [self.answers(model, each, self.predict(model, each))[0] for each in batches]
        closeness = similarities(vectors, vectors)
        np.fill_diagonal(closeness, -np.inf)
        rows = (row for row in closeness if len(row) > 1)
        return [f"closest to {row.argmax() + 1}, cosine {row.max():.3f}" for row in rows]

    def encode(self, row: Row, layout: Layout) -> list[Example]:
        if len(layout.texts) < 2:
            return super().encode(row, replace(layout, target=None))
        encode, pair = super().encode, object()
        sides = [encode(row, replace(layout, texts=(column,)))[0] for column in layout.texts]
        return [replace(side, pair=pair) for side in sides]

    def label(self, example: Example) -> Any:
        score = number(example.reference) if example.pair else None
        return None if score is None else (example.pair, score)

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        pairs = defaultdict(list)
        for vector, label in labelled(answers, labels):
            pairs[label].append(vector)
        if len(whole := {label: pair for label, pair in pairs.items() if len(pair) == 2}) < 3:
            return {}
        cosines = [first @ second for first, second in whole.values()]
        return {"spearman": spearman(cosines, [score for _, score in whole])}

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        return vector_agreement(answers, originals)


class Embedding(_Vectors):
    """A sentence-transformers folder, which says how tokens become one vector."""

    name = "sentence embedding"
    loss = COSINE

    @property
    def head(self) -> SentenceHead:
        return self.subject.sentence_head or SentenceHead(["mean"])

    @cached_property
    def length(self) -> int:
        usual = self.head.max_length or self.tokenizer.model_max_length
        return self.max_length(self.config.get_text_config(), usual)

    def prefix(self) -> str:
        return self.options.prefix or self.head.prompt

    @cached_property
    def _unpooled(self) -> int:
        if self.head.pools_prompt or not self.prefix():
            return 0
        ids = self.tokenizer(self.prefix()).input_ids
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def predict(self, model: Any, batch: Batch) -> Tensor:
        # sentence-transformers runs the model without any head that it was saved with.
        tokens = batch.run(model.base_model)[0].float()
        return _unit(self.head(tokens, min(self._unpooled, tokens.shape[1] - 1)))

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return list(predicted.cpu().numpy())


class Backbone(_Vectors, Outputs):
    """An encoder with no head. Its users may read any of its outputs, so all are matched."""

    name = "feature extraction"

    def matched(self, output: Any) -> list[Tensor]:
        """The last is pooled as users usually do: by the mean for text, else by the pooler."""
        pooled = output.get("pooler_output") if self.media else None
        if pooled is None:
            states = output.last_hidden_state
            pooled = states.flatten(2).mean(2) if states.ndim > 3 else states.mean(1)
        return [*super().matched(output), pooled]

    def answers(self, model: nn.Module, batch: Batch, predicted: Any) -> Sequence[Any]:
        return list(_unit(predicted[-1]).cpu().numpy())


class DualEncoder(RowTask):
    """Both towers' vectors are matched, so every similarity between them is kept."""

    name = "image-text or audio-text matching"
    loss = COSINE
    target_names = ()
    hides_input = True

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        pairs = (self.predict(model, self.alone(example)) for example in examples)
        return [f"cosine {partner @ text:.3f}" for partner, text in pairs]

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        output = batch.run(model)
        partner = next(output[name] for name in PARTNER_OUTPUTS if name in output)
        sides = [side.reshape(batch.examples, -1) for side in (partner, output.text_embeds)]
        return _unit(torch.stack(sides, 1).flatten(0, 1))

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return list(predicted.reshape(batch.examples, 2, -1).cpu().numpy())

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        """How often the closest text is the row's own, or one just like it."""
        closeness = _across(answers)
        return {"recall_at_1": mean(np.diag(closeness) >= closeness.max(1) - 1e-6)}

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        new, old = ([pair.flatten() / 2**0.5 for pair in each] for each in (answers, originals))
        closeness, chosen = _across(answers), _across(originals).argmax(1)
        stays = closeness[np.arange(len(chosen)), chosen] >= closeness.max(1) - 1e-6
        return vector_agreement(new, old) | {"match_agreement": mean(stays)}


def _across(pairs: Sequence[Any]) -> np.ndarray:
    return similarities([pair[0] for pair in pairs], [pair[1] for pair in pairs])
