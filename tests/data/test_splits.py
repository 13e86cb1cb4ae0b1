import numpy as np
import pytest
from datasets import ClassLabel, Dataset

from hf_vit_igpt.data.splits import GROUP, assign_folds, with_validation


def table(labels, **columns):
    dataset = Dataset.from_dict({"row": range(len(labels)), "label": labels, **columns})
    return dataset.cast_column("label", ClassLabel(num_classes=max(labels) + 1))


def test_the_split_without_groups_is_the_one_that_saved_runs_were_trained_on():
    splits = with_validation({"train": table([0, 1, 2] * 15 + [3, 3, 4])}, 0.1, seed=0)
    assert splits["validation"]["row"][:] == [6, 7, 8, 33, 34, 38, 46]


def test_whole_groups_are_held_out_and_a_class_keeps_its_only_group():
    groups = np.arange(126) // 6
    labels = np.where(groups == 20, 2, groups % 2).tolist()
    splits = with_validation({"train": table(labels, **{GROUP: groups})}, 0.2, seed=0)
    assert not set(splits["train"][GROUP]) & set(splits["validation"][GROUP])
    assert np.bincount(splits["validation"]["label"][:]).tolist() == [12, 12]


def test_folds_have_whole_groups_and_the_same_mix_of_classes():
    groups = np.arange(60) // 2
    classes = (groups < 10).astype(int)
    folds = assign_folds(groups, classes, 5, seed=0)
    assert np.array_equal(folds[::2], folds[1::2])
    assert [np.bincount(classes[folds == fold]).tolist() for fold in range(5)] == [[8, 4]] * 5
    assert not np.array_equal(folds, assign_folds(groups, classes, 5, seed=1))


@pytest.mark.parametrize(("num_images", "sizes"), [(3, [1] * 3), (10, [2] * 5)])
def test_assign_folds_classes_with_one_image_each(num_images, sizes):
    assert np.bincount(assign_folds(np.arange(num_images), np.arange(num_images), 5, seed=0)).tolist() == sizes


def test_folds_of_many_classes_keep_groups_whole_and_have_every_class():
    classes = np.arange(450).repeat(3)
    groups = np.arange(len(classes))
    groups[-1] = 0  # a group with the first class and the last
    folds = assign_folds(groups, classes, 3, seed=0)
    assert folds[0] == folds[-1]
    assert (np.sort(folds.reshape(450, 3)[:-1]) == [0, 1, 2]).all()
