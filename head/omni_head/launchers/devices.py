"""Which GPUs each local replica gets."""

import os
from pathlib import Path

from omni_pipeline.spec import Pipeline, StageSpec


def assign_devices(pipeline: Pipeline, stage: StageSpec) -> list[list[str] | None]:
    """For each replica, its CUDA_VISIBLE_DEVICES, or None to leave that as it is.

    The GPUs are split evenly, or shared in turn if there are fewer than replicas. Numbers count
    within the head's own CUDA_VISIBLE_DEVICES.
    """
    devices, replicas = stage.device_list, stage.num_replicas
    if not (devices and replicas):
        return [None] * replicas
    visible = _visible()
    if visible is not None:
        for device in devices:
            if device.isdecimal() and int(device) >= len(visible):
                problem = f"devices: there is no GPU {device} in CUDA_VISIBLE_DEVICES={','.join(visible)}"
                raise pipeline.error(stage, ("devices",), problem)
        devices = [visible[int(device)] if device.isdecimal() else device for device in devices]
    each = max(len(devices) // replicas, 1)
    return [devices[index * each % len(devices) :][:each] for index in range(replicas)]


def default_devices() -> list[str]:
    """The GPU that a replica with no `devices` will use, if this machine has one."""
    if not Path("/dev/nvidiactl").exists():
        return []
    visible = _visible()
    return ["0"] if visible is None else visible[:1]


def _visible() -> list[str] | None:
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if value is None else [device.strip() for device in value.split(",") if device.strip()]
