"""One HTTP request, as a route's handler sees it: its body, its jobs and its reply."""

import asyncio
import random
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from aiohttp import web
from msgspec.structs import replace

from omni_head.background.jobs import BackgroundJobs
from omni_head.calls.registry import Calls
from omni_head.http.auth import Auth
from omni_head.http.forms import parse_form
from omni_head.http.links import fetch_links
from omni_head.http.request_body import SMALL_BYTES, receive
from omni_head.http.siblings import Siblings
from omni_head.http.streaming import EVENTS, LAST_WRITE_S, Stream
from omni_head.http.writer import Writer
from omni_head.requests import hints
from omni_head.requests.attachments import Attachments, is_inline
from omni_head.requests.conversation import ChatMessage, read_conversation, urls_in
from omni_head.requests.decoders import decode
from omni_head.requests.job_builder import JobBuilder, StageParams
from omni_head.requests.json_limits import check_json
from omni_head.requests.models import Models
from omni_head.requests.reply import Reply
from omni_head.scheduling.job import Job, time_limit_s
from omni_head.tenants.tenant import DEFAULT, Tenant
from omni_pipeline import InvalidRequest, Prompt, SamplingParams
from omni_pipeline.route import Route
from omni_pipeline.sampling import MAX_DEPTH

T = TypeVar("T")
_MAX_LABEL_CHARS = 256
_TRACE_HEADERS = ("traceparent", "tracestate")


class Body(Protocol):
    """The fields that every request for a job has."""

    model: str
    priority: int
    timeout_s: float | None


