import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image
from tiny import assert_same_weights
from transformers import AutoModelForImageClassification

from hf_vit_igpt import train

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "max_steps": 2}


def parsed(folder):
    return (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(ModelCard.load(Path(folder, "README.md")).text)
    )


def code_in(folder, language):
    (code,) = [token.content for token in parsed(folder) if token.type == "fence" and token.info == language]
    return code


@pytest.mark.slow
def test_the_cards_example_runs_from_the_hub_and_its_scores_and_images_are_the_runs(cli, hub, capsys, trained):
    folder, task = trained, json.loads((trained / "results.json").read_text())["task"]
    shown = {
        "classification": "'score'",
        "segmentation": "ground",
        "detection": "'xmin'",
        "reid": "tensor(1.",
        "anomaly": "tensor([True])",
        "next-pixel": "sample.png",
        "gan": "sample.png",
        "masked-pixel": "filled.png",
        "restoration": "restored.png",
        "masked-patch": "rebuilt.png",
    }[task]
    cli("push", folder, "owner/model")
    files = hub.repos["owner/model"].files()
    Path("README.md").write_bytes(files["README.md"])
    photo = Image.new("RGB", (64, 48), (20, 20, 20))
    photo.paste((255, 20, 20), (4, 12, 28, 36))
    photo.save("photo.jpg", quality=100)
    exec(code_in(".", "python"), {})
    assert shown in capsys.readouterr().out or Path(shown).exists()

    card, measured = ModelCard.load("README.md"), json.loads((folder / "results.json").read_text())
    assert card.data.eval_results
    for result in card.data.eval_results:
        split, without_leaks, _ = result.dataset_split.partition("_without_leaks")
        scores = measured[split]["without_leaks"] if without_leaks else measured[split]
        assert result.metric_value == pytest.approx(scores[result.metric_type], abs=1e-4)
    curves = {file.name for file in folder.glob("curves.png")}  # a run without steps has none
    assert not any(name.endswith(".csv") for name in files)
    assert curves <= set(re.findall(r"!\[.*?\]\((.*?)\)", card.text)) <= set(files)


def test_the_cards_command_repeats_the_run(cli, shades):
    train(
        "classification", shades, "first", model="vit-nano", image_size=[8, 12], class_weights=[1, 2], seed=3, **SMALL
    )
    _, *words = shlex.split(code_in("first", "sh").replace("\\\n", ""))
    cli(*(shades if word == "DATA" else word for word in words))
    assert_same_weights(*map(AutoModelForImageClassification.from_pretrained, ("first", "run")))


def test_hub_sources_are_credited_and_local_ones_are_not_shown(cli, hub, classifier, shades):
    cli("push", classifier, "owner/base")
    train(
        "classification",
        shades,
        "remote",
        model="owner/base",
        max_steps=1,
        license="mit",
        dataset_name="someone/shades",
    )
    data = ModelCard.load("remote/README.md").data
    assert (data.base_model, data.datasets, data.license) == ("owner/base", ["someone/shades"], "mit")
    assert data.pipeline_tag == "image-classification"

    shutil.copytree(classifier, "private/base")
    shutil.copytree(shades, "private/shades")
    train("classification", "private/shades", "local", model="private/base", max_steps=1)
    assert not re.search("private|shades", Path("local/README.md").read_text())


def test_users_names_stay_text(shades, tmp_path):
    names = ["<img src=x> *a* | `b`", "[c](d) ``` $e$ &amp;"]
    for old, new in zip(("dark", "bright"), names, strict=True):
        shutil.copytree(shades / "train" / old, tmp_path / "data" / new)
    dataset = "yes: #1\n---\n```\n# <b>{{ x }}"
    train("classification", "data", "run", model="vit-nano", dataset_name=dataset, **SMALL)
    assert ModelCard.load("run/README.md").data.eval_results[0].dataset_name == dataset
    tokens = parsed("run")
    texts = [child.content for token in tokens for child in token.children or [] if child.type == "text"]
    assert all(any(name in text for text in texts) for name in (*names, " ".join(dataset.split())))
    assert [token.type for token in tokens].count("heading_open") == 4
    assert dataset in shlex.split(code_in("run", "sh"))


def test_a_card_goes_with_the_model_that_it_describes(cli, classifier, segmenter):
    shutil.copytree(classifier, "run")
    cli("convert", segmenter, "--to", "native", "--output_dir", "run", "--overwrite_output_dir")
    assert not [
        name for name in ("README.md", "curves.png", "report/confusion_matrix.png") if Path("run", name).exists()
    ]


def test_a_users_own_readme_is_kept(shades):
    Path("run").mkdir()
    Path("run/README.md").write_text("My notes")
    train("classification", shades, "run", model="vit-nano", **SMALL)
    assert Path("run/README.md").read_text() == "My notes"
