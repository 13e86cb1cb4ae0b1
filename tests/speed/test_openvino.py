"""The generic engine beside the plain model."""

import copy
import ctypes
import gc
import subprocess
import sys

import pytest
import torch
from cases import CASES, main_output
from tiny import detr_config, gan_config, reid_config, scrambled, tnt_config, vit_config

import hf_vit_igpt as ours
from hf_vit_igpt import InputError, optimize
from hf_vit_igpt.convert.to_openvino import core
from hf_vit_igpt.speed.openvino_forward import OpenVinoForward, _Graph

HEADS = [case for case in CASES if case.has_head and case.model()._traced_parts()]


def graphs(model):
    """Those that were built and passed their check."""
    engines = [part.forward for part in model.modules() if isinstance(part.forward, OpenVinoForward)]
    found = [graph for engine in engines for graph in engine.graphs.values()]
    assert None not in found
    return found


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def inputs(case, size):
    return {name: value for name, value in case.batch(size).items() if name != "labels"}


@pytest.fixture
def tnt():
    return scrambled(ours.TNTForImageClassification(tnt_config()), 0.1).requires_grad_(False)


@pytest.mark.parametrize(
    "case",
    [case for case in HEADS if case.model_class.config_class is not ours.PatchViTConfig or case.fields],
    ids=str,
)
def test_exact_gives_the_same_outputs(case):
    model = scrambled(case.model(), 0.1).requires_grad_(False)
    optimized = optimize(model)
    for size in (3, 1):
        batch = inputs(case, size)
        expected, found = model(**batch), optimized(**batch)
        assert type(found) is type(expected)
        torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(optimized(**batch, return_dict=False), expected.to_tuple(), atol=1e-4, rtol=0)
    assert graphs(optimized)


@pytest.mark.parametrize("case", list({case.model_class: case for case in HEADS}.values()), ids=str)
def test_calibrated_int8_is_near(case):
    model, batch = scrambled(case.model(), 0.1).requires_grad_(False), inputs(case, 4)
    optimized = optimize(model, "int8", calibration_data=case.batch(8)["pixel_values"])
    assert 1e-5 < relative_error(main_output(optimized(**batch)), main_output(model(**batch))) < 0.1
    layers = graphs(optimized)[0].request.get_compiled_model().get_runtime_model().get_ops()
    assert {"i8", "u8"} & {layer.get_rt_info()["runtimePrecision"].astype(str) for layer in layers}


def test_a_convolution_with_a_folded_norm_is_quantized():
    model, images = scrambled(ours.QueryDETRForObjectDetection(detr_config()), 0.1), torch.randn(4, 3, 32, 32)
    optimized = optimize(model, "int8", calibration_data=images)
    optimized(images)
    layers = [
        op.get_rt_info() for op in graphs(optimized)[0].request.get_compiled_model().get_runtime_model().get_ops()
    ]
    precisions = {each["runtimePrecision"].astype(str) for each in layers if each["layerType"] == "Convolution"}
    assert precisions and precisions <= {"i8", "u8"}


def test_a_gans_generator_is_traced():
    model, latents = scrambled(ours.TransGANModel(gan_config()), 0.05), torch.randn(3, 4)
    optimized = optimize(model)
    torch.testing.assert_close(optimized.sample(latents=latents), model.sample(latents=latents), atol=1e-4, rtol=0)
    assert graphs(optimized)


def test_one_detr_graph_serves_every_size_and_padding():
    model = scrambled(ours.QueryDETRForObjectDetection(detr_config()), 0.1).requires_grad_(False)
    optimized = optimize(model)
    for size in ((16, 24), (37, 19)):
        images, mask = torch.randn(2, 3, *size), torch.ones(2, *size, dtype=torch.long)
        mask[1, 9:] = 0
        torch.testing.assert_close(dict(optimized(images, mask)), dict(model(images, mask)), atol=1e-4, rtol=0)
    assert len(graphs(optimized)) == 1


@pytest.mark.parametrize("pooling", ["cls", "cls_mean"])
def test_merging_is_traced_too(pooling):
    config = vit_config(image_size=32, num_hidden_layers=3, pooling=pooling)
    model, images = scrambled(ours.PatchViTForImageClassification(config), 0.1), torch.randn(3, 3, 32, 32)
    optimized = optimize(model, "int8,merge", calibration_data=images)
    assert relative_error(optimized(images).logits, optimize(model, "merge")(images).logits) < 0.1
    assert "TopK" in str(graphs(optimized)[0].request.get_compiled_model().get_runtime_model().get_ops())


