"""The server behind these stages is another head. tests/vllm has one behind vLLM's own server."""

import asyncio
import base64
import signal
from pathlib import Path

import pytest
from aiohttp import web

from omni_head import AsyncOmni, Omni
from omni_pipeline import InvalidRequest, OmniError, PipelineError, SamplingParams
from omni_pipeline.config.sources import SPOKEN_QUESTION
from tests.cluster import counting, custom, free_port, synthetic, until


def remote(name, url, task="chat", **keys):
    return {
        "name": name,
        "engine": "openai",
        "task": task,
        "engine_args": {"base_url": url} | keys.pop("arguments", {}),
    } | keys


async def test_each_kind_of_server_can_be_a_stage(cluster):
    server = await cluster.head(
        cluster.pipeline(
            custom("Hears", "listen", accepts=["audio"]),
            synthetic("think", final_output_type="text"),
            custom("Hums", "speak", final_output_type="audio"),
            custom("Paints", "paint", inputs=[], final_output_type="image"),
        )
    )
    pipeline = cluster.pipeline(
        remote("listen", server.url, "transcription"),
        remote("think", f"{server.url}/v1/", model="test", final_output_type="text"),
        remote("speak", server.url, "speech", final_output_type="audio"),
        remote("paint", server.url, "images", inputs=["listen"], final_output_type="image"),
    )
    head = await cluster.head(pipeline, up=4)
    client = head.client()
    heard = client.audio.transcriptions.create(model="test", file=SPOKEN_QUESTION, language="en").text
    assert heard == "2 seconds of en"
    timed = client.audio.transcriptions.create(
        model="test", file=SPOKEN_QUESTION, response_format="verbose_json", language="en"
    )
    assert [(each.start, each.end, each.text) for each in timed.segments] == [(0, timed.duration, heard)]
    (picture,) = client.images.generate(model="test", prompt="four", size="6x4", output_format="jpeg").data
    assert base64.b64decode(picture.b64_json).startswith(b"\xff\xd8")

    with Omni(pipeline, coordinator=head.coordinator) as omni:
        params = {"think": SamplingParams(max_tokens=5), "paint": SamplingParams(size="6x4")}
        (output,) = omni.generate({"multi_modal_data": {"audio": SPOKEN_QUESTION}}, params)
        assert (output.text, output.finish_reason, output.metrics["think"].completion_tokens) == (
            counting(5),
            "length",
            5,
        )
        assert output.audio.seconds == pytest.approx(0.5, abs=0.01)
        assert (output.images[0].size, output.images[0].getpixel((0, 0))[0]) == (
            (6, 4),
            len("2 seconds of None"),
        )
        assert omni.generate({"prompt_token_ids": [1], "modalities": ["text"]})[0].text == counting(16)
        with pytest.raises(InvalidRequest, match='does not honour "presence_penalty"'):
            omni.generate("x", SamplingParams(presence_penalty=1))


async def test_its_health_is_the_servers_and_its_requests_move_when_that_dies(cluster):
    served, ports = cluster.pipeline(synthetic(token_ms=10)), [free_port(), free_port()]
    head = await cluster.by_hand(remote("only", "http://127.0.0.1:1"), each=0)
    replicas = [
        cluster.replica(
            head.pipeline,
            head.coordinator,
            "--stage-overrides",
            f'{{"0": {{"engine_args": {{"base_url": "http://127.0.0.1:{port}", "health_timeout_s": 2}}}}}}',
        )
        for port in ports
    ]
    await until(lambda: all("waiting for it" in replica.log for replica in replicas))
    servers = [await cluster.head(served, port=port) for port in ports]
    await head.up(2)

    body = {"model": "test", "prompt": "x", "max_tokens": 100}
    unread = [asyncio.create_task(asyncio.to_thread(head.call, "/v1/completions", body)) for _ in range(2)]
    await until(lambda: all(server.requests() for server in servers))
    servers[0].process.kill()
    assert [(await answer)[1]["choices"][0]["text"] for answer in unread] == [counting(100)] * 2
    assert "does not answer" in head.replica(replicas[0].pid)["note"]
    await cluster.head(served, port=ports[0])
    await head.up(2)

    (stream,) = await head.flowing(1, 10_000, headers={"x-session-id": "a"})
    stream.task.cancel()
    servers[1].process.send_signal(signal.SIGSTOP)
    await until(lambda: head.replica(replicas[1].pid)["status"] == "down")
    servers[1].process.send_signal(signal.SIGCONT)
    await head.up(2)
    await servers[1].idle()


