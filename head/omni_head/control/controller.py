"""Carries out an operator's order in each of its stages at once, and gathers the replicas' answers."""

import asyncio
import itertools
import logging
from contextlib import suppress

from omni_head.control import orders
from omni_head.control.results import ReplicaResult
from omni_head.control.selection import check_none_is_shared, pool_names
from omni_head.control.stage_order import StageOrder
from omni_head.head import Head
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import NotFound, unknown
from omni_pipeline.settings import MAX_LORAS

log = logging.getLogger(__name__)

MAX_ARGUMENT_BYTES = 256 << 20


async def carry_out(head: Head, order: orders.Order) -> list[ReplicaResult]:
    """Carries out the order, and returns each replica's result. Raises only if the order is invalid."""
    stages = pool_names(head, order.stages, order.pipeline)
    if isinstance(order, orders.PauseGeneration | orders.GoToSleep) and not order.include_shared:
        check_none_is_shared(head, order.stages, order.pipeline)
    loras = sorted({name for stage in stages for name in head.fleet.desired(stage).loras})
    if isinstance(order, orders.AddLora):
        if head.pipelines.named(order.name):
            raise InvalidRequest(f'name: "{order.name}" is a pipeline\'s own name', param="name")
        if len({*loras, order.name}) > MAX_LORAS:
            raise InvalidRequest(f"there are already {MAX_LORAS} adapters", param="name")
    elif isinstance(order, orders.RemoveLora):
        if order.name not in loras:
            raise NotFound(unknown("adapter", order.name, loras), param="name")
        stages = [stage for stage in stages if order.name in head.fleet.desired(stage).loras]
    arguments = _pack_arguments(order)
    results = await asyncio.gather(*(StageOrder(head, each, stages, order).run(arguments) for each in stages))
    with suppress(TimeoutError):
        if not await asyncio.wait_for(head.fleet.store_settings(), order.timeout_s):
            log.warning("no coordinator has stored the settings yet; heads and replicas still keep them")
    return list(itertools.chain.from_iterable(results))


def _pack_arguments(order: orders.Order) -> bytes:
    from omni_wire.items import pack_item

    try:
        data = pack_item(
            [order.name, order.args, order.kwargs] if isinstance(order, orders.CollectiveRpc) else []
        )
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"args: {error}", param="args") from None
    if len(data) > MAX_ARGUMENT_BYTES:
        raise InvalidRequest(f"args: over {MAX_ARGUMENT_BYTES >> 20} MiB", param="args")
    return data
