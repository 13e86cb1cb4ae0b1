"""Each command's flags, and the function that it calls. Only the function of the command that runs is imported."""

from argparse import SUPPRESS
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ..prelabels import WRITERS
from ..tasks.base.options import COMMON_SAMPLE_OPTIONS
from ..tasks.similarity.search import SEARCH_OPTIONS
from .parsing import SWITCH, Parser
from .task_flags import add_task_flags


def add_data_flags(parser: Parser, required: bool = True, streams: bool = True, boxes: bool = True) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data", required=required, help="a folder or zip, Parquet or WebDataset shards, a Hub id, or digits"
    )
    _add_reading_flags(group, boxes)
    group.add_argument("--validation_fraction", type=float, help="held out where there is no validation split (0.1)")
    group.add_argument("--validation_share", type=float, help=SUPPRESS)  # its earlier name
    group.add_argument(
        "--group_by",
        metavar="COLUMN|REGEX|duplicates|lookalikes",
        help="keep related images on one side of the split (lookalikes; duplicates for a preset)",
    )
    group.add_argument("--train_split", help="the split to train on, for data that has none named train")
    group.add_argument("--split_seed", type=int, help="seed of that split (0)")
    if streams:
        group.add_argument("--streaming", help="read training shards as they are needed", **SWITCH)


def _add_reading_flags(group: Any, boxes: bool = True) -> None:
    group.add_argument("--layout", help="how to read a folder, such as folders, table, masks or coco (what fits)")
    group.add_argument("--include", metavar="GLOB", nargs="+", action="extend", help="read only these images")
    group.add_argument("--exclude", metavar="GLOB", nargs="+", action="extend", help="pass over these files or folders")
    group.add_argument("--image_pattern", metavar="TEMPLATE", help="the images' paths, such as {split}/{label}/*.jpg")
    group.add_argument(
        "--mask_pattern",
        metavar="TEMPLATE",
        help="the paths of the masks or of the degraded images, such as {split}/gt/{id}_a.png",
    )
    group.add_argument("--label_pattern", metavar="REGEX", help="its group finds the class in a file's name")
    group.add_argument("--label_separator", metavar="MARK", help="between the labels in a cell; or none")
    group.add_argument("--uncertain_as", choices=("no", "yes", "skip"), help="what a mark of -1 in a table counts as")
    group.add_argument("--good_class", metavar="NAME", help="anomaly: the class of the good images (good, ok...)")
    group.add_argument("--decimal_mark", metavar="MARK", help=". or , in the numbers that regression predicts")
    group.add_argument("--data_config", help="the subset of a Hub dataset")
    for column in ("image", "label", "mask"):
        group.add_argument(f"--{column}_column", help="where it is not found by itself")
    if boxes:
        group.add_argument(
            "--box_format", help="of a column of boxes: xyxy, xywh or cxcywh, or relative_ and one of them"
        )
    group.add_argument("--skip_bad_images", help="list the files that cannot be read, and go on", **SWITCH)


def add_device(parser: Parser) -> None:
    parser.add_argument("--device", help="cpu, cuda:1, mps... (the accelerator, if there is one)")


def _add_model(parser: Parser, batches: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder, Hub id, or owner/name@revision")
    add_device(parser)
    if batches:
        parser.add_argument("--batch_size", type=int, help="images per pass")


def _add_optimize(parser: Parser, calibrates: bool = True) -> None:
    parser.add_argument("--optimize", metavar="MODE", help="exact, fast, or some of int8, bf16 and merge with commas")
    if calibrates:
        parser.add_argument("--calibration_data", metavar="DATA", help="images like those to come, for static int8")


def _add_workers(parser: Parser) -> None:
    parser.add_argument("--dataloader_num_workers", type=int, help="processes that read images (by the hardware)")


def _quickstart(parser: Parser) -> None:
    parser.add_argument("--output_dir", help="(quickstart)")
    add_device(parser)
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace an earlier run")


def _inspect(parser: Parser) -> None:
    parser.add_argument("data", metavar="DATA", help="a folder or zip, shards, a Hub id, or digits")
    parser.add_argument("--task", help="the one to read the data for, where it fits several")
    parser.add_argument("--report_dir", help="write a page with thumbnails here")
    _add_reading_flags(parser.add_argument_group("data"))


def _evaluate(parser: Parser) -> None:
    _add_model(parser)
    _add_optimize(parser)
    parser.add_argument("--split", help="(test, else validation, else all images)")
    parser.add_argument("--report_dir", help="write the task's report here")
    add_task_flags(parser, lambda task: task.evaluate_options)
    _add_workers(parser)
    add_data_flags(parser)


def _predict(parser: Parser) -> None:
    _add_model(parser)
    _add_optimize(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="images, or folders of them")
    parser.add_argument("--output_dir", help="for pre-labels, and for results that are images (predictions)")
    parser.add_argument("--format", choices=tuple(WRITERS), help="write pre-labels, with copies of the images")
    add_task_flags(parser, lambda task: task.predict_options, SEARCH_OPTIONS)
    parser.add_argument("--output", help="also write the lines to a .csv, .jsonl or .parquet file")


def _embed(parser: Parser) -> None:
    _add_model(parser)
    _add_optimize(parser)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="images, or folders of them")
    parser.add_argument("--output", required=True, help="a .npz, .parquet or .jsonl file")
    parser.add_argument("--layer", type=int, help="0 is the input, -1 the last layer (-1)")


