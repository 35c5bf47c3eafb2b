"""A tiny checkpoint of each kind, with its real processor and data with labels."""

import copy
import csv
import random
from typing import NamedTuple

import numpy as np
import soundfile
import tiny
import transformers as tf
from helpers import write_jsonl
from miniature import miniature
from PIL import Image

QUICK = {"tokens": 2500, "held_out_tokens": 300, "epochs": 4, "device": "cpu"}
TAGS = ["O", "B-PER", "I-PER"]
TEXT = {"max_position_embeddings": 64, "pad_token_id": 0, "initializer_range": 0.15}


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def short_texts(count, seed=0):
    return [
        " ".join(text.split()[: 3 + index % 5])
        for index, text in enumerate(tiny.sentences(count, seed))
    ]


def table_of(make_row, suffix=".csv"):
    def write(folder):
        rng = random.Random(0)
        rows = [
            make_row(a, b, rng) for a, b in zip(short_texts(300), short_texts(300, 1), strict=True)
        ]
        return (write_csv if suffix == ".csv" else write_jsonl)(folder / f"rows{suffix}", rows)

    return write


def files_of(write_file, suffix, count, make_row):
    def write(folder):
        (folder := folder / "files").mkdir()
        rng, rows = np.random.default_rng(0), []
        for index, text in enumerate(short_texts(count)):
            write_file(folder / f"{index}{suffix}", rng)
            rows.append({"file_name": f"{index}{suffix}"} | make_row(text, index))
        write_csv(folder / "metadata.csv", rows)
        return folder

    return write


def write_image(path, rng):
    Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)).save(path)


def write_clip(path, rng):
    soundfile.write(path, rng.uniform(-0.5, 0.5, (rng.integers(9000, 15000), 2)), 22_050)


SENTENCES = table_of(lambda a, b, rng: {"sentence": a, "label": rng.randrange(2)})
SCORED_PAIRS = table_of(lambda a, b, rng: {"sentence1": a, "sentence2": b, "score": rng.random()})
PHOTOS = files_of(write_image, ".png", 160, lambda text, index: {"label": index % 2})
CAPTIONED = files_of(write_image, ".png", 120, lambda text, index: {"caption": text})
CLIPS = files_of(write_clip, ".flac", 50, lambda text, index: {"text": text})


def image_processor():
    return tf.ViTImageProcessorPil(size={"height": 64, "width": 64})


def text_model(class_, model_type="bert", **overrides):
    return lambda: (miniature(model_type, class_, **TEXT, **overrides), tiny.encoder_tokenizer())


def t5():
    model = miniature("t5", eos_token_id=2, decoder_start_token_id=0)
    tokenizer = copy.deepcopy(tiny.encoder_tokenizer("$A [SEP]"))
    # A random decoder never stops before its limit.
    tokenizer.model_max_length = 24
    return model, tokenizer


def vision(model_type, class_):
    return lambda: (miniature(model_type, class_, image_size=64, patch_size=16), image_processor())


