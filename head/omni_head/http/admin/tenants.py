"""GET /admin/tenants, and the tenants' metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.telemetry.usage import Usage
from omni_head.tenants.registry import TenantReading, Tenants
from omni_pipeline.errors import NotFound

_Readings = dict[int, dict[str, TenantReading]]
_MEANINGS = {
    "requests": "Requests that have ended.",
    "prompt_tokens": "Tokens of prompts.",
    "completion_tokens": "Tokens that were written.",
    "audio_in_seconds": "Audio in prompts.",
    "audio_out_seconds": "Audio that was made.",
    "images": "Images that were made.",
    "videos": "Videos that were made.",
}


async def tenants(exchange: Exchange) -> web.StreamResponse:
    if (known := exchange.head.tenants).roster is None:
        raise NotFound("this head has no tenants; start it with --tenants FILE")
    readings = await _gather(exchange)
    names = dict.fromkeys(name for each in readings.values() for name in each)
    return JsonResponse(
        {
            "file_error": known.file_error,
            "heads_missing": exchange.siblings.count - len(readings),
            "tenants": {name: _describe(known, name, readings) for name in names},
        }
    )


async def tenant_metrics(exchange: Exchange) -> bytes:
    """Empty if the head has no tenants."""
    if exchange.head.tenants.roster is None:
        return b""
    return generate_latest(_Metrics(await _gather(exchange), exchange.head.tenants.file_error is None))


async def _gather(exchange: Exchange) -> _Readings:
    return msgspec.convert(await exchange.siblings.gather("tenants.readings"), _Readings)


def _describe(known: Tenants, name: str, of_heads: _Readings) -> Mapping[str, Any]:
    readings = [each[name] for each in of_heads.values() if name in each]
    usage, refusals = dict[str, Usage](), Counter[str]()
    for reading in readings:
        refusals.update(reading.refusals)
        for model, used in reading.usage.items():
            usage[model] = usage.get(model, Usage()) + used
    store_error = next((each.store_error for each in readings if each.store_error), None)
    return {
        "settings": known.named(name),
        "unknown_models": known.unknown_models(name),
        "usage": usage,
        "refusals": dict(refusals),
        "store_error": store_error,
    }


@dataclass
class _Metrics:
    readings: _Readings
    is_file_applied: bool

    def collect(self) -> Iterator[Metric]:
        meaning = "0 while the tenants file has a mistake, and its last good content is in use."
        yield GaugeMetricFamily("omnifleet_tenants_file_ok", meaning, self.is_file_applied)
        rows = [
            ([str(index), name], reading)
            for index, readings in self.readings.items()
            for name, reading in readings.items()
        ]
        for field, meaning in _MEANINGS.items():
            used = CounterMetricFamily(
                f"omnifleet_tenant_{field}", meaning, labels=["head", "tenant", "model"]
            )
            for labels, reading in rows:
                for model, usage in reading.usage.items():
                    used.add_metric([*labels, model], getattr(usage, field))
            yield used
        meaning = "Requests that a tenant's own limit refused."
        refusals = CounterMetricFamily(
            "omnifleet_tenant_refusals", meaning, labels=["head", "tenant", "limit"]
        )
        meaning = "1 while the head counts the tenant's limits alone, because the store does not answer."
        alone = GaugeMetricFamily("omnifleet_tenant_limits_local", meaning, labels=["head", "tenant"])
        for labels, reading in rows:
            alone.add_metric(labels, reading.store_error is not None)
            for limit, count in reading.refusals.items():
                refusals.add_metric([*labels, limit], count)
        yield refusals
        yield alone
