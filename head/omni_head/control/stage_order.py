"""One order, carried out in one stage."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from omni_head.control import orders
from omni_head.control.results import ReplicaResult
from omni_head.fleet.status import ReplicaStatus
from omni_head.head import Head
from omni_pipeline.settings import (
    LORA,
    PAUSE,
    SLEEP,
    SLEEP_TAGS,
    UNSET,
    DesiredState,
    Lora,
    Pause,
    Setting,
    Sleep,
    successor,
)
from omni_wire.messages import Call, Outcome

Results = list[ReplicaResult]
Value = Pause | Sleep | Lora | None
_call_numbers = itertools.count()


class StageOrder:
    def __init__(self, head: Head, stage: str, all_stages: list[str], order: orders.Order) -> None:
        self._head, self._stage, self._all_stages, self._order = head, stage, all_stages, order
        self._label = head.pipelines.label(stage)
        self._deadline = head.now() + order.timeout_s

    async def run(self, arguments: bytes) -> Results:
        await self._until(
            lambda: not any(each.is_connecting for each in self._head.fleet.replicas(self._stage))
        )
        order, sleep, replicas = self._order, self._desired.sleep, self._connected()
        refusals = [each.welcome and each.welcome.unsupported.get(order.method()) for each in replicas]
        undoes = isinstance(order, orders.RemoveLora) or (isinstance(order, orders.WakeUp) and sleep)
        if refusals and all(refusals) and not undoes:
            outcomes = [Outcome("unsupported", why or "") for why in refusals]
            return list(map(self._result, replicas, outcomes))
        match order:
            case orders.PauseGeneration():
                return await self._pause(order)
            case orders.ResumeGeneration():
                return await self._set(PAUSE, None)
            case orders.GoToSleep():
                asleep = Sleep("keep" if order.keep_requests else "abort", order.level)
                return await self._set_or_undo(SLEEP, asleep, sleep)
            case orders.WakeUp():
                awake = {*(sleep.awake if sleep else SLEEP_TAGS), *(order.tags or SLEEP_TAGS)}
                partly = replace(sleep, awake=tuple(awake)) if sleep and awake != set(SLEEP_TAGS) else None
                return await self._set(SLEEP, partly)
            case orders.AddLora():
                is_loaded = any(order.name in replica.applied.loras for replica in replicas)
                before = self._desired.loras.get(order.name) if is_loaded else None
                return await self._set_or_undo(LORA + order.name, Lora(order.path), before)
            case orders.RemoveLora():
                return await self._set(LORA + order.name, None)
        return await self._call(arguments)

    @property
    def _desired(self) -> DesiredState:
        return self._head.fleet.desired(self._stage)

    async def _pause(self, order: orders.PauseGeneration) -> Results:
        if order.wait_for_inflight_requests and not self._desired.holds:
            self._change(PAUSE, Pause("wait"))
            if not await self._until_it_stays(
                lambda: not self._desired.pause or all(map(self._head.fleet.is_idle, self._all_stages))
            ):
                return self._from_all(Outcome("timeout", "it takes no new requests, but some still run"))
            if not self._desired.pause:
                return self._from_all(Outcome("failed", "it was resumed meanwhile"))
        keeps = order.keep_requests or order.wait_for_inflight_requests
        return await self._set(PAUSE, Pause("keep" if keeps else "abort", order.clear_cache))

    async def _set_or_undo(self, name: str, value: Value, before: Value) -> Results:
        """If every replica fails to apply the setting, it is undone, so that later replicas do not try."""
        setting = self._change(name, value)
        results = await self._applied(name, setting)
        statuses = {result.status for result in results}
        none_did = statuses & {"failed", "unsupported"} and not statuses & {"ok", "timeout"}
        if none_did and self._head.fleet.settings(self._stage)[name] == setting:
            await self._set(name, before)
        return results

    async def _set(self, name: str, value: Value) -> Results:
        return await self._applied(name, self._change(name, value))

    def _change(self, name: str, value: Value) -> Setting:
        setting = successor(self._head.fleet.settings(self._stage).get(name, UNSET), value, time.time_ns())
        self._head.fleet.change_settings(self._stage, {name: setting})
        return setting

    async def _applied(self, name: str, setting: Setting) -> Results:
        def outcome(replica: ReplicaStatus) -> Outcome | None:
            applied, known = replica.applied, replica.applied.settings.get(name, UNSET)
            if known > setting and known.value != setting.value:
                return Outcome("failed", "a later order has replaced this one")
            return applied.outcomes.get(name) if applied.is_settled and known >= setting else None

        absent = self._from_absent(Outcome("pending", "it is down, and will do this before it serves"))
        nobody = Outcome("pending", "no replica is up; each will do this before it serves")
        return await self._gather(self._connected(), outcome) + absent or self._from_all(nobody)

    async def _call(self, arguments: bytes) -> Results:
        replicas, absent = self._connected(), self._from_absent(Outcome("failed", "it is down"))
        call = Call(next(_call_numbers), self._order.method(), arguments, self._order.timeout_s)
        with self._head.fleet.calling(call, [replica.id for replica in replicas]) as answers:
            results = await self._gather(replicas, lambda replica: answers.get(replica.id)) + absent
        return results or self._from_all(Outcome("failed", "no replica is up"))

    async def _gather(
        self, replicas: list[ReplicaStatus], outcome: Callable[[ReplicaStatus], Outcome | None]
    ) -> Results:
        """Waits until each replica has an `outcome`, or has lost its connection."""
        answers: dict[str, Outcome] = {}

        def answer(asked: ReplicaStatus) -> Outcome | None:
            if (current := self._head.fleet.replica(asked.id)) is None:
                return Outcome("failed", "it has left")
            is_lost = current.connection != asked.connection
            return outcome(current) or (
                Outcome("failed", f"it was lost: {current.reason}") if is_lost else None
            )

        def have_all_answered() -> bool:
            answers.update(
                {each.id: given for each in replicas if each.id not in answers and (given := answer(each))}
            )
            return len(answers) == len(replicas)

        await self._until(have_all_answered)
        late = Outcome("timeout", f"no answer in {self._order.timeout_s:g} s")
        return [self._result(replica, answers.get(replica.id, late)) for replica in replicas]

    async def _until(self, condition: Callable[[], bool]) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                await self._head.until(condition)
        return condition()

    async def _until_it_stays(self, condition: Callable[[], bool]) -> bool:
        """Waits until `condition` is true, and is still true two heartbeats later. False on a timeout.

        Other heads' requests are visible only in heartbeats, and not at all while they move between stages.
        """
        while await self._until(condition):
            await asyncio.sleep(2 * self._head.heartbeat_s)
            if condition():
                return True
        return False

    def _result(self, replica: ReplicaStatus, outcome: Outcome) -> ReplicaResult:
        return ReplicaResult.of(replica, outcome, self._label)

    def _connected(self) -> list[ReplicaStatus]:
        return [
            replica for replica in self._head.fleet.replicas(self._stage) if replica.connection is not None
        ]

    def _from_absent(self, outcome: Outcome) -> Results:
        """A result for each replica that is down and may come back, so that none is silently left out."""
        return [
            self._result(each, outcome) for each in self._head.fleet.replicas(self._stage) if each.may_return
        ]

    def _from_all(self, outcome: Outcome) -> Results:
        """A result for each replica, or else one for the stage."""
        return [self._result(replica, outcome) for replica in self._connected()] or [
            ReplicaResult(self._label, None, None, outcome.status, outcome.message)
        ]
