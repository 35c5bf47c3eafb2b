"""What every command ends with: the verdict, and the command that would most reduce the loss.

These lines hold the user's own paths, so no file has them.
"""

import os
import shlex
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ffn_surgery.config import COMMANDS, DataOptions, InspectOptions, Options, RunOptions
from ffn_surgery.data_sources import as_argument
from ffn_surgery.evaluation.assess import SOURCE
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report.repeat import flags_of
from ffn_surgery.report.schema import Evaluation, Report, Stage
from ffn_surgery.report.verdict import SCALES, Figure, Grade, Verdict, verdict_of_test, verdict_on
from ffn_surgery.surgery.site import Inspection
from ffn_surgery.tasks.causal_lm import CausalLM

_FIRST_RECOVERY, _GROWTH = 2_000_000, 4
# A recovery that took less than this share off the distance is not worth making longer.
_WORTH_GOING_ON = 0.1
# Recovery seldom takes more off the distance of a model other than a causal LM.
_USUAL_RECOVERY = 0.2
_MORE_BREADTH = 0.4
# What is passed on to the next command, if it was given.
_OF_THE_DATA = {*DataOptions.model_fields, "breadth", "original"} - {"tokens", "revision", "seed"}
_OF_ONE_SOURCE = "data", "data_config", "split"


class Step(NamedTuple):
    reason: str
    command: str
    arguments: tuple[str, ...]
    options: dict[str, Any]

    def lines(self) -> list[str]:
        known = {
            k: v for k, v in self.options.items() if k in COMMANDS[self.command].option_names()
        }
        paths = (f"./{each}" if each.startswith("-") else each for each in self.arguments)
        words = [
            "python",
            "-m",
            "ffn_surgery",
            self.command,
            *paths,
            *flags_of(self.command, known),
        ]
        missing = [name for name in ("TRAIN", "TEST", "ORIGINAL") if name in words]
        fill = f" (put in your own {' and '.join(missing)})" if missing else ""
        return [f"{self.reason}{fill}:", shlex.join(words)]


def closing_lines(result: Inspection | Report | Evaluation, options: Options) -> list[str]:
    """The last is a command, wherever one would help."""
    if isinstance(result, Inspection):
        return _after_inspect(result, options)
    report = result if isinstance(result, Report) else None
    verdict = verdict_on(result) if isinstance(result, Report) else verdict_of_test(result)
    if isinstance(options, RunOptions):
        options = options.stopped_at(
            result.stages[-1].command if isinstance(result, Report) else "evaluate"
        )
    model = getattr(options, "out", None) or options.converted  # type: ignore[attr-defined]
    task = result.plan.task if isinstance(result, Report) else result.task
    adviser = _Adviser(options, model, task == CausalLM.name, report)
    if verdict:
        return [
            *verdict.lines(),
            *(line for step in adviser.steps(verdict, result.missed) for line in step.lines()),
        ]
    if isinstance(result, Evaluation) and result.is_tuned:
        return ["This model was trained further, so judge it by its figures on its own task."]
    if isinstance(result, Evaluation) and result.without_original:
        given = adviser.given | _given(options, {*_OF_ONE_SOURCE}) | {"original": "ORIGINAL"}
        return Step("To see what it has lost", "evaluate", (model,), given).lines()
    if report and report.is_tuned(report.stages[-1].weights_sha256 or "") and not report.is_control:
        return adviser.test("This model was trained further. To measure it on its task").lines()
    if not report:
        reason = "This is no converted model, so it has lost nothing. To see what would change"
        return Step(reason, "inspect", (model,), adviser.given).lines()
    kind = "This is a control" if report.is_control else "These weights have not been measured"
    return adviser.test(f"{kind}. To compare the model with its original").lines()


def _after_inspect(plan: Inspection, options: Any) -> list[str]:
    if not plan.sites:
        return ["There is nothing to convert."]
    given = _given(options, InspectOptions.option_names() - {"model"})
    given |= {} if options.data or plan.task == CausalLM.name else {"data": "TRAIN"}
    out = _unused(f"{Path(options.model).resolve().name}-{options.gate}")
    reason = "Nothing has been changed. `convert` measures what is lost"
    return Step(reason, "convert", (options.model, out), given).lines()


def _given(options: Any, names: set[str]) -> dict[str, Any]:
    given = options.model_dump(mode="json", include=names & options.model_fields_set)
    if sources := getattr(options, "sources", ()):
        given["data"] = [as_argument(each.data, each.settings) for each in sources]
    return given


def _unused(name: str) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(each for each in names if not any(map(os.path.lexists, (each, f"{each}.work"))))


def _beside(model: str, suffix: str) -> str:
    """A hub model's goes in the current folder."""
    path = Path(model)
    is_named = path.is_dir() and path.name not in ("", "..")
    return _unused(f"{path if is_named else path.resolve().name}-{suffix}")


