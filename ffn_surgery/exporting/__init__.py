"""Writing, checking and opening a converted model's folder."""
