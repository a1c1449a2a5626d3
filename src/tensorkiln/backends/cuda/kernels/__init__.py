"""Kernel families. Each offers tactics for one kind of step, best guess first, and writes their source."""
