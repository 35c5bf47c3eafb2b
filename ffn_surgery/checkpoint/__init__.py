"""Finding, loading and saving model folders."""
