"""The OpenVINO engine beside the plain model."""

import copy
import ctypes
import gc
import logging
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from cases import CASES, main_output
from rounding import assert_only_rounded
from shallow import shallow_model
from spies import record_pytorch_calls
from tiny import detr_config, gan_config, noise_image, reid_config, scrambled, tnt_config, vit_config

import hf_vit_igpt as ours
from hf_vit_igpt import InputError, optimize
from hf_vit_igpt.convert.to_openvino import get_core
from hf_vit_igpt.models.layers import MLP

# A masked autoencoder reads other patches in every call, and an iGPT reads no pixel values.
HEADS = [
    case
    for case in CASES
    if case.has_head
    and case.model_class.main_input_name == "pixel_values"
    and case.model_class is not ours.PatchViTForMaskedImageModeling
]
INT8_TYPES = {"i8", "u8"}


@pytest.fixture
def compiled(monkeypatch):
    """The list of the models that OpenVINO compiles during the test."""
    models = []
    core = get_core()
    compile_model = core.compile_model

    def record(*arguments):
        models.append(compile_model(*arguments))
        return models[-1]

    monkeypatch.setattr(core, "compile_model", record)
    return models


def layers_of(compiled_model):
    """Each layer's type and the precision that it runs in."""
    infos = [layer.get_rt_info() for layer in compiled_model.get_runtime_model().get_ops()]
    return [(info["layerType"].astype(str), info["runtimePrecision"].astype(str)) for info in infos]


def assert_runs_in_openvino(run, traced_module):
    """Call this after a first run, which checks the graph against PyTorch."""
    with record_pytorch_calls() as modules:
        run()
    # Of a ViT, the final norm and the pooling stay in PyTorch.
    engine_part = traced_module.blocks if getattr(traced_module, "image_engine", None) else traced_module
    inner_layers = set(engine_part.modules()) - {traced_module}
    # A dense head reads a ViT's layers without calling the ViT, but it does call the final norm.
    assert traced_module in modules or traced_module.norm in modules
    assert inner_layers.isdisjoint(modules)


def inputs_of(case, batch_size):
    return {name: value for name, value in case.batch(batch_size).items() if name != "labels"}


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
    for batch_size in (3, 1):
        batch = inputs_of(case, batch_size)
        expected = model(**batch)
        found = optimized(**batch)
        assert type(found) is type(expected)
        torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(optimized(**batch, return_dict=False), expected.to_tuple(), atol=1e-4, rtol=0)
    assert_runs_in_openvino(lambda: optimized(**batch), optimized.base_model)


@pytest.mark.parametrize("case", list({case.model_class: case for case in HEADS}.values()), ids=str)
def test_calibrated_int8_is_near(case, compiled):
    model = scrambled(shallow_model(case), 0.1).requires_grad_(False)
    batch = inputs_of(case, 8)
    optimized = optimize(model, "int8", calibration_data=batch["pixel_values"])
    assert_only_rounded(main_output(optimized(**batch)), lambda: main_output(model(**batch)), "int8")
    layers = layers_of(compiled[0])
    assert INT8_TYPES & {precision for _, precision in layers}
    if case.model_class is ours.QueryDETRForObjectDetection:  # its convolutions have frozen batch norms folded in
        precisions = {precision for kind, precision in layers if kind == "Convolution"}
        assert precisions and precisions <= INT8_TYPES


def test_a_gans_generator_is_traced():
    model = scrambled(ours.TransGANModel(gan_config()), 0.05)
    optimized = optimize(model)
    latents = torch.randn(3, 4)
    torch.testing.assert_close(optimized.sample(latents=latents), model.sample(latents=latents), atol=1e-4, rtol=0)
    assert_runs_in_openvino(lambda: optimized.sample(latents=latents), optimized.generator)


