"""Set a recovery up, afresh or from a checkpoint, try what could fail late, and run it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.batch import Sample, count_tokens
from ffn_surgery.data.dataset import Round, StreamConfig
from ffn_surgery.data.history import History
from ffn_surgery.data.prefetch import spare_workers
from ffn_surgery.data.stream import Stream, round_tokens
from ffn_surgery.data.windows import training_windows
from ffn_surgery.evaluation.assess import Apart
from ffn_surgery.exporting.converted import Converted
from ffn_surgery.exporting.output import Output
from ffn_surgery.exporting.row_records import RowRecords
from ffn_surgery.models.load import Loader
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report import limits
from ffn_surgery.report.schema import Stage, Training, new_run_id, provenance
from ffn_surgery.runtime.device import fast_products, flushing_denormals
from ffn_surgery.runtime.identity import identity, require_same
from ffn_surgery.runtime.progress import log
from ffn_surgery.surgery.plan import least_tokens
from ffn_surgery.tasks.task import Task
from ffn_surgery.training.checkpoints import FORMAT_VERSION, Checkpoint, Checkpoints, Start, State
from ffn_surgery.training.launch import Cluster
from ffn_surgery.training.loop import Loop
from ffn_surgery.training.metrics import metrics_logger
from ffn_surgery.training.replica import Replica, trained_weights
from ffn_surgery.training.shards import part_bytes
from ffn_surgery.training.stopping import watching_for_stop
from ffn_surgery.training.trainer import Trainer
from ffn_surgery.training.trial import planned

# As runs before 0.9.0 had them.
_FULL_WINDOWS_BEYOND = 10_000_000


@dataclass(frozen=True)
class Recovery:
    options: RecoverOptions
    converted: Converted
    original: Loader
    tasks: Mapping[Task, float]
    output: Output
    cluster: Cluster
    checkpoints: Checkpoints
    started: float

    @property
    def task(self) -> Task:
        return next(iter(self.tasks))

    @property
    def student(self) -> Loader:
        return self.original if self.options.control else self.converted.loader

    @property
    def has_original(self) -> bool:
        """Otherwise `original` is the converted model, as it starts."""
        return self.original is not self.converted.loader

    @property
    def original_folder(self) -> Path | None:
        return self.original.source.folder if self.has_original else self.converted.local_original()

    def run(self) -> tuple[State, Sequence[Sample], Sequence[Apart]]:
        """The last state, and the inputs that the report shows."""
        if resumed := self.checkpoints.latest():
            self._require_same_options(resumed.state)
        with (
            fast_products(self.cluster.device),
            flushing_denormals(),
            Stream(self._data(resumed), self.tasks) as stream,
        ):
            samples = self.task.samples(self.options.sample, stream.datasets[0])
            state, apart = self._train(stream, resumed)
            return state, samples, apart

    def _train(self, stream: Stream, resumed: Checkpoint | None) -> tuple[State, list[Apart]]:
        cluster, world, work = self.cluster, self.cluster.world, self.output.work
        trainer, first = self._load(stream, resumed.state if resumed else None)
        state = resumed.state if resumed else self._first_state(trainer, first, stream)
        self._try_out(trainer, first)
        if trainer.most_tokens:
            stream.measure_in_parts(trainer.most_tokens)
        training = (
            self._resume(trainer, resumed) if resumed else planned(trainer, first, self.options)
        )
        log(
            f"{cluster.layout}, world size {world.size}, {cluster.precision}, "
            f"{training.batches_per_step} batches a step, rate {training.learning_rate:.1e}"
        )
        state = state.but(
            {"processes": world.size}, start=self._start(trainer), format_version=FORMAT_VERSION
        )
        offset = state.stage.seconds - self.started
        records = RowRecords(work if world.is_main else None)
        records.copy_from(self.converted.row_records, self.converted.report)
        note_rows = partial(records.write, state.stage.run_id)
        with metrics_logger(work, state, cluster) as note, watching_for_stop(work, world) as stop:
            parts = trainer, stream, training, state, self.checkpoints, self.options
            state = Loop(*parts, note, note_rows, stop, lambda: offset + time.monotonic()).run()
        if state.best_step != state.step:
            best = Checkpoint.open(self.checkpoints.path(state.best_step))
            world.all_gather(lambda: best.read_into(trainer.named_weights))
        metrics, apart = trainer.probe(stream.probes, state.best)
        return state.but({"missed": limits.missed(metrics, self.options)}, best=metrics), apart

    def _resume(self, trainer: Trainer, resumed: Checkpoint) -> Training:
        """A run keeps the steps and the rate that it began with."""
        state, tensors = resumed.state, trainer.tensors
        if is_old := state.format_version == 1:
            tensors = {name: t for name, t in tensors.items() if not name.startswith("carried/")}
        self.cluster.world.all_gather(lambda: resumed.read_into(tensors))
        if is_old:
            trainer.optimizer.migrate(state.step)
        log(f"Resuming after step {state.step:,}")
        assert state.stage.training
        return state.stage.training.model_copy(update={"layout": self.cluster.layout})

    def _data(self, resumed: Checkpoint | None) -> StreamConfig:
        report, world, size = self.converted.report, self.cluster.world, round_tokens(self.task)
        return StreamConfig.of(
            self.options,
            f"recover {len(report.stages)}",
            min(least_tokens(report.plan), size // 2),
            round_tokens=size,
            labelled=bool(self.options.label_weight),
            scored=limits.need_labels(self.options),
            history=world.on_main(lambda: self._history(resumed)),
            world=world,
            workers=spare_workers(self.cluster.device, world),
            folder=self.output.work,
            **self._mixture(resumed.state if resumed else None),
        )

    @property
    def _short_windows(self) -> Sequence[tuple[int, float]]:
        return training_windows(self.task, self.converted.report.plan.features)

    def _mixture(self, then: State | None) -> dict[str, Any]:
        """A run keeps the one that it began with, in whichever release."""
        if not then:
            usual = 0 if self.options.label_weight else RECIPE.recover_breadth
            breadth = self.task.breadth(self.options.breadth, usual)
            return {
                "passes": math.inf,
                "breadth": breadth,
                "short_windows": self._short_windows,
            }
        recipe = then.stage.recipe
        mixture = {
            "breadth": then.stage.breadth,
            "short_windows": recipe.get("training_windows", RECIPE.short_windows),
            "hub_buffer_rows": recipe.get("hub_buffer_rows", 1),
        }
        if not then.is_of_first_recipe:
            return mixture | {"passes": math.inf}
        return mixture | (
            {"short_windows": ()} if self.options.tokens > _FULL_WINDOWS_BEYOND else {}
        )

    def _load(self, stream: Stream, then: State | None) -> tuple[Trainer, Round]:
        cluster, work = self.cluster, self.output.work
        teacher = Replica.load(self.original, cluster, work)
        if self.has_original:
            self.converted.require_original(self.original, teacher.sha256)
        plain = bool(then and then.is_of_first_recipe)
        trains = then.trains if then else {"words": True, "tied": RECIPE.trains_tied_words}
        student = Replica.load(self.student, cluster, work, partial(trained_weights, **trains))
        if then:
            require_same(
                f"{work} holds a run that began from other weights, in {then.start.converted}",
                *({"SHA-256": each} for each in (then.start.weights_sha256, student.sha256)),
            )
        if any(site.routed for site in self.converted.report.plan.sites):
            student.give_idle_weights_gradients()

        writers = replace(cluster.world, apart=teacher.gathered)
        state = then.cursor if then else None
        first = stream.start(teacher.model, state, writers, lambda do: teacher.use(lambda _: do()))
        if then:
            cause = "The data is not what this run began with"
            require_same(cause, {"data": str(then.cursor.read)}, {"data": str(stream.state.read)})
            require_same(
                f"{cause}. A picture or a clip has changed, or the record of rows in the work "
                f"folder of {then.start.converted}",
                {"checksum": then.rows_checksum or first.rows.checksum},
                {"checksum": first.rows.checksum},
            )
        dtypes = self.student.dtypes(student.model)
        sides = (then.stage.recipe if then else asdict(RECIPE)).get("longest_rotated_sides", ())
        how = dtypes, self.options, cluster, self.converted.report.plan, plain, sides
        return Trainer(student, teacher, self.task, first, *how), first

    def _identity(self) -> dict[str, Any]:
        return identity(self.options) | {"precision": self.cluster.precision}

    def _require_same_options(self, state: State) -> None:
        """Other processes may share the steps differently, but not change them."""
        then, now, given = dict(state.recipe), self._identity(), self.options.accumulation
        training = state.stage.training
        if training and given and given != state.stage.options["accumulation"]:
            then["batches in a step"] = training.batches_per_step
            now["batches in a step"] = given * self.cluster.world.size
        require_same(f"{self.options.out}.work holds a run with other options", then, now)

    def _history(self, resumed: Checkpoint | None) -> History:
        """A run that release 0.6.0 began knew of none, and keeps the rows that it chose."""
        if resumed and resumed.state.stage.run_id is None:
            return History()
        # The converted model may have moved since the run copied its records.
        report, own = self.converted.report, RowRecords(self.output.work)
        if resumed and (history := own.history(report)).is_whole:
            return history
        return self.converted.row_records.history(report)

    def _start(self, trainer: Trainer) -> Start:
        converted, original = self.converted.given, self.original_folder
        return Start(
            converted=str(converted.folder or converted.name),
            revision=converted.revision,
            original=str(original) if original else None,
            weights_sha256=trainer.student.sha256,
        )

    def _first_state(self, trainer: Trainer, first: Round, stream: Stream) -> State:
        fields: dict[str, Any] = stream.account() | provenance(self.options)
        # A control begins from the original.
        changed = self.converted.report.is_of_other_weights(trainer.student.sha256)
        stage = Stage(
            command="recover",
            run_id=(run_id := new_run_id()),
            weights_changed=changed and not self.options.control,
            without_original=not self.has_original,
            seconds=0,
            held_out_tokens=count_tokens(first.held_out),
            recipe=asdict(RECIPE) | {"training_windows": self._short_windows},
            **fields,
        )
        return State(
            run_id=run_id,
            rows_checksum=first.rows.checksum,
            recipe=self._identity(),
            start=self._start(trainer),
            stage=stage,
            cursor=stream.state,
            best={},
        )

    def _try_out(self, trainer: Trainer, first: Round) -> None:
        """The disk's room, and the device's. The first checkpoint then tries a save."""
        size = sum(trainer.world.all_gather(lambda: part_bytes(trainer.tensors, trainer.world)))
        # The latest, the best, and one being written or the export.
        needed = (self.options.keep_checkpoints + 2) * size
        trainer.world.on_main(
            lambda: self.output.require_space(needed - self.checkpoints.stored_bytes())
        )
        trainer.fit_in_memory(first.batches)
