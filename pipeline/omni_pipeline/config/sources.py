"""Finds what the PIPELINE argument names: a file, a bundled pipeline, or a model."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omni_pipeline.config.catalog import model_pipeline
from omni_pipeline.config.document import read_yaml
from omni_pipeline.config.spec import KeyPath
from omni_pipeline.errors import PipelineError, unknown

FetchModelFile = Callable[[str, str], Path | None]
"""Given a model and a file name, returns the local file, or None if the model has no such file.

It raises OSError or ValueError if the model cannot be found.
"""

BUNDLED = Path(__file__).parent.parent / "bundled"
SPOKEN_QUESTION = BUNDLED / "question.wav"
PIPER_VOICE = re.compile(r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<name>\w+)-(?P<quality>\w+)")
MAX_FILE_BYTES = 1 << 20
_VIDEO_CLASS = re.compile(
    "Video|[IT]2V|Wan|LTX|Mochi|Allegro|Latte|Animate|SkyReels|UNet3D|SpatioTemporal"
    "|Helios|ConsisID|ToWorld|Cosmos2_5"
)


def read_source(
    source: str, fetch: FetchModelFile, engine: object = None
) -> tuple[Any, dict[KeyPath, str], Path]:
    """The pipeline as plain data, the file and line of each key, and the folder for its relative paths.

    `engine` is the one that the user has chosen for a model, if any.
    """
    path = Path(source)
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}
    if path.is_file() and path.suffix != ".onnx":
        return *_read_file(path, source), path.resolve().parent
    if source in bundled:
        return *_read_file(bundled[source], bundled[source].name), Path.cwd()
    if path.suffix in (".yaml", ".yml", ".json") or (source.startswith(("/", ".")) and not path.exists()):
        raise PipelineError(f"{source}: no such file or folder")
    try:
        stage = _stage_for(source, fetch, engine)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise PipelineError(
            f"{unknown('pipeline', source, bundled)}. It is not a file, nor a model that loads: {reason}"
        ) from None
    if isinstance(stage, Path):
        data, places = _read_file(stage, f"{stage.parent.name}/{stage.name}")
        return (
            data | {"name": source, "stages": [{"model": source} | each for each in data["stages"]]},
            places,
            Path.cwd(),
        )
    return {"name": source, "stages": [{"name": "model", "model": source} | stage]}, {}, Path.cwd()


def _read_file(path: Path, name: str) -> tuple[Any, dict[KeyPath, str]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PipelineError(f"{name}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise PipelineError(f"{name}: over 1 MiB, so not a pipeline file; for a model, name its folder")
    return read_yaml(content, name)


def _stage_for(model: str, fetch: FetchModelFile, engine: object) -> dict[str, Any] | Path:
    """The keys of the one stage that serves `model`, or else the pipeline file of a plug-in that does."""
    if engine not in (None, "transformers", "vllm", "diffusers"):  # Its model may not be on a hub.
        return {"engine": engine}
    if model.endswith(".onnx") or PIPER_VOICE.fullmatch(model):
        return {"engine": "piper"}
    config = fetch(model, "config.json")
    if index := fetch(model, "model_index.json") if config is None or _is_diffusers(config) else None:
        return {"engine": "diffusers"} | ({"task": "video"} if _makes_video(index) else {})
    if config is None:
        raise ValueError("it has no config.json or model_index.json")
    match json.loads(config.read_bytes()):
        case {"architectures": [*names]} if engine is None and (plugin := model_pipeline(names)):
            return plugin
        case {"model_type": "whisper"}:
            return {"engine": "whisper"}
        case {"model_type": "style_text_to_speech_2"}:
            return {"engine": "kokoro"}
        case {"is_encoder_decoder": True}:
            raise PipelineError(
                f"{model}: no built-in engine runs an encoder-decoder model, other than Whisper"
            )
        case dict(written) if engine != "vllm" and is_cross_encoder(written):
            return {"engine": "transformers", "task": "rerank"}
        case dict(written) if engine != "vllm" and sees_images(written):
            return {"engine": "transformers", "accepts": ["text", "image"]}
        case {"architectures": [str(name), *_]} if (
            name.endswith(("Model", "MaskedLM")) and "LMHead" not in name
        ):
            return {"engine": "transformers", "task": "embed"}
    return {"engine": "transformers"}


def is_cross_encoder(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a classifier with only one output."""
    match config:
        case {"architectures": [str(name), *_], "id2label": dict(labels)}:
            return name.endswith("ForSequenceClassification") and len(labels) == 1
    return False


def sees_images(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a vision-language model to which transformers' engine can give images.

    That engine gives each token one position, and knows only images that become tokens of the prompt.
    """
    match config:
        case {"architectures": [str(name), *_], "vision_config": dict()}:
            is_unsupported = re.search("mrope|cross_attention_layers", json.dumps(config))
            return name.endswith("ForConditionalGeneration") and not is_unsupported
    return False


def _is_diffusers(config: Path) -> bool:
    """Some pipelines have a config.json as well, but not one that transformers could load."""
    return b'"model_type"' not in config.read_bytes()


def _makes_video(index: Path) -> bool:
    match json.loads(index.read_bytes()):
        case {"_class_name": name, **components}:
            denoisers = [components.get(key) for key in ("unet", "transformer")]
            return _VIDEO_CLASS.search(f"{name} {denoisers}") is not None
    raise ValueError("its model_index.json names no pipeline class")
