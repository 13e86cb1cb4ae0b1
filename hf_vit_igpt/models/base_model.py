"""What every model shares: initialisation, strict loading, and the structure that training needs."""

import copy
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization

from .errors import InputError
from .remote_code import WEIGHT_FILES, CarriesCode

logger = logging.getLogger(__name__)

_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Another value loads cleanly, and changes what the weights mean.
_SILENT_FIELDS = (
    "num_attention_heads",
    "stage_heads",
    "num_inner_heads",
    "hidden_act",
    "rotary_base",
    "norm_class_token_only",
    "pixel_order",
)


@contextmanager
def suppress_logs(logger_name: str, pattern: str) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return not re.search(pattern, record.getMessage(), re.DOTALL)

    source = logging.getLogger(logger_name)
    source.addFilter(keep)
    try:
        yield
    finally:
        source.removeFilter(keep)


def listed(keys: set[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class VisionPreTrainedModel(CarriesCode, PreTrainedModel):
    """A backbone under `base_model_prefix`; whatever lies beside it is the head."""

    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    # Losses are means over images, so Trainer must divide by the number of accumulation steps itself.
    accepts_loss_kwargs = False
    # No `forward` argument but `labels` may have "label" in its name: Trainer would expect it in every batch.

    # Fields that change what the classifier reads, so a saved classifier is stale once they change.
    _classifier_fields: ClassVar[tuple[str, ...]] = ()
    # Fields whose tensors `_adapt` reshapes after loading.
    _adaptable_fields: ClassVar[tuple[str, ...]] = ()
    # Parts of the backbone that, as a head does, may start afresh when the class or the config changes.
    _added_parts: ClassVar[tuple[str, ...]] = ()
    # What a head's output is scored and exported by.
    main_outputs: ClassVar[tuple[str, ...]] = ("logits",)
    # The methods through which inference runs.
    _inference_methods: ClassVar[tuple[str, ...]] = ("forward",)
    # Whether a training step may leave some parameters without a gradient.
    skips_parameters: bool = False
    # Head tensors that `from_pretrained` had to start afresh.
    untrained_keys: frozenset[str] = frozenset()

    def _init_weights(self, module: nn.Module) -> None:
        # Rules sit on leaf layers, since transformers skips modules that own no tensor.
        if hasattr(module, "initialize"):
            module.initialize()  # type: ignore[operator]
        elif isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | nn.Embedding):
            if (std := getattr(module, "init_std", None)) is None:
                initialization.xavier_uniform_(module.weight)
            else:
                initialization.normal_(module.weight, std=std)
            if getattr(module, "bias", None) is not None:
                initialization.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def depth_groups(self) -> list[nn.Module]:
        """The backbone's parts from the input up, for layer-wise learning-rate decay."""
        return [self.base_model.embeddings, *self.base_model.blocks]

    def pretrained_part(self) -> nn.Module:
        """What `backbone_learning_rate` applies to."""
        return self.base_model

    def load_pretrained_part(self) -> None:
        """Fetch the weights that a preset starts from, if it has any."""

    def no_decay_parameters(self) -> set[str]:
        """Tokens, positions, scales and biases: everything but the matrices of linear and convolution layers."""
        matrices = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
        decayed = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, matrices)}
        return {name for name, _ in self.named_parameters()} - decayed

    def head_modules(self) -> list[nn.Module]:
        return [] if self.base_model is self else [child for child in self.children() if child is not self.base_model]

    def freeze_backbone(self) -> None:
        """All of it but the parts that may be untrained."""
        for name, parameter in self.base_model.named_parameters():
            if name.split(".")[0] not in self._added_parts:
                parameter.requires_grad_(False)

    def _class_layers(self) -> list[nn.Module]:
        """The layers that hold something for each class."""
        return [self.classifier] if hasattr(self, "classifier") else []

    def _class_weight_names(self) -> set[str]:
        weights = {parameter for layer in self._class_layers() for parameter in layer.parameters()}
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def reset_classifier(self) -> None:
        """Start the classifier afresh, for classes that are new though their number is not."""
        for layer in self._class_layers():
            for parameter in layer.parameters():
                parameter._is_hf_initialized = False  # type: ignore[attr-defined]
            layer.apply(self._init_weights)
        self.untrained_keys |= self._class_weight_names()

    def _traced_parts(self) -> list[nn.Module]:
        """Where inference spends its time: modules that take a batch of floats, and branch on nothing but shapes."""
        return [self.base_model] if self.main_input_name == "pixel_values" else []

    def _calibration_ids(self, index: int) -> dict[str, int]:
        """The ids that go with the calibration image of this number, so that int8 meets each of them."""
        return {}

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        """Example inputs of an exported graph, given a processor's batch."""
        return encoded

    def _export_outputs(self, **inputs: Tensor) -> dict[str, Tensor]:
        outputs = self(**inputs, return_dict=True)
        names = ("last_hidden_state", "pooler_output") if self.base_model is self else self.main_outputs
        return {name: outputs[name] for name in names}

    def _adapt(self, wanted: PreTrainedConfig) -> None:
        """Reshape loaded tensors to the values that `wanted` has for `_adaptable_fields`."""
        for name in self._adaptable_fields:
            getattr(self.base_model.embeddings, f"set_{name}")(getattr(wanted, name))

    def _compare_with_saved(self, saved: PreTrainedConfig) -> None:
        """Warn of overrides that load cleanly and still change what the weights mean."""

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        self._check_room_for_code(save_directory)
        if self._auto_class is not None:  # anew, as an earlier head's entry would name code that is not saved
            self.config.auto_map = {"AutoModel": self.base_model._code_reference()}
        # The default writes the names of the foreign layout, which Trainer then fails to restore without an error.
        kwargs["save_original_format"] = False
        config = Path(save_directory, "config.json")
        if args or kwargs.get("push_to_hub") or not kwargs.get("is_main_process", True) or not config.exists():
            super().save_pretrained(save_directory, *args, **kwargs)
            return
        # In place, a failure would leave the new classes beside the old weights.
        with TemporaryDirectory(prefix=".", dir=save_directory) as staging:
            super().save_pretrained(staging, **kwargs)
            config.unlink()
            for file in Path(save_directory).iterdir():
                if WEIGHT_FILES.fullmatch(file.name) and not kwargs.get("variant"):
                    file.unlink()
            for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == config.name):
                file.replace(config.with_name(file.name))

    @classmethod
    def _foreign_tensors(cls, source: Any, config: Any, **hub: Any) -> dict[str, Tensor] | None:
        """Those of another library's checkpoint, where they must change in more than their names."""
        return None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load as transformers does, but refuse a backbone that does not match, and replace a head on request."""
        source = pretrained_model_name_or_path
        # transformers would fetch kernels from the Hub and run them, wherever it has some for the device.
        kwargs.setdefault("use_kernels", "kernel_config" in kwargs)
        if source is None:
            return super().from_pretrained(source, *args, **kwargs)
        hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if kwargs.get(name) is not None}
        wanted = kwargs.pop("config", None)
        saved = cls.config_class.from_pretrained(source, **hub)
        if not isinstance(wanted, PreTrainedConfig):
            names = [name for name in kwargs if hasattr(saved, name) and name not in ("dtype", "torch_dtype")]
            overrides = {name: kwargs.pop(name) for name in names}
            wanted = cls.config_class.from_pretrained(wanted or source, **hub, **overrides)
        as_saved = copy.deepcopy(wanted)
        as_saved.update({name: getattr(saved, name) for name in cls._adaptable_fields})

        return_info = kwargs.pop("output_loading_info", False)
        allow_mismatch = kwargs.pop("ignore_mismatched_sizes", False)
        # transformers' table of key problems: each becomes an error or one sentence below.
        with suppress_logs("transformers.modeling_utils", "^(?!.*CONVERSION).*LOAD REPORT"):
            if (tensors := cls._foreign_tensors(source, saved, **hub)) is not None:
                kwargs["state_dict"] = tensors
            model, info = super().from_pretrained(
                source if tensors is None else None,
                *args,
                config=as_saved,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **kwargs,
            )
        model.name_or_path = model.config.name_or_path = str(source)
        model._check_loaded(info, saved, allow_mismatch)
        model._adapt(wanted)
        if cls.__name__ not in (saved.architectures or []):
            model.config.task = None
        if model.untrained_keys or cls.__name__ not in (saved.architectures or []):
            model.config.familiarity = None
        return (model, info) if return_info else model

    def _check_loaded(self, info: dict[str, Any], saved: PreTrainedConfig, allow_mismatch: bool) -> None:
        backbone_parts = {name for name, _ in self.base_model.named_children()} - set(self._added_parts)

        def in_backbone(key: str) -> bool:
            return key.removeprefix(f"{self.base_model_prefix}.").split(".")[0] in backbone_parts

        def changed(*names: str) -> bool:
            return any(getattr(self.config, name, None) != getattr(saved, name, None) for name in names)

        mismatched = {key for key, *_ in info["mismatched_keys"]}
        fresh = set(info["missing_keys"]) | mismatched
        head_may_be_new = type(self).__name__ not in (saved.architectures or []) or changed(
            "num_labels", *(field.name for field in self.config.own_fields())
        )
        refused = {key for key in fresh if in_backbone(key) or not head_may_be_new}
        if refused := refused - (mismatched if allow_mismatch else set()):
            raise InputError(f"{self.name_or_path} does not match its config: no weights that fit {listed(refused)}")
        unused = set(filter(in_backbone, info["unexpected_keys"]))
        if unused and not changed("num_hidden_layers"):
            raise InputError(f"{self.name_or_path} has weights that its config has no place for: {listed(unused)}")

        self.untrained_keys = frozenset(fresh)
        if changed(*self._classifier_fields):
            self.reset_classifier()
        if self.untrained_keys:
            new = listed(set(self.untrained_keys))
            logger.warning(f"Untrained, as {self.name_or_path} has nothing that fits: {new}. Train before you predict.")
        for name in filter(changed, _SILENT_FIELDS):
            logger.warning(f"{self.name_or_path} was trained with another {name}. Train it again before you predict.")
        self._compare_with_saved(saved)
