// One prompt in the playground, and its answer as it streams.

import { ask, dataUrl } from "./asking.js";
import { Clip } from "./clip.js";
import { colourOf } from "./colours.js";
import { html, patch } from "./dom.js";
import { Refusal } from "./doors.js";
import { openStoryOf } from "./story.js";
import { duration } from "./words.js";

export class Turn {
  #stopper = new AbortController();
  #asked = html("div.asked");
  #reasoning = new Text();
  #text = new Text();
  #media = html("div.media");
  #answer = html("div.answer", html("p.reasoning", this.#reasoning), html("p.text", this.#text), this.#media);
  #footer = html("footer");
  #clip = null;
  #metrics = {};
  element = html("article.turn", { "aria-busy": "true" }, this.#asked, this.#answer, this.#footer);

  constructor(model, outputs, prompt) {
    // The id is chosen here so that the request's story can be found however it ends.
    const id = `page-${Math.random().toString(16).slice(2, 10)}`;
    this.request = { id, model, outputs, prompt };
  }

  /** Resolves when the answer has ended, in whatever way. */
  async run() {
    const notes = [];
    const sentAt = performance.now();
    const elapsed = () => duration((performance.now() - sentAt) / 1000);
    try {
      await this.#showPrompt();
      for await (const piece of ask(this.request, this.#stopper.signal)) {
        if (!notes.length && (piece.text || piece.pcm || piece.image))
          notes.push(`first output in ${elapsed()}`);
        this.#show(piece);
      }
      notes.push(`done in ${elapsed()}`);
    } catch (error) {
      if (this.#stopper.signal.aborted) notes.push("stopped");
      else this.#answer.append(html("p.error", { role: "alert" }, explained(error)));
    }
    this.#clip?.end();
    this.#media.querySelector(".progress")?.remove();
    this.#showFooter(notes);
    this.element.removeAttribute("aria-busy");
  }

  stop() {
    this.#stopper.abort();
    this.#clip?.stop();
  }

  async #showPrompt() {
    const { text, audio, image } = this.request.prompt;
    if (text) this.#asked.append(html("p", text));
    if (image) this.#asked.append(html("img", { src: await dataUrl(image), alt: image.name }));
    if (audio) this.#asked.append((await Clip.of(audio))?.element ?? html("p", audio.name ?? "A recording"));
  }

  #show({ text, reasoning, pcm, transcript, isCut, progress, image, metrics }) {
    const words = this.request.outputs.includes("text") ? text : transcript;
    if (words) this.#text.appendData(words);
    if (reasoning) this.#reasoning.appendData(reasoning);
    if (isCut) this.#text.after(html("span.quiet", " … (token limit)"));
    if (pcm) this.#playing().appendPcm(pcm);
    if (progress) patch(this.#media, progressBar(progress));
    if (image) this.#media.append(html("img", { src: image, alt: this.request.prompt.text }));
    if (metrics) this.#metrics = metrics;
  }

  #playing() {
    if (!this.#clip) {
      this.#clip = new Clip();
      this.#media.append(this.#clip.element);
      this.#clip.play();
    }
    return this.#clip;
  }

  #showFooter(notes) {
    const stages = Object.entries(this.#metrics).filter(([, { run_s }]) => run_s !== null);
    const stage = ([name, { run_s }]) =>
      html("span.named", { style: colourOf(name) }, `${name} ${duration(run_s)}`);
    patch(
      this.#footer,
      stages.length > 0 && html("p.stages", stages.map(stage)),
      html("span", notes.join(" · ")),
      html("button.link", { onclick: () => openStoryOf(this.request.id) }, "Story"),
    );
  }
}

function progressBar({ step, steps }) {
  return html("label.progress", html("progress", { value: step, max: steps }), `step ${step} of ${steps}`);
}

function explained(error) {
  if (error instanceof Refusal) return `${error.message} (${error.code})`;
  return `The request broke off: ${error.message}`;
}
