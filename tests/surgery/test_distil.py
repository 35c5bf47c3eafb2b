import copy

import pytest
import tiny
import torch
from helpers import plan_of
from miniature import miniature

from ffn_surgery.config import DataOptions
from ffn_surgery.data.batch import Batch
from ffn_surgery.data.windows import window_batch
from ffn_surgery.evaluation.compare import compare
from ffn_surgery.models.linears import is_linear
from ffn_surgery.models.probe import find_probe
from ffn_surgery.runtime.precision import Dtypes
from ffn_surgery.surgery.distil import Method, distil
from ffn_surgery.surgery.replay import Replay, ResidualWatch, can_skip_finished
from ffn_surgery.surgery.rows import aim, corrective_rows
from ffn_surgery.surgery.sensitivity import Calibration, sensitivities
from ffn_surgery.surgery.verify import mlp_at
from ffn_surgery.tasks.causal_lm import CausalLM
from ffn_surgery.tasks.task import Subject

ATTENTION = "attn", "attention"


def batch_of(ids, mask=None):
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    return window_batch(ids, mask)


def task_for(model):
    return CausalLM(Subject(model.config, frozenset(), find_probe(model), None), DataOptions())


def run(model, batches):
    sites = plan_of(model).sites
    return distil(
        model, Calibration(task_for(model), batches, sites), Dtypes(torch.float32), Method(1)
    )[0]


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "opt", "bloom", "falcon", "phi", "mpt"])
def test_the_stream_is_the_layers_output_however_the_residual_is_written(model_type):
    model = tiny.model(model_type, num_hidden_layers=3)
    batch, sites = batch_of(tiny.ids()), plan_of(model).sites
    hidden = model(**batch.load(), output_hidden_states=True).hidden_states
    assert can_skip_finished(model, batch, sites)
    whole, partial = (Replay(model, [batch], sites, skip_finished=True) for _ in range(2))
    for site, expected in zip(sites[:2], hidden[1:], strict=False):
        (capture,), (rest,) = whole.read(site), partial.read(site, without_mlp=True)
        first, activation, second = (
            model.base_model.get_submodule(path)
            for path in (site.first, site.activation, site.second)
        )
        output = second(activation(first(capture.inputs)))
        assert torch.allclose(capture.stream, expected.flatten(0, 1), atol=1e-5)
        assert torch.allclose(capture.stream, rest.stream + output, atol=1e-5)


def test_a_second_linear_in_a_module_of_its_own_still_reaches_the_stream(monkeypatch):
    model = miniature("data2vec-vision")
    batch, sites = Batch(find_probe(model).inputs.copy, 1, 17), plan_of(model).sites
    assert can_skip_finished(model, batch, sites)
    capture = Replay._capture

    def astray(self, stack, site, batch, without_mlp):
        found = capture(self, stack, site, batch, without_mlp)
        return found._replace(stream=found.outputs) if without_mlp else found

    monkeypatch.setattr(Replay, "_capture", astray)
    assert not can_skip_finished(model, batch, sites)


def test_an_output_that_reaches_the_stream_twice_is_not_aimed_at_it(monkeypatch):
    model = tiny.model("gpt2")

    def forward(self, x, *args, **kwargs):
        output = self.mlp(self.ln_2(x))
        return x + output + 5 * output.roll(1, -1)

    monkeypatch.setattr(type(model.base_model.h[0]), "forward", forward)
    monkeypatch.setattr("ffn_surgery.surgery.rows.aim", None)
    ids = torch.randint(300, (16, 32), generator=torch.Generator().manual_seed(0))
    assert tiny.kl(model, run(model, [batch_of(ids)])) < 0.05


def test_an_activation_that_is_a_function_in_an_attribute_is_replaced():
    plain, with_function = (tiny.model("gpt2", activation_function="relu") for _ in range(2))
    for layer in with_function.base_model.h:
        del layer.mlp.act
        layer.mlp.act = torch.nn.functional.relu
    batches = [batch_of(tiny.ids())]
    assert tiny.kl(run(plain, batches), run(with_function, batches)) == 0


def test_a_scaled_output_is_aimed_at_the_teachers_stream():
    model = miniature("dinov2", image_size=64, patch_size=16).requires_grad_(False)
    scale = model.base_model.encoder.layer[0].layer_scale2.lambda1.uniform_(0.5, 1).mul_(-1)
    scale[0] = 1e-6
    batch, sites = (
        Batch({"pixel_values": torch.randn(2, 3, 64, 64)}.copy, 2, 34),
        plan_of(model).sites,
    )
    whole, partial = (Replay(model, [batch], sites, skip_finished=True) for _ in range(2))
    (wanted,), (rest,) = whole.read(sites[0]), partial.read(sites[0], without_mlp=True)
    hidden = model(**batch.load(), output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(wanted.stream, hidden.flatten(0, 1))
    torch.testing.assert_close(aim(wanted, rest.stream, 1), wanted.outputs)

    error = torch.randn_like(rest.stream)
    change = aim(wanted, rest.stream + error, 1) - wanted.outputs
    assert (error + scale * change)[:, 1:].norm() < 0.2 * error.norm()
    assert change[:, 0].abs().max() < 1e-3


def test_an_audio_front_end_runs_once_and_changes_no_capture():
    model = miniature("wav2vec2", num_conv_pos_embedding_groups=4).requires_grad_(False)
    batches = [Batch({"input_values": torch.randn(1, n)}.copy, 1, 9) for n in (4000, 5000)]
    sites, calls = plan_of(model).sites, []
    model.base_model.feature_extractor.conv_layers[0].register_forward_hook(
        lambda *_: calls.append(1)
    )

    def streams(skip_finished):
        replay = Replay(model, batches, sites, skip_finished)
        return [capture.stream for site in sites for capture in replay.read(site)]

    quick = streams(True)
    assert len(calls) == len(batches) < len(quick)
    assert all(map(torch.equal, quick, streams(False)))


def test_layers_that_share_an_activation_are_run_one_at_a_time():
    model = tiny.model("openai-gpt", n_layer=3)
    assert can_skip_finished(model, batch_of(tiny.ids()), plan_of(model).sites)


def test_the_passes_over_the_data_do_not_grow_with_depth():
    def calls_of_the_first_layer(depth):
        model, calls = tiny.model("gpt2", n_layer=depth), []
        model.transformer.h[0].attn.register_forward_hook(lambda *_: calls.append(1))
        run(model, [batch_of(tiny.ids(8, 32))] * 4)
        return len(calls)

    assert calls_of_the_first_layer(2) == calls_of_the_first_layer(6)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "opt"])
