// Handles keyboard shortcuts, closes menus, and scrolls a listing to the line that its URL names.

addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    search.focus();
  }
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
  if (event.key === "Escape") document.querySelector(".menu[open] summary")?.click();
});

addEventListener("click", ({ target }) => {
  // Any click closes an open menu. The browser itself handles a click on the menu's summary, so that case is left open.
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = target === menu.firstElementChild;
});

document.getElementById(`L${new URLSearchParams(location.search).get("line")}`)?.scrollIntoView({ block: "nearest" });
