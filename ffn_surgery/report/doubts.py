"""What a reader must know before trusting a figure. Every view says it ahead of the figures."""

from collections.abc import Iterator

from ffn_surgery.report.schema import Evaluation, Metrics, Report, Stage

# Of kappa or Spearman. Misread labels give about 0, or less.
_NEAR_CHANCE = 0.2


def of_labels(metrics: Metrics) -> Iterator[str]:
    for name, label in (("kappa", "Cohen's kappa"), ("spearman", "Spearman")):
        who = "original" if f"original_{name}" in metrics else "model"
        if (value := metrics.get(f"original_{name}", metrics.get(name, 1))) < _NEAR_CHANCE:
            yield (
                f"The {who} scores at or near chance on these labels ({label} {value:z.2f}). They "
                "may be numbered in another order, or be for another task: check that before you "
                "trust a figure that uses them."
            )


def of_evaluation(result: Evaluation) -> Iterator[str]:
    if result.fitted_share:
        share = f"{result.fitted_share:.1%}" if result.fitted_share >= 0.001 else "Under 0.1%"
        yield f"{share} of this data is training data of the model, which flatters these figures."
    elif "original_parameters" in result.metrics and not result.overlap_checked:
        yield "It is not known whether this data shares rows with what the model learnt from."
    if result.without_original:
        yield "The model is measured alone, without its original."
    elif result.is_tuned:
        yield "The model was trained further, and its distance from the original includes that."
    yield from of_labels(result.metrics)


def of_held_out(stage: Stage, report: Report) -> Iterator[str]:
    # Before 0.7.0, a recovery held out as much as it was asked to.
    earlier = report.stages[: report.stages.index(stage)] if stage.run_id is None else ()
    same_data = (each for each in earlier if each.fingerprint == (stage.fingerprint or ""))
    if stage.fitted_share or any(
        each.held_out_tokens < stage.held_out_tokens for each in same_data
    ):
        yield "An earlier step was fitted on these held-out rows, or on some, which flatters them."
    if stage.without_original:
        yield "It was trained on labels. In these figures, the original is the model before that."
    yield from of_labels(stage.after)


def of_weights(report: Report) -> Iterator[str]:
    """Whether the figures are of the weights beside them."""
    lineage = report.lineage
    if lineage[0].weights_changed:
        yield (
            "The weights were changed by something other than ffn_surgery, such as further "
            "training. Figures from before that are left out, and the commands below will not "
            "give these weights."
        )
    if report.last_fit in lineage and report.last_fit.run_id is None:
        yield "An earlier release measured this model, and did not record which weights it had."
    exports = report.stages[report.stages.index(report.last_fit) :]
    if dtypes := [each.options["dtype"] for each in exports if each.options.get("dtype")]:
        yield (
            f"The weights were exported in {dtypes[-1]}. Figures from before that are of the "
            "earlier weights, and do not show any change by rounding."
        )
