// The line above a pipeline's graph: its name, readiness and version, and how its rollout is going.

import { html } from "./dom.js";
import { holdOf } from "./status.js";

export function pipelineHeader(pipeline, fleet) {
  const { name, version, aliases, rollout } = pipeline;
  return html(
    "header",
    // With one pipeline, the top of the page has its name and readiness.
    fleet.pipelines.length > 1 && [html("h3", name), readiness(pipeline, fleet)],
    version && html("p.quiet", "version ", html("code", version)),
    aliases.length > 0 && html("p.quiet", `also answers to ${aliases.join(", ")}`),
    rollout && rolloutLine(rollout),
  );
}

function readiness({ ready, version, steps }, { draining, stages }) {
  if (!version) return html("span.badge.bad", "not served");
  if (!ready) return html("span.badge.warn", draining ? "draining" : "not ready");
  const hold = stages
    .filter((stage) => steps.some((step) => step.pool === stage.pool))
    .map(holdOf)
    .find(Boolean);
  return hold ? html("span.badge.warn", hold) : html("span.badge.good", "ready");
}

function rolloutLine({ phase, new: version, canary, share, waiting_for: waitingFor, reason }) {
  if (phase === "done") return null;
  const subject = ["Version ", html("code", version)];
  if (phase === "reverting" || phase === "reverted")
    return html("p.rollout.error", subject, ` ${phase === "reverted" ? "was" : "is being"} reverted: ${reason}`);
  const what = canary ? "is a canary" : `is rolling out (${phase})`;
  return html(
    "p.rollout.notice",
    version ? [subject, ` ${what}, and gets ${Math.round(share * 100)}% of new requests.`] : "It is being removed.",
    waitingFor && ` It waits for ${waitingFor}.`,
  );
}
