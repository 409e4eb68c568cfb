"""POST /v1/rerank, as vLLM's"""

from typing import Annotated, ClassVar

from aiohttp import web
from msgspec import Meta

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import ANY_VALUE, MAX_PROMPTS, Body, Parser, ShortText
from omni_head.http.openai.envelope import metrics, usage
from omni_head.requests import submission
from omni_head.requests.job_builder import params_for
from omni_head.requests.validation import Strict
from omni_pipeline import Prompt, SamplingParams, sampling
from omni_pipeline.errors import StageFailed


class Document(Strict):
    text: str


class RerankBody(Body, kw_only=True):
    model: str = ""
    query: ShortText
    documents: str | Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_PROMPTS)]
    top_n: sampling.Natural = 0
    truncate_prompt_tokens: sampling.TopK | None = None
    return_documents: bool = True  # Cohere's and Jina's clients send it.

    inert: ClassVar = {"user": ANY_VALUE, "max_tokens_per_query": (0,), "max_tokens_per_doc": (0,)}


_PARSER = Parser(RerankBody)


async def rerank(exchange: Exchange) -> web.StreamResponse:
    body, reply = await exchange.read_json(_PARSER.from_json), exchange.reply
    body.model = body.model or exchange.default_model(lambda each: each.route_through("text", ("score",)))
    exchange.accept(body)
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in given]
    route = exchange.job_builder.route_through("text", ("score",))
    asked = SamplingParams(query=body.query, truncate_prompt_tokens=body.truncate_prompt_tokens)
    params = params_for(route, "score", asked)
    await submission.start(reply, *(exchange.job(body, Prompt(text), route, params) for text in texts))
    scores = [output["score"].scores for output in await reply.whole()]
    if any(len(each) != 1 for each in scores):
        raise StageFailed(f'stage "{route[-1].stage.name}" must emit one score for each document')
    ranking = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)
    results = [
        {"index": index, "relevance_score": scores[index][0]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in ranking[: body.top_n or None]
    ]
    tokens = usage(reply.endings())["prompt_tokens"]
    counts = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer = {"id": f"rerank-{exchange.unique_id}", "model": body.model, "usage": counts, "results": results}
    return JsonResponse(answer | metrics(body, reply))
