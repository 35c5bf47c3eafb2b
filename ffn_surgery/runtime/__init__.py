"""Devices, precision, processes, memory, progress and the work folder."""
