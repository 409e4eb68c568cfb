"""Finds out how to make a server speak: its model, its route, a body that it accepts, its sample rate."""

import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import msgspec

from omni_head.bench.audio_meter import OPENAI_SAMPLE_RATE, AudioFormat
from omni_head.bench.bodies import Bodies
from omni_head.bench.client import PATHS, TIMEOUT_S, Api, Client, Server
from omni_head.bench.failure import Failure, printable
from omni_head.bench.playback import Playback
from omni_pipeline.errors import InvalidRequest, OmniError

_BAD_BODY = (400, 422)
_NO_ROUTE = (404, 405, 501)


@dataclass(frozen=True)
class Target:
    """A server, and requests to which it is known to answer with speech."""

    server: Server
    api: Api
    model: str | None
    bodies: tuple[bytes, ...] = field(repr=False)
    playback: bool
    """False if nobody listens, and only throughput is measured."""
    format: AudioFormat
    speech_s: float
    """The length of the first answer."""
    notes: tuple[str, ...]
    """What was assumed or changed, which the reader of the figures should know."""


class _Model(msgspec.Struct):
    id: str
    outputs: Any = None


class _Models(msgspec.Struct):
    data: list[_Model]


async def probe(
    url: str,
    *,
    api: Api | None = None,
    model: str | None = None,
    texts: Sequence[str] = (),
    audio: bytes | None = None,
    voice: str | None = None,
    extra_body: Mapping[str, Any] | None = None,
    playback: bool = True,
    sample_rate: int | None = None,
    timeout_s: float = TIMEOUT_S,
    api_key: str | None = None,
    tls: ssl.SSLContext | None = None,
) -> Target:
    """Gets one whole answer, which also warms the server up. Raises an OmniError if there is none to be had.

    The arguments are the options of `omni-head bench`. `audio` is a WAV or MP3 file with a spoken question.
    """
    extra = dict(extra_body or {})
    _check_no_overlap(extra, model, voice, bool(texts or audio), playback)
    base, named_api = _split_url(url, tls is not None)
    apis = _apis_to_try(api, named_api, "chat" if audio is not None or "messages" in extra else None)
    server, problems = Server(base, api_key, tls, timeout_s), list[str]()
    model = model or (str(extra["model"]) if extra.get("model") else None)
    given = "text" if audio is None else "audio"
    async with aclosing(Client(server)) as client:
        try:
            models = [_Model(model)] if model else await _list_models(client)
            for each in apis:
                bodies = Bodies(
                    each, _choose_model(models, each, given), tuple(texts), audio, voice, extra, playback
                )
                try:
                    target = await _try(client, server, bodies, sample_rate)
                    return replace(target, notes=(*problems, *target.notes))
                except Failure as failure:
                    if failure.status not in (*_BAD_BODY, *_NO_ROUTE) and not problems:
                        raise
                    problems.append(f"/v1{PATHS[each]} gave {failure}")
        except Failure as failure:
            raise OmniError(f"{base}: {failure}{_hint(failure, base)}") from None
    if not models:
        problems.append("/v1/models lists no model, so it may need --model")
    raise OmniError("\n  ".join([f"{base} does not speak:", *problems]))


async def _try(client: Client, server: Server, bodies: Bodies, sample_rate: int | None) -> Target:
    asked_rate = sample_rate or bodies.extra.get("sample_rate")
    assumed = AudioFormat(
        asked_rate if isinstance(asked_rate, int) and asked_rate > 0 else OPENAI_SAMPLE_RATE
    )
    while True:  # Each adjustment can be made only once.
        heard, encoded = Playback(time.monotonic()), bodies.encoded()
        try:
            format = await client.listen(bodies.api, encoded[0], assumed, heard)
            break
        except Failure as failure:
            if failure.status not in _BAD_BODY or not (adjusted := bodies.adjusted_to(failure.detail)):
                raise
            bodies = adjusted
    if sample_rate not in (None, format.sample_rate):
        raise InvalidRequest(f"--sample-rate is {sample_rate}, but the server says {format.sample_rate}")
    notes = []
    if not (format.is_stated or asked_rate):
        notes.append("The server states no sample rate, so OpenAI's 24,000 Hz is assumed (--sample-rate)")
    # `stream` is no field of OpenAI's speech route, so a server that refuses it streams without it.
    notes += [
        f'The server refuses "{name}", so it is left out' for name in sorted(bodies.omitted - {"stream"})
    ]
    return Target(
        server, bodies.api, bodies.model, encoded, bodies.playback, format, heard.speech_s, (*notes,)
    )


def _check_no_overlap(
    extra: Mapping[str, Any], model: str | None, voice: str | None, has_input: bool, playback: bool
) -> None:
    fields = {*extra, *(extra["audio"] if isinstance(extra.get("audio"), dict) else ())}
    for name, option, is_given in (
        ("model", "--model", model is not None),
        ("voice", "--voice", voice is not None),
        ("input", "--text, --input or --audio", has_input),
        ("messages", "--text, --input or --audio", has_input),
        ("playback", "--no-playback", not playback),
    ):
        if is_given and name in fields:
            raise InvalidRequest(f'"{name}" is set by both --extra-body and {option}')


def _split_url(url: str, has_tls: bool) -> tuple[str, Api | None]:
    """The URL up to /v1, and the API whose route it names, if any."""
    try:
        parts = urlsplit(url if "://" in url else f"{'https' if has_tls else 'http'}://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected one such as http://127.0.0.1:8000")
        parts.hostname.encode("idna")
    except ValueError as error:
        raise InvalidRequest(f'"{printable(url)}" is not a URL: {error}') from None
    if parts.username is not None or parts.query or parts.fragment:
        raise InvalidRequest("the URL cannot have a user, a query or a fragment; give a key with --api-key")
    if has_tls and parts.scheme == "http":
        raise InvalidRequest("--client-cert and --server-ca need an https:// URL")
    path = parts.path.rstrip("/")
    api = next((api for api, route in PATHS.items() if path.endswith(route)), None)
    root = path.removesuffix(PATHS[api] if api else "").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{root}/v1", api


def _apis_to_try(*wanted: Api | None) -> list[Api]:
    apis = list({each for each in wanted if each})
    if len(apis) > 1:
        raise InvalidRequest("--api and the URL's route must agree, and --audio or messages need chat")
    return apis or ["speech", "chat"]


async def _list_models(client: Client) -> list[_Model]:
    """Empty if the server has no such list. Many small speech servers have none, and need no model's name."""
    try:
        listed = await client.get("/models")
    except Failure as failure:
        if failure.status in _NO_ROUTE:
            return []
        raise
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(listed, type=_Models).data
    return []


def _choose_model(models: Sequence[_Model], api: Api, given: str) -> str | None:
    """The first that is listed as speaking for the `given` kind of prompt, or is named like a speech model.

    Of several, chat takes one that also writes, and the speech route one that does not.
    """

    def rank(model: _Model) -> tuple[bool, bool]:
        if not (isinstance(model.outputs, dict) and model.outputs):
            return False, ("tts" if api == "speech" else "audio") in model.id.lower()
        outputs = model.outputs.get(given)
        if not (isinstance(outputs, list) and "audio" in outputs):
            return False, False
        return True, ("text" in outputs) == (api == "chat")

    return max(models, key=rank).id if models else None


def _hint(failure: Failure, url: str) -> str:
    if failure.status in (401, 403):
        return " (--api-key or OMNI_API_KEY)"
    if failure.name == "hung up":
        return f"; it may need {'--client-cert' if url.startswith('https') else 'https://'}"
    return "; is the server running?" if failure.name == "no connection" else ""
