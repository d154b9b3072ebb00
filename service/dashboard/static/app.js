// What all pages share: keeping them fresh, sending their actions, and the keyboard.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 15000;
const TYPING_MILLISECONDS = 150;
const UNREACHABLE = "the service does not answer";

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
const get = (url) => fetch(url, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });

// A reply from a proxy is no problem document.
const causeOf = (reply) => reply.json().then((problem) => problem.detail, () => `${UNREACHABLE} (${reply.status})`);

// Fetches the page again and morphs each [data-region] into its new form, which keeps the focus and the selection.
async function refresh() {
  const url = location.href;
  const reply = await get(url);
  const isBack = document.querySelector("[data-retry]") && ![429, 502, 503, 504].includes(reply.status);
  if (isBack || reply.status === 401) return location.reload();
  if (!reply.ok) return;
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (url !== location.href) return; // The filter has changed meanwhile.
  const callbacks = { beforeNodeMorphed: (node) => !node.hasAttribute?.("data-keep") };
  document.body.toggleAttribute("data-live", page.body.hasAttribute("data-live"));
  showOrigin(page);
  for (const region of page.querySelectorAll("[data-region]")) {
    Idiomorph.morph(document.getElementById(region.id), region, { callbacks });
  }
  dispatchEvent(new Event("refreshed"));
}

async function watch() {
  if (!document.hidden) {
    const cause = await get("/readyz").then((reply) => (reply.ok ? "" : causeOf(reply)), () => UNREACHABLE);
    const text = cause && `${sentence(cause)} What you see may be out of date; still trying.`;
    const banner = document.getElementById("outage");
    // Setting it again would make a screen reader say it again.
    if (banner.textContent !== text && !document.querySelector("[data-retry]")) banner.textContent = text;
    if (document.body.hasAttribute("data-live")) await refresh().catch(console.warn);
  }
  setTimeout(watch, POLL_MILLISECONDS);
}

// Behind a proxy, only the browser knows the service's URL.
function showOrigin(page) {
  for (const element of page.querySelectorAll("[data-origin]")) element.textContent = location.origin;
}

async function send(form) {
  const alert = form.querySelector("[role=alert]") ?? document.getElementById("refusal");
  alert.textContent = "";
  form.ariaBusy = "true";
  const request = { method: "POST", body: new FormData(form), headers: { "Hlokiln-Dashboard": "1" } };
  const reply = await fetch(form.action, request).catch(() => null);
  form.ariaBusy = null;
  for (const input of form.querySelectorAll("[type=file]")) input.value = ""; // So that it can be chosen again.
  if (!reply?.ok) {
    alert.textContent = sentence(reply ? await causeOf(reply) : UNREACHABLE);
    alert.scrollIntoView({ block: "nearest" });
    return;
  }
  sessionStorage.setItem("hlokiln-notice", form.dataset.done ?? "");
  const next = reply.headers.get("Location") ?? form.dataset.then;
  if (next) location.assign(next);
  else location.reload();
}

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  event.preventDefault();
  if (!event.target.ariaBusy) send(event.target);
});

addEventListener("click", ({ target }) => {
  if (target.dataset.opens) {
    const dialog = document.getElementById(target.dataset.opens);
    dialog.querySelector("form").action = target.dataset.action;
    dialog.querySelector("[data-subject]").textContent = target.dataset.subject;
    dialog.querySelector("[role=alert]").textContent = "";
    dialog.showModal();
  }
  if (target.hasAttribute("data-closes")) target.closest("dialog").close();
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = target === menu.firstElementChild;
});

addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    search.focus();
  }
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  if (event.key === "Escape") document.querySelector(".menu[open] summary")?.click();
});

for (const form of document.querySelectorAll("[data-filter]")) {
  let timer;
  form.addEventListener("input", () => {
    history.replaceState(null, "", `?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
    clearTimeout(timer);
    timer = setTimeout(() => refresh().catch(console.warn), TYPING_MILLISECONDS);
  });
}

// A form with [data-drop] is sent as soon as files are chosen, or dropped anywhere on the page.
for (const form of document.querySelectorAll("[data-drop]")) {
  const input = form.querySelector("[type=file]");
  input.addEventListener("change", () => input.files.length && form.requestSubmit());
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", type === "dragover");
      if (type !== "drop") return;
      input.files = event.dataTransfer.files;
      form.requestSubmit();
    });
  }
}

document.getElementById("notice").textContent = sessionStorage.getItem("hlokiln-notice");
sessionStorage.removeItem("hlokiln-notice");
showOrigin(document);
setTimeout(watch, POLL_MILLISECONDS / 2);
