// Keyboard shortcuts, menus, and the line that a listing's URL names.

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
  // A click on its own summary is about to close it.
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = target === menu.firstElementChild;
});

document.getElementById(`L${new URLSearchParams(location.search).get("line")}`)?.scrollIntoView({ block: "nearest" });
