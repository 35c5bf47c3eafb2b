"""Every option, declared once. The flag, YAML key, help text and default all come from here."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from ffn_surgery.config_file import ConfigFile, PathLike, unknown_option
from ffn_surgery.data_sources import DataSource, as_text, read_sources
from ffn_surgery.errors import SurgeryError

SHARD_SIZE = "5GB"
# `data` fills it, so it is no option of its own.
SOURCES = "sources"
# At the top of a config file they are the test's. Elsewhere they would change what is made.
_LIMITS = "max", "min"


def _as_number(value: object) -> object:
    """Read `2e5`, which YAML and the shell both pass on as text."""
    return float(value) if isinstance(value, str) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_limits(value: object) -> object:
    """Read `kl=0.1`, or a list of such."""
    if not isinstance(items := _as_list(value), list | tuple):
        return value
    return {name.strip(): limit for name, _, limit in (str(item).partition("=") for item in items)}


Texts = Annotated[tuple[Annotated[str, BeforeValidator(as_text)], ...], BeforeValidator(_as_list)]
Limits = Annotated[dict[str, float], BeforeValidator(_as_limits)]
Count = Annotated[int, BeforeValidator(_as_number)]
Location = Annotated[str, BeforeValidator(as_text), Field(min_length=1)]
Out = Annotated[Location, Field(description="the folder to create; it must be new or empty")]
Converted = Annotated[
    Location, Field(description="a converted model or an adapter for one: a folder or a hub name")
]
NativeFormat = Literal["native", "t5", "dinov2", "dinov3", "llama", "stablelm"]


class Options(BaseModel):
    """What every command takes. Fields without a default are positional on the command line."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    takes_positionals: ClassVar[bool] = True

    revision: str | None = Field(None, description="branch, tag or commit of a hub model")
    trust_remote_code: bool = Field(False, description="let the model's own code run")

    @classmethod
    def option_names(cls) -> set[str]:
        return cls.model_fields.keys() - {SOURCES}

    @classmethod
    def resolve(cls, config: PathLike | None = None, **given: Any) -> Self:
        """Merge the defaults, a YAML file and the given values; the later wins."""
        return cls._merged(_read(config), {k: v for k, v in given.items() if v is not None})

    @classmethod
    def _merged(cls, file: ConfigFile, given: dict[str, Any]) -> Self:
        command = next((name for name, options in COMMANDS.items() if options is cls), "")
        own = cls.option_names() - {*(() if command == "evaluate" else _LIMITS)}
        # A format at the top is the one to convert to.
        own -= {"format"} if command == "export" else set()
        shared = {name: value for name, value in file.shared.items() if name in own}
        values = shared | file.sections.get(command, {}) | given
        if stranger := next((name for name in values if name not in cls.option_names()), None):
            raise unknown_option(stranger, sorted(cls.option_names()))
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            cause = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r}"
            cure = f"{fault['msg']}: {cls.model_fields[name].description}."
            raise SurgeryError(f"`{name}` {cause}.", cure) from None


class DataOptions(Options):
    usual_splits: ClassVar[tuple[str, ...]] = ("train",)

    data: Location | None = Field(
        None,
        description="a text, CSV, TSV, JSON or Parquet file, a folder of them or of images or "
        "audio, or a hub dataset; without it a causal language model writes its own text. May be "
        "repeated, each as PATH or with settings, as PATH,weight=2,split=train",
    )
    sources: tuple[DataSource, ...] = ()
    data_config: str | None = Field(None, description="the configuration of a hub dataset")
    split: str | None = Field(
        None,
        description="a dataset's split; by default `train`, or to evaluate, `validation` or `test`",
    )
    text_column: str | None = Field(None, description="the column to read, where it is ambiguous")
    pair_column: str | None = Field(None, description="the second text, for a model of pairs")
    target_column: str | None = Field(
        None, description="the reference output: a translation, a transcript or a label"
    )
    labels_are: Literal["names", "indices"] | None = Field(
        None, description="whether labels are the classes' `names` or `indices`, where both fit"
    )
    language: str | None = Field(
        None, description="for Whisper, which otherwise detects it, or the target's, as for NLLB"
    )
    prefix: str = Field("", description="text to put before each row")
    tokens: Count = Field(
        128_000,
        ge=512,
        description="tokens to fit on; less data is used whole. `convert` doubles the default for "
        "a text encoder-decoder",
    )
    max_length: int | None = Field(
        None, ge=8, description="longest input, in tokens; by default the model's, up to 2048"
    )
    batch_tokens: Count = Field(1024, gt=0, description="tokens in one forward pass")
    device: str | None = Field(None, description="a torch device; by default a GPU if there is one")
    seed: int = Field(0, ge=0, lt=2**31, description="seed for sampling and shuffling")

    @model_validator(mode="before")
    @classmethod
    def _with_sources(cls, values: dict[str, Any]) -> dict[str, Any]:
        """One source is the command's own options. Of several, `data` is the first."""
        if values.get("data") is None or values.get(SOURCES):
            return values
        sources = read_sources(values["data"])
        if len(sources) == 1:
            return values | sources[0].model_dump(exclude={"weight"}, exclude_none=True)
        return values | {"data": sources[0].data, SOURCES: sources}

    def for_each_source(self) -> list[tuple[Self, float]]:
        """The options that read it alone, and its weight."""
        found = []
        for each in self.sources:
            own = each.model_dump(exclude={"weight"}, exclude_none=True)
            found.append((self.model_copy(update=own | {SOURCES: ()}), each.weight))
        return found or [(self, 1.0)]


