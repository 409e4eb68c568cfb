"""The ids of responses and their items.

An id says where its object is stored, so that neither a lookup nor an item reference needs an index.
"""

import re
import secrets

_BACKGROUND = "resp_bg"
_KEY = r"(?:bg)?[0-9a-f]{32}"
_RESPONSE = re.compile(rf"resp_{_KEY}")
_ITEM = re.compile(rf"[a-z]+_({_KEY})_(?:in)?\d+")
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


def new_response_id(is_background: bool) -> str:
    return (_BACKGROUND if is_background else "resp_") + secrets.token_hex(16)


def is_response_id(text: str) -> bool:
    return bool(_RESPONSE.fullmatch(text))


def is_background(response_id: str) -> bool:
    return response_id.startswith(_BACKGROUND)


def output_item_id(response_id: str, item_type: str, index: int) -> str:
    return f"{_PREFIXES[item_type]}_{response_id.removeprefix('resp_')}_{index}"


def input_item_id(response_id: str, item_type: str, index: int) -> str:
    return f"{_PREFIXES[item_type]}_{response_id.removeprefix('resp_')}_in{index}"


def response_of(item_id: str) -> str | None:
    """The id of the response that holds an item, or None if no head made the item's id."""
    return f"resp_{match[1]}" if (match := _ITEM.fullmatch(item_id)) else None
