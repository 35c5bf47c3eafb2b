"""One module for each command. Each reads as its own outline."""