class LimitOptions(Options):
    max: Limits = Field({}, description="the most that a metric may be: `kl=0.1`; may be repeated")
    min: Limits = Field({}, description="the least: `accuracy_change=-0.01`; may be repeated")

    @property
    def limited(self) -> list[str]:
        """The metrics that have a limit."""
        return [*self.max, *self.min]


class FitOptions(DataOptions):
    breadth: float | None = Field(
        None,
        ge=0,
        le=0.9,
        description="the share of the tokens that probe what the data lacks; 0 for a model that "
        "will only ever see its like",
    )
    held_out_tokens: Count = Field(8192, ge=64, description="further tokens, kept for measuring")
    sample: Texts = Field(
        (),
        description="a text, image or clip whose outputs the report shows and so makes public; "
        "`||` parts a pair; may be repeated",
    )


class InspectOptions(FitOptions):
    """Print the plan of `convert` and its cost, without loading the weights."""

    model: Location = Field(description="a hub name or a folder")
    include: Texts = Field(
        (), description="convert only the MLPs whose path has this pattern in it; may be repeated"
    )
    exclude: Texts = Field((), description="leave these MLPs as they are; may be repeated")
    format: Literal["auto", "custom", NativeFormat] = Field(
        "auto",
        description="`native` needs no custom code to load, `custom` keeps the model's classes, "
        "and `auto` is native where the model stays of its family. `export` can change it later",
    )
    width: float | None = Field(
        None,
        gt=0,
        description="units in each block, or up to 1, a share of the original's; by default the "
        "parameters match",
    )
    allocate: bool = Field(
        False,
        description="share the same total of parameters between the blocks, by each one's effect "
        "on the output; it needs the custom format",
    )
    gate: Literal["swiglu", "geglu", "reglu", "glu", "bilinear"] = Field(
        "swiglu", description="swiglu, geglu, reglu, glu or bilinear"
    )
    epochs: float = Field(2.0, gt=0, description="passes over the tokens to refine each block")
    memory: ByteSize | None = Field(
        None,
        ge=10**6,
        description="main memory to use, such as 8GB; by default what is free. Weights that do "
        "not fit stay on disk",
    )


class ConvertOptions(LimitOptions, InspectOptions):
    """Replace each MLP with a SwiGLU block distilled from it. Given limits, find the narrowest
    blocks that meet them.
    """

    out: Out
    base_model: str | None = Field(
        None,
        pattern=r"^\w[\w.-]*/\w[\w.-]*$",
        description="for the model card: the hub name, OWNER/NAME, of an original that is a folder",
    )


class ComparisonOptions(DataOptions):
    converted: Converted
    original: Location | None = Field(
        None, description="where the original is, if not where the converted model's record says"
    )
    base: Location | None = Field(
        None, description="for an adapter: the model that it was trained on, if that has moved"
    )


