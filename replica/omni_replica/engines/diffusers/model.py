"""Loads a diffusers pipeline onto its device, according to a stage's options."""

import inspect
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from omni_pipeline import PipelineError
from omni_pipeline.errors import unknown
from omni_replica.toolkit.weights import Dtype, choose_device, loaded_revision
from omni_runtime import hub

Offload = Literal["model", "sequential"]
CacheBackend = Literal["first_block", "taylorseer", "magcache", "faster_cache", "pyramid_attention_broadcast"]
_CACHE_CONFIGS = {
    "first_block": "FirstBlockCacheConfig",
    "taylorseer": "TaylorSeerCacheConfig",
    "magcache": "MagCacheConfig",
    "faster_cache": "FasterCacheConfig",
    "pyramid_attention_broadcast": "PyramidAttentionBroadcastConfig",
}
DENOISERS = ("unet", "transformer")
_INDEX = "model_index.json"
_FLOAT32_VAE = (
    "Allegro",
    "ChronoEdit",
    "Helios",
    "Lucy",
    "SanaImageToVideo",
    "SanaVideo",
    "SkyReelsV2",
    "Wan",
)
"""The pipelines, by the start of their class name, whose VAE diffusers' own examples keep in float32."""


class Model:
    """A loaded pipeline. Only the networks whose names start with one of `parts` get their weights."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        parts: tuple[str, ...] = ("",),
        device: str = "auto",
        dtype: Dtype = "auto",
        variant: str | None = None,
        without: Collection[str] = (),
        lora: str | None = None,
        lora_scale: float = 1,
        quantization_config: dict[str, Any] | None = None,
        vae_slicing: bool = False,
        vae_tiling: bool = False,
        cpu_offload: Offload | None = None,
        device_map: str | None = None,
    ) -> None:
        import diffusers
        import torch
        import transformers

        for library in (diffusers, transformers):
            library.logging.set_verbosity_error()
            library.logging.disable_progress_bar()
        self.device = torch.device(choose_device(device))
        if (cpu_offload or device_map) and self.device.type == "cpu":
            raise PipelineError(f"{'cpu_offload' if cpu_offload else 'device_map'} needs a GPU")
        if cpu_offload and device_map:
            raise PipelineError("choose cpu_offload or device_map, not both")
        source = hub.locate(model, revision)
        index = diffusers.DiffusionPipeline.load_config(source, revision=revision)
        classes = {name: entry for name, entry in index.items() if isinstance(entry, list) and entry[0]}
        for name in set(without) - set(classes):
            raise PipelineError(f"without: {unknown('component', name, classes)}")
        if dtype == "auto":
            dtype = "float32" if self.device.type == "cpu" else "float16" if "unet" in classes else "bfloat16"
        self.dtype = getattr(torch, dtype)
        has_float32_vae = str(index["_class_name"]).startswith(_FLOAT32_VAE)

        spare = [
            name for name in classes if not name.startswith((*parts, "scheduler", "tokenizer", "feature"))
        ]
        options: dict[str, Any] = (
            {} if lora else {n: _without_weights(source, revision, n, classes[n]) for n in spare}
        )
        if quantization_config:
            options["quantization_config"] = _quantization(quantization_config)
        self.pipeline = pipeline = diffusers.DiffusionPipeline.from_pretrained(
            source,
            revision=revision,
            dtype={"default": self.dtype, "vae": torch.float32 if has_float32_vae else self.dtype},
            variant=variant,
            device_map=device_map,
            **options | dict.fromkeys([*without, *(name for name in index if index[name] == [None, None])]),
        )
        self.revision = loaded_revision(model, revision, _INDEX)
        if lora:
            self._add_lora(lora, lora_scale, fuse=not quantization_config)
            self.revision = f"{self.revision} and {lora} at {lora_scale:g}"
        if vae_slicing:
            pipeline.vae.enable_slicing()
        if vae_tiling:
            pipeline.vae.enable_tiling()
        if cpu_offload:
            getattr(pipeline, f"enable_{cpu_offload}_cpu_offload")(device=self.device)
        elif not device_map:
            for name, component in pipeline.components.items():
                if isinstance(component, torch.nn.Module):
                    component.to("meta" if name in spare else self.device)

    @property
    def denoiser(self) -> Any:
        return next((each for name in DENOISERS if (each := getattr(self.pipeline, name, None))), None)

    def enable_cache(self, backend: CacheBackend, settings: dict[str, Any], timestep: Any) -> None:
        import diffusers

        if not hasattr(self.denoiser, "enable_cache"):
            raise PipelineError(
                f"cache_backend: diffusers has no step cache for {type(self.denoiser).__name__}"
            )
        config = getattr(diffusers, _CACHE_CONFIGS[backend])
        if "current_timestep_callback" in config.__dataclass_fields__:
            settings = {"current_timestep_callback": timestep} | settings
        for name in settings.keys() - config.__dataclass_fields__.keys():
            raise PipelineError(f"cache_config: {unknown('key', name, config.__dataclass_fields__)}")
        self.denoiser.enable_cache(config(**settings))

    def for_images(self) -> Any:
        """The same networks as a pipeline that starts from an image, or None if diffusers has none."""
        from diffusers.pipelines.auto_pipeline import AUTO_IMAGE2IMAGE_PIPELINES_MAPPING

        return self._pipeline_taking("image", AUTO_IMAGE2IMAGE_PIPELINES_MAPPING)

    def for_masks(self) -> Any:
        """The same networks as a pipeline that repaints a part of an image, or None if diffusers has none."""
        from diffusers.pipelines.auto_pipeline import AUTO_INPAINT_PIPELINES_MAPPING

        return self._pipeline_taking("mask_image", AUTO_INPAINT_PIPELINES_MAPPING)

    def _pipeline_taking(self, argument: str, kinds: Mapping[str | None, Any]) -> Any:
        from diffusers.pipelines import auto_pipeline as auto

        pipeline = self.pipeline
        if argument in inspect.signature(pipeline.__call__).parameters:
            return pipeline
        families = {kind: family for family, kind in auto.AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items()}
        if (kind := kinds.get(families.get(type(pipeline)))) is None:
            return None
        # from_pipe would convert every network to one dtype, which quantized ones refuse.
        known = dict(pipeline.config) | pipeline.components
        return kind(**{name: known[name] for name in inspect.signature(kind).parameters if name in known})

    def _add_lora(self, lora: str, scale: float, fuse: bool) -> None:
        pipeline, path = self.pipeline, Path(lora)
        if path.is_file():
            pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name="lora")
        else:
            pipeline.load_lora_weights(hub.locate(lora, None), adapter_name="lora", use_safetensors=True)
        if not any(pipeline.get_list_adapters().values()):
            raise PipelineError(f"lora: nothing in {lora} fits this model")
        pipeline.set_adapters("lora", scale)
        if fuse:
            pipeline.fuse_lora()
            pipeline.unload_lora_weights()


def _quantization(config: dict[str, Any]) -> Any:
    import diffusers
    import transformers

    # It needs a config object, which a pipeline file can only name.
    if config.get("quant_backend") == "torchao":
        arguments = dict(config.get("quant_kwargs", {}))
        kind = pkgutil.resolve_name(f"torchao.quantization:{arguments.pop('quant_type', '')}")
        configs = {
            name: (transformers if name.startswith("text_encoder") else diffusers).TorchAoConfig(
                kind(**arguments)
            )
            for name in config.get("components_to_quantize", DENOISERS)
        }
        return diffusers.PipelineQuantizationConfig(quant_mapping=configs)
    return diffusers.PipelineQuantizationConfig(**config)


def _without_weights(source: str, revision: str | None, name: str, entry: list[str]) -> Any:
    """A network on the meta device, since a pipeline reads its config. An encoder can simply be None."""
    import diffusers
    import torch

    if entry[0] != "diffusers":
        return None
    kind = getattr(diffusers, entry[1])
    with torch.device("meta"):
        return kind.from_config(kind.load_config(source, subfolder=name, revision=revision))
