// A stage's card: its load now and lately, and its replicas.

import { colourOf } from "./colours.js";
import { html, svg } from "./dom.js";
import { askToDrain, canDrain } from "./drain.js";
import { launchList } from "./launches.js";
import { holdOf, obstacleOf } from "./status.js";
import { counted, number } from "./labels.js";

const SAMPLES = 40;
const MAX_ROWS = 6; // With more replicas, the list scrolls, below a grid that shows them all.

const histories = new Map();

export const forgetHistories = () => histories.clear();

/** Each call also adds a sample to the stage's history. */
export function stageCard(stage, isBusiest) {
  const { name } = stage;
  const replicas = inListOrder(stage.replicas);
  const obstacle = obstacleOf(stage);
  const isBottleneck = isBusiest && !obstacle; // More slots would not help a stage that cannot use any.
  const label = isBottleneck ? "bottleneck" : holdOf(stage);
  const engine = [stage.engine.split("/").at(-1), stage.model?.split("/").at(-1)].filter(Boolean).join(" · ");
  const troubles = [
    stage.failovers && counted(stage.failovers, "failover"),
    stage.evictions && counted(stage.evictions, "eviction"),
  ].filter(Boolean);
  return html(
    "article.stage",
    {
      "data-key": name,
      "data-bottleneck": isBottleneck,
      "data-obstacle": obstacle,
      "aria-label": `Stage ${name}`,
      style: colourOf(name),
    },
    html("h3.named", { title: name }, name),
    stage.version && html("code.version", { title: "The version of this stage" }, stage.version),
    label && html("span.badge", label),
    html("p.engine", { title: stage.model ?? stage.engine }, engine),
    usersLine(stage),
    html(
      "div.load",
      html("p.running", html("b", number(stage.running)), ` of ${counted(stage.slots, "slot")}`),
      html("p.queued", { "data-any": stage.queued > 0 }, html("b", number(stage.queued)), " queued"),
    ),
    listenerLine(stage),
    historyChart(stage),
    replicas.length > MAX_ROWS && replicaMap(replicas),
    replicas.length > 0 &&
      html(
        "ul.replicas",
        { "data-arrows": true },
        replicas.map((replica) => replicaRow(replica, stage)),
      ),
    launchList(stage.launches),
    obstacle === "missing" &&
      html("p.none", "No replica is up. Start one with ", html("code", `omni-replica … --stage ${name}`)),
    html("footer", modalities(stage), troubles.length > 0 && html("span.troubles", troubles.join(" · "))),
  );
}

/** For a stage whose pool already has a card. */
export function sharedCard(stage) {
  const { name } = stage;
  return html(
    "article.stage.shared",
    { "data-key": name, "aria-label": `Stage ${name}`, style: colourOf(name) },
    html("h3.named", { title: name }, name),
    usersLine(stage),
    html("footer", modalities(stage)),
  );
}

const modalities = ({ accepts, final_output_type: output }) => [
  html("span", `takes ${accepts.join(", ")}`),
  output && html("span", `answers in ${output}`),
];

/** Only a shared pool's name has no slash. */
function usersLine({ pool, users }) {
  if (pool.includes("/") || !users.length) return null;
  const names = users.map(({ pipeline, stage }) => `${pipeline}/${stage}`);
  return html("p.users", "pool ", html("b", pool), `, used by ${names.join(", ")}`);
}

function listenerLine({ listeners, listeners_waiting: waiting, listener_capacity: capacity }) {
  if (!(listeners || waiting || capacity)) return null;
  const served = capacity ? `${number(listeners)} of ${counted(capacity, "listener")}` : counted(listeners, "listener");
  return html("p.listeners", served, waiting > 0 && `, ${number(waiting)} waiting`);
}

/** Replicas that are down come last, newest first, so that a crash loop does not bury the others. */
function inListOrder(replicas) {
  const isDown = ({ status }) => status === "down";
  return [...replicas.filter((replica) => !isDown(replica)), ...replicas.filter(isDown).reverse()];
}

/** A column for each sample, with the queue on top of what runs. */
function historyChart({ pool, running, queued, slots }) {
  const history = [...(histories.get(pool) ?? []), { running, queued }].slice(-SAMPLES);
  histories.set(pool, history);
  const most = Math.max(1, slots, ...history.map((each) => each.running + each.queued));
  const columns = (bottom, top) =>
    history
      .map((each, index) => `M${SAMPLES - history.length + index + 0.5} ${-bottom(each)}V${-top(each)}`)
      .join("");
  return svg(
    "svg.history",
    { viewBox: `0 ${-most} ${SAMPLES} ${most}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path.ran", {
      d: columns(
        () => 0,
        (each) => each.running,
      ),
    }),
    svg("path.waited", {
      d: columns(
        (each) => each.running,
        (each) => each.running + each.queued,
      ),
    }),
  );
}

const fullness = ({ load, capacity }) => ({ "--full": `${Math.min(load / (capacity || 1), 1) * 100}%` });

function replicaRow(replica, stage) {
  const { id, status, load, capacity, note } = replica;
  return html(
    "li.replica",
    { "data-key": id, "data-status": status, style: fullness(replica) },
    html(
      "span.id",
      {
        title: `${id}\n${status} on ${replica.host}, process ${replica.pid}\n${number(replica.served)} served\n${whatItRuns(replica)}`,
      },
      id.replace(`${replica.stage}-`, ""),
    ),
    status === "up"
      ? [html("span.meter"), html("span.share", `${load}/${capacity}`)]
      : html("span.status", status),
    // A button that is `disabled` would drop the focus just as the dialog hands it back.
    html(
      "button",
      {
        "aria-label": `Drain ${id}`,
        "aria-disabled": String(!canDrain(replica)),
        onclick: () => canDrain(replica) && askToDrain(replica, stage),
      },
      "Drain",
    ),
    isOfAnotherVersion(replica, stage) && html("span.runs", { title: whatItRuns(replica) }, whatItRuns(replica)),
    note && html("span.note", { title: note }, note),
  );
}

/** The card itself names the version and the model of the others. */
const isOfAnotherVersion = ({ role, version }, stage) => Boolean(role || (version && version !== stage.version));

const whatItRuns = ({ role, version, model }) => [role, version, model].filter(Boolean).join(" · ");

function replicaMap(replicas) {
  const tile = (replica, index) =>
    html("span.tile", {
      "data-status": replica.status,
      title: `${replica.id}: ${replica.status}, ${replica.load}/${replica.capacity}`,
      style: fullness(replica),
      onclick: ({ target }) => target.closest(".stage").querySelectorAll(".replica button")[index].focus(),
    });
  const counts = [...Map.groupBy(replicas, ({ status }) => status)].map(
    ([status, all]) => `${all.length}\u00a0${status}`,
  );
  return html(
    "div.map",
    html("div.tiles", { "aria-hidden": "true" }, replicas.map(tile)),
    html("p", counts.join(", ")),
  );
}
