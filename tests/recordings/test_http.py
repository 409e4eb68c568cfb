"""Words, translations and long recordings over HTTP and in Python, with a user's own stages."""

import asyncio
import re
from pathlib import Path

import openai
import psutil
import pytest

from omni_head import Omni
from omni_pipeline import SamplingParams, Word
from tests.cluster import until
from tests.recordings.files import RATE, listener, write_minutes
from tests.sounds import silence, wav

TWO_SECONDS = ("clip.wav", wav(silence(1), RATE))


@pytest.fixture(scope="module")
def whole(module_cluster):
    pipeline = module_cluster.pipeline(listener("TimesWords"), max_recording_s=2400, max_spool_mib=80)
    return asyncio.run(module_cluster.head(pipeline, up=1))


def transcribe(head, file=TWO_SECONDS, **fields):
    with head.client() as client:
        return client.audio.transcriptions.create(model="test", file=file, **fields)


def spool_files(head):
    links = (each.resolve() for each in Path(f"/proc/{head.process.pid}/fd").iterdir())
    return [link for link in links if re.search(r"/(#\d+|omnifleet-\w+) \(deleted\)", str(link))]


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def test_a_stages_words_reach_json_and_subtitles(whole):
    heard = transcribe(whole, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert [(each.start, each.end, each.word) for each in heard.words] == [
        (0, 0.25, "guten"),
        (0.5, 2, "Tag"),
    ]
    assert [each.text for each in heard.segments] == ["guten Tag"]
    assert transcribe(whole, response_format="verbose_json").words is None
    cues = transcribe(whole, response_format="srt", timestamp_granularities=["word"])
    assert cues == "1\n00:00:00,000 --> 00:00:00,250\nguten\n\n2\n00:00:00,500 --> 00:00:02,000\nTag\n\n"
    for granularity, problem in [("word", "json has no room for words"), ("letter", "letter")]:
        with pytest.raises(openai.BadRequestError, match=problem):
            transcribe(whole, timestamp_granularities=[granularity])


def test_a_translation_is_in_english(whole):
    with whole.client() as client:
        heard = client.audio.translations.create(
            model="test", file=TWO_SECONDS, response_format="verbose_json"
        )
    assert (heard.text, heard.language, heard.task) == ("good day", "english", "translate")


async def test_each_limit_on_a_recording_is_named_and_leaves_no_file(whole, tmp_path):
    def ask(minutes):
        write_minutes(path := tmp_path / "long.wav", minutes)
        return transcribe(whole, path, response_format="verbose_json")

    assert ask(10).segments[0].end == 600  # It is spooled, and the stage still gets all of it at once.
    with pytest.raises(openai.BadRequestError, match="reads its audio whole, so it takes at most 1800 s"):
        ask(31)
    with pytest.raises(openai.RateLimitError, match="needs over 80 MiB") as refusal:
        ask(39)  # The upload and its samples would each fit alone.
    assert refusal.value.response.headers["x-should-retry"] == "false"
    with pytest.raises(openai.BadRequestError, match="over 2400 s long"):
        ask(41)
    with pytest.raises(openai.BadRequestError, match="cannot be read as"):
        transcribe(whole, ("noise.mp3", b"not sound " * 1_000_000))
    assert ask(10).duration == 600
    await until(lambda: not spool_files(whole))


async def test_four_hours_take_level_memory_and_survive_a_kill(cluster):
    (gate := cluster.folder / "gate").touch()
    stage = listener("ReadsLevels", engine_args={"gate": str(gate)})
    head = await cluster.by_hand(stage, max_recording_s=4 * 3600)
    with pytest.raises(openai.BadRequestError, match='does not honour "word_timestamps"'):
        transcribe(head, response_format="srt", timestamp_granularities=["word"])
    with head.client() as client, pytest.raises(openai.BadRequestError, match='does not honour "translate"'):
        client.audio.translations.create(model="test", file=TWO_SECONDS)
    before = {
        pid: psutil.Process(pid).memory_info().rss / 2**20 for pid in (head.process.pid, *head.processes)
    }
    expected, deltas = write_minutes(path := cluster.folder / "long.wav", 240), []

    with head.client() as client, path.open("rb") as file:
        for event in client.audio.transcriptions.create(model="test", file=file, stream=True):
            deltas.append(getattr(event, "delta", ""))
            if "".join(deltas) == "0 1 2 ":
                assert len(spool_files(head)) == 1
                head.processes[killed := head.busiest()["pid"]].kill()
    assert "".join(deltas) == event.text == expected
    del before[killed]
    # The upload has 110 MiB, and its samples 440 MiB.
    assert max(peak_mib(pid) - mib for pid, mib in before.items()) < 60
    await until(lambda: not spool_files(head))


async def test_a_wait_in_a_replica_is_explained_and_counts_as_demand(cluster):
    (gate := cluster.folder / "gate").touch()
    stage = listener("TakesTurns", accepts=["text"], engine_args={"gate": str(gate)})
    head = await cluster.head(cluster.pipeline(stage), up=1)
    first = head.stream()
    await until(lambda: head.replicas()[0]["load"])
    second = head.stream(headers={"x-request-id": "second"})
    await until(lambda: any("turn" in str(row) for row in head.requests()))
    await until(lambda: head.metric("replicas_needed") > 1)
    gate.unlink()
    assert [await first.whole(), await second.whole()] == ["done", "done"]
    await head.idle()
    story = (await cluster.finish("omni-head", "explain", "second", "--url", head.url)).log
    assert re.search(
        r"waited [\d.]+ m?s in all for its turn in the replica[\s\S]*queued in the replica", story
    )


def test_python_gets_words_and_segments(cluster):
    write_minutes(path := cluster.folder / "long.wav", 6)
    with Omni(str(cluster.pipeline(listener("TimesWords"), max_recording_s=400))) as omni:
        (heard,) = omni.generate({"multi_modal_data": {"audio": path}}, SamplingParams(word_timestamps=True))
    assert heard.words == (Word(0, 0.25, "guten"), Word(0.5, 360, "Tag"))
    assert (heard.segments[0].end, heard.metrics["listen"].audio_in_s) == (360, 360)
