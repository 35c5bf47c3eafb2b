"""Finding and loading a model and its processors, and seeing what it takes."""
