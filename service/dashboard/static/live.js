// Refreshes a live page, applies filters as they are typed, and shows a banner during an outage.

const POLL_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 30000;
const TYPING_MILLISECONDS = 150;
const TEMPORARY_STATUSES = [429, 502, 503, 504];

export const UNREACHABLE = "the service does not answer";
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;

const get = (url) => fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
const isProblemPage = document.querySelector("[data-retry]") !== null;
let isStale = false; // Whether the last refresh failed, and so has to be tried again.

// Fetches the page again and morphs each [data-region] into its new form. Morphing keeps the focus and the selection.
export async function refresh() {
  const url = location.href;
  const reply = await get(url).catch(() => null);
  isStale = !reply || TEMPORARY_STATUSES.includes(reply.status);
  if (isStale) return;
  if (isProblemPage || !reply.ok) return location.reload(); // The URL gives another page, such as the sign-in form.
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (url !== location.href) return; // The filter changed during the fetch, so this reply is out of date.
  const callbacks = {
    beforeNodeMorphed: (node) => !node.hasAttribute?.("data-keep"),
    beforeAttributeUpdated: (name) => name !== "open", // What the reader has unfolded stays so.
  };
  document.body.toggleAttribute("data-live", page.body.hasAttribute("data-live"));
  showOrigin(page);
  for (const region of page.querySelectorAll("[data-region]")) {
    Idiomorph.morph(document.getElementById(region.id), region, { callbacks });
  }
  dispatchEvent(new Event("refreshed"));
}

async function showTrouble() {
  const cause = await get("/admin/trouble").then((reply) => (reply.ok ? reply.text() : UNREACHABLE), () => UNREACHABLE);
  const text = cause && `${sentence(cause)} This page may be out of date, and will keep trying.`;
  const banner = document.getElementById("outage");
  if (banner.textContent !== text) banner.textContent = text; // A screen reader reads out every assignment.
}

async function watch() {
  try {
    if (document.hidden) return;
    if (!isProblemPage) await showTrouble();
    if (isStale || document.body.hasAttribute("data-live")) await refresh();
  } finally {
    setTimeout(watch, POLL_MILLISECONDS);
  }
}

// Fills in the service's URL in example commands. Behind a proxy, only the browser knows that URL.
function showOrigin(page) {
  for (const element of page.querySelectorAll("[data-origin]")) element.textContent = location.origin;
}

for (const form of document.querySelectorAll("[data-filter]")) {
  let timer;
  form.addEventListener("input", () => {
    history.replaceState(null, "", `?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`);
    clearTimeout(timer);
    timer = setTimeout(refresh, TYPING_MILLISECONDS);
  });
}

showOrigin(document);
setTimeout(watch, POLL_MILLISECONDS / 2);