def clip():
    tower = {
        "hidden_size": 32,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    text = tower | TEXT | {"vocab_size": 384, "eos_token_id": 2, "bos_token_id": 1}
    model = miniature(
        "clip",
        tf.CLIPModel,
        text_config=text,
        vision_config=tower | {"image_size": 64, "patch_size": 16},
    )
    return model, tiny.encoder_tokenizer(), image_processor()


def llava():
    model = miniature("llava")
    side, patch = model.config.vision_config.image_size, model.config.vision_config.patch_size
    model.config.image_token_id = 4
    pictures = tf.ViTImageProcessorPil(size={"height": side, "width": side})
    settings = {
        "image_token": "[UNK]",
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return model, tf.LlavaProcessor(pictures, tiny.encoder_tokenizer("[CLS] $A"), patch, **settings)


def whisper():
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    model = miniature(
        "whisper",
        max_source_positions=50,
        max_target_positions=48,
        begin_suppress_tokens=None,
        **ids,
    )
    model.generation_config = tf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": 301, "<|de|>": 302},
        task_to_id={"transcribe": 303},
        no_timestamps_token_id=304,
        **ids,
    )
    return model, tiny.encoder_tokenizer(), tf.WhisperFeatureExtractor(chunk_length=1)


def wav2vec2(class_):
    def build():
        sizes = {"vocab_size": 300, "num_hidden_layers": 2, "conv_dim": [8] * 7}
        model = miniature("wav2vec2", class_, **sizes, num_conv_pos_embedding_groups=4)
        return model, tiny.encoder_tokenizer(), tf.Wav2Vec2FeatureExtractor()

    return build


class Kind(NamedTuple):
    build: object
    data: object
    task: str
    metrics: str
    options: tuple = ()


TRANSLATIONS = table_of(lambda a, b, rng: {"en": a, "de": b}, ".jsonl")
KINDS = {
    "masked": Kind(text_model(tf.BertForMaskedLM), SENTENCES, "masked language", "kl perplexity"),
    "sentiment": Kind(
        text_model(tf.BertForSequenceClassification),
        SENTENCES,
        "classification",
        "kl accuracy f1 flipped",
    ),
    "decoder classifier": Kind(
        lambda: (miniature("gpt2", tf.GPT2ForSequenceClassification), tiny.tokenizer()),
        SENTENCES,
        "classification",
        "accuracy",
        (("max_length", 64),),
    ),
    "multi-label": Kind(
        text_model(
            tf.BertForSequenceClassification,
            num_labels=3,
            problem_type="multi_label_classification",
        ),
        table_of(lambda a, b, rng: {"text": a, "labels": rng.sample(range(3), 2)}, ".jsonl"),
        "multi-label",
        "kl f1",
    ),
    "reranker": Kind(
        text_model(tf.BertForSequenceClassification, num_labels=1),
        SCORED_PAIRS,
        "reranking",
        "squared_error spearman rank_agreement",
    ),
    "entities": Kind(
        text_model(tf.BertForTokenClassification, id2label=dict(enumerate(TAGS))),
        table_of(
            lambda a, b, rng: {
                "tokens": a.split(),
                "ner_tags": [rng.choice(TAGS) for _ in a.split()],
            },
            ".jsonl",
        ),
        "token classification",
        "kl accuracy f1",
    ),
    "answers": Kind(
        text_model(tf.BertForQuestionAnswering),
        table_of(
            lambda a, b, rng: {"question": a, "context": b, "answers": {"text": [b.split()[1]]}},
            ".jsonl",
        ),
        "question answering",
        "kl exact_match f1",
    ),
    "encoder": Kind(
        text_model(tf.BertModel),
        SCORED_PAIRS,
        "feature extraction",
        "relative_error cosine neighbour_overlap spearman",
    ),
    "translation": Kind(
        t5,
        TRANSLATIONS,
        "text generation",
        "kl perplexity bleu",
        (("text_column", "en"), ("target_column", "de"), ("prefix", "ba: ")),
    ),
    "no targets": Kind(
        t5, TRANSLATIONS, "text generation", "kl agreement", (("text_column", "en"),)
    ),
    "photos": Kind(
        vision("vit", tf.ViTForImageClassification), PHOTOS, "classification", "kl accuracy"
    ),
    "backbone": Kind(
        vision("dinov2", tf.Dinov2Model), PHOTOS, "feature extraction", "cosine neighbour_overlap"
    ),
    "random masks": Kind(
        vision("vit_mae", tf.ViTMAEForPreTraining), PHOTOS, "matching its outputs", "relative_error"
    ),
    "image-text": Kind(clip, CAPTIONED, "image-text", "cosine_distance recall_at_1"),
    "captions": Kind(llava, CAPTIONED, "about an image", "kl perplexity"),
    "speech": Kind(whisper, CLIPS, "speech recognition", "kl wer"),
    "ctc": Kind(wav2vec2(tf.Wav2Vec2ForCTC), CLIPS, "CTC", "kl wer"),
}


def checkpoint(name, folder):
    """The model's folder, and the options that give it its data."""
    kind = KINDS[name]
    for part in kind.build():
        part.save_pretrained(folder / "source")
    return folder / "source", {"data": kind.data(folder), **dict(kind.options)}
