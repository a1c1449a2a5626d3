"""Loads a plan and runs it. Needs none of the packages that a build needs."""
