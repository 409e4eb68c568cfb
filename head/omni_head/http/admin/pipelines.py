"""The routes that show a fleet's pipelines and change them. The first head on a port answers for all."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from omni_head.deployment import Deployment
from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import read_object
from omni_head.http.siblings import Siblings
from omni_head.requests.validation import Strict, convert
from omni_head.rollout.values import RolloutOptions
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import InvalidRequest, PipelineError

_STORE_TIMEOUT_S = 1.5  # A head that has passed the command on waits for 2 s.
_NOT_STORED = "no coordinator has stored this yet, so other heads may not know of it; this head keeps trying"


class _Options(RolloutOptions, frozen=True, forbid_unknown_fields=True):
    def plain(self) -> RolloutOptions:
        return RolloutOptions(**msgspec.structs.asdict(self))


class _Command(Strict):
    options: _Options = _Options()


class _Apply(_Command, kw_only=True):
    pipelines: Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=256)]
    """Each as `omni-head apply` has read it, with its stage code, in msgpack."""
    dry_run: bool = False


def answer_for_the_port(siblings: Siblings) -> None:
    deployment = siblings.deployment
    siblings.handlers["pipelines"] = lambda: _statuses(deployment)
    siblings.handlers["apply"] = lambda fields: _apply(deployment, fields)
    siblings.handlers["rollout"] = lambda *arguments: _command(deployment, *arguments)


async def pipelines(exchange: Exchange) -> web.StreamResponse:
    return JsonResponse(await exchange.siblings.ask_first_or_self("pipelines"))


async def apply(exchange: Exchange) -> web.StreamResponse:
    fields = await exchange.read_json(read_object)
    return JsonResponse(await exchange.siblings.ask_first_or_self("apply", fields))


async def command(exchange: Exchange, name: str, verb: str) -> web.StreamResponse:
    fields = await exchange.read_json(lambda data: read_object(data or b"{}"))
    return JsonResponse(await exchange.siblings.ask_first_or_self("rollout", name, verb, fields))


def _statuses(deployment: Deployment) -> dict[str, Any]:
    return {"pipelines": msgspec.to_builtins(deployment.head.pipelines.statuses())}


async def _apply(deployment: Deployment, fields: dict[str, Any]) -> dict[str, Any]:
    body = convert(fields, _Apply)
    try:
        given = [msgspec.msgpack.decode(each, type=Pipeline) for each in body.pipelines]
    except msgspec.DecodeError as error:
        raise InvalidRequest(
            f"pipelines: send them with `omni-head apply` ({error})", param="pipelines"
        ) from None
    try:
        warnings = deployment.check(given)
    except PipelineError as error:
        raise InvalidRequest(str(error)) from None
    changes = deployment.head.pipelines.apply(given, body.options.plain(), dry_run=body.dry_run)
    if not body.dry_run:
        warnings += await _store(deployment)
    return {"changes": msgspec.to_builtins(changes), "warnings": warnings} | _statuses(deployment)


async def _command(
    deployment: Deployment, name: str, verb: Literal["promote", "rollback", "remove"], fields: dict[str, Any]
) -> dict[str, Any]:
    pipelines, options = deployment.head.pipelines, convert(fields, _Command).options.plain()
    if verb == "rollback":
        pipelines.go_back(name, options)
    elif options != RolloutOptions():
        raise InvalidRequest(f"options: {verb} takes none", param="options")
    elif verb == "promote":
        pipelines.promote(name)
    else:
        pipelines.remove(name)
    return {"warnings": await _store(deployment)} | _statuses(deployment)


async def _store(deployment: Deployment) -> list[str]:
    """Returns a warning if it could not."""
    with suppress(TimeoutError):
        if await asyncio.wait_for(deployment.head.fleet.store_settings(), _STORE_TIMEOUT_S):
            return []
    return [_NOT_STORED]
