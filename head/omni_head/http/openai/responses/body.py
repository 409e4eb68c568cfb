"""The body of a request for a response."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Raw

from omni_head.http.openai.bodies import ANY_VALUE, Name, TextBody
from omni_head.http.openai.envelope import Json
from omni_head.http.openai.responses.items import MAX_ITEMS, Id
from omni_head.requests.tools import MAX_TOOLS, Tool, ToolName, check_tool_names
from omni_head.requests.validation import Strict, convert
from omni_pipeline import InvalidRequest, SamplingParams, sampling
from omni_pipeline.errors import brief

_LOGPROBS = "message.output_text.logprobs"
_CHAT_FIELDS = {"max_tokens": "max_output_tokens", "response_format": "text.format"}

Include = Literal[
    "message.output_text.logprobs",
    # The others are always included, or belong to hosted tools, of which there is never a call.
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class FunctionTool(Tool, frozen=True, kw_only=True):
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None  # It describes what the caller's own function returns.
    defer_loading: Literal[False] | None = None
    allowed_callers: tuple[Literal["direct"], ...] | None = None


class AllowedTools(Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: tuple[ToolName, ...]


class PlainText(Strict, tag="text"):
    pass


class JsonObject(Strict, tag="json_object"):
    pass


class JsonSchema(Strict, tag="json_schema"):
    name: Name
    schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class TextOptions(Strict):
    format: PlainText | JsonObject | JsonSchema | None = None
    verbosity: sampling.Verbosity | None = None


class ReasoningOptions(Strict):
    effort: sampling.ReasoningEffort | None = None
    summary: Literal["auto"] | None = None
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None


class ResponseBody(TextBody, kw_only=True):
    input: str | Annotated[list[Raw], Meta(max_length=MAX_ITEMS)] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Id | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: sampling.MaxTokens | None = None
    top_logprobs: sampling.TopLogprobs | None = None
    include: tuple[Include, ...] = ()
    tools: Annotated[tuple[dict[str, Any], ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    service_tier: sampling.ServiceTier | None = None
    metadata: Metadata | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    inert: ClassVar = {
        # `max_tool_calls` limits only the calls of hosted tools.
        **dict.fromkeys(("client_metadata", "max_tool_calls", "storage_routing"), ANY_VALUE),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ANY_VALUE),
        **dict.fromkeys(("access_programs", "background_options", "conversation"), ()),
        **dict.fromkeys(("image", "moderation", "prompt"), ()),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    def check(self) -> None:
        """Refuses the fields of chat that mean nothing here, and those that contradict each other."""
        for name, instead in _CHAT_FIELDS.items():
            if getattr(self, name) is not None:
                raise InvalidRequest(f'"{name}" is not supported; use "{instead}"', param=name)
        if self.n != 1:
            raise InvalidRequest('"n" is not supported, other than as 1', param="n")
        if self.background and not self.store:
            raise InvalidRequest('a background response is stored, so it needs "store": true', param="store")
        if self.background and self.return_metrics:
            raise InvalidRequest("return_metrics: a background response has none", param="return_metrics")

    def input_items(self) -> list[Raw]:
        if isinstance(self.input, str):
            return [Raw(msgspec.json.encode({"role": "user", "content": self.input}))]
        return self.input

    def text_params(self) -> SamplingParams:
        """Call it after `check`. It fills in chat's names for the fields that this API renames."""
        self.max_tokens, self.response_format = self.max_output_tokens, self._chat_format()
        tools, choice = self._chat_tools()
        wants_logprobs = self.top_logprobs or _LOGPROBS in self.include
        return self.sampling_params(
            logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
            tools=tools or None,
            tool_choice=choice if tools else None,
            parallel_tool_calls=self.parallel_tool_calls if tools else None,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            verbosity=self.text and self.text.verbosity,
            service_tier=self.service_tier,
        )

    def queued_response(self, response_id: str, created_at: int) -> Json:
        """The response object before it has any output."""
        return {
            "id": response_id,
            "object": "response",
            "created_at": created_at,
            "status": "queued" if self.background else "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **{name: getattr(self, name) for name in _ECHOED},
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": None, "summary": None},
            "service_tier": "default",
            "text": {"format": (self.text and self.text.format) or PlainText(), "verbosity": None},
            "truncation": "disabled",
        }

    def _chat_format(self) -> Json | None:
        match self.text and self.text.format:
            case JsonObject():
                return {"type": "json_object"}
            case JsonSchema() as format:
                fields = {k: v for k, v in msgspec.structs.asdict(format).items() if v is not None}
                return {"type": "json_schema", "json_schema": fields}
        return None

    def _chat_tools(self) -> tuple[tuple[Json, ...], str | Json]:
        tools = []
        for index, given in enumerate(self.tools):
            _refuse_hosted(given, f"tools[{index}]")
            tools.append(convert(given, FunctionTool, within=f"tools[{index}]"))
        choice = self.tool_choice
        if isinstance(choice, str):
            check_tool_names(tools, ())
        elif choice.get("type") == "allowed_tools":
            allowed = convert(choice, AllowedTools, within="tool_choice")
            check_tool_names(tools, allowed.tools)
            names = {each.name for each in allowed.tools}
            tools, choice = [tool for tool in tools if tool.name in names], allowed.mode
        else:
            _refuse_hosted(choice, "tool_choice")
            named = convert(choice, ToolName, within="tool_choice")
            check_tool_names(tools, [named])
            choice = named.for_chat()
        if choice == "required" and not tools:
            raise InvalidRequest('tool_choice: "required" needs a tool', param="tool_choice")
        return () if choice == "none" else tuple(tool.for_chat(strict=tool.strict) for tool in tools), choice


_ECHOED = (
    *("model", "instructions", "previous_response_id", "store", "background", "max_output_tokens"),
    *("temperature", "top_p", "top_logprobs", "tools", "tool_choice"),
    *("user", "safety_identifier", "prompt_cache_key"),
)


def _refuse_hosted(tool: Json, place: str) -> None:
    if "type" not in tool:
        raise InvalidRequest(f"{place}.type: it is required", param=f"{place}.type")
    if tool["type"] != "function":
        problem = f'the tool "{brief(tool["type"])}" is not supported; only function tools are'
        raise InvalidRequest(f"{place}.type: {problem}", param=f"{place}.type")
