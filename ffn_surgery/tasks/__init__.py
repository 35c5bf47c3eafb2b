"""One file for each kind of model: its inputs, its distance and its metrics."""
