"""What happens only as the libraries load. One new process serves these tests, because each takes ten seconds."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

PROGRAM = """
import os, sys

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)

sys.addaudithook(refuse_network)
import hf_vit_igpt as ours
import torch

assert "GOMP_SPINCOUNT" not in os.environ
config = ours.PatchViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8, patch_size=4)
config.qk_norm = True  # such blocks are traced, and quantized by NNCF
images = torch.randn(2, 3, 8, 8)
ours.optimize(ours.PatchViTModel(config), "int8", calibration_data=images)(images)
print(*sys.modules)
"""


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """Builds a calibrated engine, with an empty home folder and with no setting that turns telemetry off."""
    home = tmp_path_factory.mktemp("home")
    unset = ("CI", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"HOME": str(home), "OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(home=home, modules=done.stdout.split(), log=done.stderr)


def test_no_telemetry_is_loaded(process):
    assert "nncf" in process.modules
    assert "openvino_telemetry" not in process.modules


def test_the_engines_write_nothing_to_the_home_folder(process):
    """So it may be read-only. The engine cache is elsewhere here, and has its own tests."""
    assert not list(process.home.rglob("*"))


@pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP")
def test_idle_threads_spin_briefly(process):
    spin_count = re.search(r"GOMP_SPINCOUNT = '(\d+)'", process.log).group(1)
    assert int(spin_count) < 10_000  # OpenMP's default is 300,000
