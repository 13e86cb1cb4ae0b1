"""`quickstart`: train a ViT and an iGPT on the built-in digits, with no network."""

from typing import Any

from transformers import TrainerState

from ..data.loading import load_images
from ..outputs.files import write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import STATE_NAME
from ..plots.curves import History, plot_learning_curves
from ..tasks import get_task
from .sample import sample
from .train import train

# Folder: task, preset, options.
RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "vit": (
        "classification",
        "vit-nano",
        {"hidden_size": 64, "num_hidden_layers": 3, "num_train_epochs": 30, "learning_rate": 2e-3, "mixup_alpha": 0.2},
    ),
    "igpt": (
        "next-pixel",
        "igpt-nano",
        {
            "num_hidden_layers": 3,
            "num_colors": 17,
            "class_conditional": True,
            "num_train_epochs": 20,
            "weight_decay": 0.1,
            "num_preview_images": 0,
        },
    ),
}


def quickstart(
    output_dir: str = "quickstart", overwrite_output_dir: bool = False, device: str | None = None
) -> dict[str, Any]:
    folder = OutputFolder(output_dir)
    folder.check(["curves.png", "samples.png"])
    for name in RUNS:
        OutputFolder(folder.path / name).check_free(overwrite_output_dir)
    digits, runs, histories = load_images("digits"), {}, {}
    for name, (task, preset, options) in RUNS.items():
        place = folder.path / name
        runs[name] = train(task, digits, place, model=preset, device=device, overwrite_output_dir=True, **options)
        state = TrainerState.load_from_json(str(place / STATE_NAME))
        histories[f"{preset}, {task}"] = History(state.log_history, get_task(task).main_metric)
    plots = {"samples": sample(runs["igpt"], num_images=60).plot(), "curves": plot_learning_curves(histories)}
    for name, image in plots.items():  # the two runs beside them mark them as ours
        write(folder.path / f"{name}.png", image)
    return {name: run.scores for name, run in runs.items()} | {name: str(folder.path / f"{name}.png") for name in plots}
