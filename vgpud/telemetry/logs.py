from __future__ import annotations

import logging


def configure(level: str) -> None:
    """Our own lines at `level`, and only warnings from libraries, on stderr."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S")
    logging.getLogger("vgpud").setLevel(level.upper())
