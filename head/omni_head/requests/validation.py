"""Turns what a caller wrote into typed values, or into an error that names the field."""

import re
from typing import Any, TypeVar

import msgspec

from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

T = TypeVar("T")


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class FrozenStrict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, frozen=True):
    pass


def convert(value: Any, kind: type[T], *, within: str = "", strict: bool = True) -> T:
    """Converts `value` to `kind`. With `strict=False`, numbers may be strings, as they are in a form."""
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid(error, within) from None


def decode_json(data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T], within: str = "") -> T:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _invalid(error, within) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _invalid(error: msgspec.ValidationError, within: str) -> InvalidRequest:
    """Rewords msgspec's message, with the field's path as `param`."""
    problem, _, place = str(error).partition(" - at `")
    param = within + place.rpartition("$")[2].rstrip("`")
    if field := re.fullmatch(r"Object (missing required|contains unknown) field `(.*)`", problem, re.DOTALL):
        param = f"{param}.{field[2]}"
        problem = "it is required" if field[1] == "missing required" else "it is not supported"
    elif invalid := re.fullmatch(r"Invalid (?:enum )?value (.*)", problem):
        problem = f"{brief(invalid[1])} is not supported"
    elif problem.startswith("Expected `null`"):
        problem = "it is not supported"
    param = brief(param.lstrip("."))
    return InvalidRequest(f"{param or 'the request'}: {problem[0].lower()}{problem[1:]}", param=param or None)
