"""Set a recovery up, afresh or from a checkpoint, try what could fail late, and run it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ffn_surgery.checkpoint.load import Loader
from ffn_surgery.checkpoint.output import Output
from ffn_surgery.checkpoint.record import Converted
from ffn_surgery.checkpoint.row_records import RowRecords
from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.history import History
from ffn_surgery.errors import SurgeryError
from ffn_surgery.precision import flushing_denormals
from ffn_surgery.products import fast_products
from ffn_surgery.progress import log
from ffn_surgery.report.schema import Stage, Training, new_run_id, provenance
from ffn_surgery.surgery.plan import least_tokens
from ffn_surgery.tasks.batch import Corpus, Demand, count_tokens
from ffn_surgery.tasks.samples import Sample
from ffn_surgery.tasks.task import Task
from ffn_surgery.training.checkpoints import Checkpoint, Checkpoints
from ffn_surgery.training.feed import Cursor, Feed
from ffn_surgery.training.launch import Cluster
from ffn_surgery.training.logbook import logbook
from ffn_surgery.training.loop import Loop
from ffn_surgery.training.optimizer import default_accumulation, default_rate
from ffn_surgery.training.replica import Replica
from ffn_surgery.training.state import SAME_OR_AFRESH, Start, State, recipe_of, require_same_recipe
from ffn_surgery.training.stopping import watching_for_stop
from ffn_surgery.training.trainer import Trainer

_LEAST_BATCHES_IN_A_ROUND = 64


@dataclass(frozen=True)
class Recovery:
    options: RecoverOptions
    converted: Converted
    original: Loader
    task: Task
    output: Output
    cluster: Cluster
    checkpoints: Checkpoints
    started: float

    @property
    def student(self) -> Loader:
        return self.original if self.options.control else self.converted.loader

    def run(self) -> tuple[State, Sequence[Sample]]:
        """The last state, and the inputs that the report shows."""
        options, cluster, team = self.options, self.cluster, self.cluster.team
        if resumed := self.checkpoints.latest():
            require_same_recipe(resumed.state, options, cluster.precision, team.size)
        with fast_products(cluster.device), flushing_denormals():
            trainer, corpus, feed = self._load(resumed)
            state = resumed.state if resumed else self._first_state(trainer, corpus, feed)
            training = self._training(trainer, feed, state)
            self._try_out(trainer, corpus)
            if resumed:
                team.each(lambda: resumed.read_into(trainer.optimizer.tensors))
                log(f"Resuming after step {state.step:,}")
            log(
                f"{cluster.layout}, world size {team.size}, {cluster.precision}, "
                f"{training.batches_per_step} batches a step, rate {training.learning_rate:.1e}"
            )
            state = state.but({"processes": team.size}, start=self._start(trainer))
            offset = state.stage.seconds - self.started

            records = RowRecords(self.output.work if team.leads else None)
            records.copy_from(self.converted.row_records, self.converted.report)
            note_rows = partial(records.write, state.stage.run_id)

            with (
                logbook(self.output.work, state, cluster) as note,
                watching_for_stop(self.output.work, team) as asked_to_stop,
            ):
                parts = trainer, feed, corpus.held_out, training, state, self.checkpoints, options
                loop = Loop(
                    *parts, note, note_rows, asked_to_stop, lambda: offset + time.monotonic()
                )
                return loop.run(), corpus.samples

    def _load(self, resumed: Checkpoint | None) -> tuple[Trainer, Corpus, Feed]:
        options, cluster, report = self.options, self.cluster, self.converted.report
        round_tokens = max(self.task.round_tokens, _LEAST_BATCHES_IN_A_ROUND * options.batch_tokens)
        demand = Demand.of(
            options,
            f"recover {len(report.stages)}",
            min(least_tokens(report.plan), round_tokens // 2),
            round_tokens=round_tokens,
            readers=cluster.team,
            spool=self.output.work,
            labelled=bool(options.label_weight),
            history=cluster.team.first(lambda: self._history(resumed)),
        )
        prepare = self.task.read(demand)

        teacher = Replica.load(self.original, cluster, self.output.work, trains=False)
        self.converted.require_original(self.original, teacher.sha256)
        student = Replica.load(self.student, cluster, self.output.work, trains=True)
        if resumed and student.sha256 != resumed.state.start.weights_sha256:
            raise SurgeryError(
                f"{options.out}.work holds a run that began from other weights, which were in "
                f"{resumed.state.start.converted}.",
                SAME_OR_AFRESH,
            )
        if any(site.routed for site in report.plan.sites):
            student.give_idle_weights_gradients()

        def with_original(work: Callable[[], Corpus]) -> Corpus:
            return teacher.use(lambda _: work())

        writers = replace(cluster.team, apart=teacher.gathered)
        corpus = with_original(lambda: prepare(teacher.model, writers))
        cursor = resumed.state.cursor if resumed else Cursor()
        feed = Feed(corpus, options.tokens, round_tokens, cursor, with_original)
        if resumed and resumed.state.rows_checksum not in (None, corpus.rows.checksum):
            raise SurgeryError(
                "The data is not what this run began with: a picture or a clip has changed, or the "
                f"record of rows in the work folder of {resumed.state.start.converted}.",
                SAME_OR_AFRESH,
            )
        dtypes = self.student.dtypes(student.model)
        return Trainer(student, teacher, self.task, corpus, dtypes, options, cluster), corpus, feed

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
        converted, original = self.converted.loader.source, self.original.source.folder
        return Start(
            converted=str(converted.folder or converted.name),
            revision=converted.revision,
            original=str(original) if original else None,
            weights_sha256=trainer.student.sha256,
        )

    def _first_state(self, trainer: Trainer, corpus: Corpus, feed: Feed) -> State:
        fields: dict[str, Any] = feed.account() | provenance(self.options)
        # A control begins from the original.
        changed = self.converted.report.is_of_other_weights(trainer.student.sha256)
        stage = Stage(
            command="recover",
            run_id=(run_id := new_run_id()),
            weights_changed=changed and not self.options.control,
            seconds=0,
            held_out_tokens=count_tokens(corpus.held_out),
            **fields,
        )
        return State(
            run_id=run_id,
            rows_checksum=corpus.rows.checksum,
            recipe=recipe_of(self.options, self.cluster.precision),
            start=self._start(trainer),
            stage=stage,
            cursor=feed.cursor,
            best={},
        )

    def _training(self, trainer: Trainer, feed: Feed, state: State) -> Training:
        """A run keeps the steps and the rate that it began with."""
        options, cluster, team = self.options, self.cluster, self.cluster.team
        if begun := state.stage.training:
            return begun.model_copy(update={"layout": cluster.layout})
        tokens, weights = feed.expected_tokens, trainer.optimizer.weights
        accumulation = options.accumulation or default_accumulation(
            tokens, options.batch_tokens, team.size
        )
        return Training(
            layout=cluster.layout,
            precision=cluster.precision,
            batches_per_step=accumulation * team.size,
            learning_rate=options.learning_rate or default_rate(weights, tokens, team),
        )

    def _try_out(self, trainer: Trainer, corpus: Corpus) -> None:
        """The disk's room, and the longest batch. The first checkpoint then tries a save."""
        size = sum(4 * tensor.numel() for tensor in trainer.optimizer.tensors.values())
        # The latest, the best, and one being written or the export.
        needed = (self.options.keep_checkpoints + 2) * size
        trainer.team.first(
            lambda: self.output.require_space(needed - self.checkpoints.stored_bytes())
        )
        longest = max(corpus.train, key=lambda batch: batch.tokens**2 / batch.examples)
        trainer.accumulate([longest] * trainer.team.size)
        trainer.optimizer.forget_gradients()
