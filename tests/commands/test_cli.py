import json

import pytest
import tiny
import torch
from helpers import ROOT, python

from ffn_surgery import SurgeryError
from ffn_surgery.cli import main
from ffn_surgery.config import COMMANDS, ConvertOptions, RecoverOptions

PATHS = {"model": "m", "converted": "c", "out": "o"}


def resolve(options, config, **given):
    paths = {name: path for name, path in PATHS.items() if name in options.model_fields}
    return options.resolve(config, **paths, **given)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "ffn_surgery", "convert", "--help")
    assert "--tokens" in done.stdout
    assert "pydantic" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.slow
def test_text_files_need_no_datasets_library(original, data, out):
    hidden = "import sys; sys.modules['datasets'] = None; from ffn_surgery.cli import main; "
    arguments = "convert", original, out, "--data", data, *tiny.QUICK_FLAGS, "--json"
    done = python("-c", hidden + "sys.exit(main())", *arguments)
    assert "datasets" not in json.loads(done.stdout)["stages"][0]["versions"]


@pytest.mark.slow
def test_bad_input_exits_with_a_message_and_no_traceback(tmp_path, out):
    done = python("-m", "ffn_surgery", "convert", tmp_path / "nowhere", out, check=False)
    assert done.returncode == 1
    assert done.stdout == ""
    assert done.stderr == f"error: There is no model at {tmp_path / 'nowhere'}.\nCheck the path.\n"


def test_inspect_prints_a_table_or_json(original, capsys):
    assert main(["inspect", str(original)]) == 0
    table = capsys.readouterr().out
    assert all(part in table for part in ("h.1.mlp.c_fc", "GELU", "128 -> 85", "8,352 -> 8,362"))
    assert main(["inspect", str(original), "--json"]) == 0
    assert [site["width"] for site in json.loads(capsys.readouterr().out)["sites"]] == [85, 85]


@pytest.mark.slow
def test_each_command_prints_the_figures_of_its_report(original, data, tmp_path, capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--config", str(ROOT / "configs/debug.yaml")]) == 0
        return capsys.readouterr().out

    a, b, c = (tmp_path / name for name in "abc")
    printed = run("convert", original, a), run("recover", a, b, "--data", data)
    stages = json.loads((b / "report.json").read_text())["stages"]
    for text, stage in zip(printed, stages, strict=True):
        assert f"{stage['after']['kl']:.4f}" in text
        assert f"{stage['after']['perplexity']:.2f}" in text
        assert f"{stage['after']['original_perplexity']:.2f}" in text
    assert f"{stages[1]['before']['kl']:.4f}" in printed[1]
    run("export", b, c, "--dtype", "float16")
    assert "positions 0-15" in run("evaluate", c, "--data", data)


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_the_shipped_configs_serve_every_command(config):
    for options in COMMANDS.values():
        resolve(options, config)
    assert resolve(ConvertOptions, config) != resolve(ConvertOptions, None)


def test_flags_override_sections_which_override_shared_keys(tmp_path):
    config = tmp_path / "a.yaml"
    text = (
        "tokens: 1e4\r\nseed: 1\r\nEpochs: 3\r\nrecover:\r\n  seed: 2\r\n  learning-rate: 1e-5\r\n"
    )
    config.write_bytes(text.encode("utf-8-sig"))
    convert, recover = (
        resolve(ConvertOptions, config),
        resolve(RecoverOptions, config, tokens="5000"),
    )
    assert (convert.tokens, convert.seed, convert.epochs) == (10_000, 1, 3)
    assert (recover.tokens, recover.seed, recover.learning_rate) == (5000, 2, 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokenz: 5", "Did you mean `tokens`"),
        ("convert: {learning_rate: 1}", "no option `learning_rate`"),
        ("tokens: many", "`tokens` is 'many'"),
        ("- tokens", "where options should be"),
        ("tokens: [", "Cannot read the config file"),
    ],
)
def test_a_faulty_config_is_explained(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(SurgeryError, match=message):
        resolve(ConvertOptions, tmp_path / "a.yaml")


def test_running_out_of_memory_is_explained(original, out, capsys, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("ffn_surgery.commands.convert.operate", exhaust)
    assert main(["convert", str(original), str(out), *tiny.QUICK_FLAGS]) == 1
    assert "--batch-tokens" in capsys.readouterr().err
