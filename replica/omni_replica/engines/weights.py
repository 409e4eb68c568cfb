"""What the engines that use torch and transformers have in common."""

from pathlib import Path
from typing import Any, Literal

Dtype = Literal["auto", "float32", "float16", "bfloat16"]


def load_model(auto_class: Any, model: str, device: str, dtype: Dtype, **hub_args: Any) -> Any:
    """`auto` is CUDA in the checkpoint's own precision if there is a GPU, and else the CPU in float32."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if dtype == "auto" and device == "cpu":
        dtype = "float32"
    return auto_class.from_pretrained(model, dtype=dtype, **hub_args).to(device).eval()


def loaded_revision(model: str, revision: str | None) -> str | None:
    """The commit that a hub model was loaded from. A folder has none."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).exists():
        return revision
    config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision
