"""Extractive question answering: where in a context the answer starts and ends."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ffn_surgery.data.batch import NO_TARGET, Batch, Example
from ffn_surgery.data.columns import Columns
from ffn_surgery.tasks.inputs import PAIR_NAMES
from ffn_surgery.tasks.losses import CLASS_KL, Labels, class_labels
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.statistics import Statistics, mean
from ffn_surgery.tasks.task import labelled

_LONGEST_ANSWER = 30


class _Question(NamedTuple):
    """`spans` has the first and last character of each token of the context, or else zeros."""

    context: str
    spans: np.ndarray
    answers: list[str]

    @classmethod
    def of(cls, example: Example, answers: list[str]) -> "_Question":
        encoding = example.encoding.encodings[0]
        in_context = np.array([part == 1 for part in encoding.sequence_ids])
        spans = np.array(encoding.offsets, np.int32) * in_context[:, None]
        return cls(example.texts[1][: spans.max()], spans, answers)


class QuestionAnswering(RowTask):
    name = "question answering"
    loss = CLASS_KL
    answers_in_parts = True
    pair_names = (("question", "context"), *PAIR_NAMES)
    target_names = "answers.text", "answers", "answer"

    def text_columns(self, columns: Columns, taken: list[str | None]) -> tuple[str, ...]:
        found = super().text_columns(columns, taken)
        if len(found) == 2:
            return found
        if (context := columns.find("context")) and context != found[0]:
            return found[0], context
        raise columns.fault(
            "has no question and context", "Name them with --text-column and --pair-column."
        )

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        output = batch.run(model)
        ends = torch.stack([output.start_logits, output.end_logits], 1)
        return ends.flatten(0, 1).float().log_softmax(-1)

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        return [
            _best_span(self.predict(model, self.alone(each)).cpu(), _Question.of(each, []), False)
            for each in examples
        ]

    def label(self, example: Example) -> Any:
        if example.encoding is None:
            return None
        given = example.reference if isinstance(example.reference, list) else [example.reference]
        texts = [str(each["text"] if isinstance(each, dict) else each) for each in given]
        # SQuAD 2.0 gives an unanswerable question no answers.
        return _Question.of(example, texts or [""])

    def labels(self, batch: Batch) -> Labels:
        return class_labels(torch.tensor([_true_ends(question) for question in batch.labels]))

    def answers(self, model: nn.Module, batch: Batch, predicted: Tensor) -> Sequence[Any]:
        return list(predicted.reshape(batch.examples, 2, -1).cpu())

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        pairs = labelled(answers, labels)
        may_abstain = any(question.answers == [""] for _, question in pairs)
        spans = [(_best_span(ends, q, may_abstain), q.answers) for ends, q in pairs]
        return {
            name: mean([max(metric(true, span) for true in truths) for span, truths in spans])
            for name, metric in (("exact_match", _exact_match), ("f1", _word_f1))
            if spans
        }


def _true_ends(question: _Question | None) -> tuple[int, int]:
    """The first place where the context has the answer. No answer points at the first token."""
    if question is None:
        return NO_TARGET, NO_TARGET
    if not (answer := question.answers[0].strip()):
        return 0, 0
    at, (firsts, lasts) = question.context.find(answer), question.spans.T
    start, end = (np.flatnonzero((firsts <= c) & (c < lasts)) for c in (at, at + len(answer) - 1))
    return (int(start[0]), int(end[0])) if len(start) and len(end) else (NO_TARGET, NO_TARGET)


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: without letter case, punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _exact_match(true: str, found: str) -> float:
    return _words(true) == _words(found)


def _word_f1(true: str, found: str) -> float:
    wanted, given = Counter(_words(true)), Counter(_words(found))
    return 2 * (wanted & given).total() / (wanted.total() + given.total()) if wanted or given else 1


def _best_span(ends: Tensor, question: _Question, may_abstain: bool) -> str:
    in_context = torch.from_numpy(question.spans[:, 1] > 0)
    allowed = (in_context[:, None] & in_context).triu().tril(_LONGEST_ANSWER - 1)
    scores = (ends[0, :, None] + ends[1]).masked_fill(~allowed, -torch.inf)
    if not allowed.any() or (may_abstain and ends[:, 0].sum() > scores.max()):
        return ""
    start, end = divmod(int(scores.argmax()), len(scores))
    return question.context[question.spans[start, 0] : question.spans[end, 1]]
