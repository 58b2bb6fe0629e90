"""Changes to a program's environment, described once for every way of starting it."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct


class Environment(Struct, frozen=True):
    assign: dict[str, str] = {}
    prepend: dict[str, str] = {}
    """Entries that go first in a colon-separated list, such as LD_PRELOAD."""

    def __or__(self, other: Environment) -> Environment:
        return Environment(self.assign | other.assign, self.prepend | other.prepend)

    def applied_to(self, base: Mapping[str, str]) -> dict[str, str]:
        result = {**base, **self.assign}
        for variable, entry in self.prepend.items():
            rest = [old for old in result.get(variable, "").split(":") if old and old != entry]
            result[variable] = ":".join([entry, *rest])
        return result
