"""How transformers' ImageGPT checkpoints map onto ours."""

from math import isqrt
from typing import Any

from transformers import AutoConfig, WeightConverter
from transformers.core_model_loading import Transpose, WeightRenaming

from .errors import InputError

_RENAMINGS = (
    (r"^h\.", "blocks."),
    (r"^transformer\.h\.", "igpt.blocks."),
    (r"^transformer\.", "igpt."),
    (r"wte\.", "embeddings.colors."),
    (r"wpe\.", "embeddings.positions."),
    (r"ln_1\.", "norm1."),
    (r"ln_2\.", "norm2."),
    (r"ln_f\.", "norm."),
)
# ImageGPT stores these matrices as (inputs, outputs).
_TRANSPOSED = {
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def translate_config(foreign: dict[str, Any]) -> dict[str, Any]:
    stock = AutoConfig.for_model(**foreign)  # fills in the defaults that older files leave out
    required = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    for name, value in required.items():
        if getattr(stock, name) != value:
            raise InputError(f"this ImageGPT checkpoint has {name}={not value}, which IGPT cannot represent")
    side = isqrt(stock.n_positions)
    if side**2 != stock.n_positions:
        raise InputError(f"this ImageGPT checkpoint has n_positions={stock.n_positions}, which is no square image")
    # ImageGPT's classifier reads pixels with no start token, so its head would be wrong here: only the backbone loads.
    is_generator = any("ForCausal" in name for name in stock.architectures or [])
    return {
        "architectures": ["IGPTForCausalImageModeling" if is_generator else "IGPTModel"],
        "hidden_size": stock.n_embd,
        "num_hidden_layers": stock.n_layer,
        "num_attention_heads": stock.n_head,
        "intermediate_size": stock.n_inner,
        "hidden_act": stock.activation_function,
        "layer_norm_eps": stock.layer_norm_epsilon,
        "hidden_dropout_prob": stock.resid_pdrop,
        "attention_probs_dropout_prob": stock.attn_pdrop,
        "bias": True,
        "image_size": side,
        "num_colors": stock.vocab_size - 1,
        "objective": "causal",
    }


def import_rules() -> list[Any]:
    rules = [WeightRenaming(source, target) for source, target in _RENAMINGS]
    for source, target in _TRANSPOSED.items():
        rules.append(WeightRenaming(f"{source}.bias", f"{target}.bias"))
        rules.append(WeightConverter(f"{source}.weight", f"{target}.weight", [Transpose(0, 1)]))
    return rules
