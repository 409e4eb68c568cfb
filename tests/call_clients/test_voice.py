"""Each client, with its default settings, on the `voice` pipeline."""

import base64

import pytest

from tests.call_clients.clients import call, words


def audio_s(relay, item_id):
    deltas = [event for event in relay.received("response.output_audio.delta") if event["item_id"] == item_id]
    return sum(len(base64.b64decode(event["delta"])) for event in deltas) / 48_000


@pytest.mark.parametrize(
    ("client", "detection"),
    [
        ("openai", "server_vad"),
        ("agents", "semantic_vad"),
        ("pipecat", "server_vad"),
        ("livekit", "semantic_vad"),
    ],
)
async def test_a_second_question_interrupts_the_first_answer(cluster, voice, questions, client, detection):
    report, relay = await call(cluster, voice, client, questions)

    session = relay.received("session.updated")[-1]["session"]
    assert session["audio"]["input"]["turn_detection"]["type"] == detection
    assert list(map(words, report["questions"])) == [
        "please tell me about the history of the moon",
        "what is the capital of france",
    ]

    first, second = (event["response"]["output"][0] for event in relay.received("response.done")[-2:])
    assert "moon" in words(first["content"][0]["transcript"])
    assert len(report["interrupted"]) == 1
    (truncated,) = relay.received("conversation.item.truncated")
    assert truncated["item_id"] == first["id"]
    unheard_s = audio_s(relay, first["id"]) - truncated["audio_end_ms"] / 1000
    assert truncated["audio_end_ms"] > 0 and unheard_s > -0.002
    if "answers" in report:  # The client fetched the truncated item.
        heard, said = report["answers"][0], first["content"][0]["transcript"]
        assert heard and said.startswith(heard)
        # It counts the gaps in a slow answer as heard, so it may claim all of the audio.
        assert len(heard) < len(said) or unheard_s < 1

    (answer,) = report["last_answer"]
    assert "Paris" in answer["text"] and words(answer["text"]) == words(second["content"][0]["transcript"])
    assert (
        answer["seconds"] == pytest.approx(audio_s(relay, second["id"]), abs=0.05) and answer["seconds"] > 1
    )


async def test_livekit_transcribes(cluster, voice, questions):
    report, relay = await call(cluster, voice, "livekit_stt", questions[1:])
    assert list(map(words, report["questions"])) == ["what is the capital of france"]
    assert report["partial"][0].strip().startswith("What")
    assert relay.received("session.updated")[-1]["session"]["type"] == "transcription"
    assert relay.received("response.created") == []
