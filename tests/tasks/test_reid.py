"""TransReID and the reid task."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from datasets import ClassLabel, Dataset
from PIL import Image
from sklearn.metrics import average_precision_score
from tiny import BLOCKS, noise_image, reid_config, save_image, scrambled, vit_config, write_market_folders
from torch.nn import functional as F

from hf_vit_igpt import (
    PatchViTForImageClassification,
    PatchViTModel,
    TransReIDConfig,
    TransReIDForReidentification,
    TransReIDModel,
    load_images,
    train,
)
from hf_vit_igpt.data.identity_sampler import IdentitySampler
from hf_vit_igpt.data.rows import ImageRows
from hf_vit_igpt.metrics import retrieval
from hf_vit_igpt.metrics.retrieval import BOTH, GALLERY, QUERY
from hf_vit_igpt.models.transreid import batch_hard_triplet_loss, jigsaw_groups


def scores_of(vectors, facts):
    return retrieval.RetrievalScores().compute(predictions=np.array(vectors).tolist(), references=facts)


def test_the_papers_preset_has_the_papers_patches_and_parameters():
    config = TransReIDConfig.from_preset("transreid-base")
    with torch.device("meta"):
        assert round(TransReIDModel(config).num_parameters() / 1e6, 1) == 92.9
    assert config.patch_grid(256, 128) == (21, 10)


def test_the_jigsaw_deals_patches_as_the_paper_does():
    assert jigsaw_groups(12, 4, 5) == [[4, 10, 5], [11, 6, 0], [7, 1, 8], [2, 9, 3]]
    assert jigsaw_groups(5, 1, 1) == [[0, 3, 1, 4, 2]]


def test_the_triplet_loss_by_hand():
    features, identities = torch.tensor([[0.0], [1], [3], [7]]), torch.tensor([0, 0, 1, 1])
    expected = F.softplus(torch.tensor([1.0 - 3, 1 - 2, 4 - 2, 4 - 6])).mean()
    torch.testing.assert_close(batch_hard_triplet_loss(features, identities), expected)


def test_cameras_and_views_count_and_an_unknown_one_is_their_mean():
    side = scrambled(TransReIDModel(reid_config(views=["front", "side", "back"]))).side
    found = side(torch.tensor([1, -1, 0]), torch.tensor([2, 0, -1]))
    torch.testing.assert_close(found, torch.stack([side.table[1, 2], side.table[:, 0].mean(0), side.table[0].mean(0)]))


@pytest.mark.parametrize("kind", ["ours", "vit", "dinov2_with_registers"])
def test_it_starts_from_any_vit(kind):
    if kind == "ours":
        scrambled(PatchViTForImageClassification(vit_config())).save_pretrained("vit")
    else:
        config = hf.AutoConfig.for_model(kind, **BLOCKS, image_size=8, patch_size=4)
        scrambled(hf.AutoModel.from_config(config)).save_pretrained("vit")
    images, vit = torch.randn(2, 3, 8, 8), PatchViTModel.from_pretrained("vit")
    model = TransReIDForReidentification.from_pretrained("vit", num_jigsaw_groups=1)
    # One group of all the patches reads what the last block reads, with a copy of its weights.
    expected = vit(images).last_hidden_state[:, :1].expand(-1, 2, -1)
    torch.testing.assert_close(model.vit(images).last_hidden_state, expected)
    overlapping = TransReIDModel.from_pretrained("vit", image_size=[12, 8], patch_stride=2, cameras=["1"])
    overlapping.save_pretrained("saved")
    tall = torch.randn(1, 3, 12, 8)
    assert overlapping.embeddings.positions.shape[1] == 1 + 5 * 3
    torch.testing.assert_close(
        TransReIDModel.from_pretrained("saved")(tall).pooler_output, overlapping(tall).pooler_output
    )


def test_scores_by_hand_under_the_same_camera_rule():
    # Nearest first. Query 1 skips its own camera's match, and so sees: stranger, match, distractor, match.
    gallery = [(1, 0), (2, 0), (1, 1), (0, 1), (1, 2), (3, 0)]
    queries = [(1, 0), (2, 1), (3, 0)]  # 2 finds its match second; 3 has none from another camera
    angles = np.array([0] * 3 + [0.1 * place for place in range(1, 7)])
    facts = [(*query, QUERY) for query in queries] + [(*item, GALLERY) for item in gallery]
    expected = {"map": ((1 / 2 + 2 / 4) / 2 + 1 / 2) / 2, "rank1": 0, "rank5": 1, "rank10": 1, "num_queries": 2}
    assert scores_of(np.stack([np.cos(angles), np.sin(angles)], 1), facts) == pytest.approx(expected)
    with pytest.raises(ValueError, match="no query has a match"):
        scores_of([[1.0], [1.0]], [(1, 0, BOTH), (1, 0, BOTH)])


def test_without_cameras_chunked_scores_are_scikit_learns(monkeypatch):
    monkeypatch.setattr(retrieval, "_PAIRS_PER_CHUNK", 100)
    vectors, identities = F.normalize(torch.randn(30, 4)).numpy(), np.arange(30) % 5
    others = ~np.eye(30, dtype=bool)
    expected = [
        average_precision_score((identities == identities[row])[others[row]], (vectors @ vectors[row])[others[row]])
        for row in range(30)
    ]
    assert scores_of(vectors, [(identity, -1, BOTH) for identity in identities])["map"] == pytest.approx(
        np.mean(expected)
    )


def test_each_batch_holds_several_images_of_several_identities():
    labels = [0] * 9 + [1] * 8 + [2] * 4 + [3] * 4 + [4]
    rows = ImageRows(Dataset.from_dict({"label": labels}).cast_column("label", ClassLabel(5)))
    sampler, seen = IdentitySampler(rows, 0, 8, 4, num_processes=1), set()
    for epoch in range(8):
        sampler.set_epoch(epoch)
        drawn = [draw.row for draw in sampler]
        assert drawn == [draw.row for draw in sampler]
        assert len(drawn) == len(sampler) == 24
        assert all([*Counter(labels[row] for row in batch).values()] == [4, 4] for batch in np.reshape(drawn, (3, 8)))
        seen.update(drawn)
    assert len(seen) == len(labels)
    with pytest.raises(ValueError, match="2 to 5 identities"):
        IdentitySampler(rows, 0, 24, 4, 1)


def test_market_folders():
    root = write_market_folders(Path("data", "Market-1501"))
    for name in ("bounding_box_test/-1_c1s1_1_00.png", "bounding_box_test/0000_c3s1_1_00.png", "gt_bbox/0001_c1.png"):
        save_image(root / name)
    splits = load_images("data")
    assert [len(split) for split in splits.values()] == [24, 12, 19]
    assert not set(splits["train"]["label"]) & set(splits["validation"]["label"])
    assert (sum(splits["test"]["is_query"]), set(splits["test"]["camera"])) == (3, {1, 2, 3})
    save_image(root / "query" / "holiday.png")
    with pytest.raises(ValueError, match=r"holiday\.png is not named by identity"):
        load_images("data")


def test_unseen_identities_are_found_and_drawn(cli, matcher, market):
    scores = cli("evaluate", matcher, "--data", market).result
    assert (scores["num_queries"], scores["num_images"]) == (3, 18)
    assert scores["map"] > 0.9
    query = market / "query" / "0008_c1s1_000000_00.png"
    record = cli("predict", matcher, query, "--gallery", market / "bounding_box_test", "--top_k", 3).result
    assert [Path(match["path"]).name[:4] for match in record["matches"]] == ["0008"] * 3
    assert Image.open(record["drawing"]).width > 300
    assert "gallery" in cli("predict", matcher, query, fails=True).error


def test_one_folder_for_each_identity(cli, matcher, market):
    for file in market.rglob("*.png"):
        Path("people", file.name[:4]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("people", file.name[:4], file.name[-13:]))
    result = cli(
        "train", "reid", "--model", matcher, "--data", "people", "--output_dir", "run", "--max_steps", 2
    ).result
    assert result["validation"]["num_queries"] == 12
    config = TransReIDConfig.from_pretrained("run")
    assert (config.num_labels, config.cameras) == (7, [])
    refused = cli(
        "train", "classification", "--model", matcher, "--data", "people", "--output_dir", "other", fails=True
    )
    assert "its tasks are reid" in refused.error


def test_no_saved_file_that_is_shared_names_an_identity_and_no_head_is_kept_by_number(matcher):
    for person in range(6):
        for shot in range(4):
            save_image(Path(f"people/Person_Name_{person}/{shot}.png"), noise_image(seed=(person, shot)))
    options = {"max_steps": 1, "learning_rate": 1e-30, "validation_fraction": 0, "per_device_train_batch_size": 8}
    run = train("reid", "people", "run", model=matcher, **options)
    files = [*Path("run").glob("**/config.json"), Path("run/README.md")]
    assert not [file for file in files if "Person_Name" in file.read_text()]

    again = train("reid", "people", model=run, **options, seed=1)  # as many identities, but they may be other people
    assert not torch.equal(again.model.classifier[0][-1].weight, run.model.classifier[0][-1].weight)
