"""Sources of rows, and how samples are drawn from them."""
