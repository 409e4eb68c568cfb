"""Checks responses and their events against the types of the `openai` package."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_LAST = {"response.completed", "response.incomplete", "response.failed"}


def valid(response):
    """The client does not validate what it parses, so this does."""
    return Response.model_validate(response.to_dict(), strict=True)


def parse_events(frames):
    """The events in server-sent `frames`, each of which must be valid and named by its type."""
    events = []
    for frame in frames.split(b"\n\n")[:-1]:
        name, data = frame.split(b"\n")
        events.append(_EVENT.validate_json(data := data.removeprefix(b"data: "), strict=True))
        assert name == f"event: {json.loads(data)['type']}".encode()
    return events


def checked(events):
    """Checks a whole stream: its numbering, and that its deltas add up to its last event's output."""
    events = [_EVENT.validate_python(event.to_dict(), strict=True) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    assert [event.type in _LAST for event in events] == [False] * (len(events) - 1) + [True]
    output = events[-1].response.output
    assert {event.output_index for event in events if hasattr(event, "output_index")} == set(
        range(len(output))
    )
    for index, item in enumerate(output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert own[-1].item == item and {event.item_id for event in own[1:-1]} == {item.id}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole
    return events
