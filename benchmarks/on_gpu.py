"""The device tests, and then timings beside transformers, on a GPU. It needs no network and no data.

python benchmarks/on_gpu.py

The weights are random, which changes no timing here.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
import transformers as hf
from torch.utils.benchmark import Timer

import hf_vit_igpt as ours

TESTS = Path(__file__).parents[1] / "tests"


def compare(work, own, peer):
    """The timer waits for the device."""
    seconds = [Timer("run()", globals={"run": run}).blocked_autorange(min_run_time=2).median for run in (own, peer)]
    print(
        f"| {work} | {1000 * seconds[0]:.1f} | {1000 * seconds[1]:.1f} | {seconds[1] / seconds[0]:.2f}x |", flush=True
    )


def make_inference(model, images, autocast=False):
    precision = torch.autocast(images.device.type, enabled=autocast)
    return torch.inference_mode()(precision(lambda: model(images)))


def make_training_step(model, images):
    optimizer = torch.optim.AdamW(model.train().parameters())
    labels = images.new_zeros(len(images), dtype=torch.long)

    def step():
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = model(images, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12, help="fewer make a quick trial")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--no_tests", action="store_true")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    depth = options.layers
    if not options.no_tests:
        subprocess.run([sys.executable, "-m", "pytest", "-n0", TESTS / "training/test_devices.py"], check=True)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device, f"with PyTorch {torch.__version__}")
    print("| Work | Milliseconds | transformers' | Speed |\n|---|---|---|---|")
    own = ours.PatchViTForImageClassification(ours.PatchViTConfig(num_hidden_layers=depth)).to(device).eval()
    peer = hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=depth)).to(device).eval()
    for batch_size in (1, options.batch_size):
        images = torch.randn(batch_size, 3, 224, 224, device=device)
        compare(
            f"ViT-B/16, exact, batch {batch_size}",
            make_inference(ours.optimize(own), images),
            make_inference(peer, images),
        )
        fast = make_inference(ours.optimize(own, "fast"), images)
        compare(f"ViT-B/16, fast and autocast, batch {batch_size}", fast, make_inference(peer, images, autocast=True))
    compare("ViT-B/16, a training step in bf16", make_training_step(own, images), make_training_step(peer, images))

    config = ours.IGPTConfig.from_preset("igpt-wave-small", num_hidden_layers=max(1, depth // 2))
    own = ours.optimize(ours.IGPTForCausalImageModeling(config).to(device), "fast")
    peer = hf.ImageGPTForCausalImageModeling(hf.ImageGPTConfig(n_layer=config.num_hidden_layers)).to(device).eval()
    start = torch.full((8, 1), 512, device=device)
    compare(
        "iGPT, 8 images of 32x32",
        lambda: own.sample(8),
        lambda: peer.generate(start, max_new_tokens=1024, do_sample=True),
    )


if __name__ == "__main__":
    main()
