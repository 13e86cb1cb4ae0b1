"""What every config shares: presets, checked values, and reading other libraries' configs."""

import copy
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.nn import functional as F
from transformers import CONFIG_MAPPING, PreTrainedConfig

from .adapters import register_default_target_modules
from .errors import InputError
from .migrations import FORMAT_VERSION, migrate
from .remote_code import LOCAL_PATH, LOCAL_PATHS_FILE, CarriesCode, is_local_path, read_json

MAX_PATCHES = 256 * 256
REGRESSION = "regression"  # a `problem_type`
_TARGET_SCALE = ("target_mean", "target_std")
# Fields of stock configs that change no logit and no weight.
_HARMLESS_STOCK_FIELDS = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = [size, size] if isinstance(size, int) else list(size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise InputError(f"image_size={size} must be a positive whole number, or two: height and width")
    return sides[0], sides[1]


def require_foreign(foreign: dict[str, Any], family: str, **supported: Any) -> None:
    """Refuse another library's config where a setting, or any stage's entry of it, has a value that we lack."""
    for name, value in supported.items():
        given = foreign.get(name)
        per_stage = given if isinstance(given, list) else [given]
        if given is not None and any(each != value for each in per_stage):
            raise InputError(f"this checkpoint has {name}={given}, which {family} lacks")


def check_num_patches(num_patches: int, height: int, width: int) -> None:
    if num_patches > MAX_PATCHES:
        raise InputError(f"an image of {height}x{width} pixels makes {num_patches} patches; the limit is {MAX_PATCHES}")


class PatchGrid:
    """For a config whose images are cut into square patches."""

    image_size: Any
    patch_size: int

    @property
    def _has_whole_patches(self) -> bool:
        return True

    def count_patches(self) -> int:
        """In an image of the config's own size."""
        num_rows, num_columns = self.patch_grid(*height_and_width(self.image_size))
        return num_rows * num_columns

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns of patches in an image."""
        has_remainder = height % self.patch_size > 0 or width % self.patch_size > 0
        if min(height, width) < self.patch_size or (has_remainder and self._has_whole_patches):
            raise InputError(f"patch_size={self.patch_size} does not divide an image of {height}x{width} pixels")
        rows = height // self.patch_size
        columns = width // self.patch_size
        check_num_patches(rows * columns, height, width)
        return rows, columns

    def resize_to_patches(self, image: Tensor) -> Tensor:
        """Resize (channels, height, width) to whole patches. A processor that keeps the aspect ratio may not."""
        height, width = (max(1, round(side / self.patch_size)) * self.patch_size for side in image.shape[-2:])
        if image.shape[-2:] == (height, width) or not self._has_whole_patches:
            return image
        return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


class VisionConfig(CarriesCode, PreTrainedConfig):
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    # Model types of transformers whose checkpoints this family loads.
    foreign_types: ClassVar[tuple[str, ...]] = ()
    # The one among them that a user would know this family's config from.
    stock_type: ClassVar[str | None] = None
    # Fields that name another model. A local folder is saved as LOCAL_PATH, and its path in a file that stays local.
    source_fields: ClassVar[tuple[str, ...]] = ()
    # Fields that only some heads read, by each head's Auto class. `train` refuses them for any other head.
    head_fields: ClassVar[dict[str, tuple[str, ...]]] = {}

    format_version: int = FORMAT_VERSION
    task: str | None = None  # the task that the model was trained for
    num_ood_directions: int = 0  # of a classifier's out-of-distribution detector; 0 if it has none
    has_label_thresholds: bool = False  # whether a multi-label model has a threshold of its own for each label
    has_intervals: bool = False  # whether a regression model has prediction intervals
    num_profiled_channels: int = 0  # whose activation ranges the model's speed profile holds; 0 if it has none
    # A regression head works in standardized units, and the model gives `head * target_std + target_mean`.
    target_mean: list[float] | None = None
    target_std: list[float] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        is_saved = "model_type" in kwargs or "_name_or_path" in kwargs  # a saved config opens whatever it holds
        if not is_saved:
            self._refuse_stock_fields(kwargs)
        if self.format_version != FORMAT_VERSION:  # a composite model builds its parts' configs without `from_dict`
            kwargs = self._migrate_in_place(kwargs)
        for field in self.own_fields():
            value = getattr(self, field.name)
            if isinstance(value, tuple | list):  # so that a config equals the one that JSON gives back
                setattr(self, field.name, list(value))
        super().__post_init__(**kwargs)
        self.label2id = {name: index for index, name in self.id2label.items()}
        self._check_target_scale()

    def _check_target_scale(self) -> None:
        if self.target_mean is None and self.target_std is None:
            return
        lengths = {len(self.target_mean or ()), len(self.target_std or ())}
        if lengths != {self.num_labels} or not all(std > 0 for std in self.target_std or ()):
            raise InputError(f"target_mean and target_std need {self.num_labels} numbers each, and target_std over 0")

    @classmethod
    def _refuse_stock_fields(cls, settings: dict[str, Any]) -> None:
        """Refuse a field that only the family's stock config has, such as `n_layer`, unless it has its default."""
        if not settings or cls.stock_type is None:
            return
        stock_class = CONFIG_MAPPING[cls.stock_type]
        for field in fields(stock_class):
            if hasattr(cls, field.name) or field.name in _HARMLESS_STOCK_FIELDS:
                continue
            if settings.get(field.name) not in (None, field.default):
                ours = ", ".join(each.name for each in cls.own_fields())
                raise InputError(f"{field.name} is a field of {stock_class.__name__}; {cls.__name__} has {ours}")

    def _migrate_in_place(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Update the fields, and return the migrated settings that are no fields."""
        names = [field.name for field in fields(self)]
        values = {name: getattr(self, name) for name in names}
        settings = _migrated_settings(values | kwargs | {"model_type": self.model_type})
        for name in names:
            setattr(self, name, settings.pop(name))
        return settings

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        """The family's models, each with its own Auto class.

        A family imports them inside this method, because their modules import the config. transformers follows those
        imports too, so every saved model carries the code of all its family's heads.
        """
        return ()

    def to_dict(self) -> dict[str, Any]:
        # PEFT calls this just before it looks up the model type, and has no other hook for an outside model.
        register_default_target_modules(self.model_type)
        return super().to_dict()

    @classmethod
    def own_fields(cls) -> list[Field]:
        """The fields that describe the architecture, without those that every transformers config has."""
        inherited = {field.name for field in fields(VisionConfig)}
        return [field for field in fields(cls) if field.name not in inherited]

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """The config of a named size, such as `vit-tiny`, with any field overridden."""
        if name not in cls.presets:
            raise InputError(f"unknown preset {name!r}; {cls.__name__} has {', '.join(cls.presets)}")
        known = {field.name for field in fields(cls)} | {"num_labels", "attn_implementation"}
        unknown = sorted(set(overrides) - known)
        if unknown:
            raise InputError(f"{cls.__name__} has no field {', '.join(unknown)}")
        return cls(**{**cls.presets[name], **overrides})

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        """Fields that fit a preset to a dataset. `image_size` is None where its images differ in size."""
        return {}

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        """Our fields for a config of one of `foreign_types`."""
        raise NotImplementedError

    @classmethod
    def import_rules(cls) -> list[Any]:
        """transformers' `WeightRenaming` and `WeightConverter` rules for a checkpoint of one of `foreign_types`."""
        raise NotImplementedError

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> tuple[dict, dict]:
        saved, kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        saved = _migrated_settings(saved)
        model_type = saved.get("model_type")
        if model_type in cls.foreign_types:
            kept = {key: saved[key] for key in ("id2label", "problem_type", "dtype", "torch_dtype") if key in saved}
            return {**kept, **cls.translate(saved), "model_type": cls.model_type}, kwargs
        if model_type != cls.model_type:
            found = f"holds a {model_type!r} model" if model_type else "has no config.json with a model_type"
            known = ", ".join((cls.model_type, *cls.foreign_types))
            raise InputError(f"{pretrained_model_name_or_path} {found}; {cls.__name__} loads {known}")
        paths = read_json(Path(pretrained_model_name_or_path, LOCAL_PATHS_FILE))
        hidden = [name for name in cls.source_fields if saved.get(name) == LOCAL_PATH]
        return saved | {name: paths.get(name, LOCAL_PATH) for name in hidden}, kwargs

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the config with its family's code, and without the paths of local folders."""
        self._check_room_for_code(save_directory)
        public = copy.copy(self)
        if self._auto_class is not None:
            auto_map = {model._auto_class: model._code_reference() for model in self.model_classes()}
            public.auto_map = auto_map | getattr(self, "auto_map", {})
        paths = {name: getattr(self, name) for name in self.source_fields if is_local_path(getattr(self, name))}
        public.update(dict.fromkeys(paths, LOCAL_PATH))
        super(VisionConfig, public).save_pretrained(save_directory, *args, **kwargs)
        if paths:
            absolute = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items()}
            Path(save_directory, LOCAL_PATHS_FILE).write_text(json.dumps(absolute))

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        cls._refuse_stock_fields(kwargs)
        # transformers sets overrides after construction, where they would escape the checks.
        names = [field.name for field in cls.own_fields()] + ["id2label", *_TARGET_SCALE]
        overrides = {name: kwargs.pop(name) for name in names if name in kwargs}
        saved = _migrated_settings(config_dict)
        num_labels = kwargs.get("num_labels")
        if saved.get("target_mean"):
            num_outputs = num_labels or len(overrides.get("id2label") or saved["target_mean"])
            if num_outputs != len(saved["target_mean"]) or kwargs.get("problem_type", REGRESSION) != REGRESSION:
                saved |= dict.fromkeys(_TARGET_SCALE)  # the new head has other outputs
        merged = saved | overrides
        if num_labels is not None and merged.get("id2label") and len(merged["id2label"]) != num_labels:
            if "id2label" in overrides:
                raise InputError(f"num_labels={num_labels}, but id2label has {len(merged['id2label'])} names")
            merged.update(id2label=None, label2id=None)
        return super().from_dict(merged, **kwargs)

    @property
    def probe_fields(self) -> dict[str, Any]:
        """The fields that make this family's classifier a linear probe: one layer with a bias, on pooled features."""
        return {}

    @property
    def class_names(self) -> list[str]:
        return [str(self.id2label[index]) for index in range(self.num_labels)]

    @property
    def is_regression(self) -> bool:
        """Whether a classifier's outputs are numbers. As in transformers' loss, a lone output is one by default."""
        return self.problem_type == REGRESSION or (self.problem_type is None and self.num_labels == 1)

    def to_target_units(self, head_outputs: Tensor) -> Tensor:
        """A regression head's (batch, targets) in the targets' own units. A classifier's logits pass unchanged."""
        if self.target_mean is None or self.target_std is None:
            return head_outputs
        outputs = head_outputs.float()  # half precision has too few digits for a value such as a year
        return outputs * outputs.new_tensor(self.target_std) + outputs.new_tensor(self.target_mean)

    def to_head_units(self, values: Tensor) -> Tensor:
        """The inverse of `to_target_units`."""
        if self.target_mean is None or self.target_std is None:
            return values
        values = values.float()
        return (values - values.new_tensor(self.target_mean)) / values.new_tensor(self.target_std)

    def resize_to_patches(self, image: Tensor) -> Tensor:
        """Bring a processor's (channels, height, width) image to a size that the model reads."""
        return image

    def _require_at_least(self, minimum: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise InputError(f"{name}={value!r} must be a whole number of at least {minimum}")

    def _require_per_stage(self, minimum: int, *names: str) -> None:
        num_stages = len(getattr(self, names[0]))
        for name in names:
            values = getattr(self, name)
            if not values or len(values) != num_stages or min(values) < minimum:
                raise InputError(f"{name}={values} must have {num_stages} numbers, one a stage, of at least {minimum}")

    def _require_fraction(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name}={getattr(self, name)} must be at least 0 and under 1")

    def _require_choice(self, name: str, choices: Collection[Any]) -> None:
        if getattr(self, name) not in choices:
            raise InputError(f"{name}={getattr(self, name)!r} must be one of {', '.join(map(str, choices))}")

    def _check_blocks(self) -> None:
        self._require_at_least(1, "hidden_size", "num_attention_heads")
        self._require_at_least(0, "num_hidden_layers")
        if self.hidden_size % self.num_attention_heads:
            raise InputError(f"hidden_size={self.hidden_size} cannot be split into {self.num_attention_heads} heads")
        self.intermediate_size: int | None = self.intermediate_size or 4 * self.hidden_size
        self._require_at_least(1, "intermediate_size")

    def _check_rotary(self) -> None:
        if self.rotary_base is None:
            return
        head_width = self.hidden_size // self.num_attention_heads
        if self.rotary_base <= 0 or head_width % 4:
            raise InputError(f"rotary_base={self.rotary_base} must be over 0, and needs heads a multiple of 4 wide")

    def _changed_fields(self, *names: str) -> list[str]:
        """Those of these fields that differ from their defaults."""
        return [name for name in names if getattr(self, name) != self.__dataclass_fields__[name].default]


def _migrated_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """In memory a config holds its local paths. `save_pretrained` hides them again."""
    migrated = migrate(saved)
    return migrated.settings | migrated.local_paths
