"""The model card and the HTML report: what they say, and what they never do."""

import json
import random
import re
import shlex
import shutil
from html.parser import HTMLParser

import kinds
import pytest
import tiny
import torch
import transformers
from clusters import weights
from helpers import ROOT, write_jsonl
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny import BRIEF

import ffn_surgery
from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.report import repeat
from ffn_surgery.report.card import card
from ffn_surgery.report.chart import Axis
from ffn_surgery.report.page import page
from ffn_surgery.report.schema import Report, SideBySide, Training
from ffn_surgery.tasks.task import TokenTask

MARKUP = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "[link](https://example.org) ![](a.png)",
    "a | b `` ` **c** _d_ ~~e~~ &amp; $$f$$",
    "{{ 7 * 7 }} \\",
    "```",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def as_shown(markdown):
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render(ModelCard(markdown).text))


def views(folder):
    markdown, html = ((folder / name).read_text("utf-8") for name in ("README.md", "report.html"))
    return as_shown(markdown), Page(html)


def report_in(folder):
    return Report.model_validate_json((folder / "report.json").read_bytes())


@pytest.fixture(scope="module")
def exported(converted, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    ffn_surgery.recover(converted, folder / "recovered", data=data, batch_tokens=128, **BRIEF)
    test = write_jsonl(folder / "test.jsonl", [{"text": t} for t in tiny.sentences(60, 1)])
    ffn_surgery.evaluate(folder / "recovered", data=test, tokens=500).write(folder / "test.json")
    ffn_surgery.export(folder / "recovered", folder / "exported", evaluation=folder / "test.json")
    return folder / "exported"


def test_both_views_show_the_whole_record(exported):
    report = report_in(exported)
    converted, recovered, _ = report.stages
    wanted = [
        *(site.first for site in report.plan.sites),
        *(f"{block.refined_error:.4f}" for block in converted.blocks),
        *(f"{b.ungated_error / b.refined_error - 1:+z.0%}" for b in converted.blocks),
        *(f"{point.kl:.4f}" for point in recovered.curve),
        *(f"{each['perplexity']:.2f}" for each in (recovered.before, recovered.after)),
        f"{report.evaluation.metrics['perplexity']:.2f}",
        *(sample.input for sample in recovered.samples),
        *repeat.commands(report),
        recovered.fingerprint,
        f"torch {torch.__version__.partition('+')[0]}",
        report.origin.weights_sha256,
    ]
    for view in views(exported):
        assert [text for text in wanted if text not in view.text] == []
    html = views(exported)[1]
    assert html.tags.count("circle") == len(recovered.curve) == 6
    assert not {"script", "link", "img"} & {*html.tags}
    assert not {"src", "href"} & html.attributes


def test_the_samples_are_what_each_model_writes(exported, original):
    tokenizer, length = tiny.tokenizer(), TokenTask.sample_tokens
    for sample in report_in(exported).last_fit.samples:
        ids = tokenizer(sample.input, return_tensors="pt")
        for folder, text in ((original, sample.original), (exported, sample.converted)):
            made = tiny.load(folder).generate(**ids, do_sample=False, max_new_tokens=length)
            assert tokenizer.decode(made[0, ids.input_ids.shape[1] :], True) == text


def test_a_classifiers_samples_are_its_pipelines(tmp_path, out):
    source, options = kinds.checkpoint("photos", tmp_path)
    photo = options["data"] / "7.png"
    report = ffn_surgery.convert(
        source, out, sample=photo, **options, **kinds.QUICK | {"epochs": 0.1}
    )
    (sample,) = report.last_fit.samples
    best = transformers.pipeline("image-classification", str(source))(str(photo))[0]
    assert sample.input == "7.png"
    assert sample.original.startswith(f"{best['label']} ({best['score']:.1%})")
    assert str(tmp_path) not in "".join(view.text for view in views(out))


@pytest.mark.parametrize(
    ("name", "sample", "message"),
    [("photos", "nowhere.png", "the file is missing"), ("answers", "Why?", "'text \\|\\| text'")],
)
def test_a_sample_that_cannot_be_used_is_refused(name, sample, message, tmp_path, out):
    source, options = kinds.checkpoint(name, tmp_path)
    with pytest.raises(SurgeryError, match=message):
        ffn_surgery.convert(source, out, sample=sample, **options)


@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text(text, exported):
    def with_text(text):
        report = report_in(exported)
        last = report.last_fit
        stage = last.model_copy(
            update={
                "samples": (SideBySide(input=text, original=f"a\n\n{text}", converted=text),),
                "options": last.options | {"text_column": text, "split": f"a\n{text}\n"},
                "data": text,
            }
        )
        origin = report.origin.model_copy(update={"name": text, "card": {"license": text}})
        return report.model_copy(update={"origin": origin, "stages": (report.stages[0], stage)})

    plain, marked = with_text("plain"), with_text(text)
    for view in (lambda report: as_shown(card(report)), lambda report: Page(page(report))):
        assert view(marked).tags == view(plain).tags
        assert f"licence: {text}." in view(marked).text
        assert f"{text}\n" in view(marked).text.partition("Sample outputs")[2][:200]
    assert ModelCard(card(marked)).data.license == text
    words = shlex.split(repeat.commands(marked)[-1])
    assert words[words.index("--text-column") + 1] == text


@pytest.mark.slow
def test_the_commands_repeat_the_run(exported, original, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"ORIGINAL": str(original), "TRAIN": str(data)}
    names["TEST"] = str(exported.with_name("test.jsonl"))
    for line in repeat.commands(report_in(exported)):
        command, _, file = line.partition(" > ")
        assert main([names.get(word, word) for word in shlex.split(command)[3:]]) == 0
        printed = capsys.readouterr().out
        if file:
            # As PowerShell redirects.
            (tmp_path / file).write_text(printed, "utf-16")
    assert torch.equal(weights("exported"), weights(exported))
    assert (
        report_in(tmp_path / "exported").evaluation.tokens == report_in(exported).evaluation.tokens
    )


def test_a_command_says_how_it_was_launched(exported):
    report = report_in(exported)
    training = Training(layout="FSDP2", precision="bfloat16", batches_per_step=8, learning_rate=1)
    stage = report.last_fit.model_copy(update={"processes": 8, "training": training})
    line = repeat.commands(report.followed_by(stage))[-1]
    assert "fsdp2.yaml --num_processes 8 --mixed_precision bf16" in line
    assert "recover exported recovered-2" in line


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", " \r\n")])
def test_the_card_keeps_the_licence(encoding, newline, original_copy, data, tmp_path, out):
    header = (
        "---\nlicense: other\nlicense_name: ours\nlanguage: [de, no]\nbase_model: a/b\n---\nSecret"
    )
    (original_copy / "README.md").write_text(header.replace("\n", newline), encoding)
    (original_copy / "LICENSE").write_text("Terms")
    ffn_surgery.convert(original_copy, tmp_path / "a", data=data, base_model="me/mine", **BRIEF)
    ffn_surgery.export(tmp_path / "a", out)
    written = ModelCard.load(out / "README.md")
    assert written.data.to_dict() == {
        "base_model": "me/mine",
        "language": ["de", "no"],
        "library_name": "transformers",
        "license": "other",
        "license_name": "ours",
        "tags": ["ffn-surgery", "swiglu"],
    }
    assert "Secret" not in written.text
    assert (out / "LICENSE").read_text() == "Terms"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "entities"])
