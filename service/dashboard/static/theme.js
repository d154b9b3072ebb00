// Not a module, so that it runs before the first paint. The page follows the system until the button is pressed.
document.documentElement.style.colorScheme = localStorage.getItem("hlokiln-theme") ?? "";

addEventListener("click", ({ target }) => {
  if (target.id !== "theme") return;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (document.documentElement.style.colorScheme || system) === "dark" ? "light" : "dark";
  const chosen = other === system ? "" : other;
  localStorage.setItem("hlokiln-theme", chosen);
  document.documentElement.style.colorScheme = chosen;
  dispatchEvent(new Event("themechange"));
});
