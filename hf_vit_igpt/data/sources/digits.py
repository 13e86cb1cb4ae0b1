"""The built-in dataset: scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998), 8x8 pixels."""

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import fromarray
from sklearn.model_selection import train_test_split


def load_digits() -> dict[str, Dataset]:
    from sklearn import datasets as sklearn_datasets  # slow to import, and few commands need it

    digits = sklearn_datasets.load_digits()
    images = (digits.images * 255 / 16).round().astype(np.uint8)
    features = Features({"image": Image(), "label": ClassLabel(names=list("0123456789"))})
    whole = Dataset.from_dict({"image": list(map(fromarray, images)), "label": digits.target}, features)
    train, test = train_test_split(np.arange(len(whole)), test_size=360, random_state=0, stratify=digits.target)
    return {"train": whole.select(train), "test": whole.select(test)}
