"""A summary of the training images' features, to tell when an image is unlike them all."""

import base64
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_CENTRES, _IMAGES_PER_CENTRE = 64, 16
_ROUNDS = 10


class Familiarity(NamedTuple):
    centres: Tensor  # (centres, features), of unit length
    threshold: float  # of the cosine with the nearest

    @classmethod
    def fit(cls, features: Tensor, held_out: Tensor) -> Self:
        """The threshold lies as far below the 5th percentile as that lies below the median."""
        from sklearn.cluster import kmeans_plusplus  # predicting has no need of it

        points = F.normalize(features)
        count = int(np.clip(len(points) // _IMAGES_PER_CENTRE, 1, _MOST_CENTRES))
        sums = torch.from_numpy(kmeans_plusplus(points.numpy(), count, random_state=0)[0])
        for _ in range(_ROUNDS):
            nearest = (points @ F.normalize(sums).T).argmax(1)
            sums = torch.zeros_like(sums).index_add(0, nearest, points)
        sizes = nearest.bincount(minlength=count)
        kept = sizes >= min(3, int(sizes.max()))  # so that no centre is one image's own features
        # Each training image is compared with centres that it has no part in.
        cosines = points @ F.normalize(sums).T
        cosines[range(len(points)), nearest] = F.cosine_similarity(points, sums[nearest] - points)
        centres = F.normalize(sums[kept])
        seen = torch.cat([cosines[:, kept].amax(1), cls(centres, 0).similarity(held_out)])
        low, median = seen.quantile(torch.tensor([0.05, 0.5])).tolist()
        return cls(centres, low - max(median - low, 0.01))

    def similarity(self, features: Tensor) -> Tensor:
        return (F.normalize(features.float().cpu()) @ self.centres.T).amax(1)

    def is_unfamiliar(self, features: Tensor) -> list[bool]:
        return (self.similarity(features) < self.threshold).tolist()

    def to_dict(self) -> dict:
        packed = base64.b64encode(self.centres.numpy().astype("<f2").tobytes()).decode()
        return {"threshold": self.threshold, "num_centres": len(self.centres), "centres": packed}

    @classmethod
    def from_dict(cls, saved: dict) -> Self:
        values = np.frombuffer(base64.b64decode(saved["centres"]), "<f2").astype(np.float32)
        return cls(torch.from_numpy(values).view(saved["num_centres"], -1), saved["threshold"])
