"""The README's examples, the quickstart and the scripts, as a user runs them."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image
from tiny import save_image, write_class_folders
from transformers import AutoConfig, BitImageProcessor, Dinov2Config, Dinov2Model

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_examples_run_and_the_quickstart_meets_its_marks(cli, hub):
    """The Hub is a local one, whose DINOv2 is a tiny stand-in."""
    Dinov2Model(
        Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    ).save_pretrained("d")
    BitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}).save_pretrained("d")
    hub.add("facebook/dinov2-small", {file.name: file.read_bytes() for file in Path("d").iterdir()})
    shutil.rmtree("d")
    write_class_folders(Path("photos"), 18)
    save_image(Path("photo.jpg"))

    commands = [shlex.split(line) for line in re.findall(r"hf-vit-igpt (.*)", "".join(blocks("sh")))]
    results = {words[0]: cli(*words).result for words in commands}
    for code in blocks("python"):
        exec(code, {})

    assert results["quickstart"]["vit"]["test"]["accuracy"] >= 0.95
    assert results["quickstart"]["igpt"]["test"]["nats_per_pixel"] < 1.6
    assert {path.name for path in Path("quickstart").iterdir()} == {"vit", "igpt", "samples.png", "curves.png"}
    assert results["predict"]["label"] in ("dark", "bright")
    assert hub.repos["owner/my-vit"].private
    assert AutoConfig.from_pretrained("tuned").class_names == ["bright", "dark"]
    assert Image.open("seven.png").size == (8, 8)


@pytest.mark.parametrize(
    ("script", "flags"),
    [("train_vit.py", []), ("train_igpt.py", ["--size", "4", "--colors", "4"])],
    ids=["vit", "igpt"],
)
def test_the_scripts(cli, shades, monkeypatch, script, flags):
    monkeypatch.setattr(sys, "argv", [script, str(shades), "run", "--epochs", "2", *flags])
    runpy.run_path(str(ROOT / "training_scripts" / script), run_name="__main__")
    assert (
        json.loads(Path("run/checkpoint-" + ("4" if "vit" in script else "6"), "trainer_state.json").read_text())[
            "epoch"
        ]
        == 2
    )
    assert cli("evaluate", "run", "--data", shades).result["num_images"] == 12


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
