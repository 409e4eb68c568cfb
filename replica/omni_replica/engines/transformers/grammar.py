"""Grammars that hold an answer to a JSON schema, or to calls of the tools that were offered."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from llguidance import LLMatcher, LLParserLimits

from omni_pipeline import InvalidRequest, SamplingParams
from omni_replica.engines.schema_limits import check_compile_cost
from omni_replica.engines.transformers.answer import THINK_CLOSING, THINK_OPENING, Thinking
from omni_replica.engines.transformers.tools import CallFormat, Tool, ToolChoice
from omni_replica.engines.transformers.vocabulary import Vocabulary

Schema = dict[str, Any]

_MAX_ERROR_CHARS = 300
# With free white space, a small model can write spaces until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)  # Its defaults bound a step's work to some milliseconds.


def read_schema(params: SamplingParams) -> Schema | None:
    """The schema that `response_format` asks for, if any. Raises InvalidRequest."""
    match params.response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InvalidRequest(
        'response_format: expected the type "text" or "json_object", '
        'or {"type": "json_schema", "json_schema": {"schema": SCHEMA}}',
        param="response_format",
    )


class Matcher:
    """Follows one answer through its grammar. `param` is the field to blame if that fails."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, param: str) -> None:
        assert vocabulary.table
        self._size, self._param = vocabulary.size, param
        self._matcher = LLMatcher(vocabulary.table, grammar, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()  # Some mistakes show only now, and the first mask is the slowest.
        self._check()

    def allowed(self) -> torch.Tensor:
        """Whether each token may come next."""
        flags = bytearray(self._matcher.compute_logit_bias())
        return torch.frombuffer(flags, dtype=torch.uint8)[: self._size].bool()

    def consume(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self._matcher.is_stopped():  # Once it has stopped, it allows only an end token.
                self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split()).removesuffix(" <non-verbose/>")[
                :_MAX_ERROR_CHARS
            ]
            raise InvalidRequest(f"{self._param}: the schema cannot be enforced: {reason}", param=self._param)


def compile_grammar(
    vocabulary: Vocabulary,
    schema: Schema | None,
    choice: ToolChoice | None,
    calls: CallFormat,
    thinking: Thinking,
) -> Matcher:
    """Blocks, but lets other threads run. Raises InvalidRequest."""
    param = "tools" if choice else "response_format"
    if vocabulary.table is None:
        raise InvalidRequest(f"{param}: no grammar can be enforced with this model's tokenizer", param=param)
    lark, answers = _Lark(vocabulary), []
    if schema is not None and not (choice and choice.is_required):
        answers.append(lark.json(schema))
    if choice:
        answers += _answers_with_calls(lark, choice, calls, may_be_text=schema is None)
    start = f"({' | '.join(answers)})"
    if thinking != "none":
        thought = rf"{lark.text_until(THINK_CLOSING)} /\n{{1,2}}/?"
        opening = lark.text_until(THINK_OPENING, r"/\n?/")
        start = f"{thought} {start}" if thinking == "open" else f"({opening} {thought})? {start}"
    if schema is not None and choice:  # So that a mistake in it is not blamed on the tools.
        compile_grammar(vocabulary, schema, None, calls, "none")
    check_compile_cost(lark.schemas, param)
    return Matcher(vocabulary, lark.grammar(start), param)


def _answers_with_calls(lark: "_Lark", choice: ToolChoice, calls: CallFormat, may_be_text: bool) -> list[str]:
    options = [
        f"{lark.literal(calls.before_name + tool.name + calls.before_arguments)} {_arguments(lark, tool)}"
        for tool in choice.tools
    ]
    rest = lark.rule(f"({' | '.join(options)}) {lark.literal(calls.closing)}")
    if choice.is_parallel and calls.separator is not None:
        rest = f"{rest} ({lark.literal(calls.separator + calls.opening)} {rest})*"
    if may_be_text and not choice.is_required:
        return ["TEXT", f"{lark.text_until(calls.opening)} {rest}"]
    return [f"{lark.literal(calls.opening)} {rest}"]


def _arguments(lark: "_Lark", tool: Tool) -> str:
    """Unless a tool is strict, keywords that cannot be enforced are left to the model, as OpenAI does."""
    schema = tool.parameters | {"type": "object"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_complete = isinstance(listed, dict) and isinstance(required, list)
    is_complete = is_complete and all(str(name) in listed for name in required)
    if is_complete and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}:
        schema = {
            "additionalProperties": False
        } | schema  # A function takes no argument that it does not list.
    return lark.json(schema, lenient=not tool.is_strict, coerce_one_of=not tool.is_strict)


class _Lark:
    """Writes a grammar in llguidance's dialect of Lark. Each method returns an expression."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = [r"TEXT: /(.|\n)*/"]
        self.schemas: list[dict[str, Any]] = []

    def grammar(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return msgspec.json.encode({"grammars": [main, *self.schemas]}).decode()

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(map(_terminal, self._vocabulary.split(text)))

    def text_until(self, marker: str, text: str = "TEXT") -> str:
        """Text up to the first `marker`, and that marker. No text can hold a special token."""
        first, *rest = self._vocabulary.split(marker)
        head = self.rule(f"{text} {_terminal(first)}", "[lazy]" if isinstance(first, str) else "")
        return " ".join([head, *map(_terminal, rest)])

    def json(self, schema: Schema, **options: bool) -> str:
        name = f"schema_{len(self.schemas)}"
        self.schemas.append({"name": name, "json_schema": schema | {"x-guidance": _LAYOUT | options}})
        return f"@{name}"


def _terminal(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
