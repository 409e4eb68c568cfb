// Each pipeline's graph: a card for each stage, and the edges between them.

import { colourOf } from "./colours.js";
import { byId, html, patch, setText, svg } from "./dom.js";
import { layered } from "./layout.js";
import { pipelineHeader } from "./pipeline.js";
import { sharedCard, stageCard } from "./stage.js";
import { summary } from "./summary.js";

const ARROW = 6;

/** The layers of each graph on the page, in order. */
let graphs = [];

export function showGraph(fleet) {
  const { pipelines, stages } = fleet;
  const undrawn = new Map(stages.map((stage) => [stage.pool, stage]));
  const pools = new Map(undrawn);
  // A pool's load and replicas are drawn once, in the first stage that uses it.
  const card = (step, bottleneck) => {
    const pool = pools.get(step.pool);
    return undrawn.delete(step.pool)
      ? stageCard({ ...pool, ...step }, pool.name === bottleneck)
      : sharedCard({ ...pool, ...step });
  };

  graphs = [];
  const graph = (steps, bottleneck) => {
    const layers = layered(steps);
    graphs.push(layers);
    const view = ({ key, stage }) => (stage ? card(stage, bottleneck) : html("div.lane", { "data-key": key }));
    const columns = layers.map((layer) => html("div.layer", layer.map(view)));
    return html("div.canvas", svg("svg.edges", { "aria-hidden": "true" }), html("div.layers", columns));
  };
  const sections = pipelines.map((pipeline) =>
    html(
      "section.pipeline",
      { "data-key": pipeline.name, "aria-label": `Pipeline ${pipeline.name}` },
      pipelineHeader(pipeline, fleet),
      pipeline.steps.length > 0 && graph(pipeline.steps, pipeline.bottleneck),
    ),
  );
  const others = [...undrawn.values()].map((pool) => ({ ...pool, inputs: [] }));
  patch(
    byId("graph"),
    sections,
    others.length > 0 &&
      html("section.pipeline", html("header", html("p.quiet", "Stages of other versions")), graph(others, null)),
  );
  setText(byId("pipeline-title"), pipelines.length > 1 ? "Pipelines" : "Pipeline");
  patch(byId("summary"), summary(fleet));
  drawAllEdges();
}

function drawAllEdges() {
  byId("graph")
    .querySelectorAll(".canvas")
    .forEach((canvas, index) => drawEdges(canvas, graphs[index]));
}

/** The style sheet places the cards, across or down, and the edges follow them. */
function drawEdges(canvas, layers) {
  const root = canvas.querySelector(".layers");
  const origin = root.getBoundingClientRect();
  const isDown = getComputedStyle(root).flexDirection === "column";
  const elements = new Map([...root.querySelectorAll(".layer > *")].map((each) => [each.dataset.key, each]));
  const point = (along, across) => (isDown ? `${across} ${along}` : `${along} ${across}`);
  const extentOf = (element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    const [left, top] = [x - origin.x, y - origin.y];
    return isDown
      ? { start: top, end: top + height, middle: left + width / 2 }
      : { start: left, end: left + width, middle: top + height / 2 };
  };

  const edge = (source, target) => {
    const [from, to] = [source, target].map(({ key }) => extentOf(elements.get(key)));
    const bendFrom = extentOf(elements.get(source.key).parentElement).end;
    const bendTo = extentOf(elements.get(target.key).parentElement).start - ARROW - 2;
    const reach = (bendTo - bendFrom) * 0.8;
    const tip = target.stage ? to.start - 2 : to.end;
    const line = [
      `M ${point(from.end, from.middle)} L ${point(bendFrom, from.middle)}`,
      `C ${point(bendFrom + reach, from.middle)} ${point(bendTo - reach, to.middle)}`,
      point(bendTo, to.middle),
      `L ${point(tip, to.middle)}`,
    ];
    const barb = (side) => point(tip - ARROW, to.middle + side * ARROW * 0.7);
    if (target.stage) line.push(`M ${barb(-1)} L ${point(tip, to.middle)} L ${barb(1)}`);
    const ends = { "data-from": source.origin, "data-to": target.stage?.name };
    return svg("path", { d: line.join(" "), style: colourOf(source.origin), ...ends });
  };
  patch(
    canvas.querySelector(".edges"),
    layers.flat().map((node) => node.sources.map((source) => edge(source, node))),
  );
}

new ResizeObserver(drawAllEdges).observe(byId("graph"));
