"""The docs' commands and the example configs, as written, in a folder of tiny stand-ins."""

import csv
import os
import re
import shlex
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

import kinds
import pytest
import tiny
import yaml
from accelerate.commands.launch import launch_command_parser
from helpers import ROOT, flags

import ffn_surgery
from ffn_surgery.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem} {number}": found
    for page in PAGES
    for number, found in enumerate(
        re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.S)
    )
}
JOBS = [path.name for path in sorted(ROOT.glob("configs/*.yaml")) if "\nmodel:" in path.read_text()]
STAND_INS = {
    "sentiment": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",),
    "encoder": ("sentence-transformers/all-MiniLM-L6-v2", "sentences.csv", "scored_pairs.csv"),
    "translation": ("google-t5/t5-small", "pairs.jsonl", "test_pairs.jsonl"),
    "photos": ("google/vit-base-patch16-224", "photos/train", "photos/test"),
    "image-text": ("openai/clip-vit-base-patch32", "captioned"),
    "speech": ("openai/whisper-tiny", "clips", "test_clips"),
}
BRIEF = {"tokens": 1500, "held_out_tokens": 128}


@pytest.fixture(scope="module")
def prepared(original, converted, data, tmp_path_factory):
    """A folder with a hub model's name is taken in its place."""
    folder = tmp_path_factory.mktemp("docs")

    def link(name, target):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)

    for kind, (model, *sources) in STAND_INS.items():
        source, options = kinds.checkpoint(kind, tmp_path_factory.mktemp("kind"))
        link(model, source)
        for name, part in zip(sources, (slice(5, None), slice(5)), strict=False):
            is_folder = options["data"].is_dir()
            (shutil.copytree if is_folder else shutil.copyfile)(options["data"], folder / name)
            table = folder / name / "metadata.csv" if is_folder else folder / name
            rows = table.read_text().splitlines(keepends=True)
            header = [rows.pop(0)] if table.suffix == ".csv" else []
            table.write_text("".join(header + rows[part]))
    link("hello.flac", folder / "clips/0.flac")
    for name in ("MODEL", "distilbert/distilgpt2"):
        link(name, original)
    link("configs", ROOT / "configs")
    lines, others = tiny.sentences(150), tiny.sentences(50, 1)
    kinds.write_jsonl(folder / "corpus.jsonl", [{"text": line} for line in lines])
    for name, texts in (("TRAIN", lines), ("TEST", others), ("test.txt", others)):
        (folder / name).write_text("\n".join(texts))
    for name, texts in (("train.tsv", lines), ("dev.tsv", others)):
        with (folder / name).open("w", newline="") as file:
            rows = [("sentence", "label"), *((line, len(line) % 2) for line in texts)]
            csv.writer(file, delimiter="\t").writerows(rows)
    classifier, tsv = folder / STAND_INS["sentiment"][0], folder / "train.tsv"
    ffn_surgery.convert(classifier, folder / "classifier", data=tsv, **BRIEF)
    return folder


@pytest.fixture
def here(prepared, tmp_path, monkeypatch):
    for path in prepared.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


def arguments_of(line):
    """Ours. The launcher's are parsed by the launcher, and test_layouts.py starts real ones."""
    words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
    if words[:3] == ["python", "-m", "ffn_surgery"]:
        return words[3:]
    if words[:2] == ["accelerate", "launch"]:
        launch = launch_command_parser().parse_args(words[2:])
        assert launch.training_script == "scripts/recover.py"
        assert launch.config_file is None or Path(launch.config_file).is_file()
        return ["recover", *launch.training_script_args]
    if words[:2] == ["pip", "install"]:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert {*re.findall(r"\w+", words[2])} <= extras["optional-dependencies"].keys()
    else:
        assert (ROOT / words[1]).is_file()
    return None


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_the_docs_runs(name, here, converted, hub, capsys):
    def provide(source):
        if not os.path.lexists(source):
            Path(source).symlink_to(converted)

    language, text = BLOCKS[name]
    if language == "python":
        for source in {"converted", "recovered"} if "ffn_surgery" not in text else ():
            provide(source)
        exec(text, {})
        return
    for line in text.replace("\\\n", " ").splitlines():
        command, _, file = line.partition(" > ")
        if (words := arguments_of(command)) is None:
            continue
        if words[0] in ("recover", "evaluate", "export"):
            provide(words[1])
        status = main(words + (flags(BRIEF) if words[0] in ("convert", "recover") else []))
        printed = capsys.readouterr()
        assert status in ((0, 3) if "--max" in words else (0,)), printed.err
        if file:
            Path(file).write_text(printed.out)
        with suppress(FileNotFoundError):
            shutil.rmtree("out")


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_an_example_job_runs(name, here):
    """With a small budget for recovery, which would go over the stand-ins' few rows for minutes."""
    job = yaml.safe_load(Path("configs", name).read_bytes())
    job["recover"] = job.get("recover", {}) | {"tokens": 4000, "evaluations": 1}
    Path("job.yaml").write_text(yaml.safe_dump(job))
    report = ffn_surgery.run("job.yaml")
    assert report.evaluation.examples
    assert report.last_fit.samples
    assert Path(job["out"], "report.html").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
