"""What must stay the same for a run to continue a stored one. The plan is no part of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_WORDS = {
    "model": "with another model or other data",
    "datasets": "with another model or other data",
    "inits": "with other initial values",
    "resume": "from another starting point",
    "start": "from another starting point",
}


def difference(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """How a stored identity departs from the wanted one, as the end of a sentence. What it lacks cannot depart."""
    # A new run and an extension differ in other ways too, which would mislead.
    for name, value in sorted(wanted.items(), key=lambda item: item[0] not in ("model", "resume")):
        if stored.get(name, value) == value:
            continue
        if name != "user_code":
            return _WORDS.get(name) or f"with {name}={stored[name]!r}, not {value!r}"
        # A digest of traced code also changes with jaxgibbs and JAX, and then tells nothing.
        if not (stored[name] and value) or stored[name]["software"] == value["software"]:
            return "with another model: a function or distribution of yours has changed"
    return None
