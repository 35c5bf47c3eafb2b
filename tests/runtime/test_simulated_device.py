"""A second device changes torch for the whole process, so its checks have one of their own."""

import re

import pytest
from helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("which", ["every_task", "not every_task"])
def test_the_commands_on_a_simulated_device(which, tmp_path):
    checks = ROOT / "tests/device_checks.py", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"
    assert re.search(r"\d+ passed", python("-m", "pytest", *checks, "-k", which, cwd=ROOT).stdout)
