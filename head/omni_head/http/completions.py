"""POST /v1/completions"""

from collections.abc import AsyncGenerator
from itertools import accumulate

from aiohttp import web

from omni_head.core.request import Job
from omni_head.http.bodies import MAX_PROMPTS, CompletionBody, Parser, read_prompts
from omni_head.http.envelope import Envelope, Json, TextEvents
from omni_head.http.exchange import Exchange, json_response
from omni_head.planning import choices, params_for
from omni_head.reply import Reply
from omni_pipeline import Chunk, InvalidRequest

_PARSER = Parser(CompletionBody)


async def complete(exchange: Exchange) -> web.StreamResponse:
    body = _PARSER.from_json(await exchange.read())
    exchange.check_model(body.model)
    route = exchange.planner.route_through("text", ("text",))
    params = params_for(route, "text", body.sampling_params(logprobs=body.logprobs))
    prompts, jobs = read_prompts(body.prompt, "prompt"), list[Job]()
    if len(prompts) * body.n > MAX_PROMPTS:
        raise InvalidRequest(f"n: at most {MAX_PROMPTS} choices in one request", param="n")
    for prompt in prompts:
        jobs += choices(exchange.job(body, prompt, route, params, bool(body.stream), len(jobs)), body.n)
    envelope = Envelope(exchange, "cmpl", "text_completion", body.model, body.n)
    with exchange.head.submit(*jobs, as_companions=len(prompts) == 1) as reply:
        if body.stream:
            return await exchange.send_events(reply, _events(reply, envelope, body.wants_usage))
        answers = [_choice(output["text"], 0) for output in await reply.whole()]
        return json_response(envelope.whole(answers, reply.requests))


async def _events(reply: Reply, envelope: Envelope, with_usage: bool) -> AsyncGenerator[bytes, None]:
    texts = [TextEvents(envelope.event(index, {"text": ""})) for index in range(len(reply.requests))]
    offsets = [0] * len(texts)
    async for deliveries in reply:
        for run, chunks in deliveries:
            index = run.request.job.index
            if run.params.logprobs is None:
                yield texts[index].of(chunks)
                continue
            for chunk in chunks:
                yield envelope.event(index, _choice(chunk, offsets[index]))
                offsets[index] += sum(len(token.text) for token in chunk.logprobs)
    yield envelope.last_events({"text": ""}, reply.requests, with_usage)


def _choice(chunk: Chunk, offset: int) -> Json:
    logprobs = None
    if tokens := chunk.logprobs:
        logprobs = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{each.text: each.logprob for each in (*token.top, token)} for token in tokens],
            "text_offset": list(accumulate((len(token.text) for token in tokens[:-1]), initial=offset)),
        }
    return {"text": chunk.text, "logprobs": logprobs}
