// The top of the page: which pipelines these are, and how they and their head are doing.

import { byId, html, patch, setText } from "./dom.js";
import { ApiError } from "./api.js";
import { hasFailedLaunch, holdOf, obstacleOf } from "./status.js";
import { counted } from "./labels.js";

export function showName(name) {
  patch(byId("pipeline-name"), name);
  document.title = name ? `${name} · omnifleet` : "omnifleet";
}

/** `fleet` is null unless it is up to date. `problem` is the error from the last poll, if it failed. */
export function showHealth(fleet, problem) {
  const reason = problem instanceof ApiError ? `cannot answer: ${problem.message}` : "is not answering";
  setText(byId("away"), problem && `The head ${reason}. The page keeps trying, and shows what it last heard.`);
  patch(byId("health"), problem ? html("span.badge.bad", "no answer") : fleet && badges(fleet));
  setText(byId("counts"), fleet && counts(fleet));
}

function readiness({ ready, draining, stages }) {
  if (draining) return "draining";
  if (ready) return stages.some(holdOf) ? null : "ready";
  const obstacles = stages.map(obstacleOf);
  const isLoading =
    obstacles.includes("loading") && !obstacles.includes("missing") && !obstacles.includes("failing");
  return isLoading ? "loading" : "not ready";
}

function badges(fleet) {
  const { stages, pipelines, silent_heads: silent } = fleet;
  const unready = pipelines.filter(({ ready, version }) => version && !ready);
  const word = readiness(fleet);
  const tone = { ready: "good", loading: "live" }[word] ?? "warn";
  return [
    word && html(`span.badge.${tone}`, word),
    fleet.ready && unready.length > 0 && html("span.badge.warn", `${counted(unready.length, "pipeline")} not ready`),
    [...new Set(stages.map(holdOf))].map((hold) => hold && html("span.badge.warn", hold)),
    stages.some(hasFailedLaunch) && html("span.badge.bad", "restarting a replica"),
    silent && html("span.badge.warn", `${counted(silent.length, "head")} silent, and not counted`),
  ];
}

function counts({ stages, heads }) {
  const up = stages.flatMap((stage) => stage.replicas).filter((replica) => replica.status === "up");
  return [
    counted(stages.length, "stage"),
    `${counted(up.length, "replica")} up`,
    counted(heads, "head"),
  ].join(" · ");
}
