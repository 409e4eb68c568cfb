// Labels and formats for figures and events. They match those of `omni-head explain`.

export const WAITS = {
  slot: "a free slot",
  replica: "a replica to come up",
  "safe replica": "a healthy replica",
  "speech capacity": "the capacity to keep its speech in real time",
  "payload budget": "later stages to free its payloads",
  wake_up: "the stage to be woken",
  resume_generation: "the stage to be resumed",
  input: "an earlier stage",
  "input or output": "an earlier stage, or its own output",
  turn: "its turn in the replica, behind other requests",
  output: "its output",
  client: "the client to read",
};

export const ENDINGS = {
  done: "finished on {}",
  failed: "failed on {}",
  lost: "lost {}",
  stalled: "stalled on {}",
  "handed over": "was handed back by {}",
  held: "was taken off {}",
  parked: "gave up its slot on {}",
  preempted: "gave up its slot on {}",
  redone: "left {}, and had to run again",
  stopped: "was stopped on {}, since the request had ended",
};

export const MEASURES = [
  ["queue_s", "queued", duration],
  ["replica_queue_s", "queued in the replica", duration],
  ["attempts", "attempts", number],
  ["first_output_s", "first output", duration],
  ["run_s", "run", duration],
  ["prompt_tokens", "tokens in", number],
  ["completion_tokens", "tokens out", number],
  ["token_s", "per token", duration],
  ["chunk_gap_s", "between chunks", duration],
  ["longest_gap_s", "longest pause", duration],
  ["audio_in_s", "audio in", duration],
  ["audio_out_s", "audio out", duration],
  ["real_time_factor", "real-time factor", number],
  ["pixels", "pixels", number],
  ["step_s", "per step", duration],
];

export const PLAYBACK_MEASURES = [
  ["first_audio_s", "first audio"],
  ["held_s", "held back"],
  ["stalled_s", "stalled"],
  ["least_lead_s", "least lead"],
  ["lead_s", "lead now"],
];

export function number(value) {
  return value.toLocaleString(
    "en",
    value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 },
  );
}

export function duration(seconds) {
  if (seconds >= 0.9995) return `${seconds.toFixed(seconds >= 100 ? 0 : 2)} s`;
  return `${Number((seconds * 1000).toFixed(seconds >= 0.01 ? 0 : 2))} ms`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 3);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${bytes} B`;
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const timeOfDay = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");

export const waitedFor = (...reasons) => reasons.map((reason) => WAITS[reason] ?? reason).join(", then for ");

export function howItEnded({ ending, replica, cause }) {
  return (ENDINGS[ending] ?? `${ending} on {}`).split("{}").join(replica) + (cause && `: ${cause}`);
}
