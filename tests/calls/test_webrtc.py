"""Calls over WebRTC, between an aiortc client and a real head."""

import asyncio
import base64
import contextlib
import json
import re

import aiohttp
import openai
import psutil
import pytest
import pytest_asyncio

from tests.calls.client import question, quiet
from tests.calls.stages import cascade
from tests.calls.webrtc_client import WebRtcClient
from tests.calls.webrtc_stages import PITCH, SPEAKER, WORD_MS
from tests.cluster import Cluster, synthetic, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "sk-test"
SDP = {"Content-Type": "application/sdp"}
ELSEWHERE = {"Origin": "https://app.test"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def head(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("webrtc"))
    try:
        pipeline = cluster.pipeline(*cascade()[:2], SPEAKER)
        head = await cluster.head(pipeline, up=3, env={"OMNI_API_KEY": KEY})
        head.folder = cluster.folder
        yield head
    finally:
        cluster.close()


async def post(head, data=None, headers=SDP, path="/v1/realtime/calls", key=KEY, method="POST"):
    headers = {"Authorization": f"Bearer {key}", **headers}
    async with aiohttp.request(method, head.url + path, data=data, headers=headers) as response:
        return response.status, response.headers, await response.text()


@contextlib.asynccontextmanager
async def calling(head, session=openai.omit, query=None, **options):
    """The official client sends a raw offer, or a form if there is a session."""
    async with (
        contextlib.aclosing(WebRtcClient(**options)) as client,
        openai.AsyncOpenAI(base_url=f"{head.url}/v1", api_key=KEY, max_retries=0) as api,
    ):
        created = await api.realtime.calls.create(
            sdp=await client.offer(), session=session, extra_query=query
        )
        await client.accept(created.text)
        client.api, client.session = api, (await client.next("session.created"))["session"]
        assert created.response.status_code == 201
        assert created.response.headers["Location"] == f"/v1/realtime/calls/{client.session['id']}"
        yield client


@contextlib.contextmanager
def holding(head, stage):
    (file := head.folder / f"hold-{stage}").touch()
    try:
        yield
    finally:
        file.unlink()


def ask(client, text, **response):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    client.send("conversation.item.create", item=item)
    client.send("response.create", response=response)


async def retrieve(client, item_id):
    client.send("conversation.item.retrieve", item_id=item_id)
    return (await client.next("conversation.item.retrieved"))["item"]


def udp_hosts(head):
    return [each.laddr.ip for each in psutil.Process(head.process.pid).net_connections("udp")]


async def test_a_new_offer_resumes_a_call_and_ends_its_old_connection(head):
    async with calling(head, {"type": "realtime", "instructions": "Be brief."}) as old:
        ask(old, "count 1", output_modalities=["text"])
        await old.next("response.done")
        async with calling(head, query={"session_id": old.session["id"]}) as new:
            assert new.session == old.session
            assert (await new.next("conversation.item.done"))["item"]["content"][0]["text"] == "count 1"
            assert (await old.next("error"))["error"]["code"] == "session_resumed"


async def test_an_answer_is_played_whole_on_the_track_whatever_the_format(head):
    session = {
        "type": "realtime",
        "instructions": "Hm.",
        "audio": {"output": {"format": {"type": "audio/pcmu"}}},
    }
    async with calling(head, session) as client:
        assert client.session["instructions"] == "Hm."
        assert udp_hosts(head) == ["127.0.0.1"]
        ask(client, "count 4")
        response_id = (await client.next("response.done"))["response"]["id"]
        assert (await client.next("output_audio_buffer.stopped"))["response_id"] == response_id
        assert [each["response_id"] for each in client.all("output_audio_buffer.started")] == [response_id]
        await until(lambda: client.heard_ms >= 4 * WORD_MS)
        assert client.heard_ms <= 4 * WORD_MS + 60
        assert client.pitch == pytest.approx(PITCH, abs=5)
        assert not client.all("response.output_audio.delta")
    await until(lambda: not udp_hosts(head))


async def test_speech_cuts_a_finished_answer_down_to_what_was_played_and_gets_its_own(head):
    async with calling(head) as client:
        ask(client, "count 300")
        (item,) = (await client.next("response.done"))["response"]["output"]
        await until(lambda: client.heard_ms >= 2 * WORD_MS)
        with holding(head, "listen"):  # So that the next answer does not add to what is heard.
            client.microphone.say(question())
            await client.next("input_audio_buffer.speech_started")
            await client.next("output_audio_buffer.cleared")
            truncated = await client.next("conversation.item.truncated")
            assert truncated["item_id"] == item["id"]
            await client.next("input_audio_buffer.speech_stopped")
            heard_ms = client.heard_ms
        (answer,) = (await client.next("response.done"))["response"]["output"]
    assert heard_ms == pytest.approx(truncated["audio_end_ms"], abs=60)
    _, (_, remembered), (_, spoken) = json.loads(answer["content"][0]["transcript"])
    assert len(remembered.split()) == pytest.approx(heard_ms / WORD_MS, abs=1.5)
    assert spoken.startswith("s0")


async def test_only_the_client_stops_an_answer_that_speech_may_not_interrupt(head):
    detection = {"type": "server_vad", "interrupt_response": False, "create_response": False}
    async with calling(head) as client:
        client.send("session.update", session={"audio": {"input": {"turn_detection": detection}}})
        with holding(head, "think"):
            ask(client, "count 300")
            await client.next("output_audio_buffer.started")
            client.microphone.say(question())
            await client.next("input_audio_buffer.speech_started")
            client.send("session.update", session={})
            await client.next("session.updated")
            assert not client.all("output_audio_buffer.cleared")
            client.send("output_audio_buffer.clear")
            await client.next("output_audio_buffer.cleared")
            await client.next("conversation.item.truncated")
            assert (await client.next("response.done"))["response"]["status"] == "cancelled"

        ask(client, "count 300", conversation="none")  # Its item cannot be truncated, which is no error.
        await client.next("output_audio_buffer.started")
        client.send("output_audio_buffer.clear")
        await client.next("output_audio_buffer.cleared")
        client.send("session.update", session={})
        await client.next("session.updated")


async def test_bad_and_oversized_events_get_errors_and_a_hangup_ends_the_call(head):
    async with calling(head, direction="recvonly", max_message_bytes=20_000) as client:
        client.channel.send("{")
        assert "JSON" in (await client.next("error"))["error"]["message"]
        client.send("session.update", session={"instructions": "x" * 20_000})
        assert (await client.next("error"))["error"]["code"] == "event_too_large"
        part = {"type": "input_audio", "audio": base64.b64encode(quiet(1)).decode()}
        client.send(
            "conversation.item.create", item={"type": "message", "id": "a", "role": "user", "content": [part]}
        )
        assert "audio" not in (await retrieve(client, "a"))["content"][0]

        await client.api.realtime.calls.hangup(client.session["id"])
        await client.closed()
        assert client.events[-1]["error"]["code"] == "call_ended"
        with pytest.raises(openai.NotFoundError):
            await client.api.realtime.calls.hangup("sess_unknown")


async def test_a_page_of_another_origin_can_read_answers_and_errors(head):
    secret = head.call("/v1/realtime/client_secrets", {"session": {"instructions": "Sealed."}})[1]["value"]
    status, headers, _ = await post(head, headers=ELSEWHERE, method="OPTIONS", key="")
    assert (status, headers["Access-Control-Allow-Origin"]) == (204, "*")
    status, headers, _ = await post(head, "v=0", SDP | ELSEWHERE, key="wrong")
    assert (status, headers["Access-Control-Allow-Origin"]) == (401, "*")
    async with contextlib.aclosing(WebRtcClient()) as client:
        form = aiohttp.FormData()
        form.add_field("sdp", await client.offer(), filename="offer.sdp")
        form.add_field("session", '{"max_output_tokens": 7}', filename="session.json")
        status, headers, answer = await post(head, form, ELSEWHERE, key=secret)
        assert (status, headers["Content-Type"]) == (201, "application/sdp")
        await client.accept(answer)
        session = (await client.next("session.created"))["session"]
        assert (session["instructions"], session["max_output_tokens"]) == ("Sealed.", 7)
        assert (await post(head, path=f"{headers['Location']}/hangup", key=secret))[0] == 401


async def test_a_bad_request_is_told_its_cause_and_leaves_nothing_open(head):
    async with contextlib.aclosing(WebRtcClient()) as client:
        offer = await client.offer()

    def without(name):
        return re.sub(f"a={name}.*\n", "", offer)

    def form(**parts):
        return aiohttp.FormData(parts, default_to_multipart=True)

    for body, cause in [
        ("", 'begin with "v=0"'),
        (offer + "a=x\r\n" * 9000, "over 32 KiB"),
        (offer + "a=x\r\n" * 200, "over 200 lines"),
        ("v=0\r\n", "no audio section"),
        (offer + "m=video 9 UDP/TLS/RTP/SAVPF 96\r\n", "no video"),
        (offer + "a=ice-lite\r\n", "ICE lite"),
        (offer + "a=max-message-size:10\r\n", "at least 16384"),
        (offer + "a=sctp-port:x\r\n", "port"),
        (offer.replace("opus", "other"), "Opus"),
        (without("group"), "BUNDLE"),
        (without("mid"), "a=mid"),
        (without("fingerprint"), "a=fingerprint"),
        (without("ice-pwd"), "password"),
        (form(session="{}"), "sdp: the form needs"),
        (form(sdp=offer, sesion="{}"), "sesion: the form takes only"),
        (form(sdp=offer, session="[]"), "not a JSON object"),
        (form(sdp=offer, session='{"instructions": 1}'), "instructions"),
    ]:
        status, _, text = await post(head, body, SDP if isinstance(body, str) else {})
        assert status == 400, (cause, text)
        assert cause in json.loads(text)["error"]["message"]
    assert (await post(head, offer, {"Content-Type": "text/plain"}))[0] == 415
    assert (await post(head, offer, path="/v1/realtime/calls?model=other"))[0] == 404
    assert (await post(head, bytes(1 + (1 << 20))))[0] == 413
    await until(lambda: not udp_hosts(head) and head.metric("calls") == 0)


async def test_a_draining_head_plays_the_answer_to_its_end_and_says_why_it_hangs_up(cluster):
    head = await cluster.head(cluster.pipeline(cascade()[1], SPEAKER), up=2)
    async with calling(head, direction="recvonly") as client:
        ask(client, "count 5")
        await client.next("response.done")
        head.process.terminate()
        await client.closed()
    assert client.heard_ms >= 5 * WORD_MS
    assert client.events[-1]["error"]["code"] == "service_restart"
    assert await head.process.exit_status() == 0


async def test_heads_with_no_key_refuse_other_origins_and_hang_up_each_others_calls(cluster):
    pipeline = cluster.pipeline(synthetic())
    head = await cluster.head(pipeline, "--api-server-count", 2, "--worker-backend", "none")
    for method in ("OPTIONS", "POST"):
        status, headers, _ = await post(head, "v=0", SDP | ELSEWHERE, method=method)
        assert (status, "Access-Control-Allow-Origin" in headers) == (403, False)
    async with calling(head) as client:
        assert "audio" in (await client.next("error"))["error"]["message"]  # The pipeline takes only text.
        await asyncio.sleep(0.1)
        assert (await post(head, path=f"/v1/realtime/calls/{client.session['id']}/hangup"))[0] == 200
        await client.closed()
    assert len(client.all("error")) == 2  # That one is not repeated for each frame.
    offer = client.connection.localDescription.sdp
    for _ in range(8):  # The kernel chooses the head for each connection.
        location = (await post(head, offer))[1]["Location"]
        assert (await post(head, path=f"{location}/hangup"))[0] == 200


async def test_without_aiortc_the_error_names_the_extra(cluster):
    (cluster.folder / "aiortc.py").write_text("raise ModuleNotFoundError")
    pipeline, env = cluster.pipeline(synthetic()), {"PYTHONPATH": str(cluster.folder)}
    status, _, text = await post(await cluster.head(pipeline, "--worker-backend", "none", env=env), "v=0")
    assert (status, "omnifleet[webrtc]" in text) == (501, True)