def test_attention_is_not_run_again_once_its_block_is_fitted(model_type):
    model, calls = tiny.model(model_type, num_hidden_layers=3), []
    batch, sites = batch_of(tiny.ids()), plan_of(model).sites
    layer = model.base_model.get_submodule(sites[0].layer)
    attention = next(child for name, child in layer.named_children() if name.endswith(ATTENTION))
    next(filter(is_linear, attention.modules())).register_forward_hook(lambda *_: calls.append(1))

    def read(skip_finished):
        replay = Replay(model, [batch], sites, skip_finished)
        return [list(replay.read(site, without_mlp=True)) for site in sites]

    quick = read(True)
    assert len(calls) == 1
    torch.testing.assert_close(quick, read(False))


@pytest.mark.parametrize("share", [0.0, 0.6, 1.0])
def test_a_block_aims_to_undo_its_share_of_the_earlier_error(share):
    original = tiny.model("gpt2")
    changed, shift = copy.deepcopy(original), torch.linspace(-0.01, 0.01, original.config.n_embd)
    changed.transformer.h[0].attn.c_proj.bias.data += shift
    batches, sites, task = [batch_of(tiny.ids())], plan_of(original).sites, task_for(original)
    measured = sensitivities(original, Calibration(task, batches, sites))[sites[0]]
    teacher, student, again = (
        Replay(m, batches, sites, True) for m in (original, changed, original)
    )
    mlp = mlp_at(original, sites[0])
    rows = corrective_rows(teacher, student, sites[0], mlp, measured, task, share, lambda _: None)
    (own,) = again.read(sites[0])
    torch.testing.assert_close(rows.targets, mlp(own.inputs) - share * shift)


def test_a_model_whose_layers_share_hidden_state_is_run_from_the_start():
    model, side_channel = tiny.model("gpt2", n_layer=3), {}
    layers = model.transformer.h
    layers[0].register_forward_hook(lambda _, x, y: side_channel.update(value=y))
    layers[2].register_forward_pre_hook(lambda _, x: (x[0] + side_channel["value"], *x[1:]))
    batch = batch_of(tiny.ids(64, 32))
    assert not can_skip_finished(model, batch, plan_of(model).sites)
    assert tiny.kl(model, run(model, [batch])) < 0.05


def test_masked_positions_never_enter_a_fit_or_a_metric():
    model, ids = tiny.model("gpt2"), tiny.ids(64, 32)
    mask = torch.arange(32) < torch.arange(64)[:, None] % 24 + 8
    batches = [[batch_of(ids.where(mask, filler), mask)] for filler in (0, 77)]
    one, other = (run(model, batch) for batch in batches)
    for a, b in zip(one.parameters(), other.parameters(), strict=True):
        assert torch.equal(a, b)
    assert len({str(compare(task_for(model), one, model, batch)) for batch in batches}) == 1


def test_metrics_equal_their_textbook_forms():
    original, other = tiny.model("gpt2"), tiny.model("gpt2", activation_function="relu")
    ids = tiny.ids(16, 32)
    metrics = compare(
        task_for(original), other, original, [batch_of(part) for part in ids.split(5)]
    )
    assert metrics["kl"] == pytest.approx(tiny.kl(original, other), rel=1e-3)
    assert metrics["kl"] == pytest.approx((metrics["kl at 0-15"] + metrics["kl at 16-63"]) / 2)
    for name, model in (("perplexity", other), ("original_perplexity", original)):
        assert metrics[name] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_saving_a_copy_on_another_device_leaves_the_stream_where_it_is():
    output, rest = torch.ones(2, 3), torch.ones(2, 3)
    with ResidualWatch().following(output) as watch:
        (output + rest).to("meta")
    assert watch.stream.tolist() == [[2, 2, 2]] * 2


def test_a_fault_of_the_device_is_not_taken_for_a_model_that_cannot_skip(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Expected all tensors to be on the same device")

    monkeypatch.setattr(Replay, "read", fail)
    with pytest.raises(RuntimeError, match="same device"):
        can_skip_finished(model := tiny.model("gpt2"), batch_of(tiny.ids()), plan_of(model).sites)
