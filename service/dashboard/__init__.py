"""The admin dashboard: pages rendered on the server, which a small script keeps fresh. See docs/dashboard.md."""