class RecoverOptions(LimitOptions, ComparisonOptions, FitOptions):
    """Distil the original into a converted model, end to end. Given limits, stop once they hold."""

    out: Out
    tokens: Count = Field(
        128_000,
        ge=512,
        description="tokens to train on; less data is gone over again, with changes",
    )
    learning_rate: float | None = Field(
        None, gt=0, description="peak rate of a typical matrix; by default a short trial finds it"
    )
    accumulation: int | None = Field(
        None,
        gt=0,
        description="forward passes by each process in one step; by default more for more tokens",
    )
    evaluations: int = Field(
        5, gt=0, description="times to measure the held-out loss; 20 by default with a limit"
    )
    label_weight: float = Field(
        0.0, ge=0, le=1, description="the share of the loss that is on the data's own labels"
    )
    hidden_weight: float = Field(
        0.0, ge=0, description="further weight on matching the output of each of the layers"
    )
    control: bool = Field(
        False, description="train the original instead, on the same tokens and labels"
    )
    activation_checkpointing: bool = Field(
        False, description="run each layer twice, to keep far fewer activations in memory"
    )
    mlp_precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="float32 or bfloat16, in training; by default bfloat16 where it is faster",
    )
    compile: bool = Field(False, description="run the layers and the loss through torch.compile")
    checkpoint_minutes: float = Field(15.0, ge=0, description="time between checkpoints")
    keep_checkpoints: int = Field(
        2, gt=0, description="how many of the latest to keep, besides the best"
    )
    tracker: Annotated[
        tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(_as_list)
    ] = Field((), description="also log to tensorboard, wandb or mlflow; may be repeated")


class EvaluateOptions(LimitOptions, ComparisonOptions):
    """Compare a converted model with its original, or measure an unconverted model alone."""

    usual_splits: ClassVar[tuple[str, ...]] = ("validation", "test", "train")

    tokens: Count = Field(
        524_288, ge=64, description="tokens to measure on; less data is used whole"
    )


class ExportOptions(Options):
    """Write a converted model again, or a checkpoint of `recover` as a model, and check it."""

    converted: Location = Field(
        description="a converted model, an adapter for one, or a checkpoint"
    )
    base: Location | None = Field(
        None, description="for a checkpoint or an adapter: the model that it started from, if moved"
    )
    out: Out
    format: Literal["auto", "custom", NativeFormat, "gguf", "ctranslate2"] | None = Field(
        None,
        description="`native`, or one by name, such as `stablelm`: no custom code; `gguf` or "
        "`ctranslate2`: also write it for that runtime; by default the model's own",
    )
    pad_to: int | None = Field(
        None,
        gt=0,
        le=4096,
        description="add dead units until each width divides by this, as quantisers need",
    )
    dtype: Literal["float32", "float16", "bfloat16"] | None = Field(
        None, description="float32, float16 or bfloat16; by default the model's own"
    )
    max_shard_size: str = Field(
        SHARD_SIZE, pattern=r"(?i)^\d+(\.\d+)?[KMG]B$", description="such as 500MB or 2GB"
    )
    evaluation: Location | None = Field(
        None, description="a file of what `evaluate --json` printed for it, to show in its reports"
    )
    push_to_hub: str | None = Field(None, description="also upload it to this repository")
    public: bool = Field(False, description="let that repository be public")
    allow_damaged: bool = Field(False, description="upload it even if it is badly damaged")


class RunOptions(Options):
    """Convert, recover, evaluate and export in turn, skipping what is finished."""

    takes_positionals: ClassVar[bool] = False

    model: Location = Field(description="a hub name or a folder; a config's `model`")
    out: Out
    data: Any = Field(None, description="what to convert and recover on; may be repeated")
    device: str | None = DataOptions.model_fields["device"]  # type: ignore[assignment]
    _steps: dict[str, Any] = PrivateAttr()

    @property
    def steps(self) -> dict[str, Any]:
        """Each command's options, in order. Their `converted` and `out` are still to be set."""
        return self._steps

    def stopped_at(self, command: str) -> Options:
        """As if that step had been run alone, and had the data that the job trains on."""
        made = "converted" if command == "convert" else "recovered"
        out = self.out if command == "export" else f"{self.out.rstrip('/')}.work/steps/{made}"
        step: Options = self._steps["convert" if command == "convert" else "recover"]
        return step.model_copy(update={"out": out})

    @classmethod
    def _merged(cls, file: ConfigFile, given: dict[str, Any]) -> Self:
        run, given = super()._merged(file, given), file.sections["run"] | given
        given |= {"model": run.model, "converted": run.out, "out": run.out}
        run._steps = {}
        for command in ("convert", "recover", "evaluate", "export"):
            options = COMMANDS[command]
            own = {name: value for name, value in given.items() if name in options.model_fields}
            if command == "evaluate" and "data" in file.sections[command]:
                own.pop("data", None)
            run._steps[command] = options._merged(file, own)
        return run


COMMANDS: dict[str, type[Options]] = {
    "inspect": InspectOptions,
    "convert": ConvertOptions,
    "recover": RecoverOptions,
    "evaluate": EvaluateOptions,
    "export": ExportOptions,
    "run": RunOptions,
}


def _read(path: PathLike | None) -> ConfigFile:
    options = {name for command in COMMANDS.values() for name in command.option_names()}
    return ConfigFile.read(path, COMMANDS, sorted(options))
