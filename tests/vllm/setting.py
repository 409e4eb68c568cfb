"""How vLLM is run here."""

import os

import psutil

from tests.cluster import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S = 400
SLOW_SCHEMA = {"type": "string", "allOf": [{"pattern": f"a{n}"} for n in range(30)]}
ON_THE_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 256 << 20,
    "max_model_len": 1024,
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The engine then has no worker process, which saves a third of its start.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Even an eager engine compiles its sampling functions, with a C++ compiler, at their first use.
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",  # Several engines share the cores.
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests/vllm/startup",
}


def vllm(name="think", model=MODEL, engine_args=None, **keys):
    return {
        "name": name,
        "engine": "vllm",
        "model": str(model),
        "engine_args": ON_THE_CPU | (engine_args or {}),
    } | keys


def family(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]
