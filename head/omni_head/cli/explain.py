"""omni-head explain"""

import json
import time
from collections.abc import Iterator
from urllib.parse import quote

import click
import msgspec

from omni_head.cli.remote import Remote, remote_options
from omni_head.telemetry.lines import describe, describe_playback, name_version
from omni_head.telemetry.measures import written
from omni_head.telemetry.story import LIVE, AttemptRecord, StageStory, Story
from omni_runtime.table import table

_SHOWN = 8
_NOTICEABLE_S = 0.05
_WAITS = {
    "slot": "a free slot",
    "replica": "a replica to come up",
    "safe replica": "a healthy replica",
    "speech capacity": "the capacity to keep its speech in real time",
    "payload budget": "later stages to free its payloads",
    "wake_up": "the stage to be woken",
    "resume_generation": "the stage to be resumed",
    "input": "an earlier stage",
    "input or output": "an earlier stage, or its own output",
    "turn": "its turn in the replica, behind other requests",
    "output": "its output",
    "client": "the client to read",
}
_ENDINGS = {
    "done": "finished on {}",
    "failed": "failed on {}",
    "lost": "lost {}",
    "stalled": "stalled on {}",
    "handed over": "was handed back by {}",
    "held": "was taken off {}",
    "parked": "gave up its slot on {}",
    "preempted": "gave up its slot on {}",
    "redone": "left {}, and had to run again",
    "stopped": "was stopped on {}, since the request had ended",
}


@click.command()
@click.argument("request_id")
@click.option("--json", "as_json", is_flag=True, help="Print as JSON.")
@remote_options
def explain(request_id: str, as_json: bool, head: Remote) -> None:
    """Show where a live or recent request ran, what it waited for, and why it moved.

    REQUEST_ID is the x-request-id of its response.
    """
    if not request_id:
        raise click.BadParameter("it is empty", param_hint="REQUEST_ID")
    rows = head.ask("GET", f"/admin/stories?id={quote(request_id, safe='')}")["stories"]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    stories = msgspec.convert(rows[:_SHOWN], list[Story])
    has_choices = any(row["index"] for row in rows)
    click.echo("\n\n".join(_format_story(story, has_choices) for story in stories))
    if len(rows) > _SHOWN:
        click.echo(f"\nThese are the latest {_SHOWN} with that id. --json has more.")


def _format_story(story: Story, has_choices: bool) -> str:
    choice = f" (choice {story.index})" if has_choices else ""
    state = "has run for" if story.outcome == LIVE else f"ended {story.outcome} after"
    admitted = time.strftime("%H:%M:%S", time.localtime(story.admitted_at))
    lines = [f"{story.id}{choice} came at {admitted} and {state} {written(story.seconds, 'seconds')}."]
    if story.before_admission_s >= _NOTICEABLE_S:
        took = written(story.before_admission_s, "seconds")
        lines.append(f"That leaves out {took} before its admission, for work such as uploading and decoding.")
    if story.pipeline:  # A head of an earlier release does not say.
        lines += [
            f"It began on version {version}, and ended {outcome} there." for version, outcome in story.earlier
        ]
        lines.append(f"Its pipeline is {name_version(story.pipeline, story.version)}.")
    if story.error:
        lines.append(story.error)
    if story.outcome == LIVE and not any(each.waiting_for for each in story.stages):
        lines.append("Its stages have ended. It waits for the client to read, or for its other choices.")
    events = [(at, each.stage, text) for each in story.stages for at, text in _events(each, story.seconds)]
    rows = [(f"{at:.3f} s", *rest) for at, *rest in sorted(events, key=lambda event: event[0])]
    lines += ["", table(("AT", "STAGE", "WHAT"), rows), ""]
    lines += [f"{each.stage}: {describe(each.metrics)}" for each in story.stages if each.attempts]
    if story.playback:
        lines.append(f"The listener: {describe_playback(story.playback)}")
    return "".join(each if each.isprintable() or each == "\n" else "?" for each in "\n".join(lines))


def _events(stage: StageStory, now: float) -> Iterator[tuple[float, str]]:
    for record in stage.attempts:
        yield from _events_of(record, now)
    if stage.waiting_for:
        yield now, f"now waits for {_WAITS.get(stage.waiting_for, stage.waiting_for)}"
    elif not stage.attempts:
        yield now, "was never reached"


def _events_of(record: AttemptRecord, now: float) -> Iterator[tuple[float, str]]:
    until = next(at for at in (record.started_at, record.ended_at, now) if at is not None)
    if until > record.queued_at:
        reasons = ", then for ".join(_WAITS.get(reason, reason) for reason in record.waited_for)
        yield record.queued_at, f"waited {written(until - record.queued_at, 'seconds')} for {reasons}"
    if record.started_at is not None:
        yield (
            record.started_at,
            f"started on {record.replica}" + f" (attempt {record.attempt})" * (record.attempt > 1),
        )
        if record.replica_queue_s >= _NOTICEABLE_S:
            waited = written(record.replica_queue_s, "seconds")
            yield record.started_at, f"waited {waited} in all for {_WAITS['turn']}"
        if record.ending and record.ended_at is not None:
            yield (
                record.ended_at,
                _ENDINGS[record.ending].format(record.replica) + (record.cause and f": {record.cause}"),
            )
