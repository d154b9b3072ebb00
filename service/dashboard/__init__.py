"""The admin dashboard. The server renders each page, and a small script refreshes it. See docs/dashboard.md."""
