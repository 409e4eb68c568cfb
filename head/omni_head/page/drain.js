// Drains a replica, once that is confirmed.

import { byId, say } from "./dom.js";
import { admin, Refusal } from "./doors.js";

const [dialog, confirm] = [byId("drain"), byId("drain-confirm")];

export function askToDrain(replica, stage) {
  const isLast = !stage.replicas.some((other) => other.id !== replica.id && other.status === "up");
  say(byId("drain-title"), `Drain ${replica.id}?`);
  say(
    byId("drain-warning"),
    isLast && `No other replica of ${stage.name} is up. Requests will wait for one, or fail.`,
  );
  say(byId("drain-error"), null);
  confirm.onclick = () => drain(replica.id);
  dialog.showModal();
}

async function drain(id) {
  confirm.disabled = true;
  try {
    await admin.json(`replicas/${encodeURIComponent(id)}/drain`, "POST");
    dialog.close();
  } catch (error) {
    const isRefused = error instanceof Refusal;
    say(
      byId("drain-error"),
      isRefused ? `Not drained: ${error.message}` : "The head did not answer. Try again.",
    );
  } finally {
    confirm.disabled = false;
    if (dialog.open) confirm.focus();
  }
}
