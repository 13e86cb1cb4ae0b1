import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score

from hf_vit_igpt.data.lookalikes import cluster_features


def exposures(num_objects, count, noise=0.4):
    rng = np.random.default_rng(0)
    objects = np.arange(num_objects).repeat(count)
    return rng.normal(size=(num_objects, 128))[objects] + noise * rng.normal(size=(len(objects), 128)), objects


def test_clusters_are_those_of_average_linkage():
    features, objects = exposures(30, 4)
    expected = fcluster(linkage(features - features.mean(0), "average", "cosine"), 0.6, "distance")
    groups = cluster_features(features, np.zeros(120))
    assert adjusted_rand_score(groups, expected) == adjusted_rand_score(groups, objects) == 1


def test_a_class_too_large_for_one_linkage_is_clustered_all_the_same():
    features, objects = exposures(550, 4)
    assert adjusted_rand_score(cluster_features(features, np.zeros(2200)), objects) > 0.98


def test_a_group_is_within_a_class_and_never_most_of_it():
    classes = np.arange(120) % 2
    features, _ = exposures(30, 4)
    groups = cluster_features(features, classes)
    assert not set(groups[classes == 0]) & set(groups[classes == 1])
    tight = np.eye(2)[classes] + 0.01 * np.random.default_rng(0).normal(size=(120, 2))
    assert np.bincount(cluster_features(tight, classes)).max() <= 30
