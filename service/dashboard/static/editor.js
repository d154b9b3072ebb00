// The playground's editor: a textarea with line numbers and a mark on an error. It keeps edits until they are compiled,
// and says when the output no longer belongs to the form.

import { arrival, restoreScroll } from "./arrival.js";

const text = document.querySelector(".editor textarea");
const gutter = document.querySelector(".editor .gutter");
const output = document.getElementById("output");
const leftover = document.getElementById("leftover");
const { form } = text;
const { target, excess_precision: precision, no_contraction: noContraction, file } = form.elements;
const LONGEST_SAVED = 1 << 20;

const contents = () => JSON.stringify([text.value, target.value, precision.checked, noContraction.checked]);
const served = contents(); // The form has autocomplete="off", so the browser has put nothing of its own into it.
const hasResult = output.hasAttribute("data-result");
const fault = JSON.parse(text.dataset.fault ?? "null");

function editsKey(url) {
  const query = new URL(url).searchParams;
  return `hlokiln-edits:${query.get("draft") ?? query.get("example")}`;
}

function numberLines(marked) {
  const numbers = text.value.split("\n").map((_, index) => `${index + 1}\n`);
  const mark = Object.assign(document.createElement("mark"), { textContent: marked });
  const parts = marked ? [numbers.slice(0, marked - 1).join(""), mark, `\n${numbers.slice(marked).join("")}`] : [numbers.join("")];
  gutter.replaceChildren(...parts);
  gutter.scrollTop = text.scrollTop;
}

function select({ line, column, length }) {
  const lineStart = text.value.split("\n", line - 1).reduce((sum, each) => sum + each.length + 1, 0);
  // The server counts characters, and JavaScript counts some of those twice.
  const after = (start, count) => start + [...text.value.slice(start, start + 2 * count)].slice(0, count).join("").length;
  const start = after(lineStart, column - 1);
  text.setSelectionRange(start, after(start, length));
  text.focus({ preventScroll: true });
  const { lineHeight, fontSize } = getComputedStyle(text);
  const left = column * 0.6 * parseFloat(fontSize); // A monospaced character is about 0.6 em wide.
  text.scrollTo(left > 0.8 * text.clientWidth ? left - text.clientWidth / 2 : 0, line * parseFloat(lineHeight) - text.clientHeight / 2);
}

// Shows whether the form differs from the one that was served, and returns that.
function showEdited() {
  const isEdited = contents() !== served;
  output.classList.toggle("stale", hasResult && isEdited);
  leftover.hidden = true;
  numberLines(isEdited ? 0 : fault?.line);
  return isEdited;
}

function restore(edits) {
  [text.value, target.value, precision.checked, noContraction.checked] = JSON.parse(edits);
  showEdited();
}

text.addEventListener("scroll", () => (gutter.scrollTop = text.scrollTop));
// A file that is still chosen after a failed upload would be compiled instead of the text.
text.addEventListener("input", () => (file.value = ""));

form.addEventListener("input", () => {
  if (showEdited() && contents().length <= LONGEST_SAVED) sessionStorage.setItem(editsKey(location), contents());
  else sessionStorage.removeItem(editsKey(location));
});
form.addEventListener("sent", () => sessionStorage.removeItem(editsKey(location)));
for (const example of document.querySelectorAll(".switch a")) {
  example.addEventListener("click", () => sessionStorage.removeItem(editsKey(example.href)));
}

// Edits survive a reload, a sign-in and a change of the output's view. Whoever comes back to a result later sees what
// was compiled, and is only offered the edits.
const edits = sessionStorage.getItem(editsKey(location));
const isReload = performance.getEntriesByType("navigation")[0].type === "reload" && !arrival.isReturn;
if (edits && (!hasResult || isReload || arrival.isView)) {
  restore(edits);
  restoreScroll();
} else {
  showEdited();
  leftover.hidden = !edits;
  if (fault) select(fault);
}
leftover.querySelector("button").addEventListener("click", () => {
  restore(edits);
  text.focus();
});
