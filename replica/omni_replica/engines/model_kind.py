"""Whether a model can do a stage's task, judged from its config.json before any weights are fetched."""

import importlib.util
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from omni_pipeline import PipelineError
from omni_pipeline.config.sources import is_cross_encoder, sees_images
from omni_runtime import hub

TextTask = Literal["generate", "embed", "rerank"]

_OTHER_HEADS = {
    "ForSequenceClassification": "a cross-encoder or classifier",
    "Classification(WithTeacher)?": "a classifier",
    "ForMaskedLM": "a masked language model",
    "ForQuestionAnswering|ForMultipleChoice": "a model that picks an answer and writes none",
}
_CHANGE_THE_ARCHITECTURE = ("hf_overrides", "hf_config_path", "runner", "convert")


def check_for_transformers(model: str, task: TextTask, revision: str | None, trust_remote_code: bool) -> None:
    """Raises a PipelineError if the transformers engine could not do the task. No code of the model runs."""
    path, config = _read_config(model, revision)
    if path is None or (trust_remote_code and "auto_map" in config):
        return
    if task == "rerank" and not is_cross_encoder(config):
        raise PipelineError(f"{_named(model, config)} is not a cross-encoder: a classifier with one output")
    if task == "generate":
        _check_head(model, config)
        if config.get("is_encoder_decoder"):
            raise _refusal(model, config, "an encoder-decoder model")
    if importlib.util.find_spec("transformers") and importlib.util.find_spec("torch"):
        _check_class(model, task, path, config)


def check_for_vllm(model: str, engine_args: Mapping[str, Any]) -> None:
    """Raises a PipelineError if the model cannot write text. vLLM has models that transformers lacks."""
    if not any(map(engine_args.get, _CHANGE_THE_ARCHITECTURE)):
        _, config = _read_config(model, engine_args.get("revision"))
        _check_head(model, config)


def is_vision_language_model(model: str, revision: str | None) -> bool:
    config = _read_config(model, revision)[1]
    return sees_images(config) and "auto_map" not in config


def cache_argument(model_class: Any) -> str:
    """The name under which the model takes its cache, and returns it."""
    accepted = inspect.signature(model_class.forward).parameters
    for name in ("cache", "past_key_values", "cache_params"):
        if name in accepted:
            return name
    raise PipelineError(f"{model_class.__name__} keeps no cache that this engine can use")


def _read_config(model: str, revision: str | None) -> tuple[Path | None, dict[str, Any]]:
    """Returns no config if it is unavailable here, since the model may exist only on other machines.

    Loading the model reports the real error.
    """
    try:
        path = hub.fetch(model, "config.json", revision)
        config = json.loads(path.read_bytes()) if path else None
    except Exception:
        return None, {}
    return (path, config) if isinstance(config, dict) else (None, {})


def _check_head(model: str, config: dict[str, Any]) -> None:
    names = config.get("architectures") or ()
    for ending, kind in _OTHER_HEADS.items():
        if names and all(re.search(f"({ending})$", str(name)) for name in names):
            raise _refusal(model, config, kind)


def _check_class(model: str, task: TextTask, path: Path, written: dict[str, Any]) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    classes = {
        "generate": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "embed": transformers.MODEL_MAPPING,
        "rerank": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    }[task]
    if task == "generate" and sees_images(written):
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        found = classes.get(type(config), None)
    except Exception as error:  # An unknown type, a wrong field, or a library that this model needs.
        raise PipelineError(f"transformers cannot load {model}: {error}") from None
    if found is None and "auto_map" in written:
        raise PipelineError(
            f"{model} needs its own code; set trust_remote_code in engine_args if you trust it"
        )
    if task == "embed":
        # A model such as CLIP has two encoders, and its forward pass needs input for both.
        reads_text = getattr(found, "main_input_name", "input_ids") == "input_ids"
        if found is None or not reads_text or hasattr(found, "get_text_features"):
            raise PipelineError(f"{_named(model, written)} is not a text embedder that transformers can run")
    elif task == "rerank":
        if found is None:
            raise PipelineError(f"{_named(model, written)} is not a cross-encoder that transformers can run")
    elif found is None:
        raise PipelineError(
            f"{_named(model, written)} is not a causal language model that transformers can run"
        )
    elif (
        not getattr(config, "is_decoder", False) and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise _refusal(model, written, "an encoder")
    else:
        cache_argument(found)


def _refusal(model: str, config: dict[str, Any], kind: str) -> PipelineError:
    return PipelineError(
        f"{_named(model, config)} is {kind}, not a causal language model; choose a model that writes text, "
        'set "task: embed" for an embedder or "task: rerank" for a cross-encoder, '
        "or write a stage of your own for it"
    )


def _named(model: str, config: dict[str, Any]) -> str:
    names = config.get("architectures") or [config.get("model_type")]
    return f"{model} ({names[0]})"
