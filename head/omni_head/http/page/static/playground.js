// Composes a prompt of the kinds that the chosen model takes, and sends it with the conversation so far. Starts calls.

import { answersOf } from "./inference.js";
import { kindOf, whyNotAttached } from "./attachments.js";
import { Call } from "./call.js";
import { drawCallBar } from "./call_bar.js";
import { allowSound, stopPlayback } from "./clip.js";
import { latestThatFit } from "./conversation.js";
import { byId, html, patch, setText } from "./dom.js";
import { record, whyNoMicrophone } from "./microphone.js";
import { Turn } from "./turn.js";
import { chosenVoice, drawVoicePicker, refreshVoices } from "./voice_picker.js";

const MAX_TURNS = 20;
const LONGEST_RECORDING_S = 300;

const [log, textBox, speakButton, attachButton, fileInput, sendButton, newButton] = [
  "turns",
  "prompt",
  "speak",
  "attach",
  "file",
  "send",
  "new-conversation",
].map(byId);

let models = [];
let answers = [];
/** The current activity, if any: `{ phase: "opening" | "recording" | "answering" }`, with `cancel` and more. */
let activity = null;
/** The call in progress, if any. There is no other activity while there is one. */
let call = null;
/** The files for the next prompt, by kind. */
let attached = {};
/** The turns in the log, and how many answered turns have been removed from its top. */
let turns = [];
let droppedTurns = 0;
let errorMessage = null;

export function offerModels(offered) {
  models = offered;
  patch(
    byId("model"),
    models.map(({ id }) => html("option", { "data-key": id, value: id }, id)),
  );
  byId("model").hidden = models.length < 2;
  answers = chosenModel() ? answersOf(chosenModel()) : [];
  const choice = ({ label }, index) =>
    html(
      "label",
      { "data-key": label },
      html("input", { type: "radio", name: "answer", checked: !index }),
      label,
    );
  patch(byId("answers"), answers.map(choice));
  if (answers.length && !chosen()) byId("answers").querySelector("input").checked = true;
  if (answers.some(({ outputs }) => outputs.includes("audio"))) refreshVoices(byId("model").value, draw);
  draw();
}

export const hangUp = () => call?.hangUp();

const chosenModel = () => models.find(({ id }) => id === byId("model").value);
const chosen = () =>
  answers[[...byId("answers").querySelectorAll("input")].findIndex((input) => input.checked)];
const takes = (kind) => chosen()?.from.includes(kind) ?? false;
const fileKinds = () => ["audio", "image"].filter(takes);
const hasTextBox = () => takes("text") || takes("image");
const isConversation = () => takes("text") && !chosen().outputs.includes("image");

function draw() {
  const phase = activity?.phase;
  const names = Object.values(attached).map((file) => file.name);

  byId("composer").hidden = !answers.length;
  byId("answers").hidden = answers.length < 2 || Boolean(call);
  byId("model").disabled = Boolean(call || activity);
  drawVoicePicker({ speaks: chosen()?.outputs.includes("audio"), isInCall: Boolean(call) });
  drawCallBar(call, { isOffered: takes("audio"), isPossible: !activity && !whyNoMicrophone() });
  newButton.hidden = !turns.length || Boolean(call);
  setText(byId("invitation"), !turns.length && invitation());
  textBox.hidden = !hasTextBox();
  textBox.placeholder = placeholder();

  speakButton.hidden = (!takes("audio") && phase !== "recording") || Boolean(call);
  speakButton.disabled = Boolean(whyNoMicrophone()) || phase === "answering";
  speakButton.toggleAttribute("data-recording", phase === "recording");
  patch(speakButton, phase === "recording" ? `Finish · ${Math.floor(activity.seconds())} s` : "Speak");

  attachButton.hidden = !(fileKinds().length || names.length) || phase === "recording" || Boolean(call);
  patch(attachButton, names.length ? `Remove ${names.join(" and ")}` : `Attach ${fileKinds().join(" or ")}`);
  fileInput.accept = fileKinds()
    .map((kind) => `${kind}/*`)
    .join();

  textBox.parentElement.hidden = Boolean(call) && !takes("text");
  patch(sendButton, { answering: "Stop", recording: "Discard" }[phase] ?? "Send");
  sendButton.classList.toggle("primary", !activity);
  setText(byId("hint"), errorMessage ?? (takes("audio") && whyNoMicrophone()));
}

function placeholder() {
  if (call) return "Speak, or type here";
  if (chosen()?.outputs.includes("image")) return "Describe an image";
  return isConversation() && turns.some((turn) => turn.exchange) ? "Ask a follow-up" : "Ask something";
}

function invitation() {
  if (!models.length) return "There is no model to try.";
  if (!answers.length) {
    const outputs = [...new Set(Object.values(chosenModel().outputs).flat())].join(" and ");
    return `The playground has no way to try this pipeline${outputs && `, which answers with ${outputs}`}. Use the API.`;
  }
  if (call) return "Say something. To interrupt an answer, speak over it.";
  const ways = [
    takes("text") && "type",
    takes("audio") && ["speak", "call"],
    takes("image") && "attach an image",
  ];
  const memory = isConversation()
    ? "Earlier turns go with each follow-up."
    : "Each prompt is sent on its own.";
  const list = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(ways.flat().filter(Boolean));
  return `To try the pipeline, ${list}. ${memory}`;
}

