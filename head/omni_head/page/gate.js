// Keeps one half of the page up to date, and stands in for it while its door is shut.

import { html } from "./dom.js";
import { Refusal, Silence } from "./doors.js";

const RETRY_MS = 1000;

export class Gate extends EventTarget {
  /** "opening", "open", "locked" (it needs a key), "forbidden" or "away". */
  phase = "opening";
  /** While it is away, what went wrong. */
  problem = null;
  #timer = null;
  #isAsking = false;
  #isOutdated = false;

  /** `load` asks the head and shows the answer. It never runs twice at once, or in a hidden tab. */
  constructor({ root, door, purpose, load, everyMs }) {
    super();
    Object.assign(this, { door, purpose, load, everyMs });
    this.standIn = root.querySelector(".gate");
    this.content = root.querySelector(".gated");
    document.addEventListener("visibilitychange", () => this.#isShut || this.refresh());
  }

  get #isShut() {
    return this.phase === "locked" || this.phase === "forbidden";
  }

  async refresh() {
    clearTimeout(this.#timer);
    this.#isOutdated = true;
    if (this.#isAsking) return;
    this.#isAsking = true;
    while (this.#isOutdated && !document.hidden) {
      this.#isOutdated = false;
      await this.#ask();
    }
    this.#isAsking = false;
    if (this.#isShut || document.hidden) return;
    this.#timer = setTimeout(() => this.refresh(), this.phase === "away" ? RETRY_MS : this.everyMs);
  }

  async #ask() {
    const hadKey = this.door.hasKey;
    try {
      await this.load();
      this.#show("open", null);
    } catch (error) {
      if (error.status === 401) this.#lock(hadKey);
      else if (error.status === 403) this.#show("forbidden", this.#whyForbidden());
      else if (error instanceof Refusal || error instanceof Silence)
        [this.phase, this.problem] = ["away", error];
      else reportError(error); // The page's own fault, which the next answer may not meet.
    }
    this.content.classList.toggle("stale", this.phase === "away");
    this.dispatchEvent(new Event("change"));
  }

  #show(phase, standIn) {
    const hadFocus = this.standIn.contains(document.activeElement);
    this.phase = phase;
    this.standIn.replaceChildren(standIn ?? "");
    this.standIn.hidden = !standIn;
    this.content.hidden = Boolean(standIn);
    if (hadFocus)
      (standIn?.querySelector("input, button") ?? this.content.querySelector("[data-first]"))?.focus();
  }

  #lock(wasWrong) {
    const { keyName, flag } = this.door;
    const label = keyName[0].toUpperCase() + keyName.slice(1);
    const input = html("input", {
      type: "password",
      required: true,
      autocomplete: "off",
      pattern: String.raw`\s*[!-~]+\s*`,
      title: "A key is printable ASCII with no spaces.",
      placeholder: label,
      "aria-label": label,
    });
    const form = html(
      "form",
      html("h3", `Enter the ${keyName} to ${this.purpose}`),
      html("p.quiet", "It is the head’s ", html("code", flag), ". Only this tab keeps it."),
      html("div.entry", input, html("button.primary", "Unlock")),
      wasWrong && html("p.error", { role: "alert" }, `That ${keyName} is wrong.`),
    );
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.door.key = input.value.trim();
      this.refresh();
    });
    this.door.key = null;
    this.#show("locked", form);
  }

  #whyForbidden() {
    return html(
      "div",
      html("h3", "The fleet cannot be seen from here"),
      html(
        "p.quiet",
        "This head has no admin key, so it shows its fleet only on loopback, and not through a proxy. ",
        [
          "Open the page at localhost on the head’s machine, or start it with ",
          html("code", "--admin-key"),
          ".",
        ],
      ),
      html("button", { type: "button", onclick: () => this.refresh() }, "Try again"),
    );
  }
}
