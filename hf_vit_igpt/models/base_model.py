"""What every model shares: initialisation, saving, strict loading, and the structure that training needs."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

from .adapters import find_adapter_base
from .base_config import VisionConfig
from .calibration import LabelThresholds, PredictionIntervals
from .errors import InputError, summarize_keys
from .layers import MultiHeadAttention
from .logs import suppress_logs
from .migrations import migrate
from .ood import OODDetector
from .remote_code import CarriesCode
from .saving import apply_umask_to_weights, move_saved_model
from .speed_profile import SpeedProfile

logger = logging.getLogger(__name__)

# The modules that are fitted to a trained model. They hold only buffers, and further training makes them stale.
FITTED_PARTS = ("ood_detector", "label_thresholds", "intervals", "speed_profile")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# With another value for one of these fields the weights still load, but they mean something else.
_SILENT_FIELDS = (
    "num_attention_heads",
    "stage_heads",
    "num_inner_heads",
    "hidden_act",
    "rotary_base",
    "norm_class_token_only",
    "pixel_order",
    "attention_window",
)


class VisionPreTrainedModel(CarriesCode, PreTrainedModel):
    """A backbone under `base_model_prefix`. The modules beside it are the head."""

    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    # Losses are means over a batch, so Trainer must divide by the number of accumulation steps itself.
    accepts_loss_kwargs = False
    # No `forward` argument but `labels` may have "label" in its name: Trainer would expect it in every batch.

    # Fields that change what the classifier reads, so a saved classifier is stale once they change.
    _classifier_fields: ClassVar[tuple[str, ...]] = ()
    # Fields whose tensors `_adapt` reshapes after loading.
    _adaptable_fields: ClassVar[tuple[str, ...]] = ()
    # Children of the backbone that, like a head, may be newly initialised when the class or the config changes.
    _added_parts: ClassVar[tuple[str, ...]] = ()
    # Tensors that an argument of the constructor adds, and that any checkpoint may therefore lack.
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    # The outputs of a head that are scored and exported.
    main_outputs: ClassVar[tuple[str, ...]] = ("logits",)
    # The methods through which inference runs.
    _inference_methods: ClassVar[tuple[str, ...]] = ("forward",)
    # Whether a training step may leave some parameters without a gradient.
    skips_parameters: bool = False
    # The tensors that `from_pretrained` found no weights for.
    untrained_keys: frozenset[str] = frozenset()

    def post_init(self) -> None:
        self.ood_detector: OODDetector | None = None
        if self.config.num_ood_directions and self._num_classifier_features:
            directions = torch.zeros(self.config.num_ood_directions, self._num_classifier_features)
            self.ood_detector = OODDetector(directions, threshold=0.0)
        self.label_thresholds: LabelThresholds | None = None
        if self.config.has_label_thresholds and self._num_classifier_features:
            self.label_thresholds = LabelThresholds(self.config.num_labels)
        self.intervals: PredictionIntervals | None = None
        if self.config.has_intervals and self._num_classifier_features:
            self.intervals = PredictionIntervals(self.config.num_labels)
        self.speed_profile: SpeedProfile | None = None
        if self.config.num_profiled_channels and self.base_model is not self:
            self.speed_profile = SpeedProfile(self.config.num_profiled_channels)
        for module in self.modules():
            if isinstance(module, MultiHeadAttention):
                module.config = self.config
        super().post_init()

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """transformers guesses this from a model's source file, which does not hold our attention layers."""
        return True

    def _init_weights(self, module: nn.Module) -> None:
        # Each rule belongs to a leaf layer, because transformers skips modules that own no tensor.
        if hasattr(module, "initialize"):
            module.initialize()  # type: ignore[operator]
        elif isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.Embedding):
            std = getattr(module, "init_std", None)
            if std is None:
                initialization.xavier_uniform_(module.weight)
            else:
                initialization.normal_(module.weight, std=std)
            if getattr(module, "bias", None) is not None:
                initialization.zeros_(module.bias)
        else:
            super()._init_weights(module)

    # The structure that training needs

    def depth_groups(self) -> list[nn.Module]:
        """The backbone's parts from the input up, for layer-wise learning-rate decay."""
        return [self.base_model.embeddings, *self.base_model.blocks]

    def pretrained_part(self) -> nn.Module:
        """The module that `backbone_learning_rate` applies to."""
        return self.base_model

    def load_pretrained_part(self) -> None:
        """Load the weights that a preset starts from, if it has any."""

    def no_decay_parameters(self) -> set[str]:
        """Tokens, positions, scales and biases: everything but the matrices of linear and convolution layers."""
        matrices = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
        decayed = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, matrices)}
        return {name for name, _ in self.named_parameters()} - decayed

    def count_loss_pixels(self, batch: Mapping[str, Any]) -> Tensor | None:
        """How many pixels of each image the loss counts, (batch,), or None if it averages over images.

        A model that counts pixels takes `loss_denominator` in `forward`, to divide their summed loss by.
        """
        return None

    def head_modules(self) -> list[nn.Module]:
        if self.base_model is self:
            return []
        others = (self.base_model_prefix, *FITTED_PARTS)
        return [child for name, child in self.named_children() if name not in others]

    def freeze_backbone(self) -> None:
        """Freeze the backbone, except for the parts of it that may be untrained."""
        for name, parameter in self.base_model.named_parameters():
            if name.split(".")[0] not in self._added_parts:
                parameter.requires_grad_(False)

    def _class_layers(self) -> list[nn.Module]:
        """The layers that have weights for each class."""
        return [self.classifier] if hasattr(self, "classifier") else []

    def _class_weight_names(self) -> set[str]:
        weights = {parameter for layer in self._class_layers() for parameter in layer.parameters()}
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def reset_classifier(self) -> None:
        """Initialise the classifier again, for the same number of different classes."""
        for layer in self._class_layers():
            for parameter in layer.parameters():
                parameter._is_hf_initialized = False  # type: ignore[attr-defined]
            layer.apply(self._init_weights)
        self.untrained_keys |= self._class_weight_names()
        self.remove_fitted_parts()

    # What is fitted after training

    @property
    def _num_classifier_features(self) -> int | None:
        """The width of what a linear `classifier` reads, or None if the model has no such layer."""
        return getattr(getattr(self, "classifier", None), "in_features", None)

    @property
    def _buffer_device(self) -> torch.device:
        is_offloaded = self.device.type == "meta"
        return torch.device("cpu") if is_offloaded else self.device

    def set_label_thresholds(self, thresholds: LabelThresholds | None) -> None:
        """Attach the thresholds of a multi-label model. They are saved with the weights."""
        self.label_thresholds = None if thresholds is None else thresholds.to(self._buffer_device)
        self.config.has_label_thresholds = thresholds is not None

    def set_intervals(self, intervals: PredictionIntervals | None) -> None:
        """Attach the prediction intervals of a regression model. They are saved with the weights."""
        self.intervals = None if intervals is None else intervals.to(self._buffer_device)
        self.config.has_intervals = intervals is not None

    def set_speed_profile(self, profile: SpeedProfile | None) -> None:
        """Attach what the `fast` mode of `optimize` needs. It is saved with the weights."""
        self.speed_profile = None if profile is None else profile.to(self._buffer_device)
        self.config.num_profiled_channels = 0 if profile is None else profile.ranges.shape[1]

    def set_ood_detector(self, directions: Tensor, threshold: float | Tensor) -> None:
        """Attach a fitted detector of the classifier's input features. It is saved with the weights."""
        width = self._num_classifier_features
        if width is None:
            raise InputError(f"{type(self).__name__} has no linear classifier, whose features the detector reads")
        if directions.shape[1:] != (width,) or len(directions) == 0:
            raise InputError(f"directions must have shape (directions, {width}), not {tuple(directions.shape)}")
        self.ood_detector = OODDetector(directions, float(threshold)).to(self._buffer_device)
        self.config.num_ood_directions = len(directions)

    def remove_ood_detector(self) -> None:
        self.ood_detector = None
        self.config.num_ood_directions = 0

    def remove_fitted_parts(self) -> None:
        """Call this when the features or the outputs change, as they do in further training."""
        self.remove_ood_detector()
        self.set_label_thresholds(None)
        self.set_intervals(None)
        self.set_speed_profile(None)

    # What the inference engines and the exports need

    def _traced_parts(self) -> list[nn.Module]:
        """Where inference spends its time: modules that take a batch of floats, and branch on nothing but shapes."""
        return [self.base_model] if self.main_input_name == "pixel_values" else []

    def _calibration_ids(self, index: int) -> dict[str, int]:
        """The id inputs to pass with calibration image number `index`, so that int8 calibration sees every id."""
        return {}

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        """Example inputs of an exported graph, given a processor's batch."""
        return encoded

    def _export_outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        outputs = self(**inputs, return_dict=True)
        names = ("last_hidden_state", "pooler_output") if self.base_model is self else self.main_outputs
        return {name: outputs[name] for name in names}

    # Saving

    def save_pretrained(
        self, save_directory: str | os.PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save as transformers does, but keep an earlier model in the folder until the new one is whole."""
        folder = Path(save_directory)
        if not self.should_save_on_this_rank(is_main_process):
            super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
            return
        self._check_room_for_code(folder)
        self.config._check_room_for_code(folder)
        self.config.auto_map = {}  # the entries of the model that this one was loaded from may name other code
        can_stage = not args and not kwargs.get("push_to_hub")
        if can_stage and (folder / "config.json").exists():
            with TemporaryDirectory(prefix=".", dir=folder) as staging:
                super().save_pretrained(staging, **kwargs)
                apply_umask_to_weights(Path(staging))
                move_saved_model(Path(staging), folder)
        else:
            folder.mkdir(parents=True, exist_ok=True)  # transformers would only log that this is a file
            super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
            apply_umask_to_weights(folder)

    # Loading

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as transformers does, but refuse a backbone that does not match, and replace a head on request."""
        # transformers would fetch kernels from the Hub and run them, wherever it has some for the device.
        kwargs.setdefault("use_kernels", "kernel_config" in kwargs)
        if kwargs.get("use_cache") is False:  # a field of stock configs; our models keep no cache unless a call asks
            del kwargs["use_cache"]
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, *args, **kwargs)
        source = os.fspath(pretrained_model_name_or_path)
        return_info = kwargs.pop("output_loading_info", False)
        hub_options = _hub_options(kwargs)
        stored, _ = PreTrainedConfig.get_config_dict(source, **hub_options)

        adapter_options = dict(kwargs.pop("adapter_kwargs", None) or {})
        adapter = adapter_options.pop("_adapter_model_path", None)  # an Auto class has already found the base model
        base = find_adapter_base(source, **hub_options)
        if base is not None:
            if stored and kwargs.get("config") is None:  # a config beside the adapter describes its head
                kwargs["config"] = cls._config_with_overrides(source, kwargs)
            adapter = source
            adapter_options = hub_options | adapter_options
            source = base
            kwargs.pop("revision", None)
            kwargs.pop("subfolder", None)
            stored, _ = PreTrainedConfig.get_config_dict(source, **_hub_options(kwargs))
        adapter_name = kwargs.get("adapter_name", "default")

        model, info = cls._load_checkpoint(source, stored, *args, **kwargs)
        if adapter is not None and not model._hf_peft_config_loaded:
            model._load_saved_adapter(os.fspath(adapter), adapter_name, adapter_options)
        if model.untrained_keys:
            untrained = summarize_keys(model.untrained_keys)
            logger.warning(f"Untrained, as {source} has nothing that fits: {untrained}. Train before you predict.")
        return (model, info) if return_info else model

    @classmethod
    def _config_with_overrides(cls, source: Any, kwargs: dict[str, Any]) -> VisionConfig:
        """Load a config, and move the keyword arguments that name one of its fields out of `kwargs` into it."""
        hub_options = _hub_options(kwargs)
        config = cls.config_class.from_pretrained(source, **hub_options)
        names = [name for name in kwargs if hasattr(config, name) and name not in ("dtype", "torch_dtype")]
        if not names:
            return config
        overrides = {name: kwargs.pop(name) for name in names}
        return cls.config_class.from_pretrained(source, **hub_options, **overrides)

    @classmethod
    def _load_checkpoint(cls, source: str, stored: dict[str, Any], *args: Any, **kwargs: Any) -> tuple[Any, dict]:
        """The model and transformers' loading info. `stored` is the checkpoint's config.json."""
        hub_options = _hub_options(kwargs)
        saved = cls.config_class.from_pretrained(source, **hub_options)
        wanted = kwargs.pop("config", None)
        if not isinstance(wanted, PreTrainedConfig):
            wanted = cls._config_with_overrides(wanted or source, kwargs)
        allow_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
        migrated_tensors = migrate(stored).tensors
        is_same_class = cls.__name__ in (saved.architectures or [])
        keeps_detector = is_same_class and saved.num_ood_directions > 0 and wanted.num_ood_directions > 0

        config = cls._config_of_saved_shapes(saved, wanted, is_same_class)
        config.num_ood_directions = saved.num_ood_directions if keeps_detector and not migrated_tensors else 0
        if stored["model_type"] in cls.config_class.foreign_types:
            # transformers finds conversion rules by model type, and reverses them whenever a model of that type is
            # saved, even inside another model. The rules therefore get a type that is used only during this call.
            config.model_type = f"{cls.config_class.model_type}_import"
            register_checkpoint_conversion_mapping(config.model_type, saved.import_rules(), overwrite=True)

        # Each problem in transformers' load report becomes an error or one sentence of ours.
        with suppress_logs("transformers.modeling_utils", "^(?!.*CONVERSION).*LOAD REPORT"):
            tensors = cls._foreign_tensors(source, stored, saved, **hub_options)
            if tensors is not None:
                kwargs["state_dict"] = tensors
            model, info = super().from_pretrained(
                source if tensors is None else None,
                *args,
                config=config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **kwargs,
            )
        model._weight_conversions = []  # always save our own names: Trainer restores a checkpoint without renaming
        model.config.model_type = type(wanted).model_type
        model.config.name_or_path = source
        model.name_or_path = source

        model._check_loaded(info, saved, allow_mismatch)
        model._adapt(wanted)
        if not is_same_class:
            model.config.task = None
        if model.untrained_keys or not is_same_class:
            model.remove_fitted_parts()
        elif keeps_detector and migrated_tensors:
            directions = migrated_tensors["ood_detector.directions"]
            model.set_ood_detector(directions, migrated_tensors["ood_detector.threshold"])
        return model, info

    @classmethod
    def _config_of_saved_shapes(cls, saved: Any, wanted: Any, is_same_class: bool) -> Any:
        """The model is built with the shapes of the saved tensors. `_adapt` reshapes them afterwards."""
        config = copy.deepcopy(wanted)
        config.update({name: getattr(saved, name) for name in cls._adaptable_fields})
        has_same_outputs = is_same_class and saved.problem_type == wanted.problem_type
        config.has_label_thresholds = has_same_outputs and saved.has_label_thresholds and wanted.has_label_thresholds
        config.has_intervals = has_same_outputs and saved.has_intervals and wanted.has_intervals
        keeps_profile = is_same_class and wanted.num_profiled_channels > 0
        config.num_profiled_channels = saved.num_profiled_channels if keeps_profile else 0
        return config

    @classmethod
    def _foreign_tensors(
        cls, source: str, stored: dict[str, Any], config: Any, **hub_options: Any
    ) -> dict[str, Tensor] | None:
        """The tensors of another library's checkpoint, if they must be reshaped and not only renamed."""
        return None

    def _load_saved_adapter(self, adapter: str, name: str, hub_options: dict[str, Any]) -> None:
        with suppress_logs("transformers.integrations.peft", "LOAD REPORT"):
            info = self.load_adapter(adapter, adapter_name=name, adapter_kwargs=hub_options)
        misfits = {*info.missing_keys, *info.unexpected_keys}
        if misfits:
            raise InputError(f"the adapter {adapter} does not fit {self.name_or_path}, in {summarize_keys(misfits)}")
        replaced_modules = getattr(self.peft_config[name], "modules_to_save", None) or []
        replaced_prefixes = tuple(f"{module}." for module in replaced_modules)
        self.untrained_keys = frozenset(key for key in self.untrained_keys if not key.startswith(replaced_prefixes))
        self.remove_fitted_parts()  # they were fitted to the model without the adapter

    def _is_backbone_key(self, key: str) -> bool:
        """Whether a tensor belongs to the part of the backbone that every checkpoint must fill."""
        part = key.removeprefix(f"{self.base_model_prefix}.").split(".")[0]
        return part in dict(self.base_model.named_children()) and part not in self._added_parts

    def _differs_from(self, saved: VisionConfig, *names: str) -> bool:
        return any(getattr(self.config, name, None) != getattr(saved, name, None) for name in names)

    def _check_loaded(self, info: dict[str, Any], saved: VisionConfig, allow_mismatch: bool) -> None:
        """Refuse weights that do not match the config, and record which tensors are untrained."""
        mismatched = {key for key, *_ in info["mismatched_keys"]}
        unfilled = set(info["missing_keys"]) | mismatched
        untrained = {key for key in unfilled if key.partition(".")[0] not in FITTED_PARTS}
        field_names = [field.name for field in self.config.own_fields()]
        is_same_class = type(self).__name__ in (saved.architectures or [])
        if is_same_class and not self._differs_from(saved, "num_labels", *field_names):
            refused = set(untrained)
        else:  # the head may be new
            refused = set(filter(self._is_backbone_key, untrained))
        refused -= set(self._optional_keys)
        if allow_mismatch:
            refused -= mismatched
        if refused:
            names = summarize_keys(refused)
            raise InputError(f"{self.name_or_path} does not match its config: no weights that fit {names}")
        unused = set(filter(self._is_backbone_key, info["unexpected_keys"]))
        if unused and not self._differs_from(saved, "num_hidden_layers"):
            names = summarize_keys(unused)
            raise InputError(f"{self.name_or_path} has weights that its config has no place for: {names}")

        self.untrained_keys = frozenset(untrained)
        if unfilled and not untrained:  # as when a config is saved without its model
            logger.warning(
                f"The weights of {self.name_or_path} have no out-of-distribution detector, thresholds, intervals "
                f"or speed profile that fit: {summarize_keys(unfilled)}."
            )
            self.remove_fitted_parts()
        if self._differs_from(saved, *self._classifier_fields):
            self.reset_classifier()
        self._warn_of_changed_meaning(saved)

    def _warn_of_changed_meaning(self, saved: Any) -> None:
        """Warn of config overrides under which the weights load and mean something else."""
        for name in _SILENT_FIELDS:
            if self._differs_from(saved, name):
                logger.warning(
                    f"{self.name_or_path} was trained with another {name}. Train it again before you predict."
                )

    def _adapt(self, wanted: Any) -> None:
        """Reshape loaded tensors to the values that the config `wanted` has for `_adaptable_fields`."""
        for name in self._adaptable_fields:
            getattr(self.base_model.embeddings, f"set_{name}")(getattr(wanted, name))


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name) is not None}
