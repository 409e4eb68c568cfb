"""Whether the vLLM replicas that a head starts fit on their GPUs.

vLLM starts only if `gpu_memory_utilization` of the GPU is free, and then fills that share with its KV cache.
"""

import math
import os
from collections import Counter, defaultdict
from typing import Any

from omni_head.scaling.launchers.devices import assign_devices, has_gpu, visible_devices
from omni_pipeline.config.catalog import BUILTIN_ENGINES
from omni_pipeline.config.spec import Pipeline, StageSpec

_SHARE = "gpu_memory_utilization"
_DEFAULT_SHARE = 0.92  # vLLM's.
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
_CACHE_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override")


def check_local_gpus(*pipelines: Pipeline) -> list[str]:
    """Raises a PipelineError if the replicas cannot all load. Returns warnings if they may not."""
    at_start, at_most = defaultdict[str, list[StageSpec]](list), defaultdict[str, list[StageSpec]](list)
    by_size = sorted(((p, s) for p in pipelines for s in p.stages), key=lambda each: each[1].most_replicas)
    leaders = {pipeline.pool_name(stage): id(stage) for pipeline, stage in by_size}
    owners = {id(s): p for p in pipelines for s in p.stages if leaders[p.pool_name(s)] == id(s)}
    for pipeline, stage in ((p, s) for p in pipelines for s in p.stages if id(s) in owners):
        for index in range(stage.most_replicas):
            for gpu in gpus_used(pipeline, stage, index):
                at_most[gpu].append(stage)
                if index < stage.num_replicas and _fills_its_share(stage):
                    at_start[gpu].append(stage)

    warnings = []
    for gpu, replicas in at_most.items():
        engines = [stage for stage in replicas if stage.engine == "vllm"]
        others = [stage for stage in replicas if stage.engine != "vllm"]
        is_real = has_gpu() or any(stage.device_list for stage in replicas)
        if _total(at_start[gpu]) > 1:
            problem = _too_much(gpu, at_start[gpu])
            if is_real:
                raise owners[id(last := at_start[gpu][-1])].error(last, ("devices",), problem)
            warnings.append(f"on a machine with a GPU, {problem}")
        elif is_real and _total(engines) > 1:
            warnings.append(f"a replica may fail to load: {_too_much(gpu, engines)}")
        elif is_real and others and any(_SHARE not in stage.engine_args for stage in engines):
            warnings.append(
                f"a replica may fail to load: vLLM asks for {_DEFAULT_SHARE} of GPU {gpu} for stage "
                f'"{engines[0].name}", and stage "{others[0].name}" uses that GPU too; '
                f'give them "devices" of their own, or set {_SHARE} in engine_args'
            )
    return list(dict.fromkeys(warnings))


def check_gpu_fractions(pipeline: Pipeline) -> list[str]:
    """Warnings for Ray, which puts replicas that reserve a fraction of a GPU together, and limits none."""
    return [
        f'a replica may fail to load: stage "{stage.name}" reserves {stage.num_gpus:g} of a GPU, but vLLM '
        f"asks for {_share(stage):g} of it; set {_SHARE} in engine_args to less than num_gpus"
        for stage in pipeline.stages
        if stage.engine == "vllm" and stage.num_gpus and stage.num_gpus < _share(stage)
    ]


def gpus_used(pipeline: Pipeline, stage: StageSpec, index: int) -> list[str]:
    """The GPUs that a replica will use: the first of those that it sees, one for each of its workers."""
    arguments, own = stage.engine_args, assign_devices(pipeline, stage, index)
    if stage.engine != "vllm":
        engine = BUILTIN_ENGINES.get(stage.engine)
        takes_one = engine and "torch" in engine.needs_modules and arguments.get("device", "auto") == "auto"
        return own or (visible_devices(1) if takes_one else [])
    if _places_its_own_workers(arguments):
        return []
    sizes = [arguments.get(name) or 1 for name in (*_PARALLEL_SIZES, "data_parallel_size")]
    workers = math.prod(size for size in sizes if isinstance(size, int))  # vLLM refuses any other.
    if own and len(own) < workers:
        raise pipeline.error(
            stage,
            ("devices",),
            f"devices: the parallel sizes in engine_args need {workers} GPUs for each replica, "
            f"but each gets {len(own)}",
        )
    return own[:workers] if own else visible_devices(workers)


def _places_its_own_workers(arguments: dict[str, Any]) -> bool:
    return (
        "ray" in (arguments.get("distributed_executor_backend"), arguments.get("data_parallel_backend"))
        or arguments.get("nnodes", 1) != 1
        or any(
            arguments.get(name) is not None
            for name in ("device_ids", "data_parallel_size_local", "data_parallel_rank")
        )
    )


def _fills_its_share(stage: StageSpec) -> bool:
    """Whether the replica uses all of its `gpu_memory_utilization`.

    An embedding model may have no KV cache at all, and a cache with an explicit size may be small.
    """
    is_sized = any(map(stage.engine_args.get, _CACHE_SIZES)) or "VLLM_CPU_KVCACHE_SPACE" in os.environ
    return stage.engine == "vllm" and stage.task != "embed" and not is_sized


def _share(stage: StageSpec) -> float:
    share = stage.engine_args.get(_SHARE)
    return share if isinstance(share, int | float) else _DEFAULT_SHARE


def _total(replicas: list[StageSpec]) -> float:
    return round(sum(map(_share, replicas)), 6)


def _too_much(gpu: str, replicas: list[StageSpec]) -> str:
    counts = Counter((stage.name, _share(stage)) for stage in replicas)
    asked = ", ".join(f'{count} of "{name}" at {share:g}' for (name, share), count in counts.items())
    fair = math.floor(100 * _DEFAULT_SHARE / len(replicas)) / 100
    return (
        f"the vLLM replicas on GPU {gpu} ask for {_total(replicas):g} times its memory ({asked}); "
        f'give them "devices" of their own, or set {_SHARE} in engine_args, such as {fair:g} for each'
    )
