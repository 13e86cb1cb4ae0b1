"""Training a small ViT alone, and beside a second run on the same cores.

python benchmarks/two_at_once.py

Each run has as many threads as the machine has cores. The second row has OpenMP's own default for idle threads.
"""

import os
import subprocess
import sys

PROGRAM = """
from hf_vit_igpt import PatchViTConfig, PatchViTForImageClassification
import sys, time, torch
model = PatchViTForImageClassification(PatchViTConfig.from_preset("vit-nano", num_labels=10))
optimizer, images = torch.optim.AdamW(model.parameters()), torch.randn(32, 3, 32, 32)
def step():
    model(images, torch.arange(32) % 10).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
step()
print("ready", flush=True)
sys.stdin.readline()
started, count = time.perf_counter(), 0
while time.perf_counter() < started + 5:
    step()
    count += 1
print((time.perf_counter() - started) / count)
"""


def seconds_a_step(num_runs, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | environment}
    runs = [subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) for _ in range(num_runs)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    return max(float(run.communicate()[0]) for run in runs)


if __name__ == "__main__":
    for name, environment in (("ours", {}), ("OpenMP's default", {"GOMP_SPINCOUNT": "300000"})):
        alone, beside = (seconds_a_step(count, environment) for count in (1, 2))
        print(f"{name}: {1000 * alone:.0f} ms a step alone, {1000 * beside:.0f} beside another: {beside / alone:.1f}x")
