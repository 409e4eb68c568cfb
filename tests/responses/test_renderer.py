"""The events of a response, for any output that a stage may emit."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_head.http.openai.responses import ids
from omni_head.http.openai.responses.body import ResponseBody
from omni_head.http.openai.responses.renderer import ResponseRenderer
from omni_head.scheduling.job import Delivery, Ending
from omni_pipeline import Chunk, Logprob, ToolCall
from omni_pipeline.errors import Aborted, StageFailed
from omni_wire.messages import Usage
from tests.responses.checks import checked, parse_events

ID = ids.new_response_id(is_background=True)
STOPPED = Ending("stop", Usage(3, 2, 1))

texts = st.sampled_from(["", "", " ", "\n\n", "a", '%d "b"\n\ndata: é'])
calls = st.builds(ToolCall, st.integers(0, 2), st.sampled_from(["", "id"]), st.just("f"), texts)
chunks = st.builds(Chunk, texts) | st.builds(
    Chunk,
    texts,
    reasoning=texts,
    tool_calls=st.lists(calls, max_size=2).map(tuple),
    logprobs=st.sampled_from([(), (Logprob(1, "a", -1.0, (Logprob(2, "b", -2.0),)),)]),
)
outcomes = st.sampled_from([STOPPED, Ending("length", None), Aborted("cancelled"), StageFailed("lost")])


def render(groups, outcome=STOPPED):
    queued = ResponseBody(model="m", background=True).queued_response(ID, 1)
    renderer = ResponseRenderer(ID, msgspec.json.encode(queued))
    events = renderer.begin()
    for group in groups:
        events += renderer.render([Delivery(0, None, group)])
    result = renderer.end(outcome, 2.0)
    return events + result.events, json.loads(result.body)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(chunks, max_size=3), max_size=4), outcomes)
def test_events_are_valid_and_do_not_depend_on_how_chunks_were_grouped(groups, outcome):
    frames, response = render(groups, outcome)
    output = [chunk for group in groups for chunk in group]
    assert render([output], outcome) == render([[chunk] for chunk in output], outcome) == (frames, response)
    events = checked(parse_events(b"".join(frames)))
    assert len(events) == len(frames) and events[-1].response.to_dict() == response
    whole, items = Chunk.join([*output, Chunk(), Chunk()]), events[-1].response.output
    assert events[-1].response.output_text.split() == whole.text.split() or whole.tool_calls
    assert "".join(item.content[0].text for item in items if item.type == "reasoning") == whole.reasoning
    made = [item.arguments for item in items if item.type == "function_call"]
    assert made == [call.arguments for call in ToolCall.assemble(whole.tool_calls)]


@pytest.mark.parametrize(
    ("outcome", "status", "last_event", "item_status"),
    [
        (STOPPED, "completed", "completed", "completed"),
        (Ending("length", None), "incomplete", "incomplete", "incomplete"),
        (Aborted("cancelled"), "cancelled", "incomplete", "incomplete"),
        (StageFailed("lost"), "failed", "failed", "incomplete"),
    ],
)
def test_each_outcome_has_its_status(outcome, status, last_event, item_status):
    frames, response = render([[Chunk(" "), Chunk("hi")]], outcome)
    assert (response["status"], response["output"][0]["status"]) == (status, item_status)
    assert response["output"][0]["content"][0]["text"] == " hi"
    assert [event.type.removeprefix("response.") for event in parse_events(b"".join(frames))] == [
        *("created", "queued", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", last_event),
    ]


def test_an_empty_answer_is_an_empty_message():
    _, response = render([])
    assert [item["content"][0]["text"] for item in response["output"]] == [""]
    assert response["usage"]["total_tokens"] == 5
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == 1
