"""`quickstart`: train a ViT and an iGPT on the built-in digits, with no network."""

from typing import Any

from transformers import TrainerState

from ..data.loading import load_images
from ..outputs.folders import OutputFolder
from ..outputs.integrity import STATE_NAME
from ..plots.curves import History, plot_learning_curves
from ..ranges import checks_arguments
from ..tasks import get_task
from .sample import sample
from .train import train

# For each subfolder, the keywords of `train`.
RUNS: dict[str, dict[str, Any]] = {
    "vit": {
        "task": "classification",
        "model": "vit-nano",
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_train_epochs": 30,
        "learning_rate": 2e-3,
        "mixup_alpha": 0.2,
    },
    "igpt": {
        "task": "next-pixel",
        "model": "igpt-nano",
        "num_hidden_layers": 3,
        "num_colors": 17,
        "class_conditional": True,
        "num_train_epochs": 20,
        "weight_decay": 0.1,
        "num_preview_images": 0,
    },
}
_NUM_SAMPLES = 60


@checks_arguments
def quickstart(
    output_dir: str = "quickstart", overwrite_output_dir: bool = False, device: str | None = None
) -> dict[str, Any]:
    digits = load_images("digits")
    folder = OutputFolder(output_dir)
    with folder.locked():
        folder.check(["curves.png", "samples.png"])
        for name in RUNS:
            OutputFolder(folder.path / name).check_free(overwrite_output_dir)

        runs = {}
        histories = {}
        for name, options in RUNS.items():
            run_folder = folder.path / name
            runs[name] = train(data=digits, output_dir=run_folder, device=device, overwrite_output_dir=True, **options)
            state = TrainerState.load_from_json(str(run_folder / STATE_NAME))
            title = f"{options['model']}, {options['task']}"
            histories[title] = History(state.log_history, get_task(options["task"]).main_metric)
        samples = sample(runs["igpt"], num_images=_NUM_SAMPLES)
        folder.add({"samples.png": samples.plot(), "curves.png": plot_learning_curves(histories)})

    results: dict[str, Any] = {name: run.scores for name, run in runs.items()}
    return results | {"samples": str(folder.path / "samples.png"), "curves": str(folder.path / "curves.png")}
