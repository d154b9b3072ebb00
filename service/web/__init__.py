"""What the API and the dashboard share: access checks, uploads, JSON schemas and problem documents."""
