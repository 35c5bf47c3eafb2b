"""Any other model: its output tensors are matched, whatever they mean."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ffn_surgery.data.batch import Batch
from ffn_surgery.runtime.forward import float_outputs
from ffn_surgery.tasks.losses import RELATIVE_ERROR
from ffn_surgery.tasks.row_task import RowTask

_BY_PRODUCTS = "past_key_values", "mems", "attentions", "cross_attentions"


class Outputs(RowTask):
    name = "matching its outputs"
    loss = RELATIVE_ERROR

    def predict(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """Tensors of (examples, values). One with no batch dimension belongs to every example."""
        count, outputs = batch.examples, self.matched(batch.run(model))
        flat = (each.reshape(count if len(each) == count else 1, -1) for each in outputs)
        return [each.expand(count, -1).float() for each in flat]

    def matched(self, output: Any) -> list[Tensor]:
        if isinstance(output, Mapping):
            output = [value for name, value in output.items() if name not in _BY_PRODUCTS]
        return float_outputs(output)
