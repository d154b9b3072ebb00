// Keeps a page fresh, and says when the service is in trouble.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 30000;
const TYPING_MILLISECONDS = 150;
const PASSING_STATUSES = [429, 502, 503, 504];

export const UNREACHABLE = "the service does not answer";
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;

const get = (url) => fetch(url, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
const isProblemPage = document.querySelector("[data-retry]") !== null;
let isStale = false;

// Fetches the page again and morphs each [data-region] into its new form, which keeps the focus and the selection.
async function refresh() {
  const url = location.href;
  const reply = await get(url).catch(() => null);
  isStale = !reply || PASSING_STATUSES.includes(reply.status);
  if (isStale) return;
  if (isProblemPage || !reply.ok) return location.reload(); // It has become another page, such as the sign-in.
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

async function showTrouble() {
  const cause = await get("/admin/trouble").then((reply) => (reply.ok ? reply.text() : UNREACHABLE), () => UNREACHABLE);
  const text = cause && `${sentence(cause)} What you see may be out of date; still trying.`;
  const banner = document.getElementById("outage");
  if (banner.textContent !== text) banner.textContent = text; // Or a screen reader would say it again.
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

// Behind a proxy, only the browser knows the service's URL.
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
