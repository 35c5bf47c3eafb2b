"""How far a fit trusts the original weights over the data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caution:
    # The original second matrix counts for this many rows, plus this share of all the rows.
    prior_rows: int = 100
    prior_share: float = 0.0
    # A unit that is silent on the data may fire elsewhere. Each is credited with this multiple of
    # the mean activity, which keeps those with large outputs and holds them still in refinement.
    unseen_activity: float = 0.0
    # The share of the earlier blocks' error that a block aims to undo. Most of that error cannot be
    # told from the block's input, and a fit that chases it adds noise in every layer anew.
    correction: float = 0.6
    # The share of the identity that is mixed into the Fisher metric.
    metric_damping: float = 0.02
    # How much a unit's measured leverage counts in selection, from 0 to 1.
    leverage_power: float = 0.4
    # A factor on the rates of refinement.
    boldness: float = 1.0
    # Beyond this many rows a unit, light rows are thinned out.
    most_rows_per_unit: float = float("inf")


# A model with one job is calibrated on that job. A language model meets text unlike any sample.
ONE_JOB = Caution()
OPEN_ENDED = Caution(prior_rows=500, unseen_activity=0.15, metric_damping=0.15, leverage_power=0.6)
# Neighbouring frames of speech are much alike, so there are far fewer independent rows than rows.
FRAMES = Caution(prior_share=0.4, unseen_activity=0.03)
# A few hundred pictures show few of the things that a model knows, in patches that are much alike.
PICTURES = Caution(
    prior_share=0.1,
    unseen_activity=1.5,
    correction=1.0,
    metric_damping=0.3,
    leverage_power=0.0,
    boldness=0.6,
    most_rows_per_unit=15,
)
