"""Finding MLPs, planning their replacement, and replacing them layer by layer."""
