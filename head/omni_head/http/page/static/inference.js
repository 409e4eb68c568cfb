// Sends a prompt to /v1, and turns the streamed events into the pieces of an answer.

import { api } from "./api.js";

const TRANSCRIPT_TIMEOUT_S = 300;

/** The kinds of answer that can be shown. `from` has the kinds of prompt that their route can carry. */
const ANSWERS = [
  { label: "Image", outputs: ["image"], from: ["text", "image"] },
  { label: "Text and speech", outputs: ["text", "audio"], from: ["text", "audio", "image"] },
  { label: "Text", outputs: ["text"], from: ["text", "audio", "image"] },
  { label: "Speech", outputs: ["audio"], from: ["text", "audio", "image"] },
];

/** The kinds of answer that a model can give, each with only the kinds of prompt that can produce it. */
export function answersOf(model) {
  const leadsTo = (outputs) => (given) => outputs.every((output) => model.outputs[given]?.includes(output));
  return ANSWERS.map((answer) => ({ ...answer, from: answer.from.filter(leadsTo(answer.outputs)) })).filter(
    (answer) => answer.from.length,
  );
}

/**
 * `prompt` has `text`, and any of the files `audio` and `image`. `earlier` has the `{ prompt, answer }` before it.
 * Yields objects with any of `text`, `reasoning`, `pcm`, `transcript`, `isCut`, `progress`, `image` and `metrics`.
 */
export async function* streamAnswer({ id, model, voice, outputs, prompt, earlier }, signal) {
  const [request, read] = outputs.includes("image") ? [imageRequest, imagePiece] : [chatRequest, chatPiece];
  const { path, ...fields } = await request(prompt, outputs, earlier, voice);
  let isWhole = false;
  for await (const event of api.events(
    path,
    { model, stream: true, return_metrics: true, ...fields },
    id,
    signal,
  )) {
    isWhole = Boolean(event.metrics); // The metrics are the last event.
    yield isWhole ? { metrics: event.metrics[0] } : read(event);
  }
  if (!isWhole) throw new Error("the stream ended early");
}

/** The transcript of a prompt's audio. Null if the pipeline has no stage that turns audio into text. */
export async function transcribe({ id, model, prompt }, signal) {
  const body = new FormData();
  body.set("model", model);
  body.set("timeout_s", TRANSCRIPT_TIMEOUT_S);
  body.set("file", prompt.audio, "audio");
  const headers = { "x-request-id": `${id}-heard` };
  try {
    return (await api.json("audio/transcriptions", { method: "POST", body, headers, signal })).text.trim();
  } catch (error) {
    if (error.status === 400 && error.param === "model") return null;
    throw error;
  }
}

async function chatRequest(prompt, modalities, earlier, voice) {
  const messages = [];
  for (const turn of earlier)
    messages.push(await userMessage(turn.prompt), { role: "assistant", content: turn.answer });
  messages.push(await userMessage(prompt));
  const audio = voice && modalities.includes("audio") ? { voice } : undefined;
  return { path: "chat/completions", modalities, messages, audio };
}

async function userMessage({ text, audio, image }) {
  const content = [];
  if (text) content.push({ type: "text", text });
  if (image) content.push({ type: "image_url", image_url: { url: await dataUrl(image) } });
  if (audio)
    content.push({ type: "input_audio", input_audio: { data: (await dataUrl(audio)).split(",").at(-1) } });
  return { role: "user", content };
}

function chatPiece({ choices }) {
  const [{ delta, finish_reason: reason }] = choices;
  const { content, reasoning, audio } = delta;
  return {
    text: content,
    reasoning,
    pcm: audio?.data,
    transcript: audio?.transcript,
    isCut: reason === "length",
  };
}

async function imageRequest({ text, image }) {
  if (!image) return { path: "images/generations", prompt: text };
  return { path: "images/edits", prompt: text, images: [{ image_url: await dataUrl(image) }] };
}

function imagePiece({ type, step, steps, b64_json: data }) {
  if (type.endsWith(".progress")) return { progress: { step, steps } };
  if (type.endsWith(".prompt_truncated")) return { isPromptCut: true };
  return { image: `data:image/png;base64,${data}` };
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${blob.name} cannot be read; attach it again`));
    reader.readAsDataURL(blob);
  });
}
