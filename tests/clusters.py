"""Start real launchers on loopback. Run as a script, it does a list of jobs in one launch."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import ROOT
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import ffn_surgery
from ffn_surgery.data.dataset import Dataset
from ffn_surgery.data.stream import ROUND_TOKENS
from ffn_surgery.training import loop, replica, soap


def free_port(port=0):
    """Any that is free, or that one if it is."""
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return probe.getsockname()[1]


def on_cpus():
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": loopback, "ACCELERATE_USE_CPU": "true"}


def launch(config, *arguments, machines=1, precision="no", gpus=False):
    """Two processes in all. Returns what the first launcher printed."""
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    command += ["--config_file", ROOT / f"configs/accelerate/{config}.yaml", "--num_processes", 2]
    command += ["--mixed_precision", precision, "--num_machines", machines]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    launchers = [
        subprocess.Popen(
            list(map(str, [*command, "--machine_rank", rank, *arguments])),
            env=os.environ | ({} if gpus else on_cpus() | {"CUDA_VISIBLE_DEVICES": ""}),
            stdout=None if rank else subprocess.PIPE,
            text=True,
        )
        for rank in range(machines)
    ]
    try:
        printed = launchers[0].communicate(timeout=150)[0]
        assert [each.wait(60) for each in launchers] == [0] * machines
    finally:
        for each in launchers:
            each.terminate()
    return printed


def launch_jobs(config, jobs, folder, **how):
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    launch(config, __file__, folder / "jobs.json", **how)


@contextmanager
def short_rounds():
    """So that a tiny run streams its data in several rounds.

    Its tiny batches leave a factor a null space, where a larger ridge must hold the basis still.
    """
    with patch.dict(ROUND_TOKENS, text=1, rows=1, batches=11), patch.object(soap, "_RIDGE", 0.01):
        yield


@contextmanager
def after_step(number, action):
    """Call `action(loop)` once that many steps have been taken."""
    take = loop.Loop._take

    def take_and_act(self, *arguments):
        take(self, *arguments)
        if self.state.step == number:
            action(self)

    with patch.object(loop.Loop, "_take", take_and_act):
        yield


def work(out):
    return Path(f"{out}.work")


def logged(out, event="train", name="loss"):
    lines = map(json.loads, (work(out) / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if line["event"] == event]


def named_weights(out):
    return load_file(Path(out) / "model.safetensors")


def weights(out):
    tensors = named_weights(out)
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


def do(job):
    """What the first process saw of the layout is left in OUT.seen."""
    job = dict(job)
    command, stop_after = job.pop("command", "recover"), job.pop("stop_after", None)
    seen, models = {"most held whole": 0.0}, []
    encoded, encode = [], Dataset._encode
    shard, layers_of = replica.fully_shard, replica.layers_of

    def watched_shard(part, **arguments):
        sizes = {w: w.numel() for w in models[-1].parameters()}
        whole = sum(size for w, size in sizes.items() if not (w.is_meta or isinstance(w, DTensor)))
        seen["most held whole"] = max(seen["most held whole"], whole / sum(sizes.values()))
        shard(part, **arguments)

    def look(running):
        trainer = running.trainer
        seen["world size"] = trainer.world.size > 1 and torch.distributed.get_world_size()
        parts = {"student": [trainer.student.model], "teacher": trainer.teacher.layers}
        for name, modules in parts.items():
            found = [isinstance(w, DTensor) for m in modules for w in m.parameters() if w.ndim]
            seen[f"{name} sharded"] = sum(found) / len(found)
        seen["rows encoded"] = trainer.world.all_gather(lambda: len(encoded))
        if trainer.world.is_main:
            Path(f"{job['out']}.seen").write_text(json.dumps(seen))

    def stop(running):
        # Only the last process is told.
        if running.trainer.world.rank == running.trainer.world.size - 1:
            signal.raise_signal(signal.SIGUSR1)

    with (
        short_rounds(),
        after_step(1, look),
        patch.object(Dataset, "_encode", lambda *given: encoded.append(1) or encode(*given)),
        after_step(stop_after, stop),
        patch.object(replica, "fully_shard", watched_shard),
        patch.object(replica, "layers_of", lambda model: models.append(model) or layers_of(model)),
        suppress(*[ffn_surgery.Stopped] * bool(stop_after)),
    ):
        return getattr(ffn_surgery, command)(**job)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for each in json.loads(Path(sys.argv[1]).read_text()):
        do(each)
