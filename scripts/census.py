"""Try every model type in the installed transformers, and print the table in docs/census.md.

    python scripts/census.py > docs/census.md
    python scripts/census.py bert vit            # only these
    python scripts/census.py --keep FOLDER       # keeps the conversions, for crossing.py

A type converts if a tiny random model of it goes through `convert`, loads in plain transformers,
and gives outputs much closer to the original's than the original does without those MLPs.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

# Some default configs would fetch a backbone. These are read when the libraries are imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "critical", "OMP_NUM_THREADS": "1"}

import transformers
from miniature import miniature, model_class, shallow_config
from trial import trial

import ffn_surgery
from ffn_surgery.surgery.discover import GATED, NEVER_RAN
from ffn_surgery.surgery.site import Plan

CONVERTS, ALREADY_GATED, UNSUPPORTED = "Converts", "Already gated", "Not supported"
NO_MLP, PART = "No MLP found", "Is only a part of another type"
_SECONDS_EACH, _BYTES_EACH = 20, 6 << 30
_LARGEST_ERROR_SHARE = 0.7


class Verdict(NamedTuple):
    model_type: str
    outcome: str
    reason: str = ""
    detail: str = ""


def judge(model_type: str, keep: Path | None = None) -> Verdict:
    def give_up(*_: object) -> None:
        raise KeyboardInterrupt

    # Without a limit, the system would kill the worker and the pool would wait for ever.
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES_EACH, _BYTES_EACH))
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS_EACH)
    warnings.simplefilter("ignore")
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            verdict = Verdict(model_type, *_judge(model_type, Path(folder)))
            if keep and verdict.outcome == CONVERTS:
                shutil.copytree(folder, keep / model_type)
            return verdict
    except KeyboardInterrupt:
        return Verdict(model_type, UNSUPPORTED, "its trial takes too long")
    except Exception as error:
        return Verdict(model_type, UNSUPPORTED, "its trial conversion fails", repr(error))
    finally:
        signal.alarm(0)


def _judge(model_type: str, folder: Path) -> tuple[str, ...]:
    try:
        if (class_ := model_class(model_type)) is None:
            return (PART,)
        config = transformers.AutoConfig.for_model(model_type)
    except Exception as error:
        return UNSUPPORTED, "it has no default config, or needs another library", repr(error)
    try:
        model = miniature(model_type)
        config = model.config
    except Exception as error:
        model, fault = None, repr(error)
        with contextlib.suppress(Exception):
            config = shallow_config(model_type)
    config.architectures = [class_.__name__]
    try:
        config.save_pretrained(folder / "plan")
        plan = ffn_surgery.inspect(folder / "plan")
    except (ffn_surgery.SurgeryError, ValueError) as error:
        unrunnable = "probe input" in str(error)
        reason = "no probe input runs it" if unrunnable else "it cannot be built or planned"
        return UNSUPPORTED, reason, repr(error) + (fault if model is None else "")
    if not plan.sites:
        return _without_sites(plan)
    if model is None:
        return UNSUPPORTED, "it is planned at full width, but has no tiny model to try", fault
    result = trial(model, folder)
    detail = f"{result.error:.3g} against {result.error_without_mlps:.3g}"
    if not result.error < _LARGEST_ERROR_SHARE * result.error_without_mlps:
        return (
            UNSUPPORTED,
            "it converts, but its tiny model's outputs do not show a sound fit",
            detail,
        )
    whole = all(item.reason == GATED or "does not widen" in item.reason for item in plan.skipped)
    return (
        CONVERTS,
        "every plain MLP" if whole else "the plan also lists parts that stay as they are",
        detail,
    )


def _without_sites(plan: Plan) -> tuple[str, ...]:
    reasons = Counter(
        re.sub(r" \(.*\)|a \w+, which may be ", " ", item.reason).strip() for item in plan.skipped
    )
    if reasons[GATED]:
        return (ALREADY_GATED,)
    if not reasons:
        return (NO_MLP,)
    ranked = sorted(reasons, key=lambda reason: (reason == NEVER_RAN, -reasons[reason]))
    return UNSUPPORTED, " ".join(ranked[0].split())


def table(verdicts: list[Verdict]) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts)
    groups = defaultdict(list)
    for verdict in sorted(verdicts):
        groups[verdict.outcome, verdict.reason].append(verdict.model_type)
    outcomes = CONVERTS, ALREADY_GATED, UNSUPPORTED, NO_MLP, PART
    method = " ".join(__doc__.split("\n\n")[-1].split())
    lines = [
        "# Census",
        "",
        f"All {len(verdicts)} model types of transformers {transformers.__version__}, from "
        f"`python scripts/census.py`. {method} Each type is tried with its default config and its "
        "usual head, so a checkpoint may fare otherwise: `inspect` gives the answer for yours.",
        "",
        "| Outcome | Types |",
        "|---|---|",
        *(f"| {outcome} | {counts[outcome]} |" for outcome in outcomes),
        "",
        "| Outcome | Detail | Count | Types |",
        "|---|---|---|---|",
    ]
    for outcome, reason in sorted(
        groups, key=lambda key: (outcomes.index(key[0]), -len(groups[key]))
    ):
        names = groups[outcome, reason]
        lines.append(f"| {outcome} | {reason} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("types", nargs="*", default=list(transformers.CONFIG_MAPPING.keys()))
    parser.add_argument("--keep", type=Path)
    arguments, verdicts = parser.parse_args(), []
    with multiprocessing.Pool(len(os.sched_getaffinity(0)), maxtasksperchild=100) as pool:
        for verdict in pool.imap_unordered(partial(judge, keep=arguments.keep), arguments.types):
            print(
                *(" ".join(part.split())[:500] for part in verdict),
                sep="\t",
                file=sys.stderr,
                flush=True,
            )
            verdicts.append(verdict)
    print(table(verdicts))


if __name__ == "__main__":
    main()
