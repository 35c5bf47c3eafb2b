"""Run `recover` in forked processes, and kill them with SIGKILL again and again.

    python killer.py JOB.json PROCESSES KILLS

Forking spares each start its imports. It prints what each kill interrupted, as JSON.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from clusters import free_port, logged, on_cpus, short_rounds, work

import ffn_surgery.commands.recover
from ffn_surgery.training import checkpoints, shards

job, processes, kills = json.loads(Path(sys.argv[1]).read_text()), *map(int, sys.argv[2:])
steps, out = job.pop("steps"), Path(job["out"])
sync = shards.sync
for late in ("datasets", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"):
    import_module(late)


def saving():
    return {*work(out).glob("checkpoints/*unfinished*")}


def slow_sync(path):
    time.sleep(0.003)
    sync(path)


def recover(rank, port):
    torch.set_num_threads(1)
    if processes > 1:
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "MASTER_PORT": port}
        fixed = {"MASTER_ADDR": "127.0.0.1", "ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
        os.environ |= {name: str(value) for name, value in ranks.items()} | fixed | on_cpus()
    shards.sync = checkpoints.sync = slow_sync
    with short_rounds():
        ffn_surgery.recover(**job)


def start():
    port, fork = free_port(), multiprocessing.get_context("fork")
    world = [fork.Process(target=recover, args=(rank, port)) for rank in range(processes)]
    for each in world:
        each.start()
    return world


def progress():
    """(starts, steps), as far as the log has them."""
    with suppress(OSError, ValueError):
        return logged(out, "start", "seconds")[-1:], len(logged(out))
    return [], 0


def wait_until(condition, world):
    while not condition():
        assert all(each.is_alive() for each in world)
        time.sleep(0.0005)


def kill_once(moment, step, rng):
    """At a random moment of starting up, of a step, of a save or of the export."""
    last_start, world = progress()[0], start()
    if moment == "start":
        time.sleep(rng.uniform(0, 0.5))
    elif moment == "export":
        wait_until((work(out) / "ffn_surgery.export").exists, world)
    else:
        wait_until(lambda: (now := progress())[0] not in ([], last_start) and now[1] >= step, world)
        if moment == "save":
            wait_until(lambda: not saving(), world)
            wait_until(saving, world)
        time.sleep(rng.uniform(0, 0.01 if moment == "save" else 0.05))
    for each in world:
        each.kill()
    for each in world:
        each.join()
    in_a_save = moment != "start" and bool(saving())
    return {"exit": world[0].exitcode, "in a save": in_a_save, "step": progress()[1]}


rng = random.Random(0)
targets = sorted(rng.randrange(steps - 10) for _ in range(kills - 1))
moments = [("save", "step", "save", "step", "start")[n % 5] for n in range(kills - 1)]
seen = [kill_once(*each, rng) for each in (*zip(moments, targets, strict=True), ("export", 0))]
for each in start():
    each.join()
    assert each.exitcode == 0
print(json.dumps(seen))
