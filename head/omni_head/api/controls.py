"""The control methods of Omni and AsyncOmni. Each applies to all stages, or to those named in `stages`."""

import importlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from omni_head.api.client import Client
from omni_head.api.outputs import ModelConfig
from omni_head.api.prompts import LoRARequest, lora_location, read_lora
from omni_head.control import orders
from omni_head.control.controller import carry_out
from omni_head.control.results import ReplicaResult, have_succeeded
from omni_head.control.selection import pool_names
from omni_head.requests.validation import convert
from omni_pipeline.errors import Unavailable
from omni_pipeline.settings import DesiredState
from omni_runtime import hub

log = logging.getLogger(__name__)

Stages = str | int | Sequence[str | int] | None
R = TypeVar("R")


class Scope(TypedDict, total=False):
    stages: Stages
    timeout: float | None


class Controls(ABC, Generic[R]):
    """R is a list with a result for each replica, or for AsyncOmni a coroutine that gives one."""

    def pause_generation(
        self,
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
        *,
        keep_requests: bool = False,
        **scope: Unpack[Scope],
    ) -> R:
        """Holds new requests. Running ones are aborted, unless they are waited for or kept."""
        fields = {"wait_for_inflight_requests": wait_for_inflight_requests, "clear_cache": clear_cache}
        return self._give(orders.PauseGeneration, scope, keep_requests=keep_requests, **fields)

    def resume_generation(self, **scope: Unpack[Scope]) -> R:
        return self._give(orders.ResumeGeneration, scope)

    def sleep(self, level: int = 1, *, keep_requests: bool = False, **scope: Unpack[Scope]) -> R:
        """Frees the devices' memory, and holds new requests. Level 2 keeps no copy of the weights."""
        return self._give(orders.GoToSleep, scope, level=level, keep_requests=keep_requests)

    def wake_up(self, tags: Sequence[str] | None = None, **scope: Unpack[Scope]) -> R:
        """Requests run again once both "weights" and "kv_cache" are awake."""
        return self._give(orders.WakeUp, scope, tags=tags)

    def reset_prefix_cache(self, **scope: Unpack[Scope]) -> R:
        return self._give(orders.ResetPrefixCache, scope)

    def reset_mm_cache(self, **scope: Unpack[Scope]) -> R:
        return self._give(orders.ResetMmCache, scope)

    def add_lora(
        self, lora: LoRARequest | str, path: str | os.PathLike[str] | None = None, **scope: Unpack[Scope]
    ) -> R:
        """`path` is a folder that every replica can read, or a hub id."""
        given = read_lora(lora) or LoRARequest("")
        where = lora_location(path) if path else given.lora_path
        return self._give(orders.AddLora, scope, name=given.lora_name, path=where)

    def remove_lora(self, name: str, **scope: Unpack[Scope]) -> R:
        return self._give(orders.RemoveLora, scope, name=name)

    def list_loras(self, **scope: Unpack[Scope]) -> R:
        """Each `value` is a list of names."""
        return self._give(orders.ListLoras, scope)

    def start_profile(self, **scope: Unpack[Scope]) -> R:
        return self._give(orders.StartProfile, scope)

    def stop_profile(self, **scope: Unpack[Scope]) -> R:
        """Each `value` lists the trace files on that replica's `host`."""
        return self._give(orders.StopProfile, scope)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        stages: Stages = None,
    ) -> R:
        """Calls a method that the stage lists in `exposes`."""
        scope = Scope(stages=stages, timeout=timeout)
        return self._give(orders.CollectiveRpc, scope, method=method, args=args, kwargs=kwargs or {})

    def _give(self, kind: type[orders.Order], scope: Scope, **fields: Any) -> R:
        for name in scope.keys() - Scope.__optional_keys__:
            raise TypeError(f"{kind.method()}() got an unexpected keyword argument {name!r}")
        timeout_s = scope.get("timeout")
        fields["timeout_s"] = orders.DEFAULT_TIMEOUT_S if timeout_s is None else timeout_s
        return self._order(convert(fields | {"stages": stage_list(scope.get("stages"))}, kind))

    @abstractmethod
    def _order(self, order: orders.Order) -> R: ...


def stage_list(stages: Stages) -> tuple[str | int, ...] | None:
    return None if stages is None else (stages,) if isinstance(stages, str | int) else tuple(stages)


async def give(client: Client, order: orders.Order) -> list[ReplicaResult]:
    """Carries out an order. It also logs a failure, in case the caller ignores the results."""
    results = await carry_out(client.head, order)
    if not have_succeeded(results):
        log.warning("%s: %s", order.method(), "; ".join(str(each) for each in results if each.status != "ok"))
    return results


async def describe(client: Client, stage: str | int | None) -> ModelConfig:
    """Returns the model config of `stage`, or else of the first stage whose engine describes its model."""
    results = await carry_out(client.head, orders.Describe(stages=stage_list(stage)))
    for result in results:
        if result.status == "ok":
            return convert(result.value, ModelConfig)
    raise Unavailable(f"no stage describes its model: {'; '.join(map(str, results))}")


def load_tokenizer(config: ModelConfig) -> Any:
    """Loads the tokenizer in the caller's process. This needs transformers, which a head does not import."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError:
        raise Unavailable("get_tokenizer needs transformers: pip install transformers") from None
    return transformers.AutoTokenizer.from_pretrained(
        hub.locate(config.tokenizer or config.model, config.revision),
        revision=config.revision,
        trust_remote_code=config.trust_remote_code,
    )


async def abort(client: Client, request_ids: str | Iterable[str]) -> None:
    client.abort([request_ids] if isinstance(request_ids, str) else request_ids)


def check_health(client: Client) -> None:
    if missing := client.head.fleet.lost_stages:
        raise Unavailable(f"no replica is up for {', '.join(missing)}")


def desired_states(client: Client, stages: Stages) -> list[DesiredState]:
    return [client.head.fleet.desired(name) for name in pool_names(client.head, stage_list(stages))]
