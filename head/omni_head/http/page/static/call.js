// A live call over /v1/realtime: sends the microphone, and turns the head's events into sound and turns.

import { Player } from "./call_player.js";
import { CallSocket } from "./call_socket.js";
import { CallTurn } from "./call_turn.js";
import { capture } from "./microphone.js";

const SILENCE_MS = 500; // This much silence ends the user's turn.
const SOUND_TIMEOUT_S = 10;
const MAX_TURNS = 20; // The head's events concern only the latest turns.

/** With no device to play on, Firefox never starts a context, and then the microphone gives nothing either. */
function untilRunning(context) {
  const problem = new Error("The call could not start: the browser cannot play sound. Check the output device.");
  return new Promise((resolve, reject) => {
    context.resume().then(resolve, () => reject(problem));
    setTimeout(reject, SOUND_TIMEOUT_S * 1000, problem);
  });
}

export class Call {
  // The microphone and the answers share one context at the device's own rate, which is where a browser is surest
  // to take a microphone and to cancel the echo. Both are resampled.
  #context = new AudioContext();
  #microphone = new AbortController();
  #socket = new CallSocket({ onEvent: (event) => this.#handle(event), onLost: (why) => this.#lose(why) });
  /** "connecting", "open", "closing" while the last answer plays out, or "ended". */
  #phase = "connecting";
  #isHearing = false;
  /** Whether the user's speech has ended, and its response has yet to begin. */
  #isAnswerDue = false;
  #sentS = 0;
  #turns = [];
  /** The answer that is still being sent or played, if any: `{ turn, player, isWhole }`. */
  #answer = null;
  #options;

  /**
   * Starts the call. Do so from a click or a key, or the browser allows no sound. `options` has `model`, `speaks`,
   * `voice`, the `earlier` exchanges, and the callbacks `onTurn(turn)`, `onChange()`, `onError(message or null)` and
   * `onEnd()`.
   */
  constructor(options) {
    this.#options = options;
    this.#start().catch((error) => this.#lose(error.message));
  }

