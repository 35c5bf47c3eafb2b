"""How the scripts find a Python, and the older Pythons that parts of the package must suit."""

import ast
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

VERSION = ".".join(map(str, sys.version_info[:2]))


@pytest.fixture
def enter(tmp_path):
    """Run `enter` in a copy of the scripts, with these stand-ins as the only commands."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / ".python-version", tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("dirname", "basename", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))

    def run(version, **commands):
        for name, body in commands.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        script = (
            f"source scripts/environment.sh; enter .venv {version} {version}; command -v python"
        )
        command = [shutil.which("bash"), "-euo", "pipefail", "-c", script]
        how = {"cwd": tmp_path, "env": {"PATH": str(tmp_path / "bin")}, "text": True}
        return subprocess.run(command, capture_output=True, **how)

    return run


@pytest.mark.slow
def test_the_usual_python_is_found_where_pyenv_lacks_the_pinned_one(enter, tmp_path):
    done = enter(VERSION, python3=f'[ -f .python-version ] && exit 1; exec {sys.executable} "$@"')
    assert done.stdout == f"{tmp_path}/.venv/bin/python\n"
    done = enter("3.99")
    assert done.returncode == 1
    assert done.stderr.endswith("delete it, and run this again.\n")


@pytest.mark.slow
def test_uv_fetches_a_python_that_is_not_there(enter, tmp_path):
    done = enter(VERSION, uv=f'[ "$2" = install ] || echo {sys.executable}')
    assert done.stdout == f"{tmp_path}/.venv/bin/python\n"


def test_otherwise_one_line_says_how_to_get_it(enter):
    done = enter(VERSION, uv="exit 1")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"uv python install {VERSION}" in line


def test_a_checkout_parses_on_3_12_and_what_ships_with_a_model_on_3_10():
    for path in (*ROOT.glob("ffn_surgery/**/*.py"), *ROOT.glob("scripts/*.py")):
        oldest = (3, 10) if path.name.endswith("_swiglu.py") else (3, 12)
        assert ast.parse(path.read_bytes(), path, feature_version=oldest)
