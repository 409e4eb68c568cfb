// The page has two halves, the fleet and the playground. Each has its own door, and works without the other.

import { settleTabStops } from "./arrows.js";
import { colourStages } from "./colours.js";
import { byId } from "./dom.js";
import { admin, api } from "./doors.js";
import { Gate } from "./gate.js";
import { showGraph } from "./graph.js";
import { showHealth, showName } from "./masthead.js";
import { offerModels } from "./playground.js";
import { followStory } from "./story.js";
import { fetchTimeline, showTimeline } from "./timeline.js";

let fleet = null;

const fleetGate = new Gate({
  root: byId("fleet"),
  door: admin,
  purpose: "see the fleet",
  everyMs: 1000,
  async load() {
    fleet = await admin.json("fleet");
    const timeline = await fetchTimeline();
    showName(fleet.pipeline);
    colourStages(fleet.stages.map((stage) => stage.name));
    showGraph(fleet);
    showTimeline(timeline, fleet.stages);
    settleTabStops();
    await followStory();
  },
});

const playgroundGate = new Gate({
  root: byId("playground"),
  door: api,
  purpose: "use the playground",
  everyMs: 3000,
  async load() {
    const { data: models } = await api.json("models");
    showName(models[0].id);
    offerModels(models);
  },
});

const gates = [fleetGate, playgroundGate];

function showGates() {
  showHealth(fleetGate.phase === "open" ? fleet : null, gates.find((gate) => gate.phase === "away")?.problem);
  document.body.dataset.fleet = fleetGate.phase;
  byId("forget").hidden = !gates.some((gate) => gate.door.hasKey);
}

for (const gate of gates) {
  gate.addEventListener("change", showGates);
  gate.refresh();
}

byId("filter").addEventListener("change", () => fleetGate.refresh());
byId("drain").addEventListener("close", () => fleetGate.refresh());
byId("forget").addEventListener("click", () => {
  for (const { door } of gates) door.key = null;
  location.reload(); // What the keys have shown goes with them.
});