function setActivity(next) {
  activity = next;
  draw();
}

function showError(message) {
  errorMessage = message;
  draw();
}

/** Null if `prompt` can be sent. */
function whyNotSent(prompt) {
  const unfit = ["audio", "image"].find((kind) => prompt[kind] && !takes(kind));
  if (unfit) return `This kind of answer takes no ${unfit}. Remove ${prompt[unfit].name}, or choose another.`;
  const lacksText = chosen().outputs.includes("image") && !prompt.text;
  return lacksText ? "Describe the image that you want." : null;
}

async function send() {
  if (call) return typeIntoCall();
  const prompt = { text: hasTextBox() ? textBox.value.trim() : "", ...attached };
  if (!prompt.audio && !prompt.image && !(prompt.text && takes("text"))) return textBox.focus();
  showError(whyNotSent(prompt));
  if (errorMessage) return;

  allowSound();
  stopPlayback();
  if (hasTextBox()) textBox.value = "";
  attached = {};
  const turn = addTurn(turnFor(prompt));
  setActivity({ phase: "answering", cancel: () => turn.stop() });
  byId("playground").scrollIntoView({ block: "nearest" });
  if (!(await turn.run())) restorePrompt(prompt);
  setActivity(null);
}

const exchangesSoFar = () => (isConversation() ? turns.map((turn) => turn.exchange).filter(Boolean) : []);

function turnFor(prompt) {
  const { outputs, from } = chosen();
  const exchanges = exchangesSoFar();
  const earlier = latestThatFit(exchanges, from);
  const leftOut = isConversation() ? droppedTurns + exchanges.length - earlier.length : 0;
  return new Turn({ model: byId("model").value, voice: chosenVoice(), outputs, prompt, earlier }, leftOut);
}

function addTurn(turn) {
  turns.push(turn);
  log.append(turn.element);
  if (turns.length > MAX_TURNS) {
    const oldest = turns.shift();
    if (oldest.exchange) droppedTurns += 1;
    remove(oldest);
  }
  follow(turn.element);
  return turn;
}

function remove(turn) {
  turn.stop();
  turn.element.remove();
}

/** Puts a prompt that has failed back in the composer, before anything that was typed meanwhile. */
function restorePrompt({ text, ...files }) {
  textBox.value = [text, textBox.value].filter(Boolean).join("\n");
  attached = { ...files, ...attached };
}

function startNewConversation() {
  stopPlayback();
  turns.forEach(remove);
  turns = [];
  droppedTurns = 0;
  showError(null);
  (hasTextBox() ? textBox : sendButton).focus();
}

async function speak() {
  allowSound();
  stopPlayback();
  errorMessage = null;
  setActivity({ phase: "opening" });
  const recording = await record().catch((error) => showError(error.message));
  if (!recording) return setActivity(null);

  let isWanted = true;
  const cancel = () => {
    isWanted = false;
    recording.stop();
  };
  const clock = setInterval(
    () => (recording.seconds() < LONGEST_RECORDING_S ? draw() : recording.stop()),
    250,
  );
  setActivity({ phase: "recording", finish: recording.stop, seconds: recording.seconds, cancel });
  const sound = await recording.sound;
  clearInterval(clock);
  setActivity(null);
  if (!isWanted) return;
  if (!sound.size) return showError("Nothing was recorded.");
  attached.audio = sound;
  await send();
}

function startCall() {
  stopPlayback();
  call = new Call({
    model: byId("model").value,
    speaks: chosen().outputs.includes("audio"),
    voice: chosenVoice(),
    earlier: latestThatFit(exchangesSoFar(), ["text"]),
    onTurn: addTurn,
    onChange: draw,
    onError: showError,
    onEnd() {
      call = null;
      draw();
    },
  });
  showError(null);
  byId("playground").scrollIntoView({ block: "nearest" });
}

function typeIntoCall() {
  const text = textBox.value.trim();
  if (!text) textBox.focus();
  else if (call.type(text)) textBox.value = "";
}

// The log stays scrolled to its end as the latest turn grows, unless the reader has scrolled up.
let lastTop = 0;
const follower = new ResizeObserver(() => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 1;
  if (log.scrollTop < lastTop && !isAtEnd) return;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
});

function follow(element) {
  lastTop = 0;
  follower.disconnect();
  follower.observe(element);
  follower.observe(log);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (activity) activity.cancel?.();
  else send();
});
textBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!activity && !event.repeat) send();
});
speakButton.addEventListener("click", () => (activity ? activity.finish?.() : speak()));
byId("call").addEventListener("click", () => (call ? hangUp() : startCall()));
addEventListener("pagehide", hangUp);
attachButton.addEventListener("click", () => {
  if (!Object.keys(attached).length) return fileInput.click();
  attached = {};
  showError(null);
});
fileInput.addEventListener("change", () => {
  const [file] = fileInput.files;
  fileInput.value = "";
  if (!file) return;
  const refusal = whyNotAttached(file, fileKinds());
  if (!refusal) attached[kindOf(file, fileKinds())] = file;
  showError(refusal);
});
newButton.addEventListener("click", startNewConversation);
byId("model").addEventListener("change", () => {
  errorMessage = null;
  offerModels(models);
});
byId("answers").addEventListener("change", () => showError(null));
