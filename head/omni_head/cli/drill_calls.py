"""The drill's load of calls. Each has two turns: the fault comes in the first, and the second follows it."""

import asyncio
import logging
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from omni_head.cli.drill_caller import CallFailed, Question, Turn, open_call
from omni_head.cli.drill_rounds import MAX_TRIES, DrillFleet, Round
from omni_head.http.auth import Auth
from omni_head.http.server import serve_http
from omni_head.http.siblings import Siblings
from omni_pipeline import Prompt
from omni_pipeline.config.spec import Pipeline
from omni_pipeline.errors import Aborted
from omni_pipeline.media.audio import encode

log = logging.getLogger(__name__)

_POLL_S = 0.002
_LENGTH_TOLERANCE, _LEAST_TOLERANCE_S = 0.15, 0.5
"""For speech with random noise in it, which also changes its pace."""
_MAX_STORIES = 100


class _Work(NamedTuple):
    replica_id: str
    chunks: dict[str, int]
    """How many it has sent for each request that it is running, by the request's id."""


class _Difference(NamedTuple):
    is_longer: bool
    note: str


class CallLoad:
    def __init__(self, fleet: DrillFleet, url: str, key: str, question: Question, clients: int) -> None:
        self._fleet, self._head, self._clients = fleet, fleet.head, clients
        self._open = partial(open_call, url, key, question, fleet.timeout_s)
        self._expected: list[Turn] = []
        self._is_audio_exact = True
        self._usual_s: dict[str, float] = {}
        """The least time that each stage took for an undisturbed turn."""
        self._streaming: set[str] = set()
        """The stages whose output came in several parts."""

    @property
    def audio_check(self) -> str | None:
        """How audio is compared, in words, if there is any."""
        if not any(turn.audio_s for turn in self._expected):
            return None
        if self._is_audio_exact:
            return "compared sample for sample"
        return (
            f"compared by its transcript, and by its length to within {_LENGTH_TOLERANCE:.0%} or "
            f"{_LEAST_TOLERANCE_S} s, since two undisturbed calls did not sound the same"
        )

    async def prepare(self) -> list[str]:
        """Holds two undisturbed calls, to learn also whether the pipeline's audio is always the same."""
        self._expected, again = [await self._undisturbed_call() for _ in range(2)]
        self._is_audio_exact = [t.audio_digest for t in self._expected] == [t.audio_digest for t in again]
        for story in self._head.reports.stories(None, False, _MAX_STORIES):
            for stage in story["stages"] if story["outcome"] == "ok" else ():
                name, metrics = stage["stage"], stage["metrics"]
                self._usual_s[name] = min(self._usual_s.get(name, math.inf), metrics["run_s"] or 0)
                if metrics["longest_gap_s"]:
                    self._streaming.add(name)
        return [stage.name for stage in self._fleet.version.pipeline.stages if stage.name in self._usual_s]

    async def _undisturbed_call(self) -> list[Turn]:
        async with self._open() as caller:
            return [await caller.take_turn(), await caller.take_turn()]

    async def run(self, result: Round) -> None:
        answered, may_go_on = [asyncio.Event() for _ in range(self._clients)], asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for each in answered:
                tasks.create_task(self._call(result, each, may_go_on))
            if result.has_fault:
                await self._inject_fault(result, answered)
            may_go_on.set()

    async def _call(self, result: Round, answered: asyncio.Event, may_go_on: asyncio.Event) -> None:
        result.asked += 1
        try:
            async with self._open() as caller:
                turns = [await caller.take_turn()]
                answered.set()
                await may_go_on.wait()
                turns.append(await caller.take_turn())
        except CallFailed as error:
            result.errors.append(str(error))
            answered.set()
            return
        result.pause_s = max(result.pause_s, *(turn.pause_s for turn in turns))
        for number, (turn, expected) in enumerate(zip(turns, self._expected, strict=True), 1):
            if difference := _compare(turn, expected, self._is_audio_exact):
                result.repeated += difference.is_longer
                result.different += not difference.is_longer
                result.notes.append(f"in turn {number}, {difference.note}")
                break

    async def _inject_fault(self, result: Round, answered: list[asyncio.Event]) -> None:
        # A stage that answers all at once is never in mid-stream, so it gets a part of its usual time.
        waits_for_output = result.stage in self._streaming and result.tries < MAX_TRIES
        delay_s = math.inf if waits_for_output else self._usual_s[result.stage] / 3**result.tries
        work = await self._find_work(result.stage, delay_s, lambda: all(each.is_set() for each in answered))
        if work and (victim := self._head.fleet.replica(work.replica_id)):
            await self._fleet.inject(result.fault, victim)
            for event in answered:
                await event.wait()
            hit = [each for each in work.chunks if self._was_hit(each, victim.id, result.fault)]
            result.hit = len(hit)
            for each in hit:
                log.info('drill: hit %s after %d chunks from "%s"', each, work.chunks[each], result.stage)

    async def _find_work(self, stage: str, delay_s: float, is_too_late: Callable[[], bool]) -> _Work | None:
        """Waits for a replica that has sent some of a turn's output, or has had the turn for `delay_s`."""
        first_seen_at: dict[str, float] = {}
        while not is_too_late():
            now, running, under_way = self._head.now(), defaultdict[str, dict[str, int]](dict), set[str]()
            for request in self._head.reports.requests():
                for run in request["stages"]:
                    if run["stage"] == stage and run["replica"]:
                        running[run["replica"]][request["id"]] = run["chunks"]
                        if run["chunks"] or now - first_seen_at.setdefault(request["id"], now) >= delay_s:
                            under_way.add(run["replica"])
            if under_way:
                busiest = max(under_way, key=lambda replica: len(running[replica]))
                return _Work(busiest, running[busiest])
            await asyncio.sleep(_POLL_S)
        return None

    def _was_hit(self, request_id: str, replica_id: str, fault: str) -> bool:
        """False if the replica finished just before it died, or the call threw the request away."""
        return any(
            attempt["replica"] == replica_id and (fault == "drain" or attempt["ending"] != "done")
            for story in self._head.reports.stories(request_id, False, _MAX_STORIES)
            if story["outcome"] != Aborted.code
            for stage in story["stages"]
            for attempt in stage["legs"]
        )


