"""A container's environment, as far as the manifest tells it."""

import re

from hyperpod_graceful.model.fields import field, items

UNKNOWN = "\0"  # stands for text that only the running pod knows; no real argument can hold it
LONGEST_ARGUMENT = 128 * 1024  # Linux starts no program with a longer one

_REFERENCE = re.compile(r"\$\$|\$\(([-._A-Za-z0-9]{1,253})\)")


class Variables:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._forgotten: set[str] = set()
        self._budget = LONGEST_ARGUMENT  # bounds expansion, since A=$A$A doubles each time

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._forgotten

    def assign(self, name: str, value: str) -> None:
        self._values[name] = value

    def value(self, name: str) -> str:
        """The image may set any variable, so one that the manifest leaves out is unknown, not empty."""
        value = self._values.get(name, UNKNOWN)
        self._budget -= len(value)
        return value if self._budget >= 0 else UNKNOWN

    def forget_values(self) -> None:
        self._forgotten.update(self._values)
        self._values.clear()

    def expand(self, text: str) -> str:
        """Replaces $(NAME) and $$, as the kubelet does in `command`, `args` and `env`."""
        return _REFERENCE.sub(lambda match: self.value(match[1]) if match[1] else "$", text)


def container_variables(container: object) -> Variables:
    variables = Variables()
    for entry in items(container, "env"):
        name, value = field(entry, "name"), field(entry, "value")
        if isinstance(name, str):
            variables.assign(name, variables.expand(value) if isinstance(value, str) else UNKNOWN)
    return variables