async def test_a_server_that_misbehaves_fails_only_the_request(cluster, monkeypatch):
    piece = b'data: {"choices": [{"text": "a"}]}\n\n'
    end = b'data: {"choices": [{"text": "b", "finish_reason": "eos"}]}\n\n'
    answers = {
        "fine": piece + b": comment\n\n" + end,
        "cut": piece,
        "rubbish": b"data: {",
        "error": b'data: {"error": {"message": "no memory"}}\n\n',
    }
    busy = iter([429, 503])

    async def answer(request):
        if request.headers.get("Authorization") != "Bearer secret":
            return web.Response(status=401)
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m"}]}, status=200 if "models" in request.path else 404)
        body = await request.json()
        assert (body["model"], body["user"]) == ("m", "us")
        if "messages" in body:
            hints = " ".join(body[name] for name in ("reasoning_effort", "verbosity", "service_tier"))
            return web.Response(body=end.replace(b'"b"', f'"{hints}"'.encode()))
        return web.Response(body=answers[body["prompt"]], status=next(busy, 200))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    monkeypatch.setenv("KEY", "secret")
    arguments = {"base_url": f"http://127.0.0.1:{port}", "extra_body": {"user": "us"}, "engine": "openai"}
    try:
        async with AsyncOmni("m", api_key_env="KEY", **arguments) as omni:
            for prompt, words in [
                ("cut", "ended before"),
                ("rubbish", "no whole answer"),
                ("error", "no memory"),
            ]:
                with pytest.raises(OmniError, match=words):
                    await anext(omni.generate(prompt, final_only=True))
            output = await anext(omni.generate("fine", final_only=True))
            assert (output.text, output.finish_reason) == ("ab", "stop")
            hints = SamplingParams(reasoning_effort="high", verbosity="low", service_tier="flex")
            chat = {"messages": [{"role": "user", "content": "Hello."}]}
            assert (await anext(omni.generate(chat, None, hints, final_only=True))).text == "high low flex"
        for model, key, words in [("n", "KEY", 'unknown model "n"'), ("m", None, "check api_key_env")]:
            with pytest.raises(PipelineError, match=words):
                await AsyncOmni(model, api_key_env=key, **arguments).check_health()
    finally:
        await runner.cleanup()


async def test_the_bytes_of_a_split_character_pass_through_chat_and_completions(cluster):
    pieces, other = [b"a", b" \xe7", b"\x8c", b"\xab", b"!"], [b"\xe8", b"\xe9"]
    names = ["a", "bytes:\\x20\\xe7", "bytes:\\x8c", "bytes:\\xab", "!"]
    server = await cluster.head(
        cluster.pipeline(
            {"name": "spell", "engine": f"{Path(__file__).with_name('split_tokens.py')}:SplitTokens"}
        )
    )
    client = (await cluster.head(cluster.pipeline(remote("think", server.url)), up=1)).client()
    for stream in (False, True):

        def logprobs(route, stream=stream, **fields):
            answer = route.create(model="test", stream=stream, **fields)
            return [
                found for event in (answer if stream else [answer]) if (found := event.choices[0].logprobs)
            ]

        messages = [{"role": "user", "content": "x"}]
        chat = logprobs(client.chat.completions, messages=messages, logprobs=True, top_logprobs=2)
        tokens = [token for each in chat for token in each.content]
        assert [bytes(token.bytes) for token in tokens] == pieces
        assert [[bytes(top.bytes) for top in token.top_logprobs] for token in tokens] == [other] * 5

        raw = logprobs(client.completions, prompt="x", logprobs=2)
        assert [name for each in raw for name in each.tokens] == names
        assert [offset for each in raw for offset in each.text_offset] == [0, 1, 2, 2, 3]
        assert [list(top) for each in raw for top in each.top_logprobs] == [
            ["bytes:\\xe8", "bytes:\\xe9", name] for name in names
        ]
