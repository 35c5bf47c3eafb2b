"""Time, memory and KL of `recover` and of TRL's GKD, from one converted model, in one run.

    python scripts/recovery_benchmark.py CONVERTED FOLDER --data TRAIN --test-data TEST RUN...

A RUN is options of `recover`, such as `tokens=20000,learning_rate=2e-5`. With `trl,` or
`trl-recomputing,` in front, TRL trains on the batches that those options give. Each has a process
of its own, and its clock covers loading and reading the data. `start` measures CONVERTED itself.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from benchmark import peak_memory, run_all, tested

from ffn_surgery.recipe import RECIPE
from ffn_surgery.runtime.memory import reuse_freed_memory


def measure(run: str, given: dict[str, Any], test: dict[str, Any]) -> dict[str, Any]:
    reuse_freed_memory()
    from ffn_surgery.commands import recover
    from ffn_surgery.config import RecoverOptions
    from ffn_surgery.data.dataset import StreamConfig
    from ffn_surgery.data.stream import Stream
    from ffn_surgery.data.windows import training_windows
    from ffn_surgery.exporting.converted import Converted
    from ffn_surgery.runtime.device import choose_device
    from ffn_surgery.tasks.choose import choose_task

    if by_trl := run.startswith("trl"):
        import gkd
    changes = dict(pair.split("=") for pair in run.split(",") if "=" in pair)
    options = RecoverOptions.resolve(**given | changes)
    device, started = choose_device(options.device), time.monotonic()
    converted = Converted.open(options.converted, options)
    loader, original_loader = converted.loader, converted.find_original(options.original)
    if by_trl:
        purpose = f"recover {len(converted.report.stages)}"
        task = choose_task(loader, options)
        breadth = task.breadth(options.breadth, RECIPE.recover_breadth)
        short = training_windows(task, converted.report.plan.features)
        config = StreamConfig.of(
            options, purpose, 1, round_tokens=2**40, breadth=breadth, short_windows=short
        )
        with Stream(config, {task: 1}) as stream:
            model, original = loader.model(device), original_loader.model(device)
            batches, tokenizer = stream.start(original).batches, loader.preprocessors.tokenizer
        rate = options.learning_rate or 2e-5
        gkd.distil(model, original, tokenizer, batches, rate, run.startswith("trl-recomputing"))
    elif run != "start":
        recover.run(options)
        loader = Converted.open(options.out, options).loader
    result = {"run": run, "seconds": time.monotonic() - started, "memory": peak_memory()}
    if not test["data"]:
        return result

    if not by_trl:
        model, original = loader.model(device), original_loader.model(device)
    task = choose_task(loader, options.model_copy(update=test))
    metrics = tested(task, model, original)
    return result | {"loss_name": task.loss.name, "loss": metrics[task.loss.name]}


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("converted")
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+")
    return run_all(parser, argv, measure)


if __name__ == "__main__":
    main()
