"""A ViT classifier: us beside transformers, ONNX Runtime and OpenVINO, and for ViT-B/16 timm and torchvision too.

python benchmarks/vit_inference.py FOLDER [--model MODEL] [--trained RUN ...] [--only REGEX] [--cpu_time]

FOLDER holds at least 40 photos: 8 to time, and 32 to calibrate int8. MODEL is in transformers' own layout. The fraction
of the limit counts every product of the plain model, so skipping work can take it past 100%. For accuracy, run
`hf-vit-igpt evaluate --optimize`. OpenVINO's int8 has NNCF's settings for transformers, and bf16 where the CPU does.

Each RUN is a classifier that `train` made from MODEL, and is timed with no option but `fast`. It shares MODEL's peers,
whose work does not depend on the weights. `older_cpu.c` shows every library a CPU with fewer instructions.
"""

import re
import sys
import tempfile
import time
from functools import partial
from math import prod
from pathlib import Path

import timm
import torch
import torchvision
from limits import block_operations, measure_limits
from timing import make_parser, print_hardware, print_table, run_in_subprocess, time_contenders
from timm_names import TIMM_NAMES
from transformers import AutoModelForImageClassification

from hf_vit_igpt import PatchViTConfig, PatchViTForImageClassification, PatchViTImageProcessor, optimize
from hf_vit_igpt.convert.runtime import onnxruntime
from hf_vit_igpt.convert.state_dicts import rename_tensors
from hf_vit_igpt.convert.to_openvino import get_core, import_without_telemetry
from hf_vit_igpt.data.files import expand_images
from hf_vit_igpt.hardware import has_fast_bf16
from hf_vit_igpt.models.logs import suppress_logs

MODEL = "google/vit-base-patch16-224"
NUM_PHOTOS = 8
NUM_CALIBRATION_PHOTOS = 32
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


def load_ours(source, mode=None, **options):
    model = PatchViTForImageClassification.from_pretrained(source)
    model = optimize(model, mode, **options) if mode else model
    return lambda pixels: model(pixels).logits


def load_ours_without_openvino(source, mode, **options):
    sys.modules["nncf"] = None  # as if the extra were not installed; each contender has its own process
    return load_ours(source, mode, **options)


def load_stock(source, dtype=torch.float32):
    model = AutoModelForImageClassification.from_pretrained(source, dtype=dtype)
    return lambda pixels: model(pixels.to(dtype)).logits.float()


def load_with_our_weights(build, names):
    source = PatchViTForImageClassification.from_pretrained(MODEL)
    with torch.device("meta"):
        model = build()
    model.load_state_dict(rename_tensors(source.state_dict(), names), assign=True)
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = source.config.layer_norm_eps
    return model.eval()


def export_stock(source, folder, files):
    from onnxruntime.quantization import quantize_dynamic

    model = AutoModelForImageClassification.from_pretrained(source)
    shapes = ({0: "batch"},)
    pixels = PatchViTImageProcessor.from_pretrained(source)(files)["pixel_values"]
    torch.onnx.export(model, (pixels[:2],), dynamic_shapes=shapes, verbose=False).save(folder / "float32.onnx")
    # Quantising the convolution too would make this peer slower.
    with suppress_logs(""):
        quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx", ["MatMul"], per_channel=True)
    ov = import_without_telemetry("openvino")
    nncf = import_without_telemetry("nncf")
    graph = ov.convert_model(model, example_input=pixels[:2], input=[-1, *pixels.shape[1:]])
    ov.save_model(graph, folder / "float32.xml", compress_to_fp16=False)
    samples = nncf.Dataset([image[None].numpy() for image in pixels])
    ov.save_model(nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER), folder / "int8.xml")


def load_openvino(file, **settings):
    settings |= {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = get_core().compile_model(file, "CPU", settings)
    return lambda pixels: torch.from_numpy(compiled(pixels.numpy())[0])


def load_onnx(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {"pixel_values": pixels.numpy()})[0])


def set_up(source, load, files):
    pixels = PatchViTImageProcessor.from_pretrained(source)(files)["pixel_values"]
    classify = load()
    return torch.inference_mode()(lambda size: torch.cat([classify(batch) for batch in pixels.split(size)]))


def fraction_of_limit(num_operations, limits, name, result):
    """The last word of a contender's name tells its precision."""
    precision = {"int8": "int8", "fast": "int8", "bf16": "bf16"}.get(name.split()[-1], "float32")
    return f"{num_operations / result.median / limits[precision]:.0%}"


