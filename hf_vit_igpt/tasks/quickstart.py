"""`quickstart`: train a ViT and an iGPT on the built-in digits, with no network."""

import os
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..data.loading import load_images
from ..plots.curves import History, plot_learning_curves
from .opening import task_named
from .run_folder import check_free
from .sampling import sample
from .training_run import train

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


def quickstart(output_dir: str | os.PathLike = "quickstart", overwrite_output_dir: bool = False) -> dict[str, Any]:
    folder = Path(output_dir).expanduser()
    for name in RUNS:
        check_free(folder / name, overwrite_output_dir)
    digits = load_images("digits")
    results, histories = {}, {}
    for name, (task, preset, options) in RUNS.items():
        results[name] = train(task, preset, digits, folder / name, overwrite_output_dir=True, **options)
        state = TrainerState.load_from_json(str(folder / name / "trainer_state.json"))
        histories[f"{preset}, {task}"] = History(state.log_history, task_named(task).main_metric)
    plot_learning_curves(histories, folder / "curves.png")
    samples = sample(folder / "igpt", folder / "samples.png", num_images=60)
    return {**results, "samples": samples["output"], "curves": str(folder / "curves.png")}