def test_the_prefix_stays_private(name, tmp_path, out):
    source, options = kinds.checkpoint(name, tmp_path)
    if name == "entities":
        options = {"data": kinds.SENTENCES(tmp_path), "text_column": "sentence"}
    both = [
        ffn_surgery.convert(
            source, tmp_path / str(len(prefix)), prefix=prefix, **options, **BRIEF, epochs=0.1
        )
        for prefix in ("", "zu zu zu zu zu ")
    ]
    assert (
        [s.original for s in both[0].last_fit.samples]
        == [s.original for s in both[1].last_fit.samples]
        != []
    )
    assert "--prefix PREFIX" in repeat.commands(both[1])[0]


def test_our_own_samples_are_left_out_if_the_model_cannot_read_them(tmp_path, out, monkeypatch):
    source, options = kinds.checkpoint("masked", tmp_path)
    monkeypatch.setattr("ffn_surgery.tasks.samples._TEXTS", ["[UNK]"])
    assert ffn_surgery.convert(source, out, **options, **BRIEF, epochs=0.1).last_fit.samples == ()


def test_a_damaged_card_is_named_before_the_work(original_copy, data, out):
    (original_copy / "README.md").write_text("---\nlicense: [mit\n---\n")
    with pytest.raises(SurgeryError, match=r"README\.md is damaged"):
        ffn_surgery.convert(original_copy, out, data=data, **BRIEF)


