import numpy as np
import pytest
import torch
from tiny import noise_image

from hf_vit_igpt import PatchViTImageProcessor
from hf_vit_igpt.data.augmentation import Augmentation, Augmenter

PROCESSOR = PatchViTImageProcessor(16)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_crop_area": 0.3},
        {"random_shift": 2},
        {"horizontal_flip": 0.5},
        {"color_jitter": 0.4},
        {"randaugment_magnitude": 9},
        {"random_erasing": 0.5},
    ],
    ids=str,
)
def test_each_setting_varies_the_image_and_none_does_by_default(settings):
    pixels = PROCESSOR.read(noise_image(20, 30))
    original = pixels.clone()
    frames = torch.stack([Augmenter(Augmentation(**settings), PROCESSOR)(pixels)[0] for _ in range(12)])
    assert frames.shape == (12, 3, 16, 16)
    assert len(frames.unique(dim=0)) > 1
    assert torch.equal(pixels, original)
    assert torch.equal(Augmenter(Augmentation(), PROCESSOR)(pixels)[0], PROCESSOR.resize_and_crop(pixels))


def test_a_mask_moves_with_its_image():
    mask = torch.from_numpy(np.kron(np.random.default_rng(0).integers(0, 200, (5, 7)), np.ones((6, 6), int)))
    settings = Augmentation(min_crop_area=0.2, random_shift=3, horizontal_flip=0.5)
    augment = Augmenter(settings, PatchViTImageProcessor(16, resample=0))
    for _ in range(20):
        frame, ids = augment(mask.to(torch.uint8).expand(3, -1, -1), mask)
        assert torch.equal(frame[0].long(), ids)


@pytest.mark.parametrize("settings", [{"mixup_alpha": 1.0}, {"cutmix_alpha": 1.0}], ids=str)
def test_mixed_labels_match_mixed_pixels(settings):
    frames = [torch.full((3, 16, 16), shade, dtype=torch.uint8) for shade in (0, 255)]
    shares = []
    for _ in range(5):
        mixed, targets = Augmenter(Augmentation(**settings), PROCESSOR).mix(frames, torch.eye(2))
        torch.testing.assert_close(torch.stack(mixed).mean((1, 2, 3)), targets[:, 1])
        shares.append(targets[0, 1].item())
    assert len(set(shares)) > 1