def _explain(parser: Parser) -> None:
    _add_model(parser, batches=False)
    parser.add_argument("image", metavar="IMAGE", help="an image, or a folder of them")
    parser.add_argument("--output", required=True, help="the image to write; for a folder, a folder")
    parser.add_argument("--label", help="the class whose evidence is shown (the predicted one)")


def _sample(parser: Parser) -> None:
    _add_model(parser, batches=False)
    _add_optimize(parser, calibrates=False)
    parser.add_argument("--output", required=True, help="the image to write")
    add_task_flags(parser, lambda task: [*COMMON_SAMPLE_OPTIONS, *task.sample_options] if task.sample_options else [])


def _probe(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("--output_dir", help="save the chosen probe as a classifier, with its plot and scores")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace an earlier model there")
    parser.add_argument("--plot", help="the plot by layer (probe.png, inside output_dir if that is given)")
    parser.add_argument("--max_train_images", type=int, help="fit on a random subset")
    parser.add_argument("--pooling_grid", type=int, help="iGPT: average over this many regions a side (1)")
    parser.add_argument("--pooling", choices=("cls", "mean", "cls_mean"), help="ViT (cls_mean)")
    parser.add_argument("--image_size", type=int, help="ViT (the model's)")
    parser.add_argument("--seed", type=int, help="of the subset and the untrained model (0)")
    _add_workers(parser)
    add_data_flags(parser, streams=False, boxes=False)


def _convert(parser: Parser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a model's folder or Hub id (timm's too), a LoRA adapter or a torchvision file"
    )
    parser.add_argument("--to", required=True, choices=("native", "transformers", "onnx", "openvino"))
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace an earlier model there")
    parser.add_argument("--num_attention_heads", type=int, help="for a torchvision file of no standard size")
    parser.add_argument("--calibration_data", metavar="DATA", help="onnx and openvino: images for static int8")
    parser.add_argument("--restoration", help="the one to export, of an IPT that has several")


def _serve(parser: Parser) -> None:
    _add_model(parser)
    _add_optimize(parser)
    parser.add_argument("--host", help="0.0.0.0 lets other machines in (127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 takes any free one (7860)")
    parser.add_argument("--api_key", help="guards all but /health (the variable HF_VIT_IGPT_API_KEY)")
    add_task_flags(
        parser, lambda task: [option for option in task.predict_options if not option.is_for_files], SEARCH_OPTIONS
    )
    parser.add_argument("--max_bytes", type=int, help="of an upload (33554432)")
    parser.add_argument("--max_pixels", type=int, help="of an image (50000000)")
    parser.add_argument("--max_queue", type=int, help="images that may wait for the model (64)")


def _push(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder")
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/name; it is created if need be")
    parser.add_argument("--private", action="store_true")
    parser.add_argument("--revision", help="the branch (main)")
    parser.add_argument("--license", help="for the card, such as apache-2.0")
    parser.add_argument("--commit_message")
    parser.add_argument(
        "--space", action="store_true", help="also create a Gradio Space of that name, with the demo page"
    )


def probe(**arguments: Any) -> dict[str, Any]:
    """Unlike the function, the command always writes its plot."""
    from ..api.probe import probe as run_probe

    if "output_dir" not in arguments:
        arguments.setdefault("plot", "probe.png")
    return run_probe(**arguments)


def inspect(data: str, **arguments: Any) -> Any:
    """The summary is for people, and its warnings have been shown already."""
    from ..api.inspect_data import inspect_data

    inspection = inspect_data(data, **arguments)
    print(inspection.summary)
    return inspection


def convert(source: str, **arguments: Any) -> dict[str, Any]:
    from ..api.export import export

    return export(source, **arguments)


@dataclass(frozen=True)
class Command:
    summary: str
    function: str  # module:name, inside the package
    add_flags: Callable[[Parser], None] | None = None  # without it, the function reads the words itself

    def run(self, name: str, words: list[str]) -> Any:
        arguments: dict[str, Any] = {"words": words}
        if self.add_flags is not None:
            parser = Parser(prog=f"hf-vit-igpt {name}", description=f"{self.summary}. Defaults are in brackets.")
            self.add_flags(parser)
            arguments = parser.read(words)
        module, function = self.function.split(":")
        return getattr(import_module(f"..{module}", __package__), function)(**arguments)


COMMANDS = {
    "quickstart": Command("Train a ViT and an iGPT on built-in digits", "api.quickstart:quickstart", _quickstart),
    "inspect": Command("Say what a dataset holds, and how it is read", "cli.commands:inspect", _inspect),
    "train": Command("Train or fine-tune a model, and score it", "cli.train:run"),
    "evaluate": Command("Score a model on a dataset", "api.evaluate:evaluate", _evaluate),
    "predict": Command("Print a line of JSON for each image", "api.predict:predict", _predict),
    "embed": Command("Write a vector for each image", "api.embed:embed", _embed),
    "explain": Command("Show where a ViT looks in an image", "api.explain:explain", _explain),
    "sample": Command("Generate images with an iGPT or a GAN, or complete them", "api.sample:sample", _sample),
    "probe": Command("Fit a linear classifier to each layer's features", "cli.commands:probe", _probe),
    "serve": Command("Run a demo page and an HTTP server", "serve.running:serve", _serve),
    "convert": Command("Bring weights in from another library, or export them", "cli.commands:convert", _convert),
    "push": Command("Upload a model to the Hugging Face Hub", "api.push:push", _push),
}