def test_the_cards_code_loads_the_model(exported):
    code = re.search(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S)[1]
    names = {"FOLDER_OR_HUB_NAME": exported}
    exec(code, names)
    assert tiny.kl(names["model"], tiny.load(exported)) == 0


def test_an_evaluation_is_shown_only_for_its_own_weights(exported, converted, data, out):
    with pytest.raises(SurgeryError, match="not an evaluation of these weights"):
        ffn_surgery.export(exported, out, evaluation=evaluation_of_another(exported, out))
    assert ffn_surgery.export(exported, out, dtype="bfloat16").evaluation
    again = ffn_surgery.recover(out, out.with_name("again"), data=data, **BRIEF)
    assert again.evaluation is None


def evaluation_of_another(exported, out):
    stored = json.loads(exported.with_name("test.json").read_text()) | {"weights_sha256": "0"}
    (path := out.with_name("other.json")).write_text(json.dumps(stored))
    return path


def test_a_model_that_cannot_write_is_still_converted(original, data, out, monkeypatch, capsys):
    monkeypatch.setattr("ffn_surgery.tasks.task.continuation", lambda *_: 1 / 0)
    assert ffn_surgery.convert(original, out, data=data, **BRIEF).last_fit.samples == ()
    assert "no sample outputs: division by zero" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_format_gets_its_views(version, tmp_path, out):
    ffn_surgery.export(
        shutil.copytree(ROOT / f"tests/fixtures/format_{version}/recovered", tmp_path / "old"), out
    )
    assert all("h.0.mlp.c_fc" in view.text for view in views(out))


def test_recovering_an_earlier_format_finds_its_licence(data, tmp_path, out):
    fixtures = ROOT / "tests/fixtures"
    original = shutil.copytree(fixtures / "format_1/original", tmp_path / "original")
    (original / "README.md").write_text("---\nlicense: mit\n---\n")
    ffn_surgery.recover(fixtures / "format_1/recovered", out, original=original, data=data, **BRIEF)
    written = ModelCard.load(out / "README.md")
    assert written.data.license == "mit"
    assert "AutoModelForCausalLM" in written.text


@pytest.mark.parametrize("seed", range(20))
def test_an_axis_encloses_its_values_with_few_distinct_labels(seed):
    rng = random.Random(seed)
    size, spread = 10 ** rng.uniform(-6, 9), rng.choice([0, 1e-3, 0.1, 1])
    values = [size * (1 - spread * rng.random()) for _ in range(4)]
    axis = Axis.around(values)
    assert all(-1e-9 <= axis.share(value) <= 1 + 1e-9 for value in values)
    assert 2 <= len(axis.ticks) == len({*map(axis.label, axis.ticks)}) <= 7
