from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, pipeline

from hf_vit_igpt import load_images, probe
from hf_vit_igpt.tasks.classification.linear_probe import fit_linear_probe
from hf_vit_igpt.tasks.image_level.features import LinearHead


@pytest.mark.parametrize("source", ["classifier", "next_pixel_model", "masked_pixel_model"])
def test_a_saved_probe_is_an_ordinary_classifier(cli, shades, source, request):
    folder = request.getfixturevalue(source)
    result = cli("probe", folder, "--data", shades, "--output_dir", "probe").result
    assert (result["accuracy"], len(result["layers"])) == (1, 3)
    assert Path("probe/probe.png").exists()
    assert cli("evaluate", "probe", "--data", shades).result["accuracy"] == 1
    assert pipeline("image-classification", "probe")(str(shades / "test" / "dark" / "0.png"))[0]["label"] == "dark"
    start, saved = AutoModel.from_pretrained(folder), AutoModel.from_pretrained("probe")
    assert saved.config.num_hidden_layers == result["layer"]
    torch.testing.assert_close(saved.embeddings.state_dict(), start.embeddings.state_dict(), atol=0, rtol=0)


def test_the_test_split_chooses_nothing_and_its_score_survives_saving(cli, classifier):
    digits = load_images("digits")
    result = probe(classifier, digits, output_dir="probe", max_train_images=200)
    assert cli("evaluate", "probe", "--data", "digits").result["accuracy"] == pytest.approx(
        result["accuracy"], abs=0.003
    )
    digits["test"] = digits["test"].map(lambda label: {"label": (label + 1) % 10}, input_columns="label")
    spoiled = probe(classifier, digits, max_train_images=200)
    chosen = ("layer", "inverse_regularization", "validation_accuracy")
    assert [spoiled[key] for key in chosen] == [result[key] for key in chosen]
    assert spoiled["accuracy"] < result["accuracy"] / 2


@pytest.mark.parametrize("classes", [[0, 1, 2], [0, 2, 3]], ids=["every class", "a class with no image"])
def test_a_probe_on_standardised_features_agrees_with_scikit_learn(classes):
    random = np.random.default_rng(0)
    labels = random.choice(classes, 300)
    features = (random.normal(size=(300, 4)) + labels[:, None]) * [1, 10, 0.1, 3] + 5
    vectors = torch.from_numpy(features).float()
    prior = LinearHead.zeros(num_outputs=max(classes) + 1, num_dimensions=4)
    fitted = fit_linear_probe(
        vectors, torch.from_numpy(labels), prior, C=1.0, feature_scale=vectors.std(0), max_iterations=500
    )
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1.0, tol=1e-8)).fit(features, labels)
    np.testing.assert_allclose(fitted(vectors).softmax(1)[:, classes], reference.predict_proba(features), atol=0.01)
