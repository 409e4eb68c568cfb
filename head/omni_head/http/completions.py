"""POST /v1/completions"""

from collections.abc import AsyncGenerator
from itertools import accumulate

from aiohttp import web

from omni_head.core.request import Job, Run
from omni_head.http.bodies import MAX_PROMPTS, CompletionBody, Parser, read_prompts
from omni_head.http.envelope import Envelope, Json, TextEvents
from omni_head.http.exchange import Exchange, json_response
from omni_head.planning import check_copies, choices, params_for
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
    check_copies(jobs)
    envelope = Envelope(exchange, "cmpl", "text_completion", body)
    with exchange.head.submit(*jobs, as_companions=len(prompts) == 1) as reply:
        if body.stream:
            stream = _Stream(reply, envelope)
            return await exchange.send_events(reply, stream.events(), stream.render)
        answers = [_choice(output["text"], 0) for output in await reply.whole()]
        return json_response(envelope.whole(answers, reply.requests))


class _Stream:
    def __init__(self, reply: Reply, envelope: Envelope) -> None:
        self._reply, self._envelope = reply, envelope
        self._texts = [TextEvents(envelope.event(i, {"text": ""})) for i in range(len(reply.requests))]
        self._offsets = [0] * len(self._texts)

    async def events(self) -> AsyncGenerator[bytes, None]:
        async for deliveries in self._reply:
            for run, chunks in deliveries:
                yield self.render(run, chunks)
        yield self._envelope.last_events({"text": ""}, self._reply.requests)

    def render(self, run: Run, chunks: list[Chunk]) -> bytes:
        index = run.request.job.index
        if run.params.logprobs is None:
            return self._texts[index].of(chunks)
        events = []
        for chunk in chunks:
            events.append(self._envelope.event(index, _choice(chunk, self._offsets[index])))
            self._offsets[index] += sum(len(token.text) for token in chunk.logprobs)
        return b"".join(events)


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