  get state() {
    if (this.#phase === "connecting") return "connecting";
    if (this.#isHearing) return "hearing";
    return this.#answer || this.#isAnswerDue ? "answering" : "listening";
  }

  /** Sends `text` as the user's turn, which interrupts as speech does. False if the head has closed the call. */
  type(text) {
    if (this.#phase === "closing") return false;
    this.#socket.send("response.cancel");
    this.#interrupt();
    this.#addMessage("user", text);
    // Speech that is going on gets an answer when it ends, and that answer covers the text too.
    if (!this.#isHearing) this.#socket.send("response.create");
    this.#addTurn(performance.now()).showTyped(text);
    this.#options.onError(null);
    return true;
  }

  hangUp() {
    if (this.#phase === "ended") return;
    this.#phase = "ended";
    this.#microphone.abort();
    this.#socket.close();
    this.#stopAnswer("call ended");
    this.#context.close();
    for (const turn of this.#turns) turn.stop();
    this.#options.onEnd();
  }

  async #start() {
    const { model, speaks, voice, earlier } = this.#options;
    const input = {
      transcription: { model },
      turn_detection: { type: "server_vad", silence_duration_ms: SILENCE_MS },
    };
    const audio = speaks && voice ? { input, output: { voice } } : { input };
    const session = { type: "realtime", output_modalities: [speaks ? "audio" : "text"], audio };
    this.#socket.send("session.update", { session });
    for (const { prompt, answer } of earlier) {
      this.#addMessage("user", prompt.text);
      this.#addMessage("assistant", answer);
    }
    await capture(this.#context, {
      signal: this.#microphone.signal,
      onLost: () => this.#lose("The call ended: the microphone was disconnected or blocked."),
      onPcm: (audio, seconds) => {
        this.#socket.send("input_audio_buffer.append", { audio });
        this.#sentS += seconds;
      },
    });
    await untilRunning(this.#context);
    await this.#socket.connect(model);
  }

  /** Speech arrives faster than it plays, so an answer that has arrived whole is played to its end first. */
  #lose(message) {
    if (this.#phase === "ended") return;
    this.#options.onError(message);
    if (!this.#answer?.isWhole) return this.hangUp();
    this.#phase = "closing";
    this.#microphone.abort();
    this.#socket.close();
  }

  #handle(event) {
    const turnWith = (field, id) => this.#turns.findLast((turn) => turn[field] === id);
    // What still arrives of an answer that was interrupted is dropped.
    const answer = this.#answer?.turn.responseId === event.response_id ? this.#answer : null;
    switch (event.type) {
      case "session.created":
        this.#phase = "open";
        break;
      case "input_audio_buffer.speech_started":
        this.#isHearing = true;
        this.#interrupt();
        this.#options.onError(null);
        break;
      case "input_audio_buffer.speech_stopped": {
        this.#isHearing = false;
        this.#isAnswerDue = true;
        const agoMs = this.#sentS * 1000 - (event.audio_end_ms - SILENCE_MS);
        this.#addTurn(performance.now() - agoMs).showSpeech(event.item_id);
        break;
      }
      case "conversation.item.input_audio_transcription.completed":
        turnWith("speechId", event.item_id)?.showTranscript(event.transcript.trim());
        if (!event.transcript.trim()) this.#isAnswerDue = false; // The head does not answer a turn with no words.
        break;
      case "conversation.item.input_audio_transcription.failed":
        return turnWith("speechId", event.item_id)?.showNoTranscript(`No transcript: ${event.error.message}`);
      case "response.created":
        this.#beginAnswer(event.response.id);
        break;
      case "response.content_part.added":
        return this.#noteMessage(turnWith("responseId", event.response_id), event.item_id);
      case "response.output_audio.delta":
        answer?.turn.noteFirst("audio");
        return answer?.player.append(event.delta);
      case "response.output_text.delta":
        answer?.turn.noteFirst("text");
        return answer?.turn.appendText(event.delta);
      case "response.output_audio_transcript.delta":
        return answer?.turn.appendText(event.delta);
      case "response.done":
        turnWith("responseId", event.response.id)?.endAnswer(event.response.status_details);
        if (this.#answer?.turn.responseId === event.response.id) this.#answer.isWhole = true;
        return this.#endAnswerIfPlayed();
      case "conversation.item.truncated":
        turnWith("answerId", event.item_id)?.notePlayed(event.audio_end_ms / 1000);
        return this.#socket.send("conversation.item.retrieve", { item_id: event.item_id });
      case "conversation.item.retrieved":
        return turnWith("answerId", event.item.id)?.showHeard(event.item.content[0]?.transcript ?? "");
      case "error":
        // Typing cancels without knowing whether a response has just begun, or just ended.
        if (event.error.code === "response_cancel_not_active") return;
        return this.#options.onError(`The head reported an error: ${event.error.message}`);
      default:
        return;
    }
    this.#options.onChange();
  }

  #addMessage(role, text) {
    const content = [{ type: role === "user" ? "input_text" : "output_text", text }];
    this.#socket.send("conversation.item.create", { item: { type: "message", role, content } });
  }

  #addTurn(askedAt) {
    const turn = new CallTurn(askedAt);
    this.#turns = [...this.#turns, turn].slice(-MAX_TURNS);
    this.#options.onTurn(turn);
    return turn;
  }

  #beginAnswer(responseId) {
    this.#isAnswerDue = false;
    this.#interrupt();
    const latest = this.#turns.at(-1);
    const turn = latest && !latest.responseId ? latest : this.#addTurn(null);
    turn.beginAnswer(responseId);
    this.#answer = { turn, player: new Player(this.#context, () => this.#endAnswerIfPlayed()), isWhole: false };
  }

  #noteMessage(turn, itemId) {
    if (!turn) return;
    turn.answerId = itemId;
    if (turn !== this.#answer?.turn) this.#truncate(turn, 0); // It was interrupted before its id was known.
  }

  #endAnswerIfPlayed() {
    if (!this.#answer?.isWhole || this.#answer.player.isPlaying) return;
    this.#answer = null;
    if (this.#phase === "closing") this.hangUp();
    else this.#options.onChange();
  }

  /** The head cannot know how much was played, even of a response that it has finished. */
  #interrupt() {
    const turn = this.#answer?.turn;
    const playedS = this.#stopAnswer("interrupted");
    if (turn?.answerId) this.#truncate(turn, playedS);
  }

  /** Returns the seconds that were played. */
  #stopAnswer(why) {
    const answer = this.#answer;
    this.#answer = null;
    answer?.turn.showCut(why);
    return answer?.player.stop();
  }

  #truncate(turn, playedS) {
    if (!this.#options.speaks) return;
    const end = { item_id: turn.answerId, content_index: 0, audio_end_ms: Math.floor(playedS * 1000) };
    this.#socket.send("conversation.item.truncate", end);
  }
}
