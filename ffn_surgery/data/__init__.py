"""One way for all data: source, rows, selection, encoding, batches. Start at stream.py."""
