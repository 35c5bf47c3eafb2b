"""Every metric's name, its label and format in tables, and the limits of --max and --min."""

import re

from ffn_surgery.config import EvaluateOptions
from ffn_surgery.errors import unknown
from ffn_surgery.report.schema import Metrics

METRICS = {
    "kl": ("KL from the original", ".4f"),
    "cosine_distance": ("1 - cosine to the original", ".4f"),
    "squared_error": ("squared error from the original", ".4f"),
    "relative_error": ("relative squared error of the outputs", ".4f"),
    "label_loss": ("loss on the labels", ".4f"),
    "agreement": ("same top prediction", ".1%"),
    "flipped": ("flipped predictions", ",.0f"),
    "cosine": ("cosine to the original", ".4f"),
    "neighbour_overlap": ("same 10 nearest neighbours", ".1%"),
    "rank_agreement": ("Spearman with the original's scores", ".4f"),
    "perplexity": ("perplexity", ".2f"),
    "accuracy": ("accuracy", ".2%"),
    "correct": ("correct", ",.0f"),
    "exact_match": ("exact match", ".2%"),
    "f1": ("F1", ".4f"),
    "kappa": ("Cohen's kappa with the labels", ".3f"),
    "spearman": ("Spearman with the labels", ".4f"),
    "recall_at_1": ("own text is the closest", ".1%"),
    "bleu": ("BLEU", ".2f"),
    "wer": ("word error rate", ".2%"),
    "parameters": ("parameters", ",.0f"),
    "latency_ms": ("milliseconds a batch", ",.1f"),
}


def require_known(options: EvaluateOptions) -> None:
    """A slip in a name is caught before the long work."""
    for name in (*options.max, *options.min):
        if re.sub(r"^original_|_change$| at .*", "", name) not in METRICS:
            raise unknown("metric", name, METRICS, f"They are: {', '.join(METRICS)}.")


def missed(metrics: Metrics, options: EvaluateOptions) -> tuple[str, ...]:
    """A metric that was not measured, or is NaN, meets no limit."""
    faults = []
    for limits, sign, side in ((options.max, 1, "above"), (options.min, -1, "below")):
        for name, limit in limits.items():
            if name not in metrics:
                faults.append(f"{name} was not measured: this model or this data does not give it")
            elif not sign * metrics[name] <= sign * limit:
                faults.append(f"{name} is {metrics[name]:.6g}, {side} the limit of {limit:g}")
    return tuple(faults)
