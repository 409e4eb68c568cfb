"""Where a model comes from: a folder, Hugging Face, or ModelScope if VLLM_USE_MODELSCOPE is set."""

import os
from pathlib import Path

from omni_pipeline.errors import PipelineError


def uses_modelscope() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


def locate(model: str, revision: str | None) -> str:
    """The name or path to pass to `from_pretrained`, which knows only folders and Hugging Face."""
    if uses_modelscope() and not Path(model).exists():
        return _from_modelscope(model, revision, None)
    return model


def fetch(model: str, name: str, revision: str | None = None) -> Path | None:
    """One file of a model, or None if it has no such file. Raises OSError or ValueError for a wrong model."""
    if Path(model).is_dir():
        path = Path(model, name)
    elif uses_modelscope():
        path = Path(_from_modelscope(model, revision, [name]), name)
    else:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            path = Path(hf_hub_download(model, name, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except OSError:  # Offline, the cache may still know that there is no such file.
            if try_to_load_from_cache(model, name, revision=revision) is None:
                raise
            return None
    return path if path.is_file() else None


def fetch_all(model: str, pattern: str, revision: str | None = None) -> list[Path]:
    """The files of a model that match a pattern such as "voices/*.bin", in the order of their names."""
    if Path(model).is_dir():
        folder = model
    elif uses_modelscope():
        folder = _from_modelscope(model, revision, [pattern])
    else:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(model, revision=revision, allow_patterns=pattern)
    return sorted(Path(folder).glob(pattern))


def _from_modelscope(model: str, revision: str | None, only: list[str] | None) -> str:
    try:
        from modelscope import snapshot_download
    except ImportError:
        raise PipelineError(
            'VLLM_USE_MODELSCOPE is set, but modelscope is not installed: pip install "omnifleet[modelscope]"'
        ) from None
    try:
        return str(snapshot_download(model, revision=revision, allow_patterns=only))
    except Exception as error:
        raise OSError(f"ModelScope: {error}") from error
