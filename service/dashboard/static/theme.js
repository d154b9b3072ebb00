// Applies the light or dark theme. The page follows the system's theme until the Theme button is pressed.
// This script is not a module, so it runs before the first paint.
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
