"""POST /tokenize and /detokenize, as vLLM's. The head has no tokenizer, so each is a job for a replica."""

from typing import Annotated, Any, ClassVar

import msgspec
from aiohttp import web
from msgspec import Meta

from omni_head.http.exchange import Exchange
from omni_head.http.json_response import JsonResponse
from omni_head.http.openai.bodies import Body, Parser
from omni_head.requests import submission
from omni_head.requests.conversation import Messages
from omni_pipeline import InvalidRequest, Prompt, SamplingParams, sampling
from omni_pipeline.route import check_media_are_seen, tokenizer_route
from omni_pipeline.sampling import TokenizerCall

MAX_CHARS = 1 << 20
MAX_TOKENS = 1 << 18


class TokenizeBody(Body, kw_only=True):
    model: str = ""
    prompt: Annotated[str, Meta(max_length=MAX_CHARS)] | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    return_token_strs: bool = False
    tools: tuple[dict[str, Any], ...] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    inert: ClassVar = {"continue_final_message": (False,), "chat_template": ()}


class DetokenizeBody(Body, kw_only=True):
    model: str = ""
    tokens: Annotated[tuple[sampling.Natural, ...], Meta(max_length=MAX_TOKENS)]


_TOKENIZE, _DETOKENIZE = Parser(TokenizeBody), Parser(DetokenizeBody)


async def tokenize(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read_json(_TOKENIZE.from_json)
    _accept(exchange, body)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest('give either "prompt" or "messages"', param="prompt")
    prompt = await exchange.read_conversation(body.messages) if body.messages else Prompt(body.prompt or "")
    if prompt.audio:
        raise InvalidRequest("messages: audio cannot be tokenized", param="messages")
    return await _ask(exchange, body, prompt, await exchange.compute(_params, body, prompt))


async def detokenize(exchange: Exchange) -> web.StreamResponse:
    body = await exchange.read_json(_DETOKENIZE.from_json)
    _accept(exchange, body)
    params = SamplingParams(tokenizer_call=TokenizerCall(decodes=True))
    return await _ask(exchange, body, Prompt(token_ids=body.tokens), params)


def _accept(exchange: Exchange, body: Body) -> None:
    body.model = body.model or exchange.default_model(lambda each: tokenizer_route(each.pipeline))
    exchange.accept(body)


def _params(body: TokenizeBody, prompt: Prompt) -> SamplingParams:
    # A chat template writes the special tokens itself.
    adds_special = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    call = TokenizerCall(False, adds_special, body.add_generation_prompt, body.return_token_strs)
    params = sampling.check_free_form(
        SamplingParams(tokenizer_call=call, tools=body.tools, chat_template_kwargs=body.chat_template_kwargs)
    )
    media = sum(each.size for message in prompt.messages for each in message.attachments)
    if body.messages and prompt.size - media + len(msgspec.json.encode(params)) > 4 * MAX_CHARS:
        raise InvalidRequest(f"messages: at most {4 * MAX_CHARS >> 20} MiB of text", param="messages")
    return params


async def _ask(exchange: Exchange, body: Body, prompt: Prompt, params: SamplingParams) -> web.StreamResponse:
    route = tokenizer_route(exchange.job_builder.pipeline)
    check_media_are_seen(prompt, route)
    await submission.start(exchange.reply, exchange.job(body, prompt, route, {route[0].stage.name: params}))
    (output,) = await exchange.reply.whole()
    return JsonResponse(msgspec.Raw(output["text"].text))
