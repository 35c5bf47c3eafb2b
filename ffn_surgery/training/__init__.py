"""End-to-end recovery under accelerate."""
