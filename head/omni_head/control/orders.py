"""The control operations (orders) and their arguments. An order's tag is its method and route name."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omni_pipeline.config.spec import Seconds

DEFAULT_TIMEOUT_S = 120.0
LoraName = Annotated[str, Meta(pattern=r"^[!-~]+\Z", max_length=128)]


class Order(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    stages: tuple[str | int, ...] | None = None
    """By name or index, as PIPELINE/STAGE, or by a shared pool's name. None means all."""
    pipeline: str | None = None
    """Only this pipeline's stages."""
    timeout_s: Seconds = DEFAULT_TIMEOUT_S

    @classmethod
    def method(cls) -> str:
        return str(cls.__struct_config__.tag)


class PauseGeneration(Order, frozen=True, tag="pause_generation"):
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True
    keep_requests: bool = False
    include_shared: bool = False
    """Also stop pools that other pipelines use."""


class ResumeGeneration(Order, frozen=True, tag="resume_generation"):
    pass


class GoToSleep(Order, frozen=True, tag="sleep"):
    level: Literal[1, 2] = 1
    keep_requests: bool = False
    include_shared: bool = False


class WakeUp(Order, frozen=True, tag="wake_up"):
    tags: tuple[Literal["weights", "kv_cache"], ...] | None = None


class AddLora(Order, frozen=True, tag="add_lora"):
    name: LoraName
    path: Annotated[str, Meta(min_length=1, max_length=1024)]


class RemoveLora(Order, frozen=True, tag="remove_lora"):
    name: LoraName


class ListLoras(Order, frozen=True, tag="list_loras"):
    pass


class ResetPrefixCache(Order, frozen=True, tag="reset_prefix_cache"):
    pass


class ResetMmCache(Order, frozen=True, tag="reset_mm_cache"):
    pass


class StartProfile(Order, frozen=True, tag="start_profile"):
    pass


class StopProfile(Order, frozen=True, tag="stop_profile"):
    pass


class Describe(Order, frozen=True, tag="describe"):
    pass


class CollectiveRpc(Order, frozen=True, tag="collective_rpc", rename={"name": "method"}):
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}


ORDERS = {order.method(): order for order in Order.__subclasses__()}
