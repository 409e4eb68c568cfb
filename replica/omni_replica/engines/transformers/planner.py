"""Prepares a request for generation: its prompt's tokens, the rules for sampling, and its answer's parser."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from omni_pipeline import Image, InvalidRequest, Message, SamplingParams
from omni_replica import Request
from omni_replica.engines.schema_limits import check_schema_limits
from omni_replica.engines.transformers.answer import AnswerParser, TagParser, TemplateParser, Thinking
from omni_replica.engines.transformers.chat_template import ChatTemplate
from omni_replica.engines.transformers.grammar import compile_grammar, read_schema
from omni_replica.engines.transformers.images import ImageInputs, ImageReader
from omni_replica.engines.transformers.logits import LogitRules, needs_rules
from omni_replica.engines.transformers.tool_prompt import with_tools_as_text
from omni_replica.engines.transformers.tools import HERMES, ToolChoice, read_tool_choice
from omni_replica.engines.transformers.vocabulary import Vocabulary
from omni_replica.toolkit.detokenizer import check_prompt_length, prompt_field


@dataclass(frozen=True)
class Plan:
    prompt: list[int]
    images: ImageInputs | None
    rules: LogitRules | None
    parser: AnswerParser | None
    markers: dict[int, str]
    """The special tokens that the parser must see, although the detokenizer skips them."""
    is_named_call: bool


def images_of(request: Request) -> list[Image]:
    prompt = request.whole_prompt
    return [*prompt.images, *(a.image for m in prompt.messages for a in m.attachments if a.image)]


def is_slow_to_plan(request: Request) -> bool:
    params = request.params
    return bool(params.tools or params.response_format or needs_rules(params) or images_of(request))


class Planner:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        images: ImageReader | None,
        instruction: str | None,
        context: int,
    ) -> None:
        self._tokenizer, self._template, self._vocabulary = tokenizer, template, vocabulary
        self._images, self._instruction, self._context = images, instruction, context
        self._device, self._token_count = model.device, model.get_input_embeddings().num_embeddings
        self._response_template: Any = getattr(tokenizer, "response_template", None)
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token: each.content for token, each in added if each.special}
        tags = f"<think></think>{(template.call_format or HERMES).write('', '')}"
        self._tags = {token: text for token, text in self._special.items() if text in tags}

    def plan(self, request: Request) -> Plan:
        """Raises InvalidRequest."""
        params, messages = request.params, self._messages(request)
        check_schema_limits(params)
        choice, schema = read_tool_choice(params), read_schema(params)
        if choice and not messages:
            raise InvalidRequest("tools need messages, and not a raw prompt", param="tools")
        text = self._text(request, messages, choice)
        check_prompt_length(self._tokenizer, text, self._context, prompt_field(request))
        prompt, images = self._encode(request, text, add_special_tokens=not messages)
        if not prompt:
            raise InvalidRequest("the prompt is empty", param=prompt_field(request))

        parser: AnswerParser | None = None
        matcher, markers = None, self._tags
        if messages and self._is_left_to_response_template(params, choice):
            parser, markers = TemplateParser(self._response_template, text, params), self._special
        else:
            thinking: Thinking = self._template.thinking_after(text) if messages else "none"
            calls = self._template.call_format or HERMES
            if choice or thinking != "none":
                parser = TagParser(thinking, calls.parser() if choice else None)
            if choice or schema is not None:
                if params.ignore_eos:
                    raise InvalidRequest("ignore_eos cannot go with tools or a schema", param="ignore_eos")
                matcher = compile_grammar(self._vocabulary, schema, choice, calls, thinking)
        rules = None
        if matcher or needs_rules(params):
            answer = request.committed.token_ids
            rules = LogitRules(params, self._vocabulary, prompt, answer, matcher, self._device)
        markers = {} if params.skip_special_tokens is False else markers
        return Plan(prompt, images, rules, parser, markers, bool(choice and choice.is_named))

    def tokenize(self, request: Request, add_special_tokens: bool, add_generation_prompt: bool) -> list[int]:
        """The tokens that the model would be given for the request, however many they are."""
        messages = self._messages(request) if request.messages else ()
        text = self._text(request, messages, read_tool_choice(request.params), add_generation_prompt)
        return self._encode(request, text, add_special_tokens)[0]

    def _messages(self, request: Request) -> tuple[Message, ...]:
        messages = request.messages
        if not self._instruction or (request.prompt.token_ids and not request.sources):
            return messages
        if messages and messages[-1].role == "tool":
            return messages
        asked = self._instruction.replace("{}", request.whole_prompt.latest_text)
        attachments = tuple(replace(each, at=0) for each in messages[-1].attachments) if messages else ()
        return (*messages[:-1], Message("user", asked, attachments))

    def _is_left_to_response_template(self, params: SamplingParams, choice: ToolChoice | None) -> bool:
        """A response template says how to read the model's format, but gives no grammar to enforce."""
        if not self._response_template or read_schema(params) is not None:
            return False
        is_free = self._template.knows_tools and not (choice and choice.is_required)
        return self._template.call_format is None and (choice is None or is_free)

    def _text(
        self,
        request: Request,
        messages: tuple[Message, ...],
        choice: ToolChoice | None,
        add_generation_prompt: bool = True,
    ) -> str:
        if not messages:
            return request.whole_prompt.text
        params, template = request.params, self._template
        has_own_format = template.call_format or (
            template.knows_tools and (choice is None or self._is_left_to_response_template(params, choice))
        )
        if not has_own_format:
            messages = with_tools_as_text(messages, choice, in_json=read_schema(params) is not None)
        tools = params.tools if choice and has_own_format else None
        variables = params.chat_template_kwargs or {}
        if effort := params.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        return template.render(messages, tools, variables, add_generation_prompt)

    def _encode(
        self, request: Request, text: str, add_special_tokens: bool
    ) -> tuple[list[int], ImageInputs | None]:
        field = prompt_field(request)
        if request.prompt.audio or request.prompt.has_videos:
            raise InvalidRequest("the transformers engine takes no audio or video", param=field)
        if self._images is None and request.prompt.has_images:
            raise InvalidRequest("the model takes only text", param=field)
        if self._images and (images := images_of(request)):
            return self._images.read(text, images, add_special_tokens, field)
        if request.prompt.token_ids and not request.sources:
            if not all(0 <= token < self._token_count for token in request.prompt.token_ids):
                raise InvalidRequest(f"token ids must be from 0 to {self._token_count - 1}", param=field)
            return list(request.prompt.token_ids), None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens), None
