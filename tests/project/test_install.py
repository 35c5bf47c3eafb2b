"""The package works away from the checkout."""

import os
import shutil
import subprocess

import pytest
import tiny
from helpers import ROOT, python

pytestmark = [pytest.mark.network, pytest.mark.slow]


def wheel(project, folder):
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, project)
    return next(folder.glob("*.whl"))


def git_url(project, folder):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        subprocess.run(["git", *identity, *arguments], cwd=project, check=True, capture_output=True)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("distribution", [wheel, git_url])
def test_convert_runs_once_installed(distribution, original, data, tmp_path, out):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "ffn_surgery", project / "ffn_surgery")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    python("-m", "pip", "install", "--no-deps", "--target", site, distribution(project, tmp_path))
    shutil.rmtree(project)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = python("-c", "import ffn_surgery; print(ffn_surgery.__file__)", **elsewhere)
    assert where.stdout.startswith(str(site))
    arguments = "convert", original, out, "--data", data, *tiny.QUICK_FLAGS
    python(site / "bin/ffn-surgery", *arguments, **elsewhere)
    assert tiny.kl(tiny.load(original), tiny.load(out)) < 0.05
