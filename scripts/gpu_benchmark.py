"""Convert, recover, stop, resume and export a random bf16 model of 1.4 billion parameters.

    python scripts/gpu_benchmark.py [--peak-tflops 989] [OPTIONS OF recover]

It uses every GPU, under FSDP2 if there are several, and prints speed, MFU and peak memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from scaling import Case, build

import ffn_surgery

_ROOT = Path(__file__).parent.parent
# The shape of Pythia-1.4B.
_CASE = Case(2048, 24, {"tokens": 3_000_000}, 50_304, 2048, 16, "bfloat16")
_STOP_AFTER = 3


def _steps(work: Path) -> list[dict[str, Any]]:
    path = work / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if line["event"] == "train"]


def measure(case: Case, folder: Path, flags: list[str], convert: dict[str, Any]) -> dict[str, Any]:
    given, gpus = build(case, folder), torch.cuda.device_count()
    converted, out, work = given["out"], folder / "recovered", folder / "recovered.work"
    stage = ffn_surgery.convert(**given | convert).stages[-1]
    torch.cuda.empty_cache()

    layout = ["--config_file", _ROOT / "configs/accelerate/fsdp2.yaml"] if gpus > 1 else []
    command: list[object] = [sys.executable, "-m", "accelerate.commands.launch", *layout]
    command += ["--num_processes", max(1, gpus), "--mixed_precision", "bf16"]
    command += [_ROOT / "scripts/recover.py", converted, out, "--data", given["data"]]
    command += ["--tokens", given["tokens"], "--evaluations", 1, *flags]
    with subprocess.Popen(list(map(str, command))) as first:
        while first.poll() is None and len(_steps(work)) < _STOP_AFTER:
            time.sleep(0.02)
        if first.poll() is not None:
            raise SystemExit("The recovery ended before it could be stopped.")
        (work / "stop").touch()
    stopped_at = _steps(work)[-1]["tokens"]
    subprocess.run(list(map(str, command)), check=True)
    report = ffn_surgery.export(out, folder / "exported", dtype="bfloat16")

    steps, table = _steps(work), case.vocabulary * case.features
    speed = statistics.median(step["tokens_per_second"] for step in steps)
    # Two forward passes and a backward one, but no gradient for the head. Attention is left out.
    operations = 8 * (report.plan.parameters_after - 2 * table) + 6 * table
    return {
        "gpus": gpus,
        "parameters": report.plan.parameters_after,
        "convert seconds": stage.seconds,
        "resumed at tokens": stopped_at,
        "tokens": report.stages[-2].tokens,
        "tokens a second": speed,
        "TFLOPS for each device": speed * operations / max(1, gpus) / 1e12,
        "peak GB": max(step.get("peak_gpu_bytes", 0) for step in steps) / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bf16; an H100 SXM's")
    known, flags = parser.parse_known_args()
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    size = ["--batch-tokens", "8192", "--keep-checkpoints", "1"]
    with tempfile.TemporaryDirectory() as folder:
        quick = {"tokens": 32_768, "batch_tokens": 8192, "epochs": 1}
        result = measure(_CASE, Path(folder), [*size, *flags], quick)
    result["MFU"] = result["TFLOPS for each device"] / known.peak_tflops
    print(json.dumps({"device": torch.cuda.get_device_name(), **result}, indent=2))


if __name__ == "__main__":
    main()
