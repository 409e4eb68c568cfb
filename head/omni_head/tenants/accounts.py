"""What each tenant has used on this head, as totals and as a log line for each request."""

import json
import logging
import random
import time

import msgspec

from omni_head.telemetry.usage import Bill, Usage
from omni_runtime.logs import about

usage_log = logging.getLogger("omni_head.usage")


class Accounts:
    def __init__(self) -> None:
        self.totals: dict[str, dict[str, Usage]] = {}
        """By tenant and model, since the head started."""

    def add(self, bill: Bill) -> None:
        totals = self.totals.setdefault(bill.tenant, {})
        totals[bill.model] = totals.get(bill.model, Usage()) + bill.usage
        facts = {
            "usage_id": random.getrandbits(96).to_bytes(12).hex(),  # A caller may repeat a request's id.
            "ended_at": round(time.time(), 3),
            "tenant": bill.tenant,
            "model": bill.model,
            "outcome": bill.outcome,
            **{name: round(value, 3) for name, value in msgspec.structs.asdict(bill.usage).items()},
            "is_estimate": bill.is_estimate,
        }
        line = json.dumps({"request_id": bill.request_id} | facts)
        usage_log.info("usage %s", line, extra=about(bill.request_id, **facts))
