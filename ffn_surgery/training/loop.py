"""The one training loop, for every task and layout."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ffn_surgery.config import RecoverOptions
from ffn_surgery.data.batch import count_tokens
from ffn_surgery.data.stream import NoteRows, Step, Stream
from ffn_surgery.errors import Stopped, SurgeryError
from ffn_surgery.evaluation.compare import LABEL_LOSS
from ffn_surgery.fit.optimizer import rate_factor
from ffn_surgery.report import doubts, limits
from ffn_surgery.report.schema import CurvePoint, Metrics, Training
from ffn_surgery.runtime.device import peak_memory, uploaded
from ffn_surgery.runtime.progress import log, progress
from ffn_surgery.training.checkpoints import Checkpoints, State
from ffn_surgery.training.metrics import Note
from ffn_surgery.training.optimizer import clip_gradients, gradient_norm
from ffn_surgery.training.trainer import Trainer


@dataclass
class Loop:
    """`state` always describes the trainer's weights. `clock` gives the run's seconds so far."""

    trainer: Trainer
    stream: Stream
    training: Training
    state: State
    checkpoints: Checkpoints
    options: RecoverOptions
    note: Note
    note_rows: NoteRows
    asked_to_stop: Callable[[], bool]
    clock: Callable[[], float]
    _saved_at: float = field(default_factory=time.monotonic)
    _tokens: int = 0
    _seconds: float = 0.0

    def run(self) -> State:
        """The last state. Its best step is among the checkpoints."""
        layout = self.training.model_dump(exclude={"steps"})
        self._note("start", processes=self.trainer.world.size, **layout)
        if not self.state.stage.curve:
            self._evaluate()
        for doubt in doubts.of_labels(self.state.stage.before):
            log(doubt)
        if not self._meets_limits(self.state.best):
            self._train()
        if not self.state.stage.after:
            self._evaluate()
        self._save()
        return self.state

    def _meets_limits(self, metrics: Metrics) -> bool:
        return bool(self.options.limited) and not limits.missed(metrics, self.options)

    def _train(self) -> None:
        evaluations = self.options.evaluations
        with progress("Recovering", 1, self.state.done, self._speed) as advance:
            started = time.monotonic()
            for step in self.stream.steps(self.training.batches_per_step, self.note_rows):
                before = self.state.done
                self._take(step, started)
                if int(step.done * evaluations) > int(before * evaluations):
                    self._evaluate()
                    if self._meets_limits(self.state.best):
                        log(f"The limits are met after {self.state.stage.tokens:,} tokens.")
                        return
                advance(step.done - before)
                started = time.monotonic()

    def _speed(self) -> str:
        return f" at {self._tokens / self._seconds:,.0f} tokens/s"

    def _take(self, step: Step, started: float) -> None:
        trainer, state = self.trainer, self.state
        mine = trainer.accumulate(step.batches)
        is_due = time.monotonic() - self._saved_at >= 60 * self.options.checkpoint_minutes
        votes = uploaded(torch.tensor([self.asked_to_stop(), is_due]).float(), mine.device)
        totals = trainer.world.all_reduce(torch.cat([mine[None], votes]))
        size = gradient_norm(trainer.weights.values(), trainer.world)
        # The step's one wait for the device.
        loss, stops, saves, norm = torch.cat([totals, size[None]]).tolist()
        self._require_finite(loss + norm)
        clip_gradients(trainer.weights.values(), norm, self.training.gradient_limit)
        seconds = time.monotonic() - started
        # Only now are the weights known to be good, so they are saved before they are changed.
        if stops or saves:
            self._save()
        if stops:
            raise Stopped(
                f"Stopped after step {state.step:,}, and saved.", "Run the same command to resume."
            )

        started, width = time.monotonic(), step.done - state.done
        rate = self.training.learning_rate * rate_factor(state.done / width, 1 / width)
        trial = self.training.trial_steps, self.training.gradient_floor
        trainer.optimizer.step(rate, state.step + 1, *trial)
        trainer.optimizer.zero_grad()
        seconds, tokens = seconds + time.monotonic() - started, count_tokens(step.batches)
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        stage = {"tokens": state.stage.tokens + tokens, "after": {}} | self.stream.account()
        self.state = state.but(stage, step=state.step + 1, done=step.done, cursor=step.state)
        self._note(
            "train",
            loss=loss,
            gradient_norm=norm,
            learning_rate=rate,
            tokens_per_second=tokens / seconds,
            seconds_left=self._seconds / self._tokens * tokens * (1 - step.done) / width,
            **({} if mine.is_cpu else {"peak_gpu_bytes": peak_memory(mine.device)}),
        )

    def _evaluate(self) -> None:
        state, objective = self.state, self.trainer.objective
        metrics: Metrics = self.trainer.measure(self.stream.measured)
        if limits.need_probes(self.options):
            metrics, _ = self.trainer.probe(self.stream.probes, metrics)
        if not state.best:
            limits.require_measured(metrics, self.options)
        self._require_finite(loss := objective.held_out(metrics))
        losses = {k: v for k, v in metrics.items() if k in (objective.task.loss.name, LABEL_LOSS)}
        point = CurvePoint(tokens=state.stage.tokens, **losses, seconds=self.clock())
        before, curve = state.stage.before or metrics, (*state.stage.curve, point)
        self.state = state.but({"before": before, "after": metrics, "curve": curve})
        log(f"Held-out loss {loss:.4f} after {state.stage.tokens:,} tokens")
        self._note("held_out", **metrics)
        if not state.best or self._meets_limits(metrics) or loss < objective.held_out(state.best):
            self.state = self.state.but(best=metrics, best_step=state.step)
            self._save()

    def _note(self, event: str, **values: float | str) -> None:
        so_far = {"tokens": self.state.stage.tokens, "seconds": self.clock()}
        self.state = self.state.but(logged=self.note(event, self.state.step, so_far | values))

    def _save(self) -> None:
        training = self.training.model_copy(update={"steps": self.state.step})
        self.state = self.state.but({"seconds": self.clock(), "training": training})
        self.checkpoints.save(self.state, self.trainer.tensors)
        self._saved_at = time.monotonic()

    def _require_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        cause = f"The loss or its gradient is not finite after step {self.state.step:,}."
        cure = "Start afresh with another OUT and a lower --learning-rate, or without bf16."
        if kept := self.checkpoints.latest():
            cure += f" The last good checkpoint is {kept.folder}, which `export` takes."
        raise SurgeryError(cause, cure)