@pytest.mark.parametrize(("spoiled", "is_kept"), [(0, True), (1, False)], ids=["tokens", "pooled"])
def test_a_merging_graph_is_judged_by_its_pooled_output(spoiled, is_kept, monkeypatch, caplog):
    config = vit_config(image_size=32, num_hidden_layers=3, pooling="cls_mean")
    model, images = scrambled(ours.PatchViTForImageClassification(config), 0.1), torch.randn(3, 3, 32, 32)
    run = _Graph.__call__
    monkeypatch.setattr(_Graph, "__call__", lambda *each: [-x if i == spoiled else x for i, x in enumerate(run(*each))])
    optimize(model, "int8,merge", calibration_data=images)(images)
    assert ("OpenVINO is not used" not in caplog.text) == is_kept


def test_what_a_graph_cannot_do_goes_to_the_plain_model(tnt):
    optimized, images = optimize(tnt), torch.randn(2, 3, 8, 8)
    optimized(images)
    options = {"output_hidden_states": True, "output_attentions": True}
    torch.testing.assert_close(dict(optimized(images, **options)), dict(tnt(images, **options)))
    assert optimized(images.clone().requires_grad_()).logits.requires_grad
    with pytest.raises(InputError, match="must have shape"):
        optimized(images[:, :2])
    torch.testing.assert_close(copy.deepcopy(optimized)(images).logits, tnt(images).logits, atol=1e-4, rtol=0)
    for each in (tnt, optimized):
        each.tnt.norm.register_forward_hook(lambda _, __, output: 2 * output)
    torch.testing.assert_close(optimized(images).logits, tnt(images).logits)


def test_an_unknown_camera_is_still_refused():
    optimized, images = optimize(ours.TransReIDModel(reid_config())), torch.randn(2, 3, 8, 8)
    optimized(images, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="Class values"):
        optimized(images, torch.tensor([0, 99]))


def test_a_graph_that_disagrees_is_dropped_with_a_message(tnt, monkeypatch, caplog):
    forward = torch.nn.LayerNorm.forward
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda *each: forward(*each) + torch.jit.is_tracing())
    tnt.tnt.norm.bias += 0.125  # no other test's graph is in the cache for these weights
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(optimize(tnt)(images).logits, tnt(images).logits)
    assert "OpenVINO is not used" in caplog.text


def test_the_commands_calibrate_and_report_what_it_gains(cli, classifier, shades):
    flags = "--optimize", "fast", "--calibration_data", shades
    plain, fast = (cli("evaluate", classifier, "--data", shades, *each) for each in ((), flags))
    assert "Building an OpenVINO engine" in fast.log
    assert fast.result["speedup"] > 0
    change = fast.result["score_change"]["log_loss"]
    assert 0 != change == pytest.approx(fast.result["log_loss"] - plain.result["log_loss"], abs=1e-6)
    again = cli("predict", classifier, shades / "test/dark/0.png", *flags)
    assert again.result["label"] == "dark"
    assert "Building" not in again.log
    assert "is for" in cli("predict", classifier, shades, *flags[2:], fails=True).error


def test_calibration_data_that_cannot_serve_says_why(tnt, classifier, shades, monkeypatch, caplog):
    saved = ours.PatchViTForImageClassification.from_pretrained(classifier)
    for model, mode, data, message in (
        (tnt, "fast", shades, "processor="),
        (tnt, "fast", torch.randn(2, 1, 8, 8), "must have shape"),
        (tnt, "int8", None, "calibration_data"),
        (saved, "exact", shades, "fast and int8"),
        (saved, "fast", [], "no images"),
    ):
        with pytest.raises(InputError, match=message):
            optimize(model, mode, calibration_data=data)
    monkeypatch.setattr("hf_vit_igpt.speed.optimizing.has_openvino", lambda: False)
    optimize(saved, "fast", calibration_data=shades)
    assert "[openvino] extra" in caplog.text


def test_nothing_reports_home(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.delenv("CI", raising=False)  # which would turn the telemetry off by itself
    home.mkdir()
    program = f"""
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and __import__("os")._exit(3))
import hf_vit_igpt as ours, torch
model, images = ours.PatchViTForImageClassification.from_pretrained({str(classifier)!r}), torch.randn(2, 3, 8, 8)
ours.optimize(model, "int8", calibration_data=images)(images)
assert "nncf" in sys.modules and not any(name.startswith("openvino_telemetry") for name in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not (home / "intel").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="asks the kernel")
def test_freed_engines_leave_the_stack_for_signals_in_place(tnt):
    def stack():
        ctypes.CDLL(None).sigaltstack(None, found := ctypes.create_string_buffer(64))
        return found.raw[:8]

    images = torch.randn(2, 3, 8, 8)
    core()
    before, models = stack(), [optimize(tnt), optimize(tnt, "int8", calibration_data=images)]
    for model in models:
        model(images)
        assert stack() == before
    del model, models
    gc.collect()
    assert stack() == before
