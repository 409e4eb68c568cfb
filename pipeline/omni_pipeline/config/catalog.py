"""Facts about engines that are available without importing them."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from omni_pipeline.config.spec import StageSpec

ENTRY_POINT_GROUP = "omnifleet.engines"
MODELS_GROUP = "omnifleet.models"
_NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")


class Task(msgspec.Struct, frozen=True):
    target: str
    """The stage class, within omni_replica.engines."""
    stage_defaults: dict[str, Any]


class BuiltinEngine(msgspec.Struct, frozen=True):
    tasks: dict[str, Task]
    needs_modules: tuple[str, ...] = ()

    def default_task(self, output: object) -> str:
        """The first task that produces `output`, or the engine's first task if none does."""
        fitting = (
            n for n, task in self.tasks.items() if output in task.stage_defaults.get("produces", ("text",))
        )
        return next(fitting, next(iter(self.tasks)))


_ANY_PROMPT = {"accepts": ("text", "image", "audio")}
_EMBEDS = {"produces": ("embedding",), "max_concurrency": 256}
_LISTENS = {"accepts": ("audio",), "stall_timeout_s": 900}
_SPEAKS = {"produces": ("audio",), "max_concurrency": 32}
_PAINTS = {"accepts": ("text", "image"), "max_concurrency": 32, "stall_timeout_s": 900}
_REFINES = {"accepts": ("latent",), "max_concurrency": 32}

BUILTIN_ENGINES = {
    "transformers": BuiltinEngine(
        {
            "generate": Task("transformers:Transformers", {"max_concurrency": 32}),
            "embed": Task("transformers:Embedder", _EMBEDS),
            "rerank": Task("transformers:Reranker", {"produces": ("score",), "max_concurrency": 256}),
        },
        ("llguidance", "torch", "transformers"),
    ),
    "vllm": BuiltinEngine(
        {
            "generate": Task("vllm:Generate", _ANY_PROMPT | {"max_concurrency": 256}),
            "embed": Task("vllm:Embed", _EMBEDS),
            "prefill": Task("vllm:Prefill", _ANY_PROMPT | {"max_concurrency": 64}),
            "decode": Task("vllm:Decode", {"max_concurrency": 256}),
        },
        ("vllm",),
    ),
    "openai": BuiltinEngine(
        {
            "chat": Task("openai:Chat", _ANY_PROMPT | {"max_concurrency": 256}),
            "embed": Task("openai:Embed", _EMBEDS),
            "speech": Task("openai:Speech", _SPEAKS),
            "transcription": Task("openai:Transcription", _LISTENS),
            "images": Task("openai:Images", {"produces": ("image",), "stall_timeout_s": 900}),
        }
    ),
    "diffusers": BuiltinEngine(
        {
            "images": Task("diffusers:Images", _PAINTS | {"produces": ("image",)}),
            "video": Task("diffusers:Videos", _PAINTS | {"produces": ("video",), "max_concurrency": 2}),
            "latents": Task("diffusers:Latents", _PAINTS | {"produces": ("latent",)}),
            "text_encoder": Task("diffusers:TextEncoder", {"produces": ("latent",), "max_concurrency": 64}),
            "denoiser": Task("diffusers:Denoiser", _REFINES | {"produces": ("latent",)}),
            "vae": Task("diffusers:Vae", _REFINES | {"produces": ("image",)}),
        },
        ("torch", "diffusers", "transformers"),
    ),
    "whisper": BuiltinEngine(
        {"transcription": Task("whisper:Whisper", _LISTENS)},
        ("onnxruntime", "silero_vad", "torch", "transformers"),
    ),
    "piper": BuiltinEngine({"speech": Task("piper:Piper", _SPEAKS)}, ("piper",)),
    "kokoro": BuiltinEngine({"speech": Task("kokoro:Kokoro", _SPEAKS)}, ("piper",)),
    "synthetic": BuiltinEngine({"generate": Task("synthetic:Synthetic", {"max_concurrency": 4096})}),
}


BUILTIN_TRANSPORTS = {"cuda-ipc": "cuda:CudaIpc", "shm": "transports:SharedMemory", "pull": "transports:Pull"}
"""Each transport's class within omni_replica.payload, in the order in which they are tried."""


def plugin_engines() -> dict[str, str]:
    """The engines that other packages have given a short name, each with its `module:Class`."""
    return {point.name: point.value for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def model_pipeline(architectures: Iterable[object]) -> Path | None:
    """The pipeline file of the package that serves one of these architectures, without importing it."""
    for point in importlib.metadata.entry_points(group=MODELS_GROUP):
        if point.name in architectures and (spec := importlib.util.find_spec(point.module)) and spec.origin:
            return Path(spec.origin).with_name("pipeline.yaml")
    return None


def engine_class_name(engine: str, task: str | None) -> str:
    if engine in BUILTIN_ENGINES and task:
        return f"omni_replica.engines.{BUILTIN_ENGINES[engine].tasks[task].target}"
    return engine if ":" in engine else plugin_engines()[engine]


def missing_extras(engines: Iterable[str]) -> str | None:
    """If any of these are built-in engines whose libraries are missing, says how to install them."""
    lacking = {
        engine
        for engine in engines
        if engine in BUILTIN_ENGINES
        and not all(map(importlib.util.find_spec, BUILTIN_ENGINES[engine].needs_modules))
    }
    if not lacking:
        return None
    extras = "voice" if lacking == {"piper", "transformers", "whisper"} else ",".join(sorted(lacking))
    return (
        f"the libraries for {', '.join(sorted(lacking))} are not installed; add them with: "
        f'pip install "omnifleet[{extras}]"'
    )


def kv_connectors(transfer_config: object) -> Iterator[dict[str, Any]]:
    """A vLLM stage's `kv_transfer_config`, and the connectors nested in it by a MultiConnector."""
    if isinstance(transfer_config, dict):
        yield transfer_config
    match transfer_config:
        case {"kv_connector_extra_config": {"connectors": [*inner]}}:
            for each in inner:
                yield from kv_connectors(each)


def missing_nixl(engine_args: Mapping[str, Any]) -> str | None:
    """If a vLLM stage with these arguments needs NIXL and it is missing, says how to install it."""
    if any(map(importlib.util.find_spec, ("nixl", "nixl_rocm"))):
        return None
    for connector in kv_connectors(engine_args.get("kv_transfer_config")):
        if (name := connector.get("kv_connector")) in _NIXL_CONNECTORS:
            return f'{name} needs nixl, which is not installed; add it with: pip install "omnifleet[nixl]"'
    return None


def missing_libraries(stages: Sequence[StageSpec]) -> str | None:
    """Says what to install, if replicas of these stages cannot run on this machine."""
    problems = [
        missing_extras(stage.engine for stage in stages),
        *(missing_nixl(stage.engine_args) for stage in stages if stage.engine == "vllm"),
    ]
    return ". ".join(dict.fromkeys(filter(None, problems))) or None
