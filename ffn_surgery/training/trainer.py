"""The two models, the loss and the optimizer: what it takes to measure, and to take one step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.batch import Batch, Probe, heaviest, in_parts
from ffn_surgery.data.dataset import Round
from ffn_surgery.data.stream import Measured
from ffn_surgery.errors import SurgeryError
from ffn_surgery.evaluation.assess import Apart, on_probes, on_sources
from ffn_surgery.evaluation.compare import values_of
from ffn_surgery.evaluation.head import Head
from ffn_surgery.models.linears import word_table
from ffn_surgery.recipe import RECIPE
from ffn_surgery.report.schema import Metrics
from ffn_surgery.runtime.distributed import World
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.runtime.progress import log
from ffn_surgery.runtime.room import fits, largest_that_fits
from ffn_surgery.surgery.site import Plan
from ffn_surgery.tasks.task import Task
from ffn_surgery.training.launch import Cluster
from ffn_surgery.training.objective import Objective, Weights, count_labels
from ffn_surgery.training.optimizer import Optimizer
from ffn_surgery.training.replica import Replica, recompute_activations
from ffn_surgery.training.rough import Rough, wants_bfloat16
from ffn_surgery.training.shards import Owned
from ffn_surgery.training.vocabulary import VocabularyLoss

_TRIED_TOKENS = 1024


class Trainer:
    """`dtypes` are what the student will be saved in. The last two are as in Optimizer."""

    def __init__(
        self,
        student: Replica,
        teacher: Replica,
        task: Task,
        first: Round,
        dtypes: Dtypes,
        options: RecoverOptions,
        cluster: Cluster,
        plan: Plan,
        plain: bool,
        longest_sides: Sequence[int],
    ) -> None:
        self.student, self.teacher, self.task = student, teacher, task
        self.cluster, self.world = cluster, cluster.world
        # Of one forward pass, where memory limits that.
        self.most_tokens: int | None = None
        self.weights = {k: w for k, w in student.model.named_parameters() if w.requires_grad}
        rough = wants_bfloat16(options.mlp_precision, plan, cluster.device)
        how = word_table(student.model), dtypes, cluster.world, plain, rough, longest_sides
        self.optimizer = Optimizer(self.weights, *how)
        layers_pair = 0 < len(student.layers) == len(teacher.layers)
        if options.hidden_weight and not layers_pair:
            raise SurgeryError(
                "This model's layers do not pair up with the original's.",
                "Leave out --hidden-weight.",
            )
        compiles = options.compile or cluster.compiles
        # Rows of arrays do not say which positions are predictions.
        sliced = task.predicts_tokens and first.batches[0].mask is not None
        self.objective = Objective(
            task,
            teacher,
            student.layers,
            Weights.of(options, layers_pair and not (task.even or plain)),
            self._head() if sliced else None,
            VocabularyLoss(first.batches if sliced else (), plan.block_parameters, compiles),
        )
        self._require_labels(first)
        self._rough = self._in_bfloat16(plan, first) if rough and not cluster.bfloat16 else Rough()
        if compiles:
            for layer in (*student.layers, *teacher.layers):
                layer.forward = torch.compile(layer.forward)
        if options.activation_checkpointing or cluster.checkpoints_activations:
            for layer in student.layers:
                recompute_activations(layer, cluster.device)

    @property
    def named_weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": weight for name, weight in self.weights.items()}

    @property
    def tensors(self) -> dict[str, Tensor | Owned]:
        """All that a checkpoint must hold of this process."""
        return {**self.named_weights, **self.optimizer.tensors}

    def _in_bfloat16(self, plan: Plan, first: Round) -> Rough:
        """The MLPs, and the layers' other linears if the original bears that."""
        mlps = Rough.mlps([self.student.model, self.teacher.model], plan.sites)
        every = mlps.with_linears_of([*self.student.layers, *self.teacher.layers])
        (batch, *_) = first.batches[0].in_parts(_TRIED_TOKENS)
        errors = self.world.all_gather(
            lambda: self.objective.rounding_error(batch, every.applied())
        )
        bears_it = all(error <= RECIPE.most_rounding_error for error in errors)
        log(f"{'The layers' if bears_it else 'The MLPs'}' linears run in bf16.")
        return every if bears_it else mlps

    def _head(self) -> Head | None:
        find = partial(Head.of, inputs=self.task.subject.probe.inputs)
        head, other = self.student.use(find), self.teacher.use(find)
        if head and other and head.matches(other):
            return head
        log("This model's logits cannot be made a slice at a time, so they will take more memory.")
        return None

    def _require_labels(self, first: Round) -> None:
        parts = first.batches, first.held_out
        if self.objective.weights.labels and not all(count_labels(self.task, p) for p in parts):
            raise SurgeryError(
                f"--label-weight is set, but there are no labels for {self.task.name} to train on.",
                "Give --target-column if the data has them; docs/tasks.md lists the tasks that "
                "take labels. Otherwise leave out --label-weight.",
            )

    def fit_in_memory(self, batches: Sequence[Batch]) -> None:
        """Try the heaviest batches, and halve them until they fit. That changes no step."""

        def try_out() -> None:
            for batch in heaviest(in_parts(batches, self.most_tokens or largest)):
                self.accumulate([batch] * self.world.size)

        def attempt(tokens: int) -> bool:
            self.most_tokens = tokens if tokens < largest else None
            has_run = fits(try_out)
            self.optimizer.zero_grad()
            return has_run

        largest = max(batch.tokens for batch in batches)
        # A process that failed alone would leave the others waiting for its gradients.
        if self.world.size > 1:
            try_out()
            self.optimizer.zero_grad()
        elif (tokens := largest_that_fits(largest, attempt)) < largest:
            log(f"Batches are run in parts of {tokens:,} tokens, to fit on {self.cluster.device}.")

    def accumulate(self, step: Sequence[Batch]) -> Tensor:
        """Leave the gradient of the step's mean loss, and return this process's part of it."""
        world, unit = self.world, self.objective.per_unit(step)
        # The processes' gradients are averaged. One that has run out of batches still takes part.
        step = in_parts(step, self.most_tokens) if self.most_tokens else step
        passes = [(batch, world.size) for batch in world.shard(step)]
        passes += [(batch, 0) for batch in world.fillers(step)]

        def loss_of(batch: Batch, factor: int, model: Any) -> tuple[Tensor, Tensor]:
            loss = factor * self.objective.loss(model, batch, unit)
            return loss, loss.detach() / world.size

        with self._rough.applied():
            losses = [
                self.student.backward(partial(loss_of, *each), is_last=number == len(passes))
                for number, each in enumerate(passes, 1)
            ]
        return torch.stack(losses).sum()

    def measure(self, measured: Sequence[Measured]) -> Metrics:
        how = lambda amount: None, self.objective.head, bool(self.objective.weights.labels)
        return self._comparing(
            lambda model, original, world: values_of(
                on_sources(model, original, measured, world, *how)
            )
        )

    def probe(self, probes: Sequence[Probe], metrics: Metrics) -> tuple[Metrics, list[Apart]]:
        """As `on_probes`."""
        return self._comparing(
            lambda model, original, world: on_probes(
                self.task, model, original, probes, metrics, world
            )
        )

    def _comparing[Result](self, work: Callable[[Any, Any, World], Result]) -> Result:
        world = replace(self.world, in_step=self.cluster.sharded)
        return self.student.use(
            lambda model: self.teacher.use(lambda original: work(model, original, world))
        )