def list_exact_contenders(source, exports):
    """The peers and ours, each as loaders by name."""
    peers = {
        "transformers": partial(load_stock, source),
        "ONNX Runtime": partial(load_onnx, exports / "float32.onnx"),
        "OpenVINO": partial(load_openvino, exports / "float32.xml", INFERENCE_PRECISION_HINT="f32"),
    }
    if source == MODEL:
        peers |= {
            "timm": partial(load_with_our_weights, partial(timm.create_model, "vit_base_patch16_224"), TIMM_NAMES),
            "torchvision": partial(load_with_our_weights, torchvision.models.vit_b_16, TORCHVISION_NAMES),
        }
    return peers, {"ours, exact": partial(load_ours, source, "exact")}


def list_fast_contenders(source, exports, calibration_files, runs):
    peers = {
        "OpenVINO, int8": partial(load_openvino, exports / "int8.xml"),
        "ONNX Runtime, int8": partial(load_onnx, exports / "int8.onnx"),
    }
    if runs:
        ours = {f"{run.name}, fast": partial(load_ours, run, "fast") for run in runs}
        ours[f"{runs[0].name}, no OpenVINO, fast"] = partial(load_ours_without_openvino, runs[0], "fast")
        return peers, ours
    if has_fast_bf16(on_cpu=True):
        peers["transformers, bf16"] = partial(load_stock, source, torch.bfloat16)
    calibrated = {"calibration_data": calibration_files}
    return peers, {
        "ours, fast": partial(load_ours, source, "fast"),
        "ours, calibrated, fast": partial(load_ours, source, "fast", **calibrated),
        "ours, calibrated, no OpenVINO, fast": partial(load_ours_without_openvino, source, "fast", **calibrated),
    }


def matching(loaders, pattern):
    return {name: load for name, load in loaders.items() if re.search(pattern, name)}


def largest_difference(reference, name, result):
    return f"{abs(result.output - reference.output).max():.1g}"


def main():
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--trained", type=Path, nargs="+", default=[], metavar="RUN")
    parser.add_argument("--exports", type=Path, help="keep the peers' files here, for the next run")
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the contenders whose names match")
    parser.add_argument("--cpu_time", action="store_true", help="one thread, timed by CPU time: for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    print_hardware()
    source = options.model
    files = expand_images([options.folder])
    calibration_files = files[-NUM_CALIBRATION_PHOTOS:]
    files = files[:NUM_PHOTOS]
    columns = {}
    if not options.cpu_time:  # the limits are measured by the wall clock
        config = PatchViTConfig.from_pretrained(source)
        size = PatchViTImageProcessor.from_pretrained(source).output_size
        work = NUM_PHOTOS * block_operations(config, 1 + prod(config.patch_grid(*size)))
        columns["fraction_of_limit"] = partial(fraction_of_limit, work, measure_limits())
    # Every process starts with all the libraries, so that its memory is the model's alone.
    for name in ("openvino", "nncf"):
        import_without_telemetry(name)

    with tempfile.TemporaryDirectory() as temporary:
        exports = options.exports or Path(temporary)
        if not (exports / "int8.xml").exists():
            exports.mkdir(exist_ok=True)
            run_in_subprocess(export_stock, source, exports, calibration_files)
        exact = list_exact_contenders(source, exports)
        fast = list_fast_contenders(source, exports, calibration_files, options.trained)
        groups = [(matching(peers, options.only), matching(ours, options.only)) for peers, ours in (exact, fast)]
        groups = [(peers, ours) for peers, ours in groups if peers and ours]
        loaders = {name: load for peers, ours in groups for name, load in (peers | ours).items()}
        contenders = {name: partial(set_up, source, load, files) for name, load in loaders.items()}
        for batch_size in (1, 8):  # in new processes, or the second would hold the first's engines too
            ((_, results),) = time_contenders(contenders, [batch_size], options.rounds, clock)
            if "transformers" in results and not options.trained:
                columns["largest_difference"] = partial(largest_difference, results["transformers"])
            for peers, ours in groups:
                title = f"{NUM_PHOTOS} photos in batches of {batch_size}"
                fastest = min(peers, key=lambda name: results[name].median)
                print_table(title, {name: results[name] for name in peers | ours}, fastest, **columns)


if __name__ == "__main__":
    main()
