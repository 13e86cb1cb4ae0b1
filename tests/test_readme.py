"""The README's examples, the quickstart and the scripts, as a user runs them."""

import ast
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image
from tiny import noise_image, save_image, write_backbone, write_class_folders

from hf_vit_igpt import Predictor, sample
from hf_vit_igpt.api.quickstart import RUNS
from hf_vit_igpt.cli.commands import COMMANDS
from hf_vit_igpt.cli.parsing import Parser
from hf_vit_igpt.cli.train import train_parser

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"hf-vit-igpt (.*)", script)]


@pytest.fixture
def photos(hub):
    """The Hub is a local one, whose DINOv2 is a tiny stand-in. `photo.jpg` is of the second class, `dark`."""
    write_backbone(Path("d"))
    hub.add("facebook/dinov2-small", {file.name: file.read_bytes() for file in Path("d").iterdir()})
    shutil.rmtree("d")
    write_class_folders(Path("photos"), 18)
    save_image(Path("photo.jpg"), noise_image(high=80))


@pytest.mark.slow
def test_the_quickstart_meets_its_marks(cli):
    result = cli("quickstart").result
    assert result["vit"]["test"]["accuracy"] >= 0.95
    assert result["igpt"]["test"]["nats_per_pixel"] < 1.6
    sevens = sample("quickstart/igpt", num_images=20, label="7").images
    assert [each.label for each in Predictor("quickstart/vit")(sevens)].count("7") > 10


def test_the_readme_runs(cli, hub, photos, capsys, monkeypatch):
    monkeypatch.setitem(RUNS["vit"], "num_train_epochs", 3)
    monkeypatch.delitem(RUNS["igpt"], "num_train_epochs")
    monkeypatch.setitem(RUNS["igpt"], "max_steps", 5)
    first, second = blocks("README.md", "python")
    exec(first, names := {})
    assert (capsys.readouterr().out, names["run"].scores["validation"]["accuracy"]) == ("dark\n", 1)
    recipe = yaml.safe_load(Path("my-vit/recipe.yaml").read_text())
    assert (recipe["frozen_blocks"], recipe["refit_head"], recipe["calibrate"]) == (1, True, True)
    results = {words[0]: cli(*words).result for words in commands("README.md")}
    assert results["quickstart"]["vit"]["test"]["accuracy"] >= 0.4
    assert {path.name for path in Path("quickstart").glob("[!.]*")} == {"vit", "igpt", "samples.png", "curves.png"}
    assert results["predict"]["label"] == "dark"
    assert hub.repos["owner/my-vit"].private
    exec(second, {})
    assert capsys.readouterr().out.startswith("[{'label': 'dark'")
    assert Image.open("seven.png").size == (8, 8)


def test_the_tutorial_in_python(hub, photos, capsys):
    exec("".join(blocks("docs/index.md", "python")), {})
    accuracy, _, local, pulled = capsys.readouterr().out.splitlines()
    assert (accuracy, local.split()[0], pulled) == ("1.0", "dark", "dark")
    exec("".join(blocks("docs/training.md", "python")), {})
    assert Predictor("tuned")("photo.jpg").label == "dark"


def test_the_tutorial_as_commands(cli, photos):
    results = {words[0]: cli(*words).result for words in commands("docs/index.md")}
    assert (results["evaluate"]["accuracy"], results["explain"]["label"]) == (1, "dark")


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_uses_flags_and_names_that_exist(page):
    """Many examples need real data or a published model, so they cannot all be run."""
    for name, *words in commands(page):
        words = ["classification" if word == "TASK" else word for word in words]
        parser = train_parser() if name == "train" else Parser()
        if name != "train":
            COMMANDS[name].add_flags(parser)
        parser.read(words)
    for block in blocks(page, "py(?:thon)?"):
        for statement in ast.walk(ast.parse(block)):
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("hf_vit_igpt"):
                exec(ast.unparse(statement), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
