// The playground's editor: a textarea with line numbers, and a mark on the line that has an error.

const text = document.querySelector(".editor textarea");
const gutter = document.querySelector(".editor .gutter");
const { target, excess_precision: precision, no_contraction: noContraction, file } = text.form.elements;
const LONGEST_SAVED = 1 << 20;

function editsKey(url) {
  const query = new URL(url).searchParams;
  return `hlokiln-edits:${query.get("draft") ?? query.get("example")}`;
}

function numberLines(fault) {
  const numbers = text.value.split("\n").map((_, index) => `${index + 1}\n`);
  const mark = Object.assign(document.createElement("mark"), { textContent: fault });
  const parts = fault ? [numbers.slice(0, fault - 1).join(""), mark, `\n${numbers.slice(fault).join("")}`] : [numbers.join("")];
  gutter.replaceChildren(...parts);
  gutter.scrollTop = text.scrollTop;
}

function select(line) {
  const lines = text.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, each) => sum + each.length + 1, 0);
  text.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
  text.focus({ preventScroll: true });
  text.scrollTop = line * parseFloat(getComputedStyle(text).lineHeight) - text.clientHeight / 2;
}

text.addEventListener("scroll", () => (gutter.scrollTop = text.scrollTop));
text.addEventListener("input", () => {
  numberLines();
  file.value = ""; // A file that is still chosen after a failed upload would be compiled instead of the text.
});

// Edits are saved until they are compiled, so they survive a reload, a sign-in, and a switch between the output's tabs.
text.form.addEventListener("input", () => {
  const edits = JSON.stringify([text.value, target.value, precision.checked, noContraction.checked]);
  if (edits.length <= LONGEST_SAVED) sessionStorage.setItem(editsKey(location), edits);
});
text.form.addEventListener("sent", () => sessionStorage.removeItem(editsKey(location)));
for (const example of document.querySelectorAll(".switch a")) {
  example.addEventListener("click", () => sessionStorage.removeItem(editsKey(example.href)));
}

const edits = JSON.parse(sessionStorage.getItem(editsKey(location)));
if (edits) [text.value, target.value, precision.checked, noContraction.checked] = edits;
const fault = edits ? 0 : Number(text.dataset.fault);
addEventListener("pageshow", () => numberLines(fault)); // The browser has restored the textarea by then.
if (fault) select(fault);
