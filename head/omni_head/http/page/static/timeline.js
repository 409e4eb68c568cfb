// Recent requests, one row each, with a track for each stage that it passes through.

import { outcomeBadge, ruler, scaleFor, track } from "./bars.js";
import { colourOf } from "./colours.js";
import { byId, html, patch } from "./dom.js";
import { admin } from "./api.js";
import { findSameStory } from "./story_matching.js";
import { refusedInAll } from "./refusals.js";
import { stageNames } from "./status.js";
import { openStory } from "./story.js";
import { duration, timeOfDay } from "./labels.js";

const ROWS = 50;
// On a busy head a failover would leave the list within a second, so the latest few stay on top for a while.
const PINNED = 3;
const PINNED_S = 300;

const list = byId("timeline");
let shown = { filter: null, rows: [] };
let lastKey = 0;
let isPressed = false;
let usesKeys = false;

export async function fetchTimeline() {
  const filter = byId("filter").querySelector(":checked").value;
  const [troubled, latest] = await Promise.all([
    admin.json(`stories?troubled=true&limit=${filter === "all" ? PINNED : ROWS}`),
    filter === "all" && admin.json(`stories?limit=${ROWS}`),
  ]);
  if (!latest) return { filter, pinned: [], others: troubled.stories };
  const pinned = troubled.stories.filter((story) => troubled.now - story.troubled_at < PINNED_S);
  const repeats = pinned.map((story) => findSameStory(story, latest.stories));
  return { filter, pinned, others: latest.stories.filter((story) => !repeats.includes(story)) };
}

/** The next list is then drawn afresh, even under the pointer. */
export function forgetRows() {
  shown = { filter: null, rows: [] };
}

export function showTimeline({ filter, pinned, others }, fleet) {
  const stories = [...pinned, ...others];
  const isHeld = filter === shown.filter && shown.rows.length > 0 && isInUse();
  const latestOf = (row) => {
    const story = findSameStory(row, stories);
    return { ...story, isUnlisted: !story };
  };
  const rows = isHeld
    ? shown.rows.map((row) => ({ ...row, ...latestOf(row) }))
    : keyed(stories).map((row, index) => ({ ...row, isPinned: index < pinned.length }));
  shown = { filter, rows };

  const scale = scaleFor(Math.max(0, ...rows.map((row) => row.seconds)));
  const views = (isPinned) =>
    rows.filter((row) => row.isPinned === isPinned).map((row) => rowView(row, scale, fleet.pipelines.length > 1));
  const [above, below] = [views(true), views(false)];
  patch(
    list,
    above.length > 0 && [html("li.heading", "Failed or moved lately"), above],
    above.length > 0 && below.length > 0 && html("li.heading", "Latest"),
    below,
    rows.length === 0 && html("li.nothing", whyEmpty(filter, refusedInAll(fleet))),
  );
  list.style.setProperty("--steps", scale.steps);
  patch(byId("ruler"), rows.length > 0 && ruler(scale));
  patch(byId("legend"), legend(stageNames(fleet)));
  byId("held").hidden = !isHeld;
}

function whyEmpty(filter, refused) {
  if (filter === "all")
    return refused ? "No request has been admitted." : "No requests yet. Try the playground.";
  return refused ? "None of the admitted requests has failed or moved." : "No request has failed or moved.";
}

/** While someone is about to choose a row, the rows keep their places. */
function isInUse() {
  const isPointedAt = matchMedia("(hover: hover)").matches && list.matches(":hover");
  return (
    isPressed || isPointedAt || byId("story").open || (usesKeys && list.contains(document.activeElement))
  );
}

function keyed(stories) {
  let unclaimed = shown.rows;
  return stories.map((story) => {
    const row = findSameStory(story, unclaimed);
    unclaimed = unclaimed.filter((other) => other !== row);
    return { ...story, key: row?.key ?? ++lastKey };
  });
}

function rowView(story, scale, namesPipeline) {
  return html(
    "li",
    { "data-key": story.key },
    html(
      "button.request",
      { "data-outcome": story.outcome, onclick: () => openStory(story) },
      html("span.time", timeOfDay(story.admitted_at)),
      html("span.id", { title: story.id }, namesPipeline && html("b", `${story.pipeline} `), story.id),
      html(
        "span.tracks",
        story.stages.map((stageRecord) => track(stageRecord, story, scale)),
      ),
      html("span.seconds", duration(story.seconds)),
      // A frozen row that is no longer among the head's latest gets no updates, so its request may have ended.
      story.isUnlisted && story.outcome === "live" ? html("span.badge", "was live") : outcomeBadge(story),
    ),
  );
}

function legend(names) {
  const sample = (kind, meaning) => html("span.sample", html("span.track", html(`span.${kind}`)), meaning);
  return [
    names.map((name) => html("span.named", { style: colourOf(name) }, name)),
    sample("wait", "waiting"),
    sample("break", "replica lost, stalled or failed"),
  ];
}

list.addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));
// A click leaves the focus on its row too, as does closing the story with Escape. Neither should freeze the list.
addEventListener("pointerdown", () => (usesKeys = false));
addEventListener("keydown", ({ key }) => (usesKeys ||= key !== "Escape"));
