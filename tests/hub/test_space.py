"""`push --space`. tests/serve runs the Space's app."""

import pytest
from huggingface_hub import SpaceCard

from hf_vit_igpt import InputError, push

STATIC_CARD = b"---\nsdk: static\n---\n"


@pytest.mark.parametrize(
    ("sdk", "files"),
    [
        ("static", {"README.md": STATIC_CARD, "index.html": b"mine"}),
        ("static", {"README.md": STATIC_CARD}),
        ("docker", {"Dockerfile": b"mine", "requirements.txt": b"mine"}),
        ("gradio", {"app.py": b"mine"}),
        ("gradio", {"README.md": b"---\nsdk: gradio\napp_file: main.py\n---\n", "main.py": b"mine"}),
    ],
)
def test_a_space_of_the_users_own_stays(hub, classifier, sdk, files):
    hub.add("owner/demo", files, sdk=sdk)
    with pytest.raises(InputError, match="of your own"):
        push(classifier, "owner/demo", space=True)
    assert hub.spaces["owner/demo"].files() == files


def test_a_later_push_replaces_the_model_and_keeps_the_spaces_card(hub, classifier):
    push(classifier, "owner/demo", space=True)
    space = hub.spaces["owner/demo"]
    assert not space.private
    card = b"---\ntitle: Mine\nlicense: mit\nsdk: gradio\nsdk_version: 1.0.0\n---\nMy words"
    space.commit({"README.md": card, "model/stale.py": b"", "notes.txt": b"mine"})
    push(classifier, "owner/demo", space=True)
    card = SpaceCard(space.files()["README.md"].decode())
    assert (card.data.title, card.data.license, card.text) == ("Mine", "mit", "My words")
    assert card.data.sdk_version != "1.0.0"
    assert {"model/stale.py", "notes.txt"} & set(space.files()) == {"notes.txt"}


@pytest.mark.parametrize("access", ["private", "gated"])
def test_restricted_weights_go_into_no_public_space(hub, classifier, access):
    hub.add("owner/demo", {}, **{access: True})
    push(classifier, "owner/demo", space=True)
    assert hub.spaces["owner/demo"].private

    hub.add("owner/demo", {}, sdk="gradio")
    with pytest.raises(InputError, match=f"is public, and would give anyone the {access} model's weights"):
        push(classifier, "owner/demo", space=True)
    assert hub.spaces["owner/demo"].files() == {}


def test_on_a_free_account_the_model_is_uploaded_all_the_same(cli, hub, classifier):
    hub.is_free_account = True
    error = cli("push", classifier, "owner/demo", "--space", fails=True).error
    assert "the model was uploaded" in error
    assert "paid plan: PRO" in error
    assert "model.safetensors" in hub.repos["owner/demo"].files()
