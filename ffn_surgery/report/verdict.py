"""How much a model has lost, in plain words. Each figure has its scale, and the worst decides."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ffn_surgery.evaluation.assess import ON, SOURCE, WORST
from ffn_surgery.report.metrics import METRICS
from ffn_surgery.report.schema import Evaluation, Metrics, Report


class Grade(IntEnum):
    ALMOST_NOTHING, A_LITTLE, A_GOOD_DEAL, DAMAGED = range(4)


_WORDS = "almost nothing", "a little", "a good deal"
_SHARE_OF_ANSWERS = 1, 0.995, 0.97, 0.8
# The original's own value, and the last of each grade but the worst. The first that a model has
# is its headline, so those nearest to the job come first.
SCALES: dict[str, tuple[float, float, float, float]] = {
    "entity_agreement": _SHARE_OF_ANSWERS,
    "word_difference": (0, 0.005, 0.03, 0.2),
    "rank_agreement": (1, 0.998, 0.98, 0.85),
    "cosine": (1, 0.995, 0.97, 0.85),
    "perplexity_ratio": (1, 1.01, 1.15, 2),
    "answer_agreement": _SHARE_OF_ANSWERS,
    "agreement": _SHARE_OF_ANSWERS,
    "kl": (0, 0.01, 0.14, 0.7),
    "cosine_distance": (0, 0.005, 0.03, 0.15),
    "relative_error": (0, 0.01, 0.06, 0.3),
    "squared_error": (0, 0.01, 0.1, 1),
    "label_loss": (0, 0.01, 0.14, 0.7),
}
WARNING = "Warning: this model is badly damaged. Do not use it in the original's place."


class Figure(NamedTuple):
    """`where` is a source or a probe, or empty for all the data."""

    name: str
    value: float
    where: str = ""

    @property
    def grade(self) -> Grade:
        ideal, *edges = SCALES[self.name]
        # NaN is within no edge.
        return Grade(3 - sum((self.value - edge) * (edges[0] - ideal) <= 0 for edge in edges))

    def __str__(self) -> str:
        label, style = METRICS[self.name]
        label = f"rise in the {label}" if self.name == "label_loss" else label
        return f"{label}: {self.value:{style}}"


class Verdict(NamedTuple):
    """`figure` decides it. `elsewhere` is the worst source or probe, if that is worse than all."""

    figure: Figure
    distance: Figure
    elsewhere: Figure | None
    is_of_a_test: bool = False

    @property
    def is_damaged(self) -> bool:
        return self.figure.grade == Grade.DAMAGED

    def lines(self) -> Iterator[str]:
        data = self.figure.where or ("the test data" if self.is_of_a_test else "its held-out data")
        if self.is_damaged:
            yield f"{WARNING} On {data}, {self.figure}."
        else:
            yield f"On {data}, this model has lost {_WORDS[self.figure.grade]} ({self.figure})."
        if worst := self.elsewhere:
            yield (
                f"It is furthest from the original on {worst.where} ({worst}, against "
                f"{self.distance.value:.4f} on the data)."
            )


def _figures(metrics: Metrics, where: str) -> list[Figure]:
    own = {name: metrics[key] for name in SCALES if (key := name + where) in metrics}
    if "label_loss" in own:
        # Training on labels leaves the original on purpose.
        change = own["label_loss"] - metrics["original_label_loss" + where]
        own = {"label_loss": change}
    if "perplexity_ratio" in own:
        # Many words could come next, so the top one changes even in a faithful model.
        own = {name: value for name, value in own.items() if not name.endswith("agreement")}
    if "rank_agreement" in own:
        # Scores have no natural unit.
        own.pop("squared_error", None)
    return [Figure(name, value, where.removeprefix(ON)) for name, value in own.items()]


def distance_name(metrics: Metrics) -> str | None:
    names = "kl", "cosine_distance", "relative_error", "squared_error"
    return next((name for name in names if name in metrics), None)


def judged(metrics: Metrics, is_of_a_test: bool = False) -> Verdict | None:
    """None for a model that was not compared with an original. Probes are no part of the grade,
    since the model may never meet their like.
    """
    if not (name := distance_name(metrics)):
        return None
    places = {k.removeprefix(name): v for k, v in metrics.items() if k.startswith(name + ON)}
    sources = [where for where in places if where.startswith(ON + SOURCE)]
    figures = [figure for where in ("", *sources) for figure in _figures(metrics, where)]
    worst = metrics.get(WORST + name, 0)
    where = next((k for k, v in places.items() if v == worst > metrics[name]), None)
    elsewhere = Figure(name, worst, where.removeprefix(ON)) if where else None
    figure = max(figures, key=lambda each: each.grade)
    return Verdict(figure, Figure(name, metrics[name]), elsewhere, is_of_a_test)


def verdict_of_test(test: Evaluation) -> Verdict | None:
    """A tuned model's distance from its original is no loss."""
    return None if test.is_tuned else judged(test.metrics, is_of_a_test=True)


def verdict_on(report: Report) -> Verdict | None:
    """The worse of the test's and the held-out data's. None if these weights were not measured."""
    test, fit = report.evaluation, report.last_fit
    found = (
        verdict_of_test(test) if test else None,
        judged(fit.after) if fit in report.lineage and not fit.without_original else None,
    )
    if report.is_control:
        return None
    return max(filter(None, found), key=lambda each: each.figure.grade, default=None)
