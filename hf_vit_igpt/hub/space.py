"""A Gradio Space that runs the demo page. It carries the model and this package, which is not on PyPI."""

import re
from importlib.metadata import requires
from pathlib import Path

from huggingface_hub import SpaceCardData

from ..outputs.ownership import CARD_NAME, CARD_SIGNATURE

APP_NAME, APP_SIGNATURE = "app.py", "# Written by hf-vit-igpt, which rewrites this file unless this line is removed."
_PACKAGE = Path(__file__).parents[1]
_APP = """
import os
from pathlib import Path

from hf_vit_igpt.serve.running import serve

host = os.environ.get("GRADIO_SERVER_NAME", "0.0.0.0" if "SPACE_ID" in os.environ else "127.0.0.1")
port = int(os.environ.get("GRADIO_SERVER_PORT", 7860))
for address in serve(str(Path(__file__).parent / "model"), name={name!r}, host=host, port=port):
    print("Serving at", address["url"], flush=True)
"""


def space_files(repo_id: str, model_files: dict[str, Path | bytes]) -> dict[str, Path | bytes]:
    listed = (line.partition(";") for line in requires("hf-vit-igpt") or ())
    needed = "".join(f"{name.strip()}\n" for name, _, marker in listed if not marker or '"serve"' in marker)
    (gradio_version,) = re.findall(r"^gradio.*>=([\d.]+)", needed, re.MULTILINE)
    metadata = SpaceCardData(
        title=repo_id.split("/")[-1],
        sdk="gradio",
        sdk_version=gradio_version,
        python_version="3.11",
        app_file=APP_NAME,
        models=[repo_id],
    )
    texts = {
        CARD_NAME: f"---\n{metadata.to_yaml()}\n---\n\n{CARD_SIGNATURE}\n\nA demo of the model `{repo_id}`.\n",
        APP_NAME: APP_SIGNATURE + _APP.format(name=repo_id),
        "requirements.txt": needed,
    }
    source = (file for file in sorted(_PACKAGE.rglob("*")) if file.suffix in (".py", ".html", ".css"))
    return {
        **{name: text.encode() for name, text in texts.items()},
        **{file.relative_to(_PACKAGE.parent).as_posix(): file for file in source},
        **{f"model/{name}": content for name, content in model_files.items()},
    }
