"""Query strings, and OpenAI's pages of a list."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from aiohttp import web
from msgspec import Meta

from omni_head.http.openai.envelope import Json
from omni_head.requests.validation import Strict, convert
from omni_pipeline import InvalidRequest
from omni_pipeline.errors import brief

T = TypeVar("T")


class PageQuery(Strict):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def read_query(http: web.BaseRequest, kind: type[T]) -> T:
    """Clients write a list as `name[]=a&name[]=b`, and a few write `name=a&name=b` for `include`."""
    fields: dict[str, Any] = {}
    for name, value in http.query.items():
        if name.endswith("[]") or name == "include":
            fields.setdefault(name.removesuffix("[]"), []).append(value)
        else:
            fields[name] = value
    return convert(fields, kind, strict=False)


def page_of(oldest_first: Mapping[str, T], query: PageQuery, show: Callable[[T], Json]) -> Json:
    ids = list(oldest_first) if query.order == "asc" else list(oldest_first)[::-1]
    if query.after and query.after not in oldest_first:
        raise InvalidRequest(f'after: the list has nothing with the id "{brief(query.after)}"', param="after")
    start = ids.index(query.after) + 1 if query.after else 0
    chosen = ids[start : start + query.limit]
    return {
        "object": "list",
        "data": [show(oldest_first[each]) for each in chosen],
        "first_id": chosen[0] if chosen else "",
        "last_id": chosen[-1] if chosen else "",
        "has_more": start + query.limit < len(ids),
    }
