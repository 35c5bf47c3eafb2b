"""Classifiers, and rows labelled with their own answers: read rightly, every row is correct."""

import kinds
import tiny
import torch
import transformers as tf
from helpers import edit_json

MOODS = ["negative", "neutral", "positive"]


def bert(class_, names=MOODS, **overrides):
    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    return class_(tiny.config("bert", initializer_range=0.5, **names, **overrides)).eval()


def save(model, folder):
    model.save_pretrained(folder)
    tiny.encoder_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def classifier(folder, count=60):
    """Its folder, and rows of `text` and `label`."""
    model, rows = bert(tf.BertForSequenceClassification), []
    for text in kinds.short_texts(count):
        logits = model(**tiny.encoder_tokenizer()(text, return_tensors="pt")).logits
        rows.append({"text": text, "label": int(logits.argmax())})
    assert {row["label"] for row in rows} == {0, 1, 2}
    return save(model, folder), rows


@torch.no_grad()
def tagger(folder):
    """Its folder, and sentences of (word, tag)."""
    model, sentences = bert(tf.BertForTokenClassification, kinds.TAGS), []
    for words in map(str.split, kinds.short_texts(30)):
        encoded = tiny.encoder_tokenizer()(words, is_split_into_words=True, return_tensors="pt")
        best = model(**encoded).logits[0].argmax(-1)
        tags = [kinds.TAGS[best[encoded.word_to_tokens(at).start]] for at in range(len(words))]
        sentences.append(list(zip(words, tags, strict=True)))
    return save(model, folder), sentences


def rename_classes(folder, names):
    label2id = {name: index for index, name in enumerate(names)}
    edit_json(folder / "config.json", id2label=dict(enumerate(names)), label2id=label2id)
