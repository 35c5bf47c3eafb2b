"""report.json, and the views of it."""
