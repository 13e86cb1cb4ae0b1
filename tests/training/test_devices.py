"""Device placement, on a GPU where there is one; and what the hardware decides."""

import json
import subprocess
import sys

import pretend_device
import pytest
import torch
import transformers
from cases import CASES
from PIL import Image
from tiny import gan_config, igpt_config, vit_config
from torch.nn import functional as F

from hf_vit_igpt import PatchViTForImageClassification, Predictor, VisionTrainer, VisionTrainingArguments, sample, train
from hf_vit_igpt.cli.launching import processes_to_launch
from hf_vit_igpt.global_state import restore_global_state
from hf_vit_igpt.models.images import read_image
from hf_vit_igpt.models.layers import attend
from hf_vit_igpt.run.arguments import choose_gpu_precision
from hf_vit_igpt.speed.autocast import run_in_bf16
from hf_vit_igpt.tasks import get_task

CAN_PRETEND = hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")


@pytest.mark.skipif(not (CAN_PRETEND or torch.cuda.is_available()), reason="this PyTorch has no back ends in Python")
@pytest.mark.slow
def test_every_task_keeps_its_tensors_on_the_device(request, shades, boxes, squares, market, restorer):
    saved = request.getfixturevalue
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    few_pixels = small | {"image_size": 4, "num_colors": 4}  # each is sampled in a pass of its own
    weighted = {"class_weights": ["balanced"], "ema_decay": 0.9}
    cases = [
        ("classification", shades, saved("classifier"), weighted | {"mixup_alpha": 0.5, "patch_dropout": 0.25}),
        ("classification", shades, "cvt-nano", {"teacher": str(saved("classifier"))}),
        ("classification", shades, "tnt-nano", small),
        ("segmentation", boxes, saved("segmenter"), weighted),
        ("detection", squares, saved("detector"), {}),
        ("reid", market, saved("matcher"), {"per_device_train_batch_size": 8}),
        ("restoration", restorer.parent / "data", restorer, {}),
        ("gan", shades, saved("gan"), {"differentiable_augmentation": True}),
        ("next-pixel", shades, "igpt-nano", few_pixels | {"class_conditional": True}),
        ("next-pixel", shades, "igpt-wave-nano", few_pixels | {"muon": True}),
        ("masked-pixel", shades, "igpt-nano", few_pixels),
        ("masked-patch", shades, saved("autoencoder"), {"group_by": None}),  # look-alikes, if their encoder is cached
    ]
    listed = [{"task": task, "data": str(data), "folder": str(model), **more} for task, data, model, more in cases]
    subprocess.run([sys.executable, pretend_device.__file__, json.dumps(listed)], check=True)


def test_the_trainer_keeps_to_one_of_several_gpus(caplog):
    args = VisionTrainingArguments("run", per_device_train_batch_size=4)
    args._n_gpu = 2
    trainer = VisionTrainer(model := PatchViTForImageClassification(vit_config()), args)
    assert (trainer._wrap_model(model), trainer.args.train_batch_size, args.n_gpu) == (model, 4, 2)
    assert "accelerate launch" in caplog.text


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)


def count_processes(wanted, **options):
    return processes_to_launch(wanted, {"task": "classification", **options})


def test_the_command_takes_every_gpu_that_it_can_use(four_gpus, monkeypatch):
    assert [count_processes(wanted) for wanted in (None, 1, 2)] == [4, 1, 2]
    for options in ({"device": "cuda:1"}, {"use_cpu": True}, {"method": "head"}, {"folds": 3}):
        assert count_processes(None, **options) == 1
    with pytest.raises(ValueError, match="number of GPUs"):
        count_processes(5)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert count_processes(4) == 1


