"""ViT-B/16 inference: us beside transformers, timm, torchvision and ONNX Runtime, on the same weights.

python benchmarks/vit_inference.py FOLDER

FOLDER holds at least 8 photos. The fraction of the limit counts every product of the plain model, so skipping work can
take it past 100%. For accuracy, run `hf-vit-igpt evaluate --optimize`.
"""

import logging
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
from limits import block_operations, measure_limits
from transformers import ViTForImageClassification
from turns import apart, arguments, print_hardware, print_table, race

from hf_vit_igpt import PatchViTConfig, PatchViTForImageClassification, PatchViTImageProcessor, optimize
from hf_vit_igpt.convert.runtime import onnxruntime
from hf_vit_igpt.convert.state_dicts import renamed
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.hardware import has_fast_bf16

MODEL = "google/vit-base-patch16-224"
NUM_PHOTOS = 8
TIMM_NAMES = (
    (r"^vit\.", ""),
    (r"^embeddings\.patchify", "patch_embed.proj"),
    (r"^embeddings\.class_token", "cls_token"),
    (r"^embeddings\.positions", "pos_embed"),
    (r"attention\.qkv", "attn.qkv"),
    (r"attention\.out", "attn.proj"),
    (r"^classifier", "head"),
)
TORCHVISION_NAMES = (
    (r"^vit\.blocks\.", "encoder.layers.encoder_layer_"),
    (r"^vit\.norm", "encoder.ln"),
    (r"^vit\.embeddings\.patchify", "conv_proj"),
    (r"^vit\.embeddings\.class_token", "class_token"),
    (r"^vit\.embeddings\.positions", "encoder.pos_embedding"),
    (r"attention\.qkv\.", "self_attention.in_proj_"),
    (r"attention\.out", "self_attention.out_proj"),
    (r"\.norm(\d)", r".ln_\1"),
    (r"fc1", "0"),
    (r"fc2", "3"),
    (r"^classifier", "heads.head"),
)


def ours(mode=None):
    model = PatchViTForImageClassification.from_pretrained(MODEL)
    model = optimize(model, mode) if mode else model
    return lambda pixels: model(pixels).logits


def stock(dtype=torch.float32):
    model = ViTForImageClassification.from_pretrained(MODEL, dtype=dtype)
    return lambda pixels: model(pixels.to(dtype)).logits.float()


def with_our_weights(build, names):
    source = PatchViTForImageClassification.from_pretrained(MODEL)
    with torch.device("meta"):
        model = build()
    model.load_state_dict(renamed(source.state_dict(), names), assign=True)
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = source.config.layer_norm_eps
    return model.eval()


def export_stock(folder):
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    model, shapes = ViTForImageClassification.from_pretrained(MODEL), ({0: "batch"},)
    program = torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), dynamic_shapes=shapes, verbose=False)
    program.save(folder / "float32.onnx")
    # Quantising the convolution too would make this peer slower.
    quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx", ["MatMul"], per_channel=True)


def runtime(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"pixel_values": pixels.numpy()})[0])


def on_photos(load, files):
    pixels, classify = PatchViTImageProcessor.from_pretrained(MODEL)(files)["pixel_values"], load()
    return torch.inference_mode()(lambda size: torch.cat([classify(batch) for batch in pixels.split(size)]))


def main():
    parser = arguments(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--exports", type=Path, help="keep ONNX Runtime's files here, for the next run")
    options = parser.parse_args()
    print_hardware()
    limits, files = measure_limits(), expand_images([options.folder])[:NUM_PHOTOS]
    work = NUM_PHOTOS * block_operations(PatchViTConfig.from_pretrained(MODEL), 197)

    with tempfile.TemporaryDirectory() as temporary:
        exports = options.exports or Path(temporary)
        if not (exports / "int8.onnx").exists():
            exports.mkdir(exist_ok=True)
            apart(export_stock, exports)
        peers = {
            "transformers": stock,
            "timm": partial(with_our_weights, partial(timm.create_model, "vit_base_patch16_224"), TIMM_NAMES),
            "torchvision": partial(with_our_weights, torchvision.models.vit_b_16, TORCHVISION_NAMES),
            "ONNX Runtime": partial(runtime, exports / "float32.onnx"),
        }
        exact = peers | {"ours, plain": ours, "ours, exact": partial(ours, "exact")}
        fast = {"ONNX Runtime, int8": partial(runtime, exports / "int8.onnx")}
        if has_fast_bf16(on_cpu=True):
            fast |= {"transformers, bf16": partial(stock, torch.bfloat16), "ours, bf16": partial(ours, "bf16")}
        fast |= {f"ours, {mode}": partial(ours, mode) for mode in ("merge", "int8", "fast")}
        precisions = {"int8": "int8", "fast": "int8", "bf16": "bf16"}
        contenders = {name: partial(on_photos, load, files) for name, load in (exact | fast).items()}
        for batch_size, results in race(contenders, (1, 8), options.turns):
            expected = results["transformers"].output
            columns = {
                "fraction_of_limit": lambda name, result: (
                    f"{work / result.median / limits[precisions.get(name.split()[-1], 'float32')]:.0%}"
                ),
                "largest_difference": lambda _, result, logits=expected: f"{abs(result.output - logits).max():.1g}",
            }
            for group, peer in ((exact, min(peers, key=lambda name: results[name].median)), (fast, next(iter(fast)))):
                title = f"{NUM_PHOTOS} photos in batches of {batch_size}"
                print_table(title, {name: results[name] for name in group}, peer, **columns)


if __name__ == "__main__":
    main()
