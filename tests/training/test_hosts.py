"""Two launchers on the loopback address, as two hosts that share no folder but the data's."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import two_hosts
from safetensors.torch import load_file

from hf_vit_igpt import Predictor

CONFIGS = Path(__file__).parents[2] / "training_scripts" / "accelerate"
HOSTS = (Path("first-host"), Path("second-host"))

pytestmark = pytest.mark.slow


def launch_on_both_hosts(flags, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, "--mixed_precision", "no", "--same_network"]
    command += ["--num_machines", 2, "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    command += ["--main_process_port", port]
    launchers = []
    try:
        for rank, host in enumerate(HOSTS):
            (host / "tmp").mkdir(parents=True, exist_ok=True)
            caches = {"HF_HOME": "cache", "HF_ASSETS_CACHE": "cache/assets", "TMPDIR": "tmp"}
            environment = os.environ | {name: str((host / path).resolve()) for name, path in caches.items()}
            words = [*command, "--machine_rank", rank, two_hosts.__file__, *arguments]
            launchers.append(subprocess.Popen(map(str, words), cwd=host, env=environment))
        deadline = time.monotonic() + 300
        while True:  # until both have ended, or one has failed and the other would wait for it
            statuses = [launcher.poll() for launcher in launchers]
            if None not in statuses or any(statuses) or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        assert statuses == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.wait()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("config", ["several_hosts", "fsdp"])
def test_a_run_that_is_stopped_and_resumed_on_two_hosts_equals_one_process(shades, config):
    flags = ["--config_file", CONFIGS / f"{config}.yaml"]
    launch_on_both_hosts(flags, "stop", shades)
    for name in ("trainer", *two_hosts.RUNS):
        assert (HOSTS[0] / name / f"checkpoint-{two_hosts.STOP_STEP}").is_dir()
    launch_on_both_hosts(flags, "resume", shades)

    alone = two_hosts.run_trainer(shades)
    assert_close(load_file(HOSTS[0] / "trainer/model.safetensors"), alone)
    for host in HOSTS:
        assert_close(load_file(host / "own-weights.safetensors"), alone)
    for name in two_hosts.RUNS:
        two_hosts.run(name, shades)
        together = HOSTS[0] / name
        assert_close(*(dict(Predictor(folder).model.named_parameters()) for folder in (together, name)))
        assert (together / "config.json").read_text() == Path(name, "config.json").read_text()
        assert {file.name for file in together.glob("*.py")} == {file.name for file in Path(name).glob("*.py")}
        assert not [file for file in (HOSTS[1] / name).rglob("*") if file.is_file()]
