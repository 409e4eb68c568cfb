// The list of voices for the playground and its calls. It shows only where there is a choice.

import { api } from "./api.js";
import { byId, html, patch } from "./dom.js";

const picker = byId("voice");

let voices = [];
let latestModel = null;

/** The chosen voice, or undefined for the default one. */
export const chosenVoice = () => picker.value || undefined;

/** A call keeps the voice with which it began. */
export function drawVoicePicker({ speaks, isInCall }) {
  picker.hidden = !speaks || voices.length < 2;
  picker.disabled = isInCall;
}

/**
 * Call it again from time to time: a stage names its voices only once it has had a replica, and uploads come and go.
 * If the head does not answer, the list stays as it was.
 */
export async function refreshVoices(model, onChange) {
  latestModel = model;
  const listed = await api.json(`audio/voices?${new URLSearchParams({ model })}`).catch(() => null);
  if (!listed || model !== latestModel) return;
  voices = listed.voices;
  const option = (name) => html("option", { "data-key": name, value: name }, name || "Default voice");
  patch(picker, ["", ...voices].map(option));
  onChange();
}
