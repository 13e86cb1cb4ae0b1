"""The ViT's graph in both runtimes: middle layers, static int8, and fewer tokens."""

import copy
import sys

import pytest
import torch
from rounding import assert_only_rounded
from spies import record_pytorch_calls
from tiny import scrambled, vit_config
from torch.nn import functional as F

from hf_vit_igpt import PatchViTForImageClassification, optimize
from hf_vit_igpt.models.layers import run_blocks
from hf_vit_igpt.speed.merging import match_tokens
from hf_vit_igpt.speed.ranges import RangeRecorder, smooth_blocks
from hf_vit_igpt.speed.reduction import DEFAULT_MERGING, TokenReduction
from hf_vit_igpt.speed.vit_graph import ViTOutputs
from hf_vit_igpt.speed.vit_runners import GraphOptions, GraphRunner, TorchRunner


@pytest.fixture(params=["ONNX Runtime", "OpenVINO"])
def in_openvino(request, monkeypatch):
    if request.param == "OpenVINO":
        pytest.importorskip("openvino")
    else:
        monkeypatch.setitem(sys.modules, "nncf", None)  # as if the extra were not installed
    return request.param == "OpenVINO"


def classifier_of(**fields):
    return scrambled(PatchViTForImageClassification(vit_config(**fields)), 0.2).requires_grad_(False)


def test_middle_layers_come_from_the_engine_at_any_size(in_openvino, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = classifier_of(num_hidden_layers=3, num_register_tokens=2, embedding_norm=True, drop_partial_patches=True)
    vit = optimize(model).vit
    vit.features(torch.randn(2, 3, 8, 8), [2, 0, -2])  # the first call is checked against PyTorch
    for size in ((9, 14), (16, 4)):  # OpenVINO serves the third size with a graph for any size
        images = torch.randn(2, 3, *size)
        with record_pytorch_calls() as modules:
            found = vit.features(images, [2, 0, -2], form="grid")
        torch.testing.assert_close(found, model.vit.features(images, [2, 0, -2], form="grid"), atol=1e-4, rtol=0)
        assert vit.blocks[0] not in modules


def test_gradients_flow_through_an_optimized_vit():
    model = classifier_of()
    images = torch.randn(2, 3, 8, 8, requires_grad=True)
    found, expected = (torch.autograd.grad(each(images).logits.sum(), images) for each in (optimize(model), model))
    torch.testing.assert_close(found, expected)


def test_a_graph_that_differs_beyond_the_probed_blocks_is_dropped(caplog):
    model = classifier_of(num_hidden_layers=3)
    model.vit.blocks[2].mlp.is_scaled_silu = True  # another activation, of which the graph knows nothing
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(optimize(model)(images).logits, model(images).logits)
    assert "runs as it is" in caplog.text


def test_smoothed_blocks_compute_the_same():
    blocks = classifier_of(qkv_bias=False, layer_scale=0.5).vit.blocks
    tokens = torch.randn(4, 5, blocks[0].norm1.weight.numel())
    recorder = RangeRecorder(blocks)
    with recorder.recording():
        expected = run_blocks(blocks, tokens)
    smoothed = []
    for block, inputs in smooth_blocks(blocks, recorder.ranges()):
        block.mlp.fc2.weight *= inputs[block.mlp.fc2].multipliers  # which a graph applies to this layer's input
        smoothed.append(block)
    assert not torch.allclose(smoothed[0].mlp.fc1.weight, blocks[0].mlp.fc1.weight)
    torch.testing.assert_close(run_blocks(smoothed, tokens), expected, atol=1e-4, rtol=0)


def test_static_int8_withstands_a_loud_channel(in_openvino):
    """The loud model computes the same as the even one, and one range for all its channels would drown the others."""
    even = classifier_of(hidden_size=64)
    loud = copy.deepcopy(even)
    for block in loud.vit.blocks:
        block.norm2.weight[0] *= 50
        block.norm2.bias[0] *= 50
        block.mlp.fc1.weight[:, 0] /= 50
    images = torch.randn(32, 3, 8, 8)
    optimized = optimize(loud, "int8", calibration_data=torch.randn(16, 3, 8, 8))
    assert_only_rounded(optimized(images).logits, lambda: even(images).logits, "int8")


def test_merging_joins_the_closest_pair():
    keys = torch.tensor([[0.0, 1], [1, 0.5], [1, 0], [0, 2], [0, 1]])[None]
    (assignment,) = match_tokens(keys, num_prefix_tokens=1, count=1)
    assert [row.nonzero()[:, 0].tolist() for row in assignment] == [[0], [1], [2], [3, 4]]


@pytest.mark.parametrize("num_needed", [1, None], ids=["class token", "all tokens"])
def test_fewer_tokens_in_the_graph_agree_with_pytorch(in_openvino, num_needed):
    vit = classifier_of(num_hidden_layers=4, num_register_tokens=2, layer_scale=0.5).vit
    reduction = TokenReduction(side_percent=80, early_percent=20, late_percent=50)
    outputs = ViTOutputs(layers=(4,), num_needed=num_needed, reduction=reduction)
    images = torch.randn(3, 3, 28, 36)
    found = GraphRunner(vit, GraphOptions(in_openvino=in_openvino))(images, outputs)
    torch.testing.assert_close(found, TorchRunner(vit)(images, outputs), atol=1e-4, rtol=0)


def test_a_shrunk_image_gives_the_plain_models_output_for_that_image():
    vit = classifier_of().vit
    images = torch.randn(2, 3, 32, 16)
    (raw,) = TorchRunner(vit)(images, ViTOutputs(layers=(len(vit.blocks),), reduction=TokenReduction(side_percent=75)))
    torch.testing.assert_close(vit.norm(raw), vit(F.interpolate(images, (24, 12), mode="bilinear")).last_hidden_state)


@pytest.mark.parametrize("pooling", ["cls", "mean", "attention"])
def test_merging_equal_patches_changes_nothing(pooling, monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)
    model = classifier_of(image_size=32, num_hidden_layers=3, pooling=pooling)
    model.vit.embeddings.positions.zero_()
    images = torch.randn(2, 3, 4, 4).repeat(1, 1, 8, 8)
    torch.testing.assert_close(optimize(model, "merge")(images).logits, model(images).logits, atol=1e-4, rtol=0)


def test_only_the_pooled_output_of_an_image_with_enough_patches_is_merged(monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)
    model = classifier_of(num_hidden_layers=3, pooling="cls_mean")
    merging = optimize(model, "merge")
    enough = torch.randn(2, 3, 4, 4 * DEFAULT_MERGING.min_patches)
    too_few = enough[..., 4:]
    assert not torch.allclose(merging(enough).logits, model(enough).logits, atol=1e-4)
    torch.testing.assert_close(merging(too_few).logits, model(too_few).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(merging.vit(enough)[0], model.vit(enough)[0], atol=1e-4, rtol=0)
