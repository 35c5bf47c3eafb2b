"""Quality, seconds and peak memory of ffn_surgery and its peers, on the same data in one run.

    python scripts/benchmark.py MODEL FOLDER --data TRAIN --test-data TEST [--config FILE] RUN...

A RUN is `forward`, a peer, `ffn_surgery`, an ablation, or options such as `gate=geglu,width=0.5`,
which may follow an ablation. Without TEST, the figure is on held-out rows.
Each has a process of its own. FOLDER gets results.json and the converted models.
"""

import argparse
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ffn_surgery.runtime.memory import reuse_freed_memory

_DEFAULT_RUNS = "forward", "random weights", "torch-pruning", "prune and refit", "ffn_surgery"


def peak_memory() -> int:
    """Resident bytes. Unlike `getrusage`, this does not start from the parent's."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(run: str, given: dict[str, Any], test: dict[str, Any]) -> dict[str, Any]:
    """The clock covers loading and reading the data, but for `forward`, which is the pass alone."""
    reuse_freed_memory()
    import torch
    from ablations import ABLATIONS
    from peers import PEERS

    from ffn_surgery.commands import convert, inspect
    from ffn_surgery.config import ConvertOptions
    from ffn_surgery.data.dataset import StreamConfig
    from ffn_surgery.data.stream import Stream
    from ffn_surgery.models.load import Loader
    from ffn_surgery.models.source import Source
    from ffn_surgery.runtime.device import choose_device
    from ffn_surgery.tasks.choose import choose_task

    changes = dict(pair.split("=") for pair in run.split(",") if "=" in pair)
    options = ConvertOptions.resolve(**given | changes)
    loader = Loader(Source.locate(options.model, options.revision, options.trust_remote_code))
    plan, options = inspect.planned(loader, options)
    device, started, model = choose_device(options.device), time.monotonic(), None
    if run == "forward" or run in PEERS:
        config = StreamConfig.of(options, "convert", 1)
        with Stream(config, {choose_task(loader, options): 1}) as stream:
            batches = stream.start(original := loader.model(device)).batches
            if run == "forward":
                started = time.monotonic()
                with torch.no_grad():
                    for batch in batches:
                        batch.run(original)
            else:
                model = PEERS[run](original, batches, plan.sites, options.epochs)
    else:
        with ABLATIONS.get(run.split(",")[0], nullcontext)():
            metrics = convert.run(options).last_fit.after
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    result = {"run": run, "seconds": time.monotonic() - started, "memory": peak_memory()}
    task = choose_task(loader, options.model_copy(update=test) if test["data"] else options)
    if run == "forward" or (run in PEERS and not test["data"]):
        return result
    if test["data"]:
        original = loader.model(device)
        model = model or Loader(Source.locate(options.out, None, options.trust_remote_code)).model(
            device
        )
        metrics = tested(task, model, original)
    return result | {"loss_name": task.loss.name, "loss": metrics[task.loss.name]}


def tested(task: Any, model: Any, original: Any) -> dict[str, float]:
    from ffn_surgery.data.dataset import StreamConfig
    from ffn_surgery.data.stream import Stream
    from ffn_surgery.evaluation.compare import compare

    with Stream(StreamConfig("evaluate", task.options.tokens), {task: 1}) as stream:
        return compare(task, model, original, stream.start(original).batches)


def table(results: list[dict[str, Any]]) -> str:
    loss = next((result["loss_name"] for result in results if "loss" in result), "loss")
    lines = [f"| Run | {loss} | Seconds | Peak memory, GB |", "|---|---|---|---|"]
    for each in results:
        shown = f"{each['loss']:.4f}" if "loss" in each else ""
        lines.append(
            f"| {each['run']} | {shown} | {each['seconds']:.0f} | {each['memory'] / 1e9:.2f} |"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=_DEFAULT_RUNS)
    return run_all(parser, argv, measure)


def run_all(
    parser: argparse.ArgumentParser, argv: list[str] | None, measure: Callable[..., dict[str, Any]]
) -> list[dict[str, Any]]:
    for flag in ("--config", "--data", "--text-column", "--tokens", "--test-data"):
        parser.add_argument(flag)
    parser.add_argument("--test-tokens", type=int, default=16_384)
    given = vars(parser.parse_intermixed_args(argv))
    folder, runs = given.pop("folder"), given.pop("runs")
    test = {"data": given.pop("test_data"), "tokens": given.pop("test_tokens")}
    folder.mkdir(parents=True)

    results = []
    for index, run in enumerate(runs):
        results.append(apart(measure, run, given | {"out": folder / str(index)}, test))
        (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(table(results))
    return results


if __name__ == "__main__":
    main()
