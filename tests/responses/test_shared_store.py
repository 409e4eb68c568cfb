"""Responses and videos when a head or a shared store is lost."""

import itertools
import json

import openai
import pytest

from tests.cluster import counting, until
from tests.responses.checks import checked
from tests.responses.fleet import FILM, WRITE
from tests.stores import RedisServer

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


async def test_responses_and_a_video_outlive_their_head(cluster, gate):
    pipeline, flags = cluster.pipeline(WRITE, FILM), ("--store", f"sqlite:{cluster.folder / 'store.db'}")
    first = await cluster.head(pipeline, *flags)
    second = await cluster.head(
        pipeline, *flags, "--worker-backend", "none", coordinator=first.coordinator, up=2
    )
    survivor, doomed = first.client(), second.client()
    plain = doomed.responses.create(model="test", input="count 2")
    video = doomed.videos.create(prompt=f"wait {gate}", size="8x8")
    with doomed.responses.create(
        model="test", input=f"count 20 {gate}", background=True, stream=True
    ) as stream:
        begun = list(itertools.islice(stream, 10))
        await until(lambda: survivor.videos.retrieve(video.id).progress == 50)
        second.process.kill()
        await second.process.exit_status()
    gate.touch()
    rest = survivor.responses.retrieve(begun[0].response.id, stream=True, starting_after=9)
    assert checked([*begun, *rest])[-1].response.output_text == counting(20)
    assert survivor.videos.poll(video.id, poll_interval_ms=20).status == "completed"
    assert json.loads(survivor.videos.download_content(video.id).content)["params"]["size"] == "8x8"
    report = survivor.responses.create(model="test", input="and?", previous_response_id=plain.id).output_text
    assert json.loads(report)["messages"] == [{"user": "count 2"}, {"assistant": "0 1 "}, {"user": "and?"}]


@pytest.mark.faults
async def test_only_what_needs_the_store_fails_when_it_is_away(cluster, gate):
    server = await RedisServer(cluster).start()
    client = (await cluster.head(cluster.pipeline(WRITE), "--store", server.url, up=1)).client()
    stream = iter(client.responses.create(model="test", input=f"count 9 {gate}", stream=True))
    first = next(stream)
    server.kill()
    gate.touch()
    unsaved = checked([first, *stream])[-1].response
    assert (unsaved.status, unsaved.error.type, unsaved.output_text) == ("failed", "unavailable", counting(9))
    for fields in {}, {"stream": True}, {"background": True}:
        with pytest.raises(openai.InternalServerError, match="store") as raised:
            client.responses.create(model="test", input="count 1", **fields)
        assert raised.value.status_code == 503
    assert client.responses.create(model="test", input="count 1", store=False).output_text == "0 "