class _Adviser:
    """`model` is the one that the command wrote or measured."""

    def __init__(self, options: Any, model: str, writes_text: bool, report: Report | None) -> None:
        self.options, self.model, self.writes_text = options, model, writes_text
        self.report, self.given = report, _given(options, _OF_THE_DATA)
        if not hasattr(options, "held_out_tokens"):
            # Its data is a test's, or it had none.
            self.given = {k: v for k, v in self.given.items() if k not in _OF_ONE_SOURCE}
            self.given |= {} if writes_text else {"data": "TRAIN"}
        if not hasattr(options, "out"):
            self.given |= {"revision": options.revision, "base": options.base}

    def steps(self, verdict: Verdict, missed: tuple[str, ...]) -> list[Step]:
        worst, is_good = verdict.elsewhere, verdict.figure.grade == Grade.ALMOST_NOTHING
        stands_out = worst and worst.grade > verdict.distance.grade
        aside = [self._other_data(worst)] if worst and stands_out else []
        if is_good and not missed:
            tested = verdict.is_of_a_test
            return aside + ([] if tested else [self.test("To confirm that on other data")])
        return [*aside, self._remedy(verdict)]

    def test(self, reason: str) -> Step:
        given = {k: v for k, v in self.given.items() if k not in _OF_ONE_SOURCE}
        return Step(reason, "evaluate", (self.model,), given | {"data": "TEST"})

    def _remedy(self, verdict: Verdict) -> Step:
        if not self.report:
            return self._recover("Recovery would win part of that back")
        first, last = self.report.stages[0], self.report.last_fit
        gain = first.allocation_gain or 0
        if last.command == "recover" and last.before and last.after:
            name = verdict.distance.name
            if (taken := 1 - last.after[name] / (last.before[name] or 1)) >= _WORTH_GOING_ON:
                reason = f"Recovery took {taken:.0%} off the distance, and more should take more"
                return self._recover(reason, _GROWTH * last.tokens)
            if last.tokens < _FIRST_RECOVERY / _GROWTH and not verdict.is_damaged:
                return self._recover("That recovery was too short to gain much. A longer one may")
        elif self.writes_text or not (verdict.is_damaged or gain > _USUAL_RECOVERY):
            return self._recover("With these parameters, recovery would most reduce that")
        if gain >= RECIPE.allocation_worth_telling:
            reason = "A few layers cost most, so sharing out the width would most reduce that"
            return self._convert(reason, first, {"allocate": True})
        return self._convert("More width would most reduce that", first, _limit(verdict))

    def _recover(self, reason: str, tokens: int = _FIRST_RECOVERY, **others: Any) -> Step:
        arguments = self.model, _beside(self.model, "recovered")
        limits = _given(self.options, {"max", "min", "label_weight"}) if self.report else {}
        rounded = int(float(f"{tokens:.2g}"))
        return Step(
            reason, "recover", arguments, self.given | limits | {"tokens": rounded} | others
        )

    def _convert(self, reason: str, first: Stage, changes: dict[str, Any]) -> Step:
        assert self.report
        origin = self.report.origin
        source = getattr(self.options, "model", None) or origin.name or self.given.get("original")
        kept = {name: first.options.get(name) for name in ("tokens", "include", "exclude", "gate")}
        kept |= {"revision": origin.revision}
        kept |= {"width": first.options.get("width")} if "allocate" in changes else {}
        arguments = source or "ORIGINAL", _beside(self.model, "wider")
        return Step(reason, "convert", arguments, self.given | kept | changes)

    def _other_data(self, worst: Figure) -> Step:
        sources = getattr(self.options, "sources", ()) if self.report else ()
        if sources and worst.where.startswith(SOURCE):
            number = int(worst.where.removeprefix(SOURCE))
            data = [
                as_argument(
                    each.data, each.settings | {"weight": each.weight * (1 + (n == number))}
                )
                for n, each in enumerate(sources, 1)
            ]
            return self._recover(f"To give {worst.where} twice the weight", data=data)
        reason = f"If it will meet {worst.where}, add some with a further --data, or probe more"
        breadth = max(_MORE_BREADTH, self.given.get("breadth") or 0)
        return self._recover(reason, breadth=breadth, label_weight=None)


def _limit(verdict: Verdict) -> dict[str, Any]:
    """What the next better grade takes. A loss on labels is no figure of `convert`."""
    is_on_labels = verdict.figure.name.startswith("label_loss")
    figure = verdict.distance if is_on_labels else verdict.figure
    ideal, *edges = SCALES[figure.name]
    edge = edges[max(0, figure.grade - 1)]
    return {"max" if edge > ideal else "min": {figure.name: edge}}
