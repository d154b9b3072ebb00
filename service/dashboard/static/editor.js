// The playground's editor: a textarea with line numbers, and a mark on the line at fault.

const text = document.querySelector(".editor textarea");
const gutter = document.querySelector(".editor .gutter");
const editsKey = `hlokiln-edits:${new URLSearchParams(location.search).get("draft")}`;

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
text.addEventListener("input", () => numberLines());

// Another tab of the output is another page, which must not lose edits that have not been compiled.
for (const type of ["click", "submit"]) {
  document.getElementById("output").addEventListener(type, () => sessionStorage.setItem(editsKey, text.value));
}
text.form.addEventListener("submit", () => sessionStorage.removeItem(editsKey));
if (document.querySelector("#output .tabs")) text.value = sessionStorage.getItem(editsKey) ?? text.value;

const fault = Number(text.dataset.fault);
numberLines(fault);
if (fault) select(fault);
