"""Two real processes on loopback."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
import two_processes
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits
from tiny import vit_config

from hf_vit_igpt import PatchViTForImageClassification, VisionTrainer, VisionTrainingArguments, load_images
from hf_vit_igpt.cli.main import main

CONFIGS = Path(__file__).parents[2] / "training_scripts" / "accelerate"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_in_two_processes(function, *arguments):
    """With the variables that a launcher sets. Forking saves each process the seconds that its imports take."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}

    def run_rank(rank):
        threadpool_limits(1)  # the parent's thread pools do not survive a fork
        os.environ.update(address, RANK=str(rank), LOCAL_RANK=str(rank))
        function(*arguments)

    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks a process that has PyTorch")
def test_two_processes_do_what_one_does(shades):
    run_in_two_processes(two_processes.run_all, load_images(shades))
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


@pytest.mark.slow
def test_the_command_line_launches_processes_and_has_one_writer(hub, shades, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Accelerate's launcher would take its GPUs from this saved config, and refuse to start on only one.
    saved_config = Path(os.environ["HF_HOME"], "accelerate", "default_config.yaml")
    saved_config.parent.mkdir(parents=True)
    saved_config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\ngpu_ids: '3'\n")
    small = ("--model", "igpt-nano", "--hidden_size", 16, "--num_hidden_layers", 1, "--num_colors", 4, "--max_steps", 4)
    command = ("train", "next-pixel", *small, "--data", shades, "--output_dir", "run", "--use_cpu")
    pushing = ("--push_to_hub", "--hub_strategy", "end")
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, command), *pushing, "--num_processes", "2"])
    assert json.loads(capfd.readouterr().out)["test"]["num_images"] == 12
    assert hub.repos["owner/run"].messages[1:] == ["End of training"]
    assert "torchrun --nproc_per_node 2" in Path("run/README.md").read_text()
    assert {file.name for file in Path("run/checkpoint-4").glob("rng_*")} == {"rng_state_0.pth", "rng_state_1.pth"}


def test_processes_that_would_not_cooperate_are_refused(cli, monkeypatch):
    args = VisionTrainingArguments("run")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="each would train a model of its own"):
        VisionTrainer(PatchViTForImageClassification(vit_config()), args)
    assert "only train runs in several processes" in cli("quickstart", fails=True).error


@pytest.mark.parametrize(
    ("name", "kind"), [("several_gpus", "MULTI_GPU"), ("fsdp", "FSDP"), ("several_hosts", "MULTI_GPU")]
)
def test_accelerate_reads_the_shipped_configs(name, kind):
    assert load_config_from_file(str(CONFIGS / f"{name}.yaml")).distributed_type == kind
