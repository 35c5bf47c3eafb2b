"""The Slurm script, with stand-ins for its commands."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from clusters import free_port, logged, on_cpus, work
from helpers import ROOT, flags

pytestmark = pytest.mark.slow

STAND_INS = {
    "srun": 'shift; SLURM_NODEID=0 exec "$@"',
    "squeue": 'cat "$0.state"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$0.calls"; fi',
}


def installed(folder, state="RUNNING", **others):
    for name, body in (STAND_INS | others).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "squeue.state").write_text(state)
    return os.pathsep.join(map(str, [folder, Path(sys.executable).parent, os.environ["PATH"]]))


@pytest.mark.parametrize(
    ("launcher", "state", "requeues"),
    [
        ("kill $PPID", "RUNNING", True),
        ("kill $(cut -d' ' -f4 /proc/$PPID/stat)", "RUNNING", True),
        ("kill $PPID", "COMPLETING", False),
        ("", "RUNNING", False),
    ],
    ids=["SIGTERM to the tasks", "SIGTERM to the script", "cancelled", "failed"],
)
def test_only_a_signalled_job_is_requeued(launcher, state, requeues, tmp_path, out):
    path = installed(tmp_path, state, accelerate=f"{launcher}\nsleep 0.2; exit 1")
    slurm = {"SLURM_JOB_NODELIST": "here", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_ID": "7"}
    command = ["bash", "scripts/recover.sbatch", "converted", out]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | slurm | {"PATH": path})
    assert (tmp_path / "scontrol.calls").exists() == requeues == (not done.returncode)


def test_the_job_saves_requeues_and_finishes(converted, data, tmp_path, out):
    path = installed(tmp_path)
    # The script takes its port from the job's number.
    job = next(port for port in range(23_000, 30_000) if free_port(port)) - 20_000
    slurm = {"SLURM_JOB_NODELIST": "here", "SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_ID": str(job)}
    options = {"data": data, "tokens": 6000, "batch_tokens": 128, "max_length": 32}
    options |= {"held_out_tokens": 256, "prefix": "a $(b) "}

    def submit():
        command = ["bash", "scripts/recover.sbatch", converted, out, *flags(options)]
        environment = os.environ | slurm | on_cpus() | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.Popen(command, cwd=ROOT, env=environment)

    with submit() as first:
        while first.poll() is None and not any(work(out).glob("checkpoints/step-*")):
            time.sleep(0.02)
        first.send_signal(signal.SIGUSR1)
    assert (tmp_path / "scontrol.calls").read_text() == f"requeue {job}\n"
    assert not out.exists()
    assert [submit().wait(200) for _ in range(2)] == [0, 0]
    assert logged(out, "start", "layout") == ["FSDP2"] * 2
    assert (out / "report.json").exists()
