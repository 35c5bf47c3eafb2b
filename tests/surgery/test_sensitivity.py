import tiny
import torch
from helpers import plan_of
from test_distil import batch_of, task_for

from ffn_surgery.runtime.offload import IN_MEMORY
from ffn_surgery.surgery.sensitivity import Calibration, _Meter, sensitivities


def test_the_metric_is_the_sum_of_the_gradients_outer_products():
    model, batch = tiny.model("gpt2"), batch_of(tiny.ids(8, 32))
    task, site = task_for(model), plan_of(model).sites[0]
    found = sensitivities(model, Calibration(task, [batch], [site]))[site]

    nudge = torch.zeros(8, 32, 32, requires_grad=True)
    model.transformer.h[0].mlp.register_forward_hook(lambda _, x, y: y + nudge)
    task.loss.probe(task.predict(model, batch), torch.Generator().manual_seed(0)).backward()
    gradient = nudge.grad.flatten(0, 1)
    assert torch.allclose(found.metric, gradient.T @ gradient, rtol=1e-3, atol=1e-3)
    assert torch.allclose(found.sizes, gradient.norm(dim=1), rtol=1e-4)


def test_leverage_is_high_where_a_unit_fires_and_matters_at_once_and_is_never_tiny():
    site = plan_of(tiny.model("gpt2")).sites[0]
    torch.manual_seed(0)
    second, meter = (
        torch.nn.Linear(128, 32).requires_grad_(False),
        _Meter(site, True, IN_MEMORY.store()),
    )
    second.register_forward_pre_hook(meter.before)
    second.register_forward_hook(meter.after)
    units, gradient = torch.randn(4000, 128), torch.randn(4000, 32)
    units[:, :3] = 0
    units[:100, 0], units[100:200, 1] = 5, 500
    gradient[:100] += 5 * second.weight[:, 0] / second.weight[:, 0].norm()
    gradient[100:200] *= 1e-3
    second(units).backward(gradient)
    meter.end_batch(True)
    leverage = meter.result().leverage
    assert leverage[0] > 5
    assert 0.5 < leverage[1:].min() < leverage[1:].max() < 2
