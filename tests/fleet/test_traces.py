"""What a head sends by OTLP. tests/monitoring sends it to the Collector's own receiver."""

import asyncio
import os
import signal
import socket

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from omni_head import AsyncOmni
from tests.cluster import counting, custom, free_port, synthetic, until

TRACE, PARENT = "ab" * 16, "cd" * 8
SOON = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


class Receiver:
    def __init__(self):
        self.port, self.spans, self.bodies = free_port(), [], b""
        self.url = f"http://127.0.0.1:{self.port}"

    async def take(self, request):
        self.bodies += (body := await request.read())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = facts(resource.resource)
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")

    def named(self, name):
        return sorted(
            (span for span in self.spans if span.name == name), key=lambda span: span.start_time_unix_nano
        )


def facts(thing):
    return {
        each.key.removeprefix("omnifleet."): getattr(each.value, each.value.WhichOneof("value"))
        for each in thing.attributes
    }


@pytest.fixture
async def receiver():
    receiver, application = Receiver(), web.Application()
    application.router.add_post("/v1/traces", receiver.take)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", receiver.port).start()
    yield receiver
    await runner.cleanup()


async def test_each_attempt_is_a_span_in_the_callers_trace(cluster, receiver):
    pipeline = cluster.pipeline(synthetic("a", token_ms=20, num_replicas=2), synthetic("b"))
    head = await cluster.head(pipeline, "--otlp-traces-endpoint", receiver.url, up=3, env=SOON)
    await head.stream(1, headers={"traceparent": f"00-{'ef' * 16}-{PARENT}-00"}).whole()  # Not sampled.
    (stream,) = await head.flowing(
        1, 100, headers={"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "r"}
    )
    victim = head.busiest("a")
    os.kill(victim["pid"], signal.SIGKILL)
    assert await stream.whole() == counting(100)

    (whole,) = await until(lambda: receiver.named("test"))
    version = head.call("/admin/fleet")[1]["pipelines"][0]["version"]
    assert whole.parent_span_id.hex() == PARENT
    assert facts(whole) == {"request.id": "r", "outcome": "ok", "pipeline": "test", "version": version}
    assert receiver.resource["service.name"] == "omnifleet"
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE}
    (lost, done), (later,) = receiver.named("a"), receiver.named("b")
    for span in (lost, done, later):
        assert span.parent_span_id == whole.span_id
        assert whole.start_time_unix_nano - 1e8 < span.start_time_unix_nano < span.end_time_unix_nano
        assert span.end_time_unix_nano < whole.end_time_unix_nano + 1e8
    assert lost.end_time_unix_nano <= done.start_time_unix_nano
    assert (facts(lost)["replica"], facts(lost)["ending"]) == (victim["id"], "lost")
    assert (lost.status.code, done.status.code) == (Status.STATUS_CODE_ERROR, Status.STATUS_CODE_UNSET)
    assert (facts(done)["attempt"], facts(done)["completion_tokens"]) == (2, 100)
    assert facts(later)["handoff.a.head.bytes"] > 0


async def test_waits_refusals_and_failures_are_traced_without_the_prompt(cluster, receiver):
    pipeline = cluster.pipeline(custom("QuotesThePrompt", num_replicas=0, max_queue=1), dispatch_timeout_s=60)
    head = await cluster.head(pipeline, "--otlp-traces-endpoint", receiver.url, env=SOON)
    failing = head.stream(None, "my secret", headers={"traceparent": "nonsense"})
    await until(head.requests)
    assert (await head.stream(None)).status == 429
    cluster.replica(pipeline, head.coordinator)
    assert (await failing).status == 500

    failed, refused = await until(lambda: len(receiver.named("test")) == 2 and receiver.named("test"))
    assert (facts(failed)["outcome"], facts(refused)["outcome"]) == ("stage_failed", "overloaded")
    assert failed.trace_id != refused.trace_id and not failed.parent_span_id
    (wait,) = receiver.named("only queue")
    assert facts(wait)["waited_for"].values[0].string_value == "replica"
    assert b"my secret" not in receiver.bodies
    assert head.metric("refusals_total", reason="max_queue") == 1


async def test_a_stage_gets_the_requests_span_as_its_parent_and_closing_sends_the_rest(cluster, receiver):
    pipeline = cluster.pipeline(custom("Reports", final_output_type="text"))
    async with AsyncOmni(pipeline, otlp_traces_endpoint=receiver.url) as omni:
        caller = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}
        (output,) = [each async for each in omni.generate("x", trace_headers=caller) if each.items]
    (whole,) = receiver.named("test")
    assert output.items[0]["trace"] == {
        "traceparent": f"00-{TRACE}-{whole.span_id.hex()}-01",
        "tracestate": "a=b",
    }


async def test_a_receiver_that_never_answers_holds_up_no_request_and_no_exit(cluster):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        env = SOON | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}
        head = await cluster.head("synthetic", "--otlp-traces-endpoint", url, up=1, env=env)
        assert set(await asyncio.gather(*(head.stream(2).whole() for _ in range(50)))) == {counting(2)}
        head.process.terminate()
        assert await head.process.exit_status() == 0

    wrong = await cluster.finish(
        "omni-head", "serve", "synthetic", "--otlp-traces-endpoint", "localhost:4317"
    )
    assert wrong.returncode == 1 and "such as http://localhost:4318" in wrong.log
