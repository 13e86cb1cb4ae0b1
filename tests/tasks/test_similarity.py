"""`predict --gallery` with any model."""

import shutil
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from serving import serving
from sklearn.metrics.pairwise import cosine_similarity
from tiny import noise_image, save_image

from hf_vit_igpt import InputError, Predictor


@pytest.fixture
def photos():
    return [
        save_image(Path("photos", f"{seed}.png"), noise_image(12, 10, seed, high=40 * seed)) for seed in range(1, 6)
    ]


def paths_and_similarities(matches):
    return [match["path"] for match in matches], pytest.approx([match["similarity"] for match in matches], abs=1e-5)


@pytest.mark.parametrize("name", ["backbone", "classifier", "segmenter", "next_pixel_model", "matcher"])
def test_a_folder_and_its_saved_embeddings_are_ranked_by_cosine(cli, request, photos, name):
    model = request.getfixturevalue(name)
    predictor = Predictor(model)
    cosines = cosine_similarity(predictor.embed(photos))[2]
    nearest = np.argsort(-cosines)[:3]
    expected = [str(photos[index]) for index in nearest], cosines[nearest].tolist()
    cli("embed", model, "photos", "--output", "photos.npz")
    for gallery in ("photos", "photos.npz"):
        assert paths_and_similarities(predictor(photos[2], gallery=gallery, top_k=3).matches) == expected


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_a_saved_gallery_is_drawn_from_anywhere_and_outlives_its_images(cli, backbone, photos, suffix, caplog):
    cli("embed", backbone, "photos", "--output", f"vectors{suffix}")
    shutil.copy(photos[1], "query.png")
    Path("moved").mkdir()
    for name in ("photos", f"vectors{suffix}"):
        shutil.move(name, "moved")
    predictor = Predictor(backbone, gallery=f"moved/vectors{suffix}", top_k=1)
    _query, (caption, image) = predictor("query.png").view().images
    assert (caption, np.std(image) > 0, caplog.text) == ("1.00, 2.png", True, "")

    shutil.rmtree("moved/photos")
    answer = cli("predict", backbone, "query.png", "--gallery", f"moved/vectors{suffix}", "--top_k", 1)
    assert answer.result["matches"][0]["path"] == str(photos[1])
    assert Image.open(answer.result["drawing"]).width > 100
    assert "could not be checked" in answer.log + caplog.text


def test_embeddings_that_do_not_fit_are_refused(cli, backbone, classifier, photos):
    cli("embed", classifier, "photos", "--output", "other.npz")
    cli("embed", backbone, "photos", "--output", "first-layer.npz", "--layer", 0)
    np.savez("narrow.npz", paths=["gone.png"], embeddings=np.ones((1, 3)))
    np.savez("uneven.npz", paths=["a.png", "b.png"], embeddings=np.ones((1, 16)))
    np.savez("pickled.npz", paths=np.array([{}]), embeddings=np.ones((1, 16)))
    Path("records.jsonl").write_text('{"path": "a.png", "label": "cat"}\n')
    reasons = {
        "other.npz": "16 dimensions",
        "first-layer.npz": "another layer",
        "narrow.npz": "3 dimensions",
        "uneven.npz": "one vector for each path",
        "pickled.npz": "not a file of paths and embeddings",
        "records.jsonl": "not a file of paths and embeddings",
    }
    predictor = Predictor(backbone)
    for file, reason in reasons.items():
        with pytest.raises(InputError, match=reason):
            predictor(photos[0], gallery=file)


def test_flags_that_do_not_go_with_a_gallery(cli, backbone, classifier, photos):
    cli("embed", classifier, "photos", "--output", "vectors.jsonl")
    saved = Path("vectors.jsonl").read_bytes()
    command = ("predict", classifier, photos[0], "--gallery", "vectors.jsonl")
    assert "vectors.jsonl" in cli(*command, "--output", "vectors.jsonl", fails=True).error
    assert Path("vectors.jsonl").read_bytes() == saved
    assert "no form" in cli(*command, "--format", "folders", fails=True).error
    assert "threshold does not apply" in cli(*command, "--threshold", 0.5, fails=True).error
    assert "with a gallery" in cli("predict", backbone, photos[0], fails=True).error


def test_a_backbone_is_served(backbone, photos):
    with serving(backbone, gallery="photos") as url:
        answer = httpx.post(f"{url}/predict?top_k=2", content=photos[3].read_bytes(), trust_env=False).json()
    assert answer == {"matches": Predictor(backbone)(photos[3], gallery="photos", top_k=2).matches}