def test_one_detr_graph_serves_every_size_and_padding(compiled):
    model = scrambled(ours.QueryDETRForObjectDetection(detr_config()), 0.1).requires_grad_(False)
    optimized = optimize(model)
    for size in ((16, 24), (37, 19)):
        images = torch.randn(2, 3, *size)
        mask = torch.ones(2, *size, dtype=torch.long)
        mask[1, 9:] = 0
        torch.testing.assert_close(dict(optimized(images, mask)), dict(model(images, mask)), atol=1e-4, rtol=0)
    assert_runs_in_openvino(lambda: optimized(images, mask), optimized.base_model)
    assert len(compiled) == 1


def test_what_a_graph_cannot_do_goes_to_the_plain_model(tnt):
    optimized = optimize(tnt)
    images = torch.randn(2, 3, 8, 8)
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
    optimized = optimize(ours.TransReIDModel(reid_config()))
    images = torch.randn(2, 3, 8, 8)
    optimized(images, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="Class values"):
        optimized(images, torch.tensor([0, 99]))


@pytest.mark.parametrize(
    "traced_only",
    [lambda hidden: hidden + 1, lambda hidden: hidden + torch.linalg.eigvals(hidden[..., :1, :1]).abs()[..., None]],
    ids=["disagrees", "cannot be converted"],
)
def test_a_graph_that_fails_is_dropped_with_a_message(traced_only, monkeypatch, caplog):
    forward = MLP.forward

    def change_when_traced(self, hidden):
        return forward(self, traced_only(hidden) if torch.jit.is_tracing() else hidden)

    monkeypatch.setattr(MLP, "forward", change_when_traced)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "empty-cache")
    model = scrambled(ours.PatchViTModel(vit_config(qk_norm=True)))  # only a traced graph has that layer
    images = torch.randn(2, 3, 8, 8)
    root_level = logging.root.level
    torch.testing.assert_close(dict(optimize(model)(images)), dict(model(images)))
    assert "OpenVINO in float32 is not used" in caplog.text
    assert logging.root.level == root_level


def test_the_commands_calibrate_and_report_what_it_gains(cli, classifier, shades, monkeypatch):
    flags = "--optimize", "fast", "--calibration_data", shades
    plain = cli("evaluate", classifier, "--data", shades)
    with record_pytorch_calls() as modules, monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: float(len(modules)))  # each PyTorch layer takes a second
        fast = cli("evaluate", classifier, "--data", shades, *flags)
    assert "OpenVINO in static int8" in fast.log
    assert fast.result["speedup"] > 2  # only the head is left to PyTorch
    change = fast.result["score_change"]["log_loss"]
    assert change != 0
    assert change == pytest.approx(fast.result["log_loss"] - plain.result["log_loss"], abs=1e-6)
    again = cli("predict", classifier, shades / "test/dark/0.png", *flags)
    assert again.result["label"] == "dark"
    assert "is for" in cli("predict", classifier, shades, "--calibration_data", shades, fails=True).error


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
    monkeypatch.setitem(sys.modules, "nncf", None)  # as if it were not installed
    optimize(tnt, "fast", calibration_data=torch.randn(2, 3, 8, 8))
    assert "[openvino] extra" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="asks the kernel")
def test_freed_engines_leave_the_stack_for_signals_in_place():
    def stack_address():
        stack = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).sigaltstack(None, stack)
        return stack.raw[:8]

    plain = scrambled(ours.PatchViTModel(vit_config(num_hidden_layers=1, qk_norm=True)))
    images = torch.randn(2, 3, 8, 8)
    get_core()
    before = stack_address()
    models = [optimize(plain), optimize(plain, "int8", calibration_data=images)]
    for model in models:
        model(images)
        assert stack_address() == before
    del model, models
    gc.collect()
    assert stack_address() == before


def test_the_examples_in_the_docs_run(cli, classifier, shades, capsys):
    shutil.copytree(classifier, "my-vit")
    shutil.copytree(shades / "test", "photos")
    noise_image().save("photo.jpg")
    page = (Path(__file__).parents[2] / "docs/speed.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL).group(1), {})
    assert capsys.readouterr().out.startswith("tensor([[")
    command = re.search(r"```sh\nhf-vit-igpt (.*)", page).group(1)
    assert {"speedup", "score_change"} <= cli(*command.split()).result.keys()
