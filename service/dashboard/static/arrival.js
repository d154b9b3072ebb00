// Carries the reader's place from one page to the next, so that an action or a change of view feels like one page.
// A link or a form inside [data-stays] leads to another view of the same page, and keeps the focus and the scroll.

const KEY = "hlokiln-arrival";

// What the last page left for this one: `focus` is an id, `scroll` the positions to restore, and `text` a notice.
// `isView` says that this is another view of that page, and `isReturn` that Back or Forward led here.
export const arrival = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
sessionStorage.removeItem(KEY);

export const leave = (state) => sessionStorage.setItem(KEY, JSON.stringify(state));

export function scrollPositions() {
  const scrolled = [...document.querySelectorAll("nav[id], textarea[id], .scroll[id]")];
  return { page: scrollY, elements: scrolled.map(({ id, scrollLeft, scrollTop }) => [id, scrollLeft, scrollTop]) };
}

addEventListener("click", (event) => {
  const link = event.target.closest("[data-stays] a[href]");
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  // A link with a fragment leaves the page only if the rest of its address differs.
  const leavesPage = link && !(link.hash && link.pathname === location.pathname && link.search === location.search);
  if (leavesPage && !opensElsewhere) leave({ isView: true, focus: link.id, scroll: scrollPositions() });
});
addEventListener("submit", ({ target }) => {
  if (target.closest("[data-stays]")) leave({ isView: true, focus: document.activeElement.id, scroll: scrollPositions() });
});

// The browser may bring back a page exactly as it was left, although what it shows has changed since.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  leave({ isReturn: true });
  location.reload();
});

export function restoreScroll() {
  if (!arrival.scroll) return;
  for (const [id, left, top] of arrival.scroll.elements) document.getElementById(id)?.scrollTo(left, top);
  if (location.hash || !arrival.scroll.page) return; // A fragment names its own place.
  document.body.style.minHeight = `${arrival.scroll.page + innerHeight}px`; // This view may be shorter than the last.
  scrollTo(0, arrival.scroll.page);
}

const focused = document.getElementById(arrival.focus ?? "");
focused?.focus({ preventScroll: true });
if (focused?.type === "search") focused.setSelectionRange(focused.value.length, focused.value.length);
restoreScroll();
