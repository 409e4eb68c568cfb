// The top of the page: which pipeline this is, and how it and its head are doing.

import { byId, html, patch, say } from "./dom.js";
import { Refusal } from "./doors.js";
import { counted } from "./words.js";

export function showName(name) {
  patch(byId("pipeline-name"), name);
  document.title = `${name} · omnifleet`;
}

/** `fleet` is null unless it is up to date. `problem` is why the head's last answer did not come, if it did not. */
export function showHealth(fleet, problem) {
  const reason = problem instanceof Refusal ? `cannot answer: ${problem.message}` : "is not answering";
  say(byId("away"), problem && `The head ${reason}. The page keeps trying, and shows what it last heard.`);
  patch(byId("health"), problem ? html("span.badge.bad", "no answer") : fleet && badges(fleet));
  say(byId("census"), fleet && census(fleet));
}

function badges({ ready, draining, silent_heads: silent }) {
  return [
    ready ? html("span.badge.good", "ready") : html("span.badge.warn", draining ? "draining" : "not ready"),
    silent && html("span.badge.warn", `${counted(silent.length, "head")} silent, and not counted`),
  ];
}

function census({ stages, heads }) {
  const up = stages.flatMap((stage) => stage.replicas).filter((replica) => replica.status === "up");
  return [
    counted(stages.length, "stage"),
    `${counted(up.length, "replica")} up`,
    counted(heads, "head"),
  ].join(" · ");
}
