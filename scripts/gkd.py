"""TRL's offline distillation, on the batches that `recover` would train on."""

import tempfile
from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel
from trl.experimental.gkd import GKDConfig, GKDTrainer

from ffn_surgery.data.batch import NO_TARGET, Batch

# transformers has renamed it.
_RECOMPUTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(GKDConfig, name)
)


def distil(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    tokenizer: Any,
    batches: Sequence[Batch],
    rate: float,
    recomputes: bool,
) -> None:
    """Forward KL on these batches in their order, one to a step, with `recover`'s warm-up."""

    def collate(rows: list[dict[str, int]]) -> dict[str, Any]:
        inputs = batches[rows[0]["batch"]].load()
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        labels = ids.masked_fill(mask == 0, NO_TARGET)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    on_cpu = student.device.type == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        settings = GKDConfig(
            folder,
            lmbda=0.0,
            beta=0.0,
            learning_rate=rate,
            warmup_steps=0.05,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=1,
            use_cpu=on_cpu,
            bf16=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_strategy="no",
            **{_RECOMPUTING: recomputes},
        )
        GKDTrainer(
            student.requires_grad_(True),
            teacher,
            settings,
            collate,
            Dataset.from_dict({"batch": range(len(batches))}),
            processing_class=tokenizer,
        ).train()
    student.eval().requires_grad_(False)
