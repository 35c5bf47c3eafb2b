"""Speech recognition, with a decoder or with CTC."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import Example
from ffn_surgery.errors import SurgeryError, explained
from ffn_surgery.recipe import RECIPE, Regularization
from ffn_surgery.tasks.row_task import RowTask
from ffn_surgery.tasks.seq2seq import Seq2Seq
from ffn_surgery.tasks.statistics import Statistics, ratio
from ffn_surgery.tasks.task import PositionClasses, Subject, labelled

_TRANSCRIPT_NAMES = "text", "transcript", "transcription", "sentence"


def _word_error_rate(pairs: Sequence[tuple[str, str]], name: str = "wer") -> Statistics:
    """Letter case and punctuation are left out, as is usual."""
    import jiwer
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer

    normalise = BasicTextNormalizer()
    texts = [(normalise(true).strip(), normalise(heard).strip()) for heard, true in pairs]
    alignments = [jiwer.process_words(true, heard) for true, heard in texts if true]
    rows = [
        (a.substitutions + a.deletions + a.insertions, a.substitutions + a.deletions + a.hits)
        for a in alignments
    ]
    return {name: ratio(rows)} if rows else {}


class SpeechSeq2Seq(Seq2Seq):
    name = "speech recognition"
    target_names = _TRANSCRIPT_NAMES

    def text_score(self, pairs: Sequence[tuple[str, str]]) -> Statistics:
        return _word_error_rate(pairs)

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        """Only rows with labels are transcribed."""
        pairs = [(a[2], b[2]) for a, b in zip(answers, originals, strict=True) if len(a) > 2]
        return _word_error_rate(pairs, "word_difference")


class Whisper(SpeechSeq2Seq):
    """Its decoder starts with tokens for the language and the task."""

    pads_clips = True

    def __init__(self, subject: Subject, options: DataOptions) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        super().__init__(subject, options)
        if (given := options.language) and given.lower() not in {*LANGUAGES, *TO_LANGUAGE_CODE}:
            raise SurgeryError(
                f"Whisper has no language `{given}`.",
                "Give --language a code or a name, such as `en` or `german`.",
            )

    def decoder_tokens(self, example: Example, model: Any) -> tuple[Tensor, Tensor]:
        tokenizer, settings = self.tokenizer, model.generation_config
        prompt = [self.config.decoder_start_token_id]
        if getattr(settings, "is_multilingual", False):
            prompt += [self._language_token(example, model), settings.task_to_id["transcribe"]]
        if (no_timestamps := getattr(settings, "no_timestamps_token_id", None)) is not None:
            prompt.append(no_timestamps)
        words = tokenizer(
            " " + example.reference, add_special_tokens=False, verbose=False
        ).input_ids
        ids = torch.tensor([*prompt, *words, tokenizer.eos_token_id][: self.target_length + 1])
        return ids[:-1], ids[1:]

    def _language_token(self, example: Example, model: Any) -> int:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        # `generate` keeps to a language that the model was saved with.
        saved = getattr(model.generation_config, "language", None)
        if given := (self.options.language or saved or "").lower().strip("<|>"):
            with explained(f"This model lacks the language `{given}`", "Give another --language."):
                return int(
                    model.generation_config.lang_to_id[f"<|{TO_LANGUAGE_CODE.get(given, given)}|>"]
                )
        features = example.loaded().inputs["input_features"]
        return int(model.detect_language(features.to(model.device))[0])

    def write(self, model: Any, inputs: dict[str, Any], **settings: Any) -> list[str]:
        if getattr(model.generation_config, "is_multilingual", False):
            settings |= {
                "task": "transcribe",
                "language": (self.options.language or "").lower() or None,
            }
        return super().write(model, inputs, **settings)


class CTC(RowTask, PositionClasses):
    name = "speech recognition with CTC"
    target_names = _TRANSCRIPT_NAMES

    @property
    def regularization(self) -> Regularization:
        return RECIPE.frames

    def describe(self, model: Any, examples: Sequence[Example]) -> list[str]:
        heard = (self.predict(model, self.alone(each)).argmax(-1).tolist() for each in examples)
        return [self.tokenizer.decode(ids) for ids in heard]

    def label(self, example: Example) -> Any:
        return None if example.truncated else str(example.reference)

    def score(self, answers: Sequence[Any], labels: Sequence[Any]) -> Statistics:
        pairs = [(self.tokenizer.decode(ids), true) for ids, true in labelled(answers, labels)]
        return _word_error_rate(pairs) if pairs else {}

    def contrast(self, answers: Sequence[Any], originals: Sequence[Any]) -> Statistics:
        """Most frames are blank, so agreement on frames hides most of a change."""
        # A model that is given arrays needs neither a tokenizer nor the audio libraries.
        with suppress(SurgeryError, ImportError):
            new, old = (map(self.tokenizer.decode, each) for each in (answers, originals))
            return _word_error_rate([*zip(new, old, strict=True)], "word_difference")
        return {}
