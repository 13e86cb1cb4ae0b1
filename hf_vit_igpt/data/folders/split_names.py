"""The names of splits, and which folders are split folders."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from .names import CONTAINER_WORDS, MASK_WORDS, is_dataset_part, letter_words, words_of

Names = tuple[str, ...]  # those that lead from the data's folder to a folder in it

_SPLIT_WORD = re.compile(
    r"(train(?:ing)?(?:val|test)?|val(?:id|idation)?|dev|test(?:ing)?|query|gallery)(?:list|set|data|dataset|images|imgs|crop)?"
)
_SPLIT_OF_PREFIX = {"tra": "train", "val": "validation", "dev": "validation", "tes": "test"}
# These have other meanings too, as in `list_eval_partition`, so they name a split only in a plain name.
_SPLIT_OF_LOOSE_WORD = {"eval": "validation", "evaluation": "validation", "holdout": "test", "heldout": "test"}
_SPLIT_OF_ABBREVIATION = {"tr": "train", "vd": "validation", "te": "test", "ts": "test"}
# Lists may name three more subsets. Each belongs to a split.
SPLIT_OF_SUBSET = {"trainval": "train", "query": "test", "gallery": "test"}
_TRANSLATIONS = {
    "train": "trainingsdaten trainingsbilder trainingsset entrenamiento entraînement entrainement apprentissage treino "
    "treinamento addestramento trening eğitim egitim latih обучение 训练 训练集 訓練 訓練集 学習 학습",
    "val": "validierung validierungsdaten validación validacion validação validacao validazione validatie walidacja "
    "doğrulama validasi валидация 验证 验证集 驗證 驗證集 検証 검증",
    "test": "testdaten testbilder prueba pruebas teste testes prova uji тест 测试 测试集 測試 測試集 テスト 테스트",
}
_ENGLISH_WORD = {word: english for english, words in _TRANSLATIONS.items() for word in words.split()}


def _are_plain(words: Iterable[str]) -> bool:
    """Whether the other words of a split's name say only what it holds, as in `val_images_2`."""
    return all(word.isdecimal() or word in CONTAINER_WORDS | MASK_WORDS for word in words)


@lru_cache(4096)
def parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split or subset that a name such as `val2017` or `train_val_list` stands for, and its other words."""
    subsets = set()
    others = []
    for word in words_of(re.sub(r"(?i)(?<=test)[-_]dev", "", name)):  # a benchmark's test-dev is a test split
        if match := _SPLIT_WORD.fullmatch(_ENGLISH_WORD.get(word, word)):
            subsets.add(_SPLIT_OF_PREFIX.get(match[1][:3], match[1]))
            subsets.update(_SPLIT_OF_PREFIX[end] for end in ("val", "tes") if end in match[1][3:])
        else:
            others.append(word)
    loose = [word for word in others if word in _SPLIT_OF_LOOSE_WORD]
    if not subsets and len(loose) == 1 and _are_plain(set(others) - set(loose)):
        others.remove(loose[0])
        subsets.add(_SPLIT_OF_LOOSE_WORD[loose[0]])
    if subsets == {"train", "validation"}:
        return "trainval", tuple(others)
    return (subsets.pop() if len(subsets) == 1 else None), tuple(others)


def subset_named(name: str) -> str | None:
    return parse_split_name(name)[0]


def _find_abbreviated_splits(siblings: Iterable[str]) -> dict[str, str]:
    """`DUTS-TR` beside `DUTS-TE`, or `imagesTr` beside `labelsTr`, where no folder is named otherwise."""
    words = {name: words_of(name.rstrip("0123456789")) for name in siblings}
    if not all(len(own) > 1 and own[-1] in _SPLIT_OF_ABBREVIATION for own in words.values()):
        return {}
    splits = {name: _SPLIT_OF_ABBREVIATION[own[-1]] for name, own in words.items()}
    are_plain = all(_are_plain(own[:-1]) for own in words.values())
    return splits if are_plain or len(set(splits.values())) > 1 else {}


def _find_splits_among(siblings: dict[str, bool]) -> dict[str, str]:
    """The split of each of these folders that is one. A sibling's value says whether images lie directly in it."""
    if abbreviated := _find_abbreviated_splits(siblings):
        return abbreviated
    loosely_named = {name for name in siblings if letter_words(name) & _SPLIT_OF_LOOSE_WORD.keys()}
    taken = {subset_named(name) for name in siblings.keys() - loosely_named}
    splits = {}
    plain = {}
    for name in siblings:
        subset, others = parse_split_name(name)
        if name in loosely_named and subset in taken:
            continue  # `eval` beside `val` is not the validation split
        if subset and subset not in ("query", "gallery"):
            splits[name] = SPLIT_OF_SUBSET.get(subset, subset)
            if _are_plain(others):
                plain[name] = splits[name]
    if len(set(splits.values())) > 1 and 2 * len(splits) >= len(siblings):
        return splits  # `seg_train` beside `seg_test`; among many classes, `bullet_train` is none
    beside = [name for name in siblings if siblings[name] and name not in plain]
    has_classes = beside and not any(map(is_dataset_part, beside))
    if len(plain) == 1 and has_classes and all(siblings[name] for name in plain):
        return {}  # `train` beside `bus`
    return plain


def find_split_folders(folders: Iterable[Names], holding_images: Collection[Names]) -> dict[Names, str]:
    """The split of each split folder, among these folders and those above them."""
    children: dict[Names, dict[str, bool]] = defaultdict(dict)
    for names in folders:
        for depth, name in enumerate(names):
            children[names[:depth]][name] = names[: depth + 1] in holding_images
    splits = {parent: _find_splits_among(siblings) for parent, siblings in children.items()}
    for parent, siblings in children.items():
        classes = [(*parent, name) for name in siblings if name not in splits[parent] and not is_dataset_part(name)]
        # A lone `cat/test/` belongs to its class, unless every class has a split or one is split in two.
        counts = [len(splits.get(each, ())) for each in classes]
        if 0 in counts and max(counts) < 2:
            splits |= {each: {} for each in classes}
    return {(*parent, name): split for parent, own in splits.items() for name, split in own.items()}
