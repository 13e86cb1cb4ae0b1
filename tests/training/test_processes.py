"""Two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import two_processes
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from tiny import vit_config
from transformers import TrainingArguments

from hf_vit_igpt import PatchViTForImageClassification, VisionTrainer, load_images

CONFIGS = Path(__file__).parents[2] / "training_scripts" / "accelerate"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(*words):
    finished = subprocess.run([sys.executable, "-m", *map(str, words)], stdout=subprocess.PIPE, check=True, timeout=300)
    return finished.stdout


def test_two_processes_under_torchrun_do_what_one_does(shades):
    address = ("--master_addr", "127.0.0.1", "--master_port", free_port())
    launch("torch.distributed.run", "--nproc_per_node", 2, *address, two_processes.__file__, shades)
    torch.testing.assert_close(load_file("heads-0.safetensors"), load_file("heads-1.safetensors"), atol=0, rtol=0)
    for name in ("vit", "igpt"):
        two_processes.run(name, load_images(shades))
        alone, first, second = (load_file(f"{name}-{rank}.safetensors") for rank in ("0-of-1", "0-of-2", "1-of-2"))
        shares = first.pop("seen").tolist(), second.pop("seen").tolist()
        assert sorted(shares[0] + shares[1]) == sorted(alone.pop("seen").tolist())
        assert not set(shares[0]) & set(shares[1])
        torch.testing.assert_close(second, first, atol=0, rtol=0)
        torch.testing.assert_close(first, alone, atol=1e-5, rtol=0)
    whole, resumed = (load_file(f"vit-1-of-2{kind}.safetensors") | {"seen": 0} for kind in ("", "-resumed"))
    torch.testing.assert_close(resumed, whole, atol=1e-6, rtol=0)
    for other in ("1-of-2", "0-of-2-resumed"):
        first, second = (load_file(f"tasks-{name}.safetensors") for name in ("0-of-2", other))
        torch.testing.assert_close(second, first, atol=1e-5, rtol=1e-4)


def test_gan_restoration_and_reid_resume_exactly(shades):
    two_processes.run_whole_and_resumed(load_images(shades))
    whole, resumed = (load_file(f"tasks-0-of-1{kind}.safetensors") for kind in ("", "-resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_the_command_line_launches_processes_and_has_one_writer(hub, shades, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Accelerate's launcher would take its GPUs from this saved config, and refuse to start on only one.
    saved_config = Path(os.environ["HF_HOME"], "accelerate", "default_config.yaml")
    saved_config.parent.mkdir(parents=True)
    saved_config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\ngpu_ids: '3'\n")
    small = ("--model", "igpt-nano", "--hidden_size", 16, "--num_hidden_layers", 1, "--num_colors", 4, "--max_steps", 4)
    command = ("train", "next-pixel", *small, "--data", shades, "--output_dir", "run", "--use_cpu")
    pushing = ("--push_to_hub", "--hub_strategy", "end")
    output = launch("hf_vit_igpt", *command, *pushing, "--num_processes", 2)
    assert json.loads(output)["test"]["num_images"] == 12
    assert hub.repos["owner/run"].messages[1:] == ["End of training"]
    assert "torchrun --nproc_per_node 2" in Path("run/README.md").read_text()
    assert {file.name for file in Path("run/checkpoint-4").glob("rng_*")} == {"rng_state_0.pth", "rng_state_1.pth"}


def test_processes_that_would_not_cooperate_are_refused(cli, monkeypatch):
    args = TrainingArguments("run")
    monkeypatch.setattr("hf_vit_igpt.training.processes.world_size", lambda: 2)
    with pytest.raises(ValueError, match="each would train a model of its own"):
        VisionTrainer(PatchViTForImageClassification(vit_config()), args)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "only train runs in several processes" in cli("quickstart", fails=True).error


@pytest.mark.parametrize(
    ("name", "kind"), [("several_gpus", "MULTI_GPU"), ("fsdp", "FSDP"), ("several_hosts", "MULTI_GPU")]
)
def test_accelerate_reads_the_shipped_configs(name, kind):
    assert load_config_from_file(str(CONFIGS / f"{name}.yaml")).distributed_type == kind
