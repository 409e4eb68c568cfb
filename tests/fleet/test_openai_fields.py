"""Every field in the `openai` package's types, sent by its client, against the table in the docs."""

import asyncio
import base64
import collections.abc
import io
import re
import typing
from operator import attrgetter

import openai
import openai.types.audio
import PIL.Image
import pydantic
import pytest
from openai import types
from typing_extensions import get_type_hints, is_typeddict

from omni_pipeline.config.sources import SPOKEN_QUESTION
from omni_pipeline.media import audio
from tests.cluster import ROOT, custom
from tests.mirrors import mirror
from tests.sounds import wav

DOCS = (ROOT / "docs/http-api.md").read_text()


def png(size):
    PIL.Image.new("RGB", size).save(file := io.BytesIO(), "png")
    return file.getvalue()


def inline(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


class Route(typing.NamedTuple):
    method: str
    params: type
    required: dict
    whole: typing.Any
    event: typing.Any = None


SOUND, PICTURE = wav([0.5] * 8000, 16_000), png((600, 2))
ROUTES = {
    "chat/completions": Route(
        "chat.completions.create",
        types.chat.completion_create_params.CompletionCreateParamsStreaming,
        {"messages": [{"role": "user", "content": "hello"}]},
        types.chat.ChatCompletion,
        types.chat.ChatCompletionChunk,
    ),
    "completions": Route(
        "completions.create",
        types.completion_create_params.CompletionCreateParamsStreaming,
        {"prompt": "hello"},
        types.Completion,
        dict,  # The package has no type in which `finish_reason` is still null.
    ),
    "embeddings": Route(
        "embeddings.create",
        types.EmbeddingCreateParams,
        {"input": "hello", "encoding_format": "float"},
        types.CreateEmbeddingResponse,
    ),
    "images/generations": Route(
        "images.generate",
        types.image_generate_params.ImageGenerateParamsStreaming,
        {"prompt": "hello"},
        types.ImagesResponse,
        types.ImageGenStreamEvent,
    ),
    "images/edits": Route(
        "images.edit",
        types.image_edit_params.ImageEditParamsStreaming,
        {"prompt": "hello", "image": png((2, 2))},
        types.ImagesResponse,
        types.ImageEditStreamEvent,
    ),
    "audio/speech": Route(
        "audio.speech.create", types.audio.SpeechCreateParams, {"input": "hello", "voice": "nova"}, None
    ),
    "audio/transcriptions": Route(
        "audio.transcriptions.create",
        types.audio.transcription_create_params.TranscriptionCreateParamsStreaming,
        {"file": wav([0.5] * 800, 8000)},
        types.audio.Transcription,
        types.audio.TranscriptionStreamEvent,
    ),
    "audio/translations": Route(
        "audio.translations.create",
        types.audio.TranslationCreateParams,
        {"file": wav([0.5] * 800, 8000)},
        types.audio.Translation,
    ),
}
# Where a type does not say what a value looks like.
VALUES = {
    **dict.fromkeys(("image", "mask", "markup"), PICTURE),
    **dict.fromkeys(("url", "image_url"), inline(PICTURE)),
    "file": SOUND,
    "data": base64.b64encode(SOUND).decode(),
    "size": "8x4",
    "logit_bias": {"5": 1},
}
# What a field needs beside it, to mean anything.
BESIDE = {
    "audio": {"modalities": ["text", "audio"]},
    "images": {"image": openai.omit},
    "output_compression": {"output_format": "jpeg"},
    "partial_images": {"stream": True},
    "stream_options": {"stream": True},
    "timestamp_granularities": {"response_format": "verbose_json"},
    "top_logprobs": {"logprobs": True},
}
# Values inside a field that ask for what happens anyway.
USUAL = [("detail", "auto"), ("detail", "high"), ("detail", "original"), ("include_usage", False)]
USUAL += [("include_obfuscation", False)]


@pytest.fixture(scope="module")
def client(module_cluster):
    stages = [
        mirror("text", accepts=["text", "audio", "image"]),
        mirror("audio", inputs=["text"]),
        mirror("image", accepts=["text", "image"]),
        mirror("embedding"),
    ]
    with asyncio.run(module_cluster.head(module_cluster.pipeline(*stages), up=4)).client() as client:
        yield client


def samples(kind, name):
    """Values of a type. One that adds an optional key comes with that key, its value, and what it adds to."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        hints, marked = get_type_hints(kind), get_type_hints(kind, include_extras=True)
        each = {key: list(samples(hint, key)) for key, hint in hints.items()}
        least = {key: each[key][0][0] for key in hints if "Required[" in str(marked[key])[:30]}
        yield least, None
        for key in hints:
            for value, added in each[key][key in least :]:
                if added:
                    yield least | {key: value}, (*added[:2], least | {key: added[2]})
                else:
                    yield least | {key: value}, None if key in least else (key, value, least)
    elif origin is typing.Union and (name not in VALUES or name == "image_url"):
        for argument in arguments:
            yield from samples(argument, name)
    elif origin is typing.Literal:
        yield from ((value, None) for value in arguments)
    elif name in VALUES:
        yield VALUES[name], None
    elif origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        for value, added in samples(arguments[0], name):
            yield [value], added and (*added[:2], [added[2]])
    elif kind is not type(None):
        plain = {str: ["words"], int: [2], float: [0.5], bool: [True, False], dict: [{"key": "value"}]}
        yield from ((value, None) for value in plain[origin or kind])


def ask(client, route, **fields):
    """The answer, checked against the package's types, less what differs every time. Or the error."""
    try:
        answer = attrgetter(route.method)(client)(**{"model": "test"} | route.required | fields)
    except (openai.BadRequestError, openai.NotFoundError) as error:
        return error
    if isinstance(answer, openai.Stream):
        kind, content = list[route.event], [event.to_dict(warnings=False) for event in answer]
    elif isinstance(answer, pydantic.BaseModel):
        is_verbose = fields.get("response_format") == "verbose_json"
        kind = types.audio.TranscriptionVerbose if is_verbose else route.whole
        content = answer.to_dict(warnings=False)
    else:
        return getattr(answer, "content", answer)
    if fields.get("encoding_format") != "base64":
        pydantic.TypeAdapter(kind).validate_python(content, strict=True)
    return re.sub(r"'(id|created|created_at|expires_at)': [^,}]+", "", str(content))


def documented(path):
    """The fields that are obeyed, those with no effect, and those that are refused."""
    (row,) = re.findall(rf"^\| `{path}` \|(.*)\|$", DOCS, re.MULTILINE)
    text_fields = re.search(r"The text fields are (.*?)\.", DOCS, re.DOTALL)[1]
    return [set(re.findall(r"`(\w+)`", cell)) for cell in row.replace("text fields", text_fields).split("|")]


@pytest.mark.parametrize("path", ROUTES)
def test_each_field_is_obeyed_or_refused_by_name_as_the_docs_say(client, path):
    route, found = ROUTES[path], (set(), set(), set())
    obeyed, idle, refused = found
    hints = get_type_hints(route.params)
    assert ask(client, route, model="other").param == "model"
    for name in hints.keys() - {"model"}:
        beside = BESIDE.get(name, {})
        usual = ask(client, route, **beside)
        is_obeyed = is_refused = False
        for value, added in samples(hints[name], name):
            answer = ask(client, route, **beside | {name: value})
            if isinstance(answer, Exception):
                assert answer.status_code == 400 and answer.param.startswith(name), (value, answer)
                assert answer.param in answer.message and "unknown parameter" not in answer.message
                is_refused = True
                continue
            is_obeyed |= answer != usual
            if added and added[1] != {} and added[:2] not in USUAL:  # A form leaves {} out.
                assert answer != ask(client, route, **beside | {name: added[2]}), f"{added[0]} is ignored"
        (obeyed if is_obeyed else refused if is_refused else idle).add(name)
    obeyed.add("model")
    assert list(found) == [column & hints.keys() for column in documented(path)]


def test_models_have_the_packages_fields(client):
    for model in [*client.models.list(), client.models.retrieve("test")]:
        assert types.Model.model_validate(model.to_dict(), strict=True).id == "test"


def test_a_stage_that_gives_no_times_has_one_segment_in_every_format(client):
    def hear(format):
        return client.audio.transcriptions.create(model="test", file=SOUND, response_format=format)

    verbose = hear("verbose_json")
    assert [(each.start, each.end, each.text) for each in verbose.segments] == [(0, 0.5, verbose.text)]
    assert (verbose.duration, verbose.language) == (0.5, "unknown")
    digest = verbose.text.split()[0]
    assert hear("srt") == f"1\n00:00:00,000 --> 00:00:00,500\n{digest} <0.5 s> []\n\n"
    assert hear("vtt") == f"WEBVTT\n\n00:00:00.000 --> 00:00:00.500\n{digest} &lt;0.5 s&gt; []\n\n"


def test_languages_and_keywords_are_other_ways_to_give_the_language_and_the_prompt(client):
    route = ROUTES["audio/transcriptions"]
    expected = ask(client, route, language="de", prompt="A talk. Ulm, Kiel")
    assert ask(client, route, languages=["de"], prompt="A talk.", keywords=["Ulm", "Kiel"]) == expected
    assert ask(client, route, extra_body={"languages": "de", "keywords": "A talk. Ulm, Kiel"}) == expected
    assert ask(client, route, extra_body={"languages": ""}) == ask(client, route)
    assert ask(client, route, languages=["de", "fr"]).param == "languages"
    assert "languages differ" in ask(client, route, language="fr", languages=["de"]).message


def test_streamed_transcripts_and_speech_equal_the_whole_ones(client):
    hear, speak = client.audio.transcriptions.create, client.audio.speech.create
    *deltas, done = hear(model="test", file=SOUND, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == hear(model="test", file=SOUND).text

    asked = {"model": "test", "input": "hello", "voice": "alloy", "response_format": "mp3"}
    lines = speak(**asked, stream_format="sse").text.split("data: ")[1:]
    *deltas, done = map(pydantic.TypeAdapter(dict).validate_json, lines)
    sound = b"".join(base64.b64decode(each["audio"]) for each in deltas)
    assert (sound, done["type"]) == (speak(**asked).content, "speech.audio.done")
    assert audio.decode(sound, 8000, param="sound").seconds == pytest.approx(0.1, abs=0.1)


def sent_as(client, data):
    """The answers to a sound in each of the parts that can hold one."""
    parts = [
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "input_audio", "input_audio": {"data": f"data:;base64,{data}", "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
    ]
    route = ROUTES["chat/completions"]
    return [ask(client, route, messages=[{"role": "user", "content": [part]}], seed=1) for part in parts]


def test_base64_is_read_however_a_tool_writes_it_and_never_garbled(client):
    file = wav([level / 800 for level in range(-800, 800)], 16_000)
    plain, wrapped = base64.b64encode(file).decode(), base64.encodebytes(file).decode()
    assert {*"+/="} <= {*plain}
    expected = sent_as(client, plain)[0]
    assert "<0.1 s>" in expected
    url_safe = base64.urlsafe_b64encode(file).decode()
    for data in (plain, wrapped, wrapped.replace("\n", "\r\n"), plain.rstrip("="), url_safe):
        assert sent_as(client, data) == [expected] * 3
    for data in (plain.replace("+", "%2B"), f"b'{plain}'", plain + plain, f"{plain}…"):
        for error in sent_as(client, data):
            assert "not valid base64" in error.message and error.param.startswith("messages[0].content[0].")


def test_low_detail_shrinks_an_image(client):
    part = {"type": "image_url", "image_url": {"url": inline(png((1024, 100))), "detail": "low"}}
    answer = client.chat.completions.create(model="test", messages=[{"role": "user", "content": [part]}])
    assert answer.choices[0].message.content.endswith("[(512, 50)]")


def test_a_picture_needs_no_model_and_says_its_size(client):
    small, large = (
        client.images.generate(prompt="x", output_format="webp", output_compression=level)
        for level in (1, 100)
    )
    assert (small.size, small.output_format) == ("8x4", "webp")
    assert len(small.data[0].b64_json) < len(large.data[0].b64_json)


def test_a_png_takes_only_the_default_compression(client):
    route = ROUTES["images/generations"]
    assert ask(client, route, output_compression=100) == ask(client, route)
    assert ask(client, route, output_compression=99).param == "output_compression"


async def test_a_value_that_is_openais_default_still_overrides_the_stages_own(cluster):
    hears = custom("SaysItsTemperature", accepts=["audio"], default_sampling_params={"temperature": 0.7})
    head = await cluster.head(cluster.pipeline(hears), up=1)

    def temperature(**asked):
        transcript = head.client().audio.transcriptions.create(model="test", file=SPOKEN_QUESTION, **asked)
        return float(transcript.text)

    assert (temperature(), temperature(temperature=0)) == (0.7, 0)
