"""trtexec's command line: its flags, its log, its exports and its exit status."""

from tensorkiln.compat.trtexec.command import main

__all__ = ["main"]
