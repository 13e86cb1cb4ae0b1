"""One process of a job on two hosts, which test_hosts.py starts under Accelerate's launcher.

python two_hosts.py stop|resume DATA

Each host has its own working directory, and so its own output folders.
"""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from safetensors.torch import save_file
from tiny import gan_config, vit_config, vit_processor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_vit_igpt import (
    InputError,
    PatchViTForImageClassification,
    TransGANModel,
    VisionTrainer,
    VisionTrainingArguments,
    load_images,
    train,
)
from hf_vit_igpt.distributed import is_main_process, world_size

USES_FSDP = os.environ.get("ACCELERATE_USE_FSDP") == "true"
TOTAL_BATCH_SIZE = 8  # 36 images leave a last step of 4, all of which go to the first process
STOP_STEP = 3
COMMON = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_steps": 8,
    "eval_steps": 2,
    "random_shift": 1,
    "layer_decay": 0.8,
    # A larger epsilon keeps AdamW from magnifying the rounding errors of gradients that are nearly 0.
    "optim": "adamw_torch",
    "adam_epsilon": 1e-4,
    "learning_rate": 1e-3,
    "muon": False,
    "auto_bf16": False,
    "use_cpu": True,
}
# The loss falls, so calling the highest one best makes a run end with the weights of an early checkpoint.
ENDS_WITH_EARLY_WEIGHTS = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
RUNS = {
    "vit": ("classification", {"model": "vit-nano"}),
    "vit-best": ("classification", {"model": "vit-nano", **ENDS_WITH_EARLY_WEIGHTS}),
    "igpt": ("next-pixel", {"model": "igpt-nano", "image_size": 4, "num_colors": 4}),
    "igpt-wave": ("next-pixel", {"model": "igpt-wave-nano", "image_size": 4, "num_colors": 4}),
}


def run(name, data, **options):
    task, own_options = RUNS[name]
    options |= {"per_device_train_batch_size": TOTAL_BATCH_SIZE // world_size(), **own_options}
    return train(task, data, name, **COMMON, **options)


def run_trainer(data, resume=None):
    """`VisionTrainer` in a user's own script. Returns the weights that this process ends with."""
    torch.manual_seed(0)
    splits = load_images(data)
    args = VisionTrainingArguments(
        "trainer",
        per_device_train_batch_size=TOTAL_BATCH_SIZE // world_size(),
        max_steps=8,
        learning_rate=1e-3,
        adam_epsilon=COMMON["adam_epsilon"],
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        use_cpu=True,
        **ENDS_WITH_EARLY_WEIGHTS,
    )
    model = PatchViTForImageClassification(vit_config(num_labels=2))
    trainer = VisionTrainer(model, args, None, splits["train"], splits["validation"], vit_processor())
    trainer.train(resume)
    trainer.save_model()
    weights = trainer.model.state_dict()
    assert all(isinstance(each, DTensor) == USES_FSDP for each in trainer.model.parameters())
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in weights.items()}


def stop_midway(function, *arguments):
    """As a scheduler would, but with a signal to the second host alone."""
    steps = []

    def after_step(*_):
        steps.append(None)
        if len(steps) == STOP_STEP and not is_main_process():
            os.kill(os.getpid(), signal.SIGTERM)

    with register_optimizer_step_post_hook(after_step), pytest.raises((SystemExit, KeyboardInterrupt)):
        function(*arguments)


def check_refusals_of_fsdp():
    with pytest.raises(InputError, match="ema_decay needs whole weights"):
        VisionTrainer(PatchViTForImageClassification(vit_config()), VisionTrainingArguments("refused", ema_decay=0.9))
    with pytest.raises(InputError, match="does not train under FSDP"):
        VisionTrainer(TransGANModel(gan_config()), VisionTrainingArguments("refused"))


def allow_fsdp_on_cpus():
    """`fully_shard` works on CPUs, but Accelerate turns it on for accelerators only."""
    initialize = AcceleratorState.__init__

    def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialize_with_fsdp
    torch._C._get_accelerator = lambda: torch.device("cpu")


if __name__ == "__main__":
    phase, data = sys.argv[1], Path(sys.argv[2])
    if USES_FSDP:
        allow_fsdp_on_cpus()
    if phase == "stop":
        if USES_FSDP:
            check_refusals_of_fsdp()
        stop_midway(run_trainer, data)
        for name in RUNS:
            stop_midway(run, name, data)
    else:
        save_file(run_trainer(data, resume=True), "own-weights.safetensors")
        for name in RUNS:
            run(name, data, resume_from_checkpoint=True)
    torch.distributed.destroy_process_group()
