// The page has two halves, the fleet and the playground. Each has its own API and key, and works without the other.

import { updateTabStops } from "./arrow_keys.js";
import { ignoreRepeatedPresses } from "./clicks.js";
import { colourStages } from "./colours.js";
import { byId } from "./dom.js";
import { admin, api } from "./api.js";
import { followDrain } from "./drain.js";
import { Panel } from "./panel.js";
import { showGraph } from "./graph.js";
import { showHealth, showName } from "./header.js";
import { hangUp, offerModels } from "./playground.js";
import { showRefusals } from "./refusals.js";
import { Restarts } from "./restarts.js";
import { forgetHistories } from "./stage.js";
import { stageNames } from "./status.js";
import { followStory } from "./story.js";
import { fetchTimeline, forgetRows, showTimeline } from "./timeline.js";

const restarts = new Restarts();
let fleet = null;

const fleetPanel = new Panel({
  root: byId("fleet"),
  client: admin,
  purpose: "see the fleet",
  everyMs: 1000,
  async load() {
    fleet = await admin.json("fleet");
    const timeline = await fetchTimeline();
    if (restarts.isNew(fleet.started_at)) {
      forgetRows();
      forgetHistories();
    }
    showName(fleet.pipeline);
    colourStages(stageNames(fleet));
    showGraph(fleet);
    showRefusals(fleet);
    showTimeline(timeline, fleet);
    followDrain(fleet);
    updateTabStops();
    await followStory();
  },
});

const playgroundPanel = new Panel({
  root: byId("playground"),
  client: api,
  purpose: "use the playground",
  everyMs: 3000,
  async load() {
    const { data: models } = await api.json("models");
    if (fleetPanel.phase !== "open") showName(models[0]?.id);
    offerModels(models);
  },
});

const panels = [fleetPanel, playgroundPanel];

function showPanels() {
  const isOpen = fleetPanel.phase === "open";
  const isCurrent = isOpen && !fleetPanel.problem;
  showHealth(isCurrent ? fleet : null, panels.find((panel) => panel.problem)?.problem);
  if (!panels.some((panel) => panel.phase === "open")) showName(null);
  if (!isOpen) for (const dialog of document.querySelectorAll("dialog[open]")) dialog.close();
  if (playgroundPanel.phase !== "open") hangUp(); // A key prompt has taken the place of the button.
  document.body.dataset.fleet = fleetPanel.problem ? "away" : fleetPanel.phase;
  byId("forget").hidden = !panels.some((panel) => panel.client.hasKey);
}

for (const panel of panels) {
  panel.addEventListener("change", showPanels);
  panel.refresh();
}

ignoreRepeatedPresses();
byId("filter").addEventListener("change", () => fleetPanel.refresh());
byId("drain").addEventListener("close", () => fleetPanel.refresh());
byId("forget").addEventListener("click", () => {
  for (const { client } of panels) client.key = null;
  location.reload(); // This clears the data that was fetched with the keys.
});
