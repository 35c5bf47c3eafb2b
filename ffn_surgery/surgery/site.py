"""The types that describe a plan. They are stored in report.json and need no torch."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from ffn_surgery.surgery.width import parameter_count

CUSTOM = "custom"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Site(Record):
    """One MLP and the block that replaces it. Paths start at the model's `base_model`.

    `routed` marks an expert, which sees only some of the tokens.
    """

    layer: str
    first: str
    activation: str
    second: str
    activation_name: str
    features: int
    hidden: int
    bias: bool
    down_bias: bool
    exact_width: float
    width: int
    parameters_before: int
    parameters_after: int
    routed: bool = False
    gate: str = "swiglu"

    def with_width(self, width: int) -> "Site":
        count = parameter_count(self.features, width, self.bias, self.down_bias, gated=True)
        return self.model_copy(update={"width": width, "parameters_after": count})

    def spec(self) -> dict[str, Any]:
        """What `graft` needs. It is kept in the converted model's config.json."""
        needed = {"first", "activation", "second", "features", "width", "bias", "down_bias"}
        return self.model_dump(include={*needed, "gate"})


class Skipped(Record):
    """A linear layer that is, or may be, part of an MLP, and that stays as it is."""

    path: str
    reason: str


class Plan(Record):
    architecture: str
    parameters_before: int
    parameters_after: int
    sites: tuple[Site, ...]
    skipped: tuple[Skipped, ...]
    task: str = "causal language modelling"
    format: str = CUSTOM

    def with_widths(self, widths: Sequence[int]) -> "Plan":
        sites = tuple(s.with_width(width) for s, width in zip(self.sites, widths, strict=True))
        change = sum(site.parameters_after for site in sites) - self.block_parameters
        total = self.parameters_after + change
        return self.model_copy(update={"sites": sites, "parameters_after": total})

    @property
    def block_parameters(self) -> int:
        return sum(site.parameters_after for site in self.sites)

    @property
    def features(self) -> int:
        """Of the widest residual stream."""
        return max((site.features for site in self.sites), default=0)


class BlockFit(Record):
    """Relative errors in the Fisher metric, on rows kept out of the fit.

    `ungated_error` is with up frozen at its mean. Reports before format 3 lack it.
    `effect` is the output's distance from the original's with this layer alone converted, at the
    width that was first planned.
    """

    path: str
    solved_error: float
    refined_error: float
    ungated_error: float | None = None
    effect: float | None = None


class Estimate(Record):
    """Roughly what `convert` would take on this machine, in bytes and seconds. With less than
    `device_memory`, it runs more slowly.
    """

    device_memory: int = 0
    memory: int
    disk: int
    seconds: float
    weights_on_disk: bool


class Inspection(Plan):
    """For each size of a quantiser's blocks that the stored width misses, `quantisable_widths` has
    the nearest values of --width that need no padding.
    """

    estimate: Estimate
    quantisable_widths: dict[int, tuple[int, ...]]
