"""Function tools in the flat form of the Realtime and Responses APIs, and their conversion to chat's."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from omni_head.requests.validation import FrozenStrict
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import unknown

MAX_TOOLS = 512

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Tool(FrozenStrict, frozen=True, kw_only=True):
    type: Literal["function"] = "function"
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def for_chat(self, **others: Any) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {
            "type": "function",
            "function": {k: v for k, v in (function | others).items() if v is not None},
        }


class ToolName(FrozenStrict, frozen=True):
    type: Literal["function"]
    name: _Name

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


def check_tool_names(tools: Sequence[Tool], chosen: Sequence[ToolName], prefix: str = "") -> None:
    """Checks that the tools' names differ, and that `tool_choice` names only those."""
    names = {tool.name for tool in tools}
    if len(names) < len(tools):
        raise InvalidRequest(f"{prefix}tools: two have the same name", param=f"{prefix}tools")
    for choice in chosen:
        if choice.name not in names:
            problem = unknown("tool", choice.name, names)
            raise InvalidRequest(f"{prefix}tool_choice: {problem}", param=f"{prefix}tool_choice")
