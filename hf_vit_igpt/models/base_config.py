"""What every config shares: presets, checked values, and reading other libraries' configs."""

from collections.abc import Collection, Sequence
from dataclasses import Field, fields
from typing import Any, ClassVar, Self

from transformers import PreTrainedConfig

from .remote_code import CarriesCode

FORMAT_VERSION = 1
MAX_PATCHES = 256 * 256


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"this model has format version {version}: upgrade hf-vit-igpt to open it")


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = [size, size] if isinstance(size, int) else list(size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"image_size={size} must be a positive whole number, or two: height and width")
    return sides[0], sides[1]


def require_foreign(foreign: dict[str, Any], family: str, **supported: Any) -> None:
    """Refuse another library's config where a setting, or any stage's entry of it, has a value that we lack."""
    for name, value in supported.items():
        given = foreign.get(name)
        if given is not None and any(each != value for each in (given if isinstance(given, list) else [given])):
            raise ValueError(f"this checkpoint has {name}={given}, which {family} lacks")


class PatchGrid:
    """For a config whose images are cut into square patches."""

    patch_size: int

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Rows and columns of patches in an image."""
        if height % self.patch_size or width % self.patch_size:
            raise ValueError(f"patch_size={self.patch_size} does not divide an image of {height}x{width} pixels")
        return self._limited(height, width, height // self.patch_size, width // self.patch_size)

    @staticmethod
    def _limited(height: int, width: int, rows: int, columns: int) -> tuple[int, int]:
        if rows * columns > MAX_PATCHES:
            raise ValueError(
                f"an image of {height}x{width} pixels makes {rows * columns} patches; the limit is {MAX_PATCHES}"
            )
        return rows, columns


class VisionConfig(CarriesCode, PreTrainedConfig):
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    # Model types of transformers whose checkpoints this family opens.
    foreign_types: ClassVar[tuple[str, ...]] = ()
    # The fields under which this family's classifier is a plain linear layer, with a bias, on pooled features.
    probe_fields: ClassVar[dict[str, Any]] = {}

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_format(self.format_version)
        for field in self.own_fields():  # so that a config equals the one that JSON gives back
            if isinstance(value := getattr(self, field.name), tuple | list):
                setattr(self, field.name, list(value))
        super().__post_init__(**kwargs)
        self.label2id = {name: index for index, name in self.id2label.items()}

    @classmethod
    def own_fields(cls) -> list[Field]:
        """The fields that describe the architecture, without those that every transformers config has."""
        inherited = {field.name for field in fields(VisionConfig)}
        return [field for field in fields(cls) if field.name not in inherited]

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        """The config of a named size, such as `vit-tiny`, with any field overridden."""
        if name not in cls.presets:
            raise ValueError(f"unknown preset {name!r}; {cls.__name__} has {', '.join(cls.presets)}")
        known = {field.name for field in fields(cls)} | {"num_labels", "attn_implementation"}
        if unknown := sorted(set(overrides) - known):
            raise ValueError(f"{cls.__name__} has no field {', '.join(unknown)}")
        return cls(**{**cls.presets[name], **overrides})

    @classmethod
    def suited_to(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        """Fields that fit a preset to a data set. `image_size` is None where its images differ in size."""
        return {}

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        """Our fields for a config of one of `foreign_types`."""
        raise NotImplementedError

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> tuple[dict, dict]:
        saved, kwargs = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        model_type = saved.get("model_type")
        if model_type in cls.foreign_types:
            kept = {key: saved[key] for key in ("id2label", "problem_type", "dtype", "torch_dtype") if key in saved}
            return {**kept, **cls.translate(saved), "model_type": cls.model_type}, kwargs
        if model_type != cls.model_type:
            found = f"holds a {model_type!r} model" if model_type else "has no config.json with a model_type"
            opened = ", ".join((cls.model_type, *cls.foreign_types))
            raise ValueError(f"{pretrained_model_name_or_path} {found}; {cls.__name__} opens {opened}")
        return saved, kwargs

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # transformers sets overrides after construction, where they would escape the checks.
        names = [field.name for field in cls.own_fields()] + ["id2label"]
        overrides = {name: kwargs.pop(name) for name in names if name in kwargs}
        merged = {**config_dict, **overrides}
        num_labels = kwargs.get("num_labels")
        if num_labels is not None and merged.get("id2label") and len(merged["id2label"]) != num_labels:
            if "id2label" in overrides:
                raise ValueError(f"num_labels={num_labels}, but id2label has {len(merged['id2label'])} names")
            merged.update(id2label=None, label2id=None)
        return super().from_dict(merged, **kwargs)

    @property
    def class_names(self) -> list[str]:
        return [str(self.id2label[index]) for index in range(self.num_labels)]

    def insides_wanted(self, hidden_states: bool | None, attentions: bool | None) -> tuple[bool, bool, bool]:
        """Whether a call keeps hidden states and attention weights, and must attend explicitly."""
        hidden_states = self.output_hidden_states if hidden_states is None else hidden_states
        attentions = self.output_attentions if attentions is None else attentions
        # The fused kernel returns no weights.
        return hidden_states, attentions, attentions or self._attn_implementation == "eager"

    def _require_at_least(self, minimum: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < minimum:
                raise ValueError(f"{name}={value!r} must be a whole number of at least {minimum}")

    def _require_per_stage(self, minimum: int, *names: str) -> None:
        num_stages = len(getattr(self, names[0]))
        for name in names:
            values = getattr(self, name)
            if not values or len(values) != num_stages or min(values) < minimum:
                raise ValueError(f"{name}={values} must have {num_stages} numbers, one a stage, of at least {minimum}")

    def _require_share(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name}={getattr(self, name)} must be at least 0 and under 1")

    def _require_choice(self, name: str, choices: Collection[Any]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name}={getattr(self, name)!r} must be one of {', '.join(map(str, choices))}")

    def _check_blocks(self) -> None:
        self._require_at_least(1, "hidden_size", "num_attention_heads")
        self._require_at_least(0, "num_hidden_layers")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"hidden_size={self.hidden_size} cannot be split into {self.num_attention_heads} heads")
        self.intermediate_size: int | None = self.intermediate_size or 4 * self.hidden_size
        self._require_at_least(1, "intermediate_size")