def test_gpus_without_a_usable_driver_get_no_processes(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert count_processes(None) == 1


def test_without_nccl_several_gpus_are_used_on_request_and_through_gloo(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert [count_processes(wanted) for wanted in (None, 2)] == [1, 2]

    def join(backend, **kwargs):
        raise ConnectionError(f"joined through {backend}")

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(transformers.training_args, "PartialState", join)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConnectionError, match="gloo"):
        VisionTrainingArguments("run")


@pytest.mark.parametrize(("is_launched", "expected"), [(False, [0]), (True, [])])
def test_a_launched_process_stays_on_its_gpu_after_training(monkeypatch, is_launched, expected):
    moves = []
    if is_launched:
        monkeypatch.setenv("WORLD_SIZE", "2")
    with restore_global_state():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", moves.append)
    assert moves == expected


@pytest.mark.parametrize(
    ("has_bf16", "task", "config", "expected"),
    [
        (True, "gan", gan_config(), {"bf16": True}),
        (False, "gan", gan_config(), {"fp16": False}),
        (False, "classification", vit_config(), {"fp16": True}),
        (False, "classification", vit_config(rotary_base=100.0), {"fp16": False}),  # as DINOv3 loads
        (False, "next-pixel", igpt_config(rotary_base=100.0), {"fp16": True}),
    ],
)
def test_the_gpu_the_task_and_the_model_decide_the_precision(monkeypatch, has_bf16, task, config, expected):
    monkeypatch.setattr("hf_vit_igpt.run.arguments.has_fast_bf16", lambda on_cpu: has_bf16)
    assert choose_gpu_precision(get_task(task), config) == expected


@pytest.mark.parametrize(
    ("given", "launcher", "expected"),
    [
        ({}, "no", {"bf16": True}),
        ({"bf16": False}, "no", {"bf16": False}),
        ({"fp16": True}, "no", {"fp16": True}),
        ({}, "fp16", {}),
    ],
)
def test_the_user_and_the_launcher_overrule_the_gpus_precision(monkeypatch, shades, given, launcher, expected):
    def stop(**arguments):
        raise InterruptedError({name: arguments[name] for name in ("bf16", "fp16") if name in arguments})

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    monkeypatch.setattr("hf_vit_igpt.run.spec.process_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr("hf_vit_igpt.run.arguments.has_fast_bf16", lambda on_cpu: True)
    monkeypatch.setattr("hf_vit_igpt.run.arguments.VisionTrainingArguments", stop)
    with pytest.raises(InterruptedError) as stopped:
        train("masked-patch", shades, model="vit-nano", **given)
    assert stopped.value.args == (expected,)


def test_the_backend_reaches_the_process_group_before_anything_is_read(monkeypatch):
    def join(backend, **kwargs):
        raise ConnectionError(f"joined through {backend}")

    monkeypatch.setattr(transformers.training_args, "PartialState", join)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConnectionError, match="mpi"):
        train("classification", "no-such-data", ddp_backend="mpi")


def test_no_fused_attention_gets_more_sequences_than_a_gpu_takes(monkeypatch):
    sizes, fused, tokens = [], F.scaled_dot_product_attention, torch.randn(3, 70_000, 1, 2, 2)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *given: sizes.append(len(given[0])) or fused(*given))
    found, expected = (attend(*tokens, mask=None, causal=False, dropout=0, explicit=each)[0] for each in (False, True))
    torch.testing.assert_close(found, expected)
    assert sizes == [65_535, 4465]


@pytest.mark.parametrize("mode", ["I;16", "L"])
def test_a_grey_image_can_be_pinned(mode):
    assert 0 not in read_image(Image.new(mode, (4, 4)), 3).stride()


@pytest.mark.parametrize("case", {case.model_class: case for case in CASES}.values(), ids=str)
def test_fsdp_finds_the_blocks_that_a_model_names(case):
    model = case.model()
    assert set(model._no_split_modules) <= {type(part).__name__ for part in model.modules()}


@pytest.mark.parametrize("name", ["restorer", "gan"])
def test_bf16_reaches_restoring_and_sampling(request, name):
    predictor, kinds = Predictor(request.getfixturevalue(name)), set()
    run_in_bf16(predictor.model)
    for layer in predictor.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, output: kinds.add(output.dtype))
    sample(predictor) if name == "gan" else predictor(Image.new("RGB", (20, 20)), restoration="sr2")
    assert kinds == {torch.bfloat16}
