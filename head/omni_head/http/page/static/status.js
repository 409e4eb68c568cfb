// What keeps a stage from serving, if anything does. The header, the summary and the cards all use this.

export const isUp = (stage) => stage.replicas.some(({ status }) => status === "up");

export const hasFailedLaunch = (stage) => stage.launches.some(({ error }) => error);

/** "failing", "loading" or "missing" if no replica is up. Otherwise "asleep", "paused", or null if it serves. */
export function obstacleOf(stage) {
  if (isUp(stage)) return holdOf(stage);
  if (hasFailedLaunch(stage)) return "failing";
  const isLoading = stage.launches.length > 0 || stage.replicas.some(({ status }) => status === "starting");
  return isLoading ? "loading" : "missing";
}

/** "asleep", "paused" or null. A stage can be asleep or paused before it has a replica. */
export const holdOf = ({ asleep, paused }) => (asleep ? "asleep" : paused ? "paused" : null);

/** Stages of one name have one colour, in whichever pipeline. */
export const stageNames = ({ pipelines }) => [
  ...new Set(pipelines.flatMap(({ steps }) => steps.map(({ name }) => name))),
];
