// Sends the forms that change something. A form that fails shows the cause, and keeps what was typed into it.

import { arrival, leave, scrollPositions } from "./arrival.js";
import { UNREACHABLE, refresh, sentence } from "./live.js";

const NOTICE_MILLISECONDS = 5000;
const notice = document.getElementById("notice");
const refusal = document.getElementById("refusal");
let opener; // The button that opened the current dialog.

function showError(form, cause) {
  const alert = form.querySelector("[role=alert]") ?? refusal;
  alert.textContent = cause && sentence(cause);
  alert.scrollIntoView({ block: "nearest" });
}

// A message is about the last action, so it goes when the reader does anything else.
function clearMessages() {
  refusal.replaceChildren();
  if (!document.querySelector("[aria-busy]")) notice.replaceChildren();
}

// A form accepts no input while it is being sent, because the next page would lose that input.
function setBusy(form, isBusy) {
  form.ariaBusy = isBusy ? "true" : null;
  notice.textContent = isBusy ? (form.dataset.busy ?? "") : "";
  for (const text of form.querySelectorAll("textarea")) text.readOnly = isBusy;
  for (const input of form.querySelectorAll("[type=file]")) input.disabled = isBusy;
}

async function send(form) {
  const focus = (form.closest("dialog") ? opener : document.activeElement).id;
  const request = { method: "POST", body: new FormData(form), headers: { "Hlokiln-Dashboard": "1" } };
  showError(form, "");
  setBusy(form, true);
  const reply = await fetch(form.action, request).catch(() => null);
  if (reply?.status === 401 && !form.elements.token) return location.reload(); // The reload shows the sign-in form.
  if (!reply?.ok) {
    setBusy(form, false);
    const problem = await reply?.json().catch(() => null); // An error from a proxy may not be JSON.
    // An action on a row is often refused because the row is out of date.
    if (problem && form.closest("dialog") && document.querySelector("[data-region]")) refresh();
    return showError(form, problem?.detail ?? UNREACHABLE);
  }
  form.dispatchEvent(new Event("sent"));
  const next = reply.headers.get("Location") ?? form.dataset.then;
  const text = form.dataset.done && `${form.dataset.done} ${opener.dataset.subject}.`;
  leave({ focus, text, scroll: form.dataset.then ? undefined : scrollPositions() });
  if (next) location.assign(next);
  else location.reload();
}

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (!event.target.ariaBusy) send(event.target);
});

addEventListener("input", clearMessages);

// A button with [data-opens] fills in the dialog of that name with its own entry, and opens it.
addEventListener("click", ({ target }) => {
  if (target.hasAttribute("data-closes")) target.closest("dialog").close();
  if (!target.dataset.opens) return;
  clearMessages();
  opener = target;
  const form = document.getElementById(target.dataset.opens).querySelector("form");
  form.action = target.dataset.action;
  form.querySelector("[data-subject]").textContent = target.dataset.subject;
  if (form.elements.labels) form.elements.labels.value = target.dataset.labels;
  showError(form, "");
  form.closest("dialog").showModal();
});

function drop(form, input, dropped) {
  const folder = [...dropped.items].map((item) => item.webkitGetAsEntry()).find((entry) => entry?.isDirectory);
  if (folder) return showError(form, `the folder ${folder.name} cannot be sent; drop the files in it`);
  if (dropped.files.length > 1 && !input.multiple) return showError(form, "drop one file at a time here");
  input.files = dropped.files;
  form.requestSubmit();
}

// A form with [data-drop] is sent as soon as files are chosen, or dropped anywhere on the page.
for (const form of document.querySelectorAll("[data-drop]")) {
  const input = form.querySelector("[type=file]");
  input.addEventListener("click", () => (input.value = "")); // Otherwise the same file would fire no change.
  input.addEventListener("change", () => input.files.length && form.requestSubmit());
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      event.dataTransfer.dropEffect = form.ariaBusy ? "none" : "copy";
      form.classList.toggle("dropping", type === "dragover" && !form.ariaBusy);
      if (type === "drop" && !form.ariaBusy) drop(form, input, event.dataTransfer);
    });
  }
}

if (arrival.text) {
  notice.textContent = arrival.text;
  setTimeout(() => notice.textContent === arrival.text && notice.replaceChildren(), NOTICE_MILLISECONDS);
}
