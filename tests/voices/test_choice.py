"""A request's voice picks among a pipeline's speaking stages. Hints that none of them uses are named."""

import asyncio
import base64

import openai
import pytest

from omni_head import AsyncOmni
from omni_pipeline import PipelineError, SamplingParams
from omni_runtime.pipelines import load_pipeline
from tests.calls.client import calling, of_type
from tests.cluster import Cluster, synthetic
from tests.voices.clients import call, inline, recording, speak, speech_socket, upload
from tests.voices.stages import heard, reader, speech_stages

WRITER = synthetic("write", final_output_type="text", default_sampling_params={"max_tokens": 2})
CHAT = {"model": "test", "messages": [{"role": "user", "content": "Count."}]}
CHOICES = [
    ("ryan", {"voice": "ryan"}),
    ("onyx", {"voice": "Vivian"}),
    ("ben", {"reads": {"voice": "ben"}}),
    ("nova", {"reads": {"voice": "anna"}}),
    ("alloy", {"reads": {"voice": "alloy"}}),
]


@pytest.fixture(scope="module")
def head(module_cluster):
    speakers = (
        *speech_stages(voice_aliases={"onyx": "Vivian"}),
        reader(inputs=["write"], voice_aliases={"nova": "anna"}),
    )
    pipeline = module_cluster.pipeline(WRITER, *speakers)
    head = asyncio.run(module_cluster.head(pipeline, up=4))
    head.pipeline = pipeline
    return head


async def test_every_voice_is_listed(head):
    listed = (await call(head, "GET", "/v1/audio/voices"))[1]["voices"]
    assert listed[:6] == ["ryan", "Vivian", "anna", "ben", "onyx", "nova"]


@pytest.mark.parametrize(("voice", "asked"), CHOICES)
async def test_a_voice_picks_its_stage_on_every_route(head, voice, asked):
    assert heard((await speak(head, voice=voice))[1]) == (asked, "Hello.")

    chat = CHAT | {"modalities": ["text", "audio"], "audio": {"voice": voice, "format": "pcm16"}}
    message = (await call(head, "POST", "/v1/chat/completions", json=chat))[1]["choices"][0]["message"]
    assert heard(base64.b64decode(message["audio"]["data"])) == (asked, message["content"])

    async with speech_socket(head, {"voice": voice, "stream_audio": True}) as client:
        await client.say("Hel", "lo.")
        assert heard(await client.finish()) == (asked, "Hello.")

    async with calling(head) as caller:
        await caller.update(audio={"output": {"voice": voice}})
        await caller.add("Count.")
        await caller.send("response.create")
        deltas = of_type(await caller.until("response.done"), "response.output_audio.delta")
        assert heard(b"".join(base64.b64decode(each["delta"]) for each in deltas)) == (asked, "0 1 ")


@pytest.mark.parametrize(
    ("voice", "advice"),
    [
        ("ana", 'did you mean "anna"?'),
        ("aloy", 'did you mean "alloy"?'),
        ("zz", "known: ryan, Vivian, anna, ben, onyx, nova"),
    ],
)
def test_an_unknown_voice_is_compared_with_those_of_every_stage(head, voice, advice):
    with pytest.raises(openai.BadRequestError) as refusal:
        head.client().audio.speech.create(model="test", voice=voice, input="Hello.")
    assert refusal.value.param == "voice" and advice in refusal.value.body["message"]


async def test_a_voice_picks_its_stage_in_python(head):
    async with AsyncOmni(str(head.pipeline), coordinator=head.coordinator) as omni:
        for voice, asked in CHOICES:
            outputs = omni.generate(
                "Count.", None, SamplingParams(voice=voice, max_tokens=1), final_only=True
            )
            (sound,) = [each.audio async for each in outputs if each.audio]
            assert heard(sound.to_wav()[44:]) == (asked, "0 ")


async def test_a_recording_goes_to_the_stage_that_imitates_at_its_own_rate(head):
    imitated = ({"voice_sample": [2.0, 24_000, None]}, "Hello.")
    assert heard((await speak(head, ref_audio=inline(recording())))[1]) == imitated
    assert (await upload(head, "mine"))[0] == 200
    assert heard((await speak(head, voice="mine"))[1]) == imitated
    assert heard((await speak(head, voice="mine", x_vector_only_mode=True))[1]) == imitated
    assert (await speak(head, voice="nobody"))[1]["error"]["param"] == "voice"
    assert (await speak(head, voice="ryan", speed=2))[1]["error"]["param"] == "speed"


def test_instructions_are_named_only_if_the_chosen_voice_has_no_styles(head):
    create = head.client().audio.speech.with_raw_response.create
    asked = {"model": "test", "input": "Hi.", "instructions": "Softly.", "response_format": "pcm"}
    for stream_format in ("audio", "sse"):
        plain = create(voice="ben", stream_format=stream_format, **asked)
        assert plain.headers["x-ignored-hints"] == "instructions"
    styled = create(voice="ryan", **asked)
    assert "x-ignored-hints" not in styled.headers and heard(styled.content)[0]["instructions"] == "Softly."


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_hints_are_named_and_what_changes_its_meaning_is_refused(head, stream):
    create = head.client().chat.completions.with_raw_response.create
    hinted = create(**CHAT, stream=stream, reasoning_effort="high", verbosity="low", service_tier="flex")
    assert hinted.headers["x-ignored-hints"] == "reasoning_effort, verbosity, service_tier"
    assert b"1 " in hinted.http_response.read()
    assert "x-ignored-hints" not in create(**CHAT, stream=stream, service_tier="auto").headers
    with pytest.raises(openai.BadRequestError, match="frequency_penalty"):
        create(**CHAT, stream=stream, verbosity="low", frequency_penalty=1)


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"background": True}])
def test_a_responses_hints_are_named(head, more):
    create = head.client().responses.with_raw_response.create
    hinted = create(model="test", input="Count.", reasoning={"effort": "high"}, service_tier="flex", **more)
    assert hinted.headers["x-ignored-hints"] == "reasoning_effort, service_tier"


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([WRITER | {"voice_aliases": {"alloy": "anna"}}, reader()], "the stage that reads the text aloud"),
        ([reader(voice_aliases={"alloy": "anna"}, fixed_sampling_params=True)], "no caller can choose"),
        (
            [*speech_stages(voice_aliases={"ash": "ryan"}), reader(inputs=[], voice_aliases={"ash": "ben"})],
            'stage "talker" also has "ash"',
        ),
    ],
)
def test_an_alias_that_could_not_work_is_refused(tmp_path, stages, words):
    with pytest.raises(PipelineError, match=words):
        load_pipeline(str(Cluster(tmp_path).pipeline(*stages)))