def _compare(turn: Turn, expected: Turn, is_audio_exact: bool) -> _Difference | None:
    for name, got, wanted in (
        ("transcript", turn.transcript or "", expected.transcript or ""),
        ("answer", turn.text, expected.text),
    ):
        if got != wanted:
            same = next((i for i, (a, b) in enumerate(zip(got, wanted, strict=False)) if a != b), None)
            start = max((min(len(got), len(wanted)) if same is None else same) - 20, 0)
            note = f"the {name} has {got[start : start + 60]!r} for {wanted[start : start + 60]!r}"
            return _Difference(len(got) > len(wanted), note)
    extra_s = turn.audio_s - expected.audio_s
    tolerance_s = 0.001 if is_audio_exact else max(expected.audio_s * _LENGTH_TOLERANCE, _LEAST_TOLERANCE_S)
    if abs(extra_s) > tolerance_s:
        return _Difference(extra_s > 0, f"the audio lasts {turn.audio_s:.2f} s for {expected.audio_s:.2f} s")
    if is_audio_exact and turn.audio_digest != expected.audio_digest:
        return _Difference(False, "the audio has other samples")
    return None


def _question(pipeline: Pipeline, prompt: Prompt) -> Question:
    if prompt.audio is None:
        return Question(prompt.latest_text, b"", is_transcribed=False)
    is_transcribed = any(stage.converts("audio", "text") for stage in pipeline.stages)
    pcm = encode(prompt.audio, "pcm")
    return Question(prompt.latest_text, pcm, is_transcribed)


@asynccontextmanager
async def serving_calls(fleet: DrillFleet, prompt: Prompt, clients: int) -> AsyncIterator[CallLoad]:
    """Serves the fleet on a free port of loopback, with keys that only the drill knows."""
    key, pipeline = secrets.token_urlsafe(), fleet.version.pipeline
    auth = Auth((key,), (secrets.token_urlsafe(),))
    async with serve_http(Siblings(fleet.deployment), "127.0.0.1", 0, auth) as port:
        yield CallLoad(fleet, f"ws://127.0.0.1:{port}/v1/realtime", key, _question(pipeline, prompt), clients)
