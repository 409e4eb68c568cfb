// Composes a prompt of the kinds that the pipeline takes, and sends it. Each prompt stands alone.

import { answersOf } from "./asking.js";
import { allowSound, silence } from "./clip.js";
import { byId, html, patch, say } from "./dom.js";
import { record, whyNoMicrophone } from "./microphone.js";
import { Turn } from "./turn.js";

const MOST_TURNS = 20;
const LONGEST_RECORDING_S = 300;

const [turns, textBox, speakButton, attachButton, fileInput, sendButton] = [
  "turns",
  "prompt",
  "speak",
  "attach",
  "file",
  "send",
].map(byId);

let models = [];
let answers = [];
/** At most one thing goes on: `{ phase: "opening" | "recording" | "answering" }`, with `cancel` and more. */
let activity = null;
let attachment = null;
let complaint = null;

export function offerModels(offered) {
  models = offered;
  patch(
    byId("model"),
    models.map(({ id }) => html("option", { "data-key": id, value: id }, id)),
  );
  byId("model").hidden = models.length < 2;
  answers = answersOf(models[0]);
  const choice = ({ label }, index) =>
    html(
      "label",
      { "data-key": label },
      html("input", { type: "radio", name: "answer", checked: !index }),
      label,
    );
  patch(byId("answers"), answers.map(choice));
  byId("answers").hidden = answers.length < 2;
  draw();
}

const chosen = () =>
  answers[[...byId("answers").querySelectorAll("input")].findIndex((input) => input.checked)];
const takes = (kind) => chosen()?.from.includes(kind) ?? false;
const kindOf = (file) => (file.type.startsWith("image/") ? "image" : "audio");

function draw() {
  const phase = activity?.phase;
  const fileKinds = ["audio", "image"].filter(takes);
  if (attachment && !takes(kindOf(attachment))) attachment = null;

  byId("composer").hidden = !answers.length;
  say(byId("invitation"), !turns.childElementCount && invitation());
  textBox.hidden = !takes("text") && !takes("image");
  textBox.placeholder = chosen()?.outputs.includes("image") ? "Describe an image" : "Ask something";

  speakButton.hidden = !takes("audio") && phase !== "recording";
  speakButton.disabled = Boolean(whyNoMicrophone()) || phase === "answering";
  speakButton.toggleAttribute("data-recording", phase === "recording");
  patch(speakButton, phase === "recording" ? `Finish · ${Math.floor(activity.seconds())} s` : "Speak");

  attachButton.hidden = !fileKinds.length || phase === "recording";
  patch(attachButton, attachment ? `Remove ${attachment.name}` : `Attach ${fileKinds.join(" or ")}`);
  fileInput.accept = fileKinds.map((kind) => `${kind}/*`).join();

  patch(sendButton, { answering: "Stop", recording: "Discard" }[phase] ?? "Send");
  sendButton.classList.toggle("primary", !activity);
  say(byId("hint"), complaint ?? (takes("audio") && whyNoMicrophone()));
}

function invitation() {
  if (!answers.length) {
    const outputs = [...new Set(Object.values(models[0].outputs).flat())].join(" and ");
    return `The playground has no way to try this pipeline${outputs && `, which answers with ${outputs}`}. Use the API.`;
  }
  const ways = [takes("text") && "type", takes("audio") && "speak", takes("image") && "attach an image"];
  return `To try the pipeline, ${ways.filter(Boolean).join(" or ")}. Each prompt is sent on its own.`;
}

function setActivity(next) {
  activity = next;
  draw();
}

function complain(message) {
  complaint = message;
  draw();
}

async function send(recording) {
  const prompt = { text: textBox.hidden ? "" : textBox.value.trim() };
  if (attachment) prompt[kindOf(attachment)] = attachment;
  if (recording) prompt.audio = recording;
  if (!prompt.audio && !prompt.image && !(prompt.text && takes("text"))) return textBox.focus();

  allowSound();
  silence();
  const turn = new Turn(byId("model").value, chosen().outputs, prompt);
  textBox.value = "";
  attachment = complaint = null;
  turns.append(turn.element);
  if (turns.childElementCount > MOST_TURNS) turns.firstElementChild.remove();
  follow(turn.element);
  setActivity({ phase: "answering", cancel: () => turn.stop() });
  await turn.run();
  setActivity(null);
}

async function speak() {
  allowSound();
  silence();
  complaint = null;
  setActivity({ phase: "opening" });
  const recording = await record().catch((error) => complain(error.message));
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
  if (isWanted && sound.size) await send(sound);
  else if (isWanted) complain("Nothing was recorded.");
}

// The log keeps to its end as the latest turn grows, unless the reader has scrolled up.
let lastTop = 0;
const follower = new ResizeObserver(() => {
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 1;
  if (turns.scrollTop < lastTop && !isAtEnd) return;
  turns.scrollTop = turns.scrollHeight;
  lastTop = turns.scrollTop;
});

function follow(element) {
  lastTop = 0;
  follower.disconnect();
  follower.observe(element);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (activity) activity.cancel?.();
  else send();
});
textBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!activity) send();
});
speakButton.addEventListener("click", () => (activity ? activity.finish?.() : speak()));
attachButton.addEventListener("click", () => {
  if (!attachment) return fileInput.click();
  attachment = null;
  draw();
});
fileInput.addEventListener("change", () => {
  [attachment] = fileInput.files;
  fileInput.value = "";
  complain(attachment && !takes(kindOf(attachment)) ? "The pipeline cannot take that kind of file." : null);
});
byId("answers").addEventListener("change", draw);