class Exchange:
    __slots__ = (
        "_hinted_job",
        "_hints",
        "_is_large",
        "_writer",
        "auth",
        "background",
        "calls",
        "head",
        "http",
        "job_builder",
        "models",
        "reply",
        "request_id",
        "siblings",
        "stream",
        "tenant",
        "unique_id",
    )

    def __init__(
        self,
        models: Models,
        siblings: Siblings,
        auth: Auth,
        calls: Calls,
        background: BackgroundJobs,
        http: web.BaseRequest,
    ) -> None:
        self.auth, self.calls, self.background = auth, calls, background
        self.models, self.siblings, self.head, self.http = models, siblings, models.head, http
        self.job_builder: JobBuilder
        """That of the pipeline which `accept` has chosen."""
        self.unique_id = random.getrandbits(96).to_bytes(12).hex()
        self.request_id = _label(given) if (given := http.headers.get("x-request-id")) else self.unique_id
        self.tenant = DEFAULT
        """Whose key the request has."""
        self.reply = Reply(self.head)
        self.reply.on_drop = self._hang_up_if_stuck
        self.stream: Stream | None = None
        self._writer: Writer | None = None
        self._is_large = False
        self._hints: list[str] = []
        self._hinted_job: Job | None = None

    def set_tenant(self, tenant: Tenant) -> None:
        self.tenant = tenant
        self.reply.for_tenant(tenant.name)

    async def check_call(self) -> dict[str, Any]:
        """Checks the key of a route that opens a call. Returns the session that a client secret holds."""
        tenant, session = await self.auth.check_call(self.http, self.head.tenants)
        self.set_tenant(tenant)
        return session

    def add_headers(self, response: web.StreamResponse) -> None:
        """Adds the tenant's limits, and the hints that no stage uses."""
        if self.tenant is not DEFAULT:
            response.headers.update(self.head.tenants.headers(self.tenant.name))
        job = self._hinted_job
        if job and (ignored := hints.ignored(self._hints, job, self.job_builder.welcome)):
            response.headers["x-ignored-hints"] = ", ".join(ignored)

    def close(self) -> None:
        if self.stream:
            self.stream.close()
        self.reply.close()

    def _hang_up_if_stuck(self) -> None:
        """For a reply that the head drops: closes the connection if the client is sending or not reading.

        An error could not reach such a client, and its buffers would stay in memory.
        """
        is_stuck = (self._writer and self._writer.is_behind) or not self.http.content.is_eof()
        if is_stuck and self.http.transport:
            self.http.transport.abort()

    # The body

    async def read_json(self, parse: Callable[[bytes], T]) -> T:
        content = self.http.content
        if (
            content.is_eof()
            and content.total_bytes < SMALL_BYTES
            and "Content-Encoding" not in self.http.headers
        ):
            data = content.read_nowait()  # The whole body has already arrived.
        else:
            data = await receive(self.http, self.reply)
        if len(data) > SMALL_BYTES:
            self._is_large = True
            await self.compute(check_json, data)
            return await self.compute(parse, data)
        if len(data) > 2 * MAX_DEPTH:
            check_json(data)
        return parse(data)

    async def read_form(self, upload: str, attached: str | None = None) -> tuple[dict[str, Any], list[bytes]]:
        """Returns the fields, and the files that were sent under the name `upload`."""
        if self.http.content_type != "multipart/form-data":
            raise InvalidRequest(f'expected multipart/form-data, with a file in "{upload}"', param=upload)
        body = await receive(self.http, self.reply)
        self._is_large = len(body) > SMALL_BYTES
        return await self.compute(parse_form, body, self.http.headers["Content-Type"], upload, attached)

    def count_input(self, size: int) -> None:
        """Tells of input that came from elsewhere than the body, so that `compute` allows for its size."""
        self._is_large = self._is_large or size > SMALL_BYTES

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function whose cost grows with the body's size: in a thread if the body is large."""
        if self._is_large:
            return await decode(self.reply, lambda _: function(*arguments))
        return function(*arguments)

    async def read_media(self, read: Callable[[Attachments], T], urls: Iterable[tuple[str, str]] = ()) -> T:
        """Fetches any links, and then runs `read` in a thread. Each URL comes with its field's name."""
        fetched: dict[str, bytes] = {}
        if links := await self.compute(lambda: [each for each in urls if not is_inline(each[0])]):
            fetching = fetch_links(links, self.job_builder.pipeline.media_hosts, self.reply.hold)
            fetched = await self.reply.prepare(fetching, "its links were fetched")
        sample_rate = self.job_builder.sample_rate
        return await decode(
            self.reply, lambda on_progress: read(Attachments(sample_rate, fetched, on_progress))
        )

    async def read_conversation(self, messages: list[ChatMessage]) -> Prompt:
        if self._is_large or any(message.has_media for message in messages):
            return await self.read_media(lambda media: read_conversation(messages, media), urls_in(messages))
        return read_conversation(messages, Attachments(self.job_builder.sample_rate))

    # The jobs

    def default_model(self, ability: Callable[[JobBuilder], object]) -> str:
        """For a request that names none. See `Models.first_with`."""
        return self.models.first_with(ability, self.tenant).pipeline.name

    def accept(self, body: Body) -> None:
        """Call it once the body is parsed. It chooses the pipeline, and applies the caller's time limit."""
        self.job_builder = builder = self.models.find(body.model, self.tenant)
        self.reply.timeout_s = time_limit_s(builder.pipeline, body.timeout_s)

    def note_hints(self, asked: SamplingParams) -> None:
        """Call it before `job`, with all that the caller asked. The response names the unused hints."""
        self._hints = hints.hints_in(asked)

    def job(
        self,
        body: Body,
        prompt: Prompt,
        route: Route,
        params: StageParams,
        stream: bool = False,
        playback: bool = True,
    ) -> Job:
        headers, trace = self.http.headers, None
        if "traceparent" in headers:
            trace = {name: _label(value) for name in _TRACE_HEADERS if (value := headers.get(name))}
        job = self.job_builder.job(
            self.request_id,
            prompt,
            route,
            params,
            stream=stream,
            priority=body.priority,
            session_id=self.tenant.own(_label(session)) if (session := headers.get("x-session-id")) else None,
            timeout_s=body.timeout_s,
            trace_headers=trace,
            wants_items=False,
            playback=playback,
            tenant=self.tenant.name,
        )
        if self._hints:
            self._hinted_job = replace(job, prompt=Prompt())  # The prompt may be freed before the response.
        return self.job_builder.for_model(job, body.model)

    # The response

    def open_stream(self, content_type: str = EVENTS) -> Stream:
        """Returns the response stream, and creates it if needed.

        Open an event stream before any slow work, so that keep-alive comments are sent during that work.
        """
        if self.stream is None:
            self.stream = Stream(self.http, self.reply, self.request_id, content_type)
            self._writer = self.stream.writer
            self.stream.before_headers = self.add_headers
        return self.stream

    async def send_large(self, whole: web.StreamResponse, body: bytes) -> web.StreamResponse:
        """The body stays in the memory budget until its last byte is sent, and a draining head waits for it.

        Raises Overloaded, before anything is sent, if it does not fit.
        """
        if self.reply.has_jobs:
            self.reply.hold_response(len(body))
        response = web.StreamResponse(status=whole.status, headers=whole.headers)
        response.content_length, response.headers["x-request-id"] = len(body), self.request_id
        self.add_headers(response)
        if self.head.is_draining:
            response.force_close()
        self._writer = Writer(self.http, response)
        try:
            async with asyncio.timeout_at(self.reply.deadline + LAST_WRITE_S):
                await response.prepare(self.http)
                await self._writer.finish(body)
        except (TimeoutError, ConnectionError):
            self._writer.abort()
        return response


def _label(header: str) -> str:
    return header[:_MAX_LABEL_CHARS].encode(errors="replace").decode()
