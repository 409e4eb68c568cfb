"""The tools that a request offers, and the form in which a model calls them."""

import re
from dataclasses import dataclass
from typing import Any

from omni_pipeline import InvalidRequest, SamplingParams
from omni_pipeline.errors import unknown
from omni_replica.toolkit.tool_calls import ToolCallParser

_NAME = r"[A-Za-z0-9_.:/-]{1,128}"
_MAX_TOOLS = 512


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, `before_name`, the name, `before_arguments`, a JSON object and `closing`."""

    opening: str
    before_name: str
    before_arguments: str
    closing: str
    separator: str | None
    """What stands between two calls. None if the model makes only one in a turn."""

    def write(self, name: str, arguments: str) -> str:
        return f"{self.opening}{self.before_name}{name}{self.before_arguments}{arguments}{self.closing}"

    def parser(self) -> ToolCallParser:
        head = rf"{re.escape(self.before_name)}({_NAME}){re.escape(self.before_arguments)}(?=\{{)"
        return ToolCallParser(True, self.opening, re.compile(head), self.closing)


HERMES = CallFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", None)
"""The format that is taught to a model with none of its own. Allowed several calls, it would repeat one."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    is_strict: bool


@dataclass(frozen=True)
class ToolChoice:
    tools: tuple[Tool, ...]
    """Those that the model may call."""
    is_required: bool
    is_named: bool
    is_parallel: bool


def read_tool_choice(params: SamplingParams) -> ToolChoice | None:
    """None if no tool may be called. Raises InvalidRequest."""
    if len(params.tools or ()) > _MAX_TOOLS:
        raise InvalidRequest(f"tools: at most {_MAX_TOOLS} in one request", param="tools")
    tools: dict[str, Tool] = {}
    for index, given in enumerate(params.tools or ()):
        tool = _read_tool(given, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f'tools: two are named "{tool.name}"', param="tools")
    is_parallel = params.parallel_tool_calls is not False
    match params.tool_choice:
        case "none":
            return None
        case None | "auto":
            return ToolChoice(tuple(tools.values()), False, False, is_parallel) if tools else None
        case _ if not tools:
            problem = 'it needs "tools"'
        case "required":
            return ToolChoice(tuple(tools.values()), True, False, is_parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name in tools:
                return ToolChoice((tools[name],), True, True, False)
            problem = unknown("tool", name, tools)
        case _:
            problem = (
                'expected "none", "auto", "required" or {"type": "function", "function": {"name": NAME}}'
            )
    raise InvalidRequest(f"tool_choice: {problem}", param="tool_choice")


def _read_tool(given: dict[str, Any], place: str) -> Tool:
    match given:
        case {"type": "function", "function": {"name": str(name), **rest}}:
            parameters, description = rest.get("parameters") or {}, rest.get("description") or ""
            if not re.fullmatch(_NAME, name):
                problem = "a name has up to 128 ASCII letters, digits and signs from _.:/-"
            elif not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
                problem = '"parameters" must be the JSON schema of an object'
            else:
                return Tool(name, str(description), parameters, rest.get("strict") is True)
        case _:
            problem = 'expected {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}'
    raise InvalidRequest(f"{place}: {problem}", param="tools")
