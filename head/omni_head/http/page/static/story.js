// One request in full: where it ran, what it waited for, why it moved, and its measures.

import { isBroken, outcomeBadge, ruler, scaleFor, track, waitEnd } from "./bars.js";
import { colourOf } from "./colours.js";
import { byId, html, patch } from "./dom.js";
import { admin } from "./api.js";
import { findSameStory } from "./story_matching.js";
import { duration, howItEnded, MEASURES, PLAYBACK_MEASURES, size, timeOfDay, waitedFor } from "./labels.js";

const FORGOTTEN = "The head no longer knows this request. It has restarted, or has served many since.";
const NOTICEABLE_S = 0.05;

const dialog = byId("story");
let shownStory = null;

export function openStory(story) {
  showStory(story);
  dialog.showModal();
}

export async function openStoryOf(id) {
  try {
    openStory((await storiesOf(id))[0]);
  } catch (error) {
    shownStory = null;
    patch(byId("story-content"), html("header", title(id)), html("p.error", error.message));
    dialog.showModal();
  }
}

/** Brings the open story up to date, until it ends. */
export async function followStory() {
  const story = shownStory;
  if (!dialog.open || story?.outcome !== "live") return;
  const stories = await storiesOf(story.id).catch((error) =>
    error.status === 404 ? [] : Promise.reject(error),
  );
  if (shownStory === story) showStory(findSameStory(story, stories) ?? { ...story, outcome: "forgotten", error: FORGOTTEN });
}

const storiesOf = async (id) => (await admin.json(`stories?limit=500&id=${encodeURIComponent(id)}`)).stories;

const title = (id) => html("h2", { id: "story-title" }, id);

const stageName = (name) => html("span.named", { style: colourOf(name) }, name);

function showStory(story) {
  shownStory = story;
  const scale = scaleFor(story.seconds);
  const state = { live: "has run for", forgotten: "had run for" }[story.outcome] ?? "took";
  const choice = story.index > 0 ? `Choice ${story.index} came` : "Came";
  patch(
    byId("story-content"),
    html("header", title(story.id), outcomeBadge(story)),
    html(
      "p.quiet",
      `${choice} at ${timeOfDay(story.admitted_at)} and ${state} ${duration(story.seconds)}.`,
      story.before_admission_s >= NOTICEABLE_S &&
        ` That leaves out ${duration(story.before_admission_s)} before its admission, for work such as uploading and decoding.`,
    ),
    html(
      "p.quiet",
      story.earlier.map(([version, outcome]) => `It began on version ${version}, and ended ${outcome} there. `),
      `Its pipeline is ${story.pipeline}, version ${story.version}.`,
    ),
    story.error && html("p.error", story.error),
    html(
      "div.chart",
      { "aria-hidden": "true" },
      [html("span"), ruler(scale)],
      story.stages.map((stageRecord) => [stageName(stageRecord.stage), track(stageRecord, story, scale)]),
    ),
    html("h3", "What happened"),
    eventTable(story),
    story.playback && [html("h3", "The listener"), html("p.playback", describePlayback(story.playback))],
    html("h3", "Measures"),
    html("div.wide", measureTable(story.stages)),
  );
}

function describePlayback(playback) {
  const known = PLAYBACK_MEASURES.filter(([field]) => playback[field] !== null);
  return known.map(([field, label]) => `${label} ${duration(playback[field])}`).join(", ") || "no sound";
}

function eventTable(story) {
  const events = story.stages.flatMap((stageRecord) =>
    [...eventsOf(stageRecord, story)].map((event) => ({ ...event, stage: stageRecord.stage })),
  );
  const row = ({ at, stage, text, isBad }) =>
    html(
      "tr",
      { "data-bad": isBad },
      html("td", `${at.toFixed(3)} s`),
      html("td", stageName(stage)),
      html("td", text),
    );
  return html("table.events", html("tbody", events.sort((a, b) => a.at - b.at).map(row)));
}

function* eventsOf(stageRecord, story) {
  for (const attempt of stageRecord.legs) {
    const wait = waitEnd(attempt, story) - attempt.queued_at;
    if (wait > 0)
      yield { at: attempt.queued_at, text: `waited ${duration(wait)} for ${waitedFor(...attempt.waited_for)}` };
    if (attempt.started_at === null) continue;
    yield {
      at: attempt.started_at,
      text: `started on ${attempt.replica}${attempt.attempt > 1 ? ` (attempt ${attempt.attempt})` : ""}`,
    };
    if (attempt.ending) yield { at: attempt.ended_at, text: howItEnded(attempt), isBad: isBroken(attempt) };
  }
  if (story.outcome === "forgotten") return;
  if (stageRecord.waiting_for)
    yield { at: story.seconds, text: `now waits for ${waitedFor(stageRecord.waiting_for)}` };
  else if (!stageRecord.legs.length) yield { at: story.seconds, text: "was never reached" };
}

function measureTable(stageRecords) {
  const row = (label, cellOf) => {
    const cells = stageRecords.map(({ metrics, legs }) => (legs.length ? cellOf(metrics) : ""));
    return (
      cells.some(Boolean) &&
      html(
        "tr",
        html("th", { scope: "row" }, label),
        cells.map((cell) => html("td", cell)),
      )
    );
  };
  const handoff = (each) =>
    `${size(each.bytes)} from ${each.source} in ${duration(each.seconds)} (${each.transport})`;
  return html(
    "table.measures",
    html(
      "thead",
      html(
        "tr",
        html("td"),
        stageRecords.map(({ stage }) => html("th", { scope: "col" }, stageName(stage))),
      ),
    ),
    html(
      "tbody",
      MEASURES.map(([field, label, write]) =>
        row(label, (all) => (all[field] === null ? "" : write(all[field]))),
      ),
      row("received", ({ handoffs }) => handoffs.map(handoff).join("\n")),
    ),
  );
}

// The dialog's content fills it, so a click on the element itself is one on the backdrop.
// The second half of a double click on a row lands there too.
dialog.addEventListener(
  "mousedown",
  ({ target, detail }) => target === dialog && detail < 2 && dialog.close(),
);
