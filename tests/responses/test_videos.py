"""/v1/videos through a real head and the `openai` client."""

import json

import openai
import pytest
from openai.types import Video

from tests.cluster import until
from tests.responses.fleet import data_url, png

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


def seen(client, video):
    """What reached the stage, which it writes in place of a file."""
    assert client.videos.poll(video.id, poll_interval_ms=10).status == "completed"
    return json.loads(client.videos.download_content(video.id).content)


def post(client, **body):
    return client.post("/videos", body={"prompt": "a kite"} | body, cast_to=Video)


async def test_a_video_is_polled_downloaded_listed_and_deleted(client, gate):
    video = client.videos.create(model="test", prompt=f"wait {gate}", seconds="4", size="1280x720")
    assert Video.model_validate(video.to_dict(), strict=True).status in ("queued", "in_progress")
    await until(lambda: client.videos.retrieve(video.id).progress == 50)
    with pytest.raises(openai.NotFoundError, match="in progress"):
        client.videos.download_content(video.id)
    gate.touch()
    assert seen(client, video)["params"] == {"size": "1280x720", "num_frames": 96, "fps": 24}
    done = Video.model_validate(client.videos.retrieve(video.id).to_dict(), strict=True)
    assert (done.progress, done.seconds) == (100, "4") and done.completed_at < done.expires_at

    long = client.videos.create_and_poll(prompt="🪁" * 5000, poll_interval_ms=10)
    assert (long.status, long.prompt, long.size) == ("completed", "🪁" * 5000, "auto")
    assert [each.id for each in client.videos.list(limit=1)][:2] == [long.id, video.id]
    assert [each.id for each in client.videos.list(order="asc")][-2:] == [video.id, long.id]

    other = client.with_options(api_key="other").videos
    assert list(other.list()) == []
    for call in other.retrieve, other.download_content, other.delete:
        with pytest.raises(openai.NotFoundError):
            call(video.id)
    assert client.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(video.id)


def test_a_reference_comes_as_a_file_or_a_url(client):
    link = {"image_url": data_url(png(6, 4))}
    for video in (
        client.videos.create(prompt="a kite", input_reference=png(6, 4)),
        client.videos.create(prompt="a kite", extra_body={"input_reference": link}),
        client.videos.create(prompt="a kite", extra_body={"image_reference": json.dumps(link)}),
        post(client, input_reference=link),
    ):
        assert seen(client, video)["images"] == [[6, 4]]


def test_vllm_omnis_fields_come_in_a_form_or_as_json(client):
    fields = {"width": 32, "height": 16, "num_frames": 5, "fps": 10, "seed": 7, "negative_prompt": "fog"}
    for video in client.videos.create(prompt="a kite", extra_body=fields), post(client, **fields):
        assert (video.size, video.seconds) == ("32x16", "0.5")
        wanted = {"size": "32x16", "num_frames": 5, "fps": 10, "seed": 7, "negative_prompt": "fog"}
        assert seen(client, video)["params"] == wanted


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"width": 32}, "height"),
        ({"width": 32, "height": 16, "size": "8x8"}, "size"),
        ({"size": "99999x99999"}, "size"),
        ({"size": "0x0"}, "size"),
        ({"seconds": "0"}, "seconds"),
        ({"seconds": 4, "num_frames": 5}, "seconds"),
        ({"flow_shift": 5}, "flow_shift"),
        ({"input_reference": {"file_id": "f"}}, "input_reference.file_id"),
        ({"input_reference": {"image_url": data_url(b"no")}}, "input_reference.image_url"),
    ],
)
def test_a_refusal_names_its_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        post(client, **fields)
    assert raised.value.param == param


def test_a_failed_video_gives_its_cause(client):
    video = client.videos.create_and_poll(prompt="refuse", poll_interval_ms=10)
    assert (video.status, video.error.code) == ("failed", "invalid_request")
    with pytest.raises(openai.BadRequestError, match="as asked"):
        client.videos.download_content(video.id)
    with pytest.raises(openai.BadRequestError, match="thumbnail"):
        client.videos.download_content(video.id, variant="thumbnail")


async def test_deleting_a_video_stops_its_stage(head, client, gate):
    video = client.videos.create(prompt=f"wait {gate}")
    await until(lambda: client.videos.retrieve(video.id).progress == 50)
    client.videos.delete(video.id)
    await head.idle()
    assert video.id not in [each.id for each in client.videos.list()]
