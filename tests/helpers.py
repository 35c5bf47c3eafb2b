"""Files, processes and plans."""

import json
import subprocess
import sys
from pathlib import Path

from ffn_surgery.data.dataset import StreamConfig
from ffn_surgery.data.stream import Stream
from ffn_surgery.models.probe import find_probe
from ffn_surgery.surgery.plan import make_plan

ROOT = Path(__file__).parent.parent


def python(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def plan_of(model):
    return make_plan(model, find_probe(model))


def streamed(task, model, held_out_tokens=0, **fields):
    """The first round. Its rows' files last as long as the task does."""
    config = StreamConfig("test", task.options.tokens, held_out_tokens, **fields)
    task.stream = Stream(config, {task: 1}).__enter__()
    return task.stream.start(model)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
