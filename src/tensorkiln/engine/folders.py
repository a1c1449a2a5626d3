"""Where the caches live."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cache: under `TENSORKILN_CACHE`, or the user's cache folder."""
    if root := os.environ.get("TENSORKILN_CACHE"):
        return Path(root) / kind
    import platformdirs

    return platformdirs.user_cache_path("tensorkiln") / kind
