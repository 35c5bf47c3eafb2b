"""Tell a checkpoint's task from its class, its config and what it takes and returns."""

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import DECODER_IDS
from ffn_surgery.errors import SurgeryError
from ffn_surgery.models.load import Loader
from ffn_surgery.tasks.captioning import Captioning
from ffn_surgery.tasks.causal_lm import CausalLM
from ffn_surgery.tasks.classification import Classification, MultiLabel, Scoring
from ffn_surgery.tasks.embedding import PARTNER_OUTPUTS, Backbone, DualEncoder, Embedding
from ffn_surgery.tasks.inputs import media_kinds, needed_tensors
from ffn_surgery.tasks.masked_lm import MaskedLM
from ffn_surgery.tasks.outputs import Outputs
from ffn_surgery.tasks.question_answering import QuestionAnswering
from ffn_surgery.tasks.seq2seq import Seq2Seq
from ffn_surgery.tasks.speech import CTC, SpeechSeq2Seq, Whisper
from ffn_surgery.tasks.tagging import Tagging
from ffn_surgery.tasks.task import Subject, Task

_WRITERS = "Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText", "MultimodalLM", "CausalLM"
_CLASSIFIERS = [f"{kind}Classification" for kind in ("Sequence", "Image", "Audio", "Video")]


def choose_task(loader: Loader, options: DataOptions) -> Task:
    kind = task_class(subject := Subject.of(loader))
    if options.language and kind is not Whisper:
        writes = issubclass(kind, Seq2Seq) and hasattr(subject.preprocessors.tokenizer, "tgt_lang")
        if not writes:
            raise SurgeryError(
                "--language is for Whisper and multilingual translation models.", "Leave it out."
            )
    return kind(subject, options)


def choose_tasks(loader: Loader, options: DataOptions) -> dict[Task, float]:
    """One for each source of data, with its weight."""
    return {choose_task(loader, each): weight for each, weight in options.for_each_source()}


def task_class(subject: Subject) -> type[Task]:
    config, probe = subject.config, subject.probe

    def is_for(*names: str) -> bool:
        return any(f"AutoModelFor{name}" in subject.heads for name in names)

    if subject.sentence_head:
        return Embedding
    if "logits" in probe.outputs:
        if is_for(*_WRITERS) and (writer := _writer(subject)):
            return writer
        if is_for(*_CLASSIFIERS):
            if config.num_labels == 1 or config.problem_type == "regression":
                return Scoring
            is_multi_label = config.problem_type == "multi_label_classification"
            return MultiLabel if is_multi_label else Classification
        if is_for("TokenClassification", "AudioFrameClassification"):
            return Tagging
        if is_for("MaskedLM"):
            return MaskedLM
        if is_for("CTC"):
            return CTC
    if "start_logits" in probe.outputs:
        return QuestionAnswering
    has_two_towers = "text_embeds" in probe.outputs and probe.outputs & {*PARTNER_OUTPUTS}
    if has_two_towers and "logits" not in probe.outputs:
        return DualEncoder
    is_encoder = "last_hidden_state" in probe.outputs and len(needed_tensors(probe)) == 1
    return Backbone if is_encoder and not probe.outputs & {"logits", "mask"} else Outputs


def _writer(subject: Subject) -> type[Task] | None:
    config, media = subject.config, media_kinds(subject.probe)
    if DECODER_IDS in subject.probe.inputs:
        if "audio" not in media:
            return Seq2Seq
        return Whisper if config.model_type == "whisper" else SpeechSeq2Seq
    if media:
        return Captioning if "input_ids" in subject.probe.inputs else None
    # XLM and XLNet have one head class, whichever way they were trained to look.
    looks_ahead = (
        getattr(config, "causal", True) is False or getattr(config, "attn_type", None) == "bi"
    )
    text_only = needed_tensors(subject.probe) == ["input_ids"]
    return CausalLM if text_only and not looks_ahead else None
