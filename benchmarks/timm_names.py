"""Patterns that give a ViT's tensors the names that timm has for them, so that both sides run the same weights."""

TIMM_NAMES = (
    (r"^vit\.", ""),
    (r"^embeddings\.patchify", "patch_embed.proj"),
    (r"^embeddings\.class_token", "cls_token"),
    (r"^embeddings\.positions", "pos_embed"),
    (r"attention\.qkv", "attn.qkv"),
    (r"attention\.out", "attn.proj"),
    (r"scale(\d)\.weight", r"ls\1.gamma"),
    (r"^classifier", "head"),
)
