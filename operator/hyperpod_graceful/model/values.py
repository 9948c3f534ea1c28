"""Reads values as people type them. Each reader raises ValueError with what it expected."""

import json
import re

from hyperpod_graceful.model.names import KIND_NAMES

SIGNALS = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")

_LONGEST_RUN_ID = 320  # room for NAMESPACE/NAME
_TRUE = {"true", "yes", "y", "on", "1", "enabled"}
_FALSE = {"false", "no", "n", "off", "0", "disabled"}
_UNITS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_PART = rf"({_NUMBER})\s*([a-z]+)\s*"


def switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in _TRUE | _FALSE:
        raise ValueError("expected true or false")
    return word in _TRUE


def checkpoint_mode(text: str) -> bool:
    """True for `auto`."""
    word = text.strip().lower()
    if word not in {"auto", *_TRUE, *_FALSE}:
        raise ValueError("expected auto or off")
    return word not in _FALSE


def checkpoint_interval(text: str) -> str:
    """`off`, `auto` or a number of seconds. The last two are as the ranks read them."""
    if text.strip().lower() == "auto":
        return "auto"
    try:
        seconds = duration_or_off(text)
    except ValueError:
        raise ValueError("expected auto, off, or a duration above zero such as 10m or 1h30m") from None
    return seconds_text(seconds) if seconds else "off"


def run_id(text: str) -> str:
    name = text.strip()
    if not (0 < len(name) <= _LONGEST_RUN_ID and name.isprintable()):
        raise ValueError(f"expected one line of 1 to {_LONGEST_RUN_ID} characters")
    return name


def duration_or_off(text: str) -> float | None:
    """`off` lets a job opt out of its namespace's value. "0" could mean "at once", so it is refused."""
    return None if text.strip().lower() in {"never", *_FALSE} - {"0"} else duration(text)


def duration(text: str) -> float:
    """Seconds, above zero."""
    words = text.strip().lower()
    if re.fullmatch(_NUMBER, words):
        words += "s"
    parts = re.findall(_PART, words) if re.fullmatch(f"(?:{_PART}){{1,4}}", words) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise ValueError("expected a duration such as 90, 90s, 5m or 1h30m")
    seconds = round(sum(float(number) * _UNITS[unit] for number, unit in parts), 3)
    if seconds <= 0:
        raise ValueError("expected a duration above zero")
    return seconds


def signal_name(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise ValueError(f"expected one of {', '.join(SIGNALS)}")
    return name


def kind_names(text: str) -> tuple[str, ...]:
    """The kinds that are listed, as kubectl would take them. HyperPodPyTorchJob is always one of them."""
    words = {
        word.partition(".")[0].removesuffix("s") for word in re.findall(r"[^\s,;\[\]\"']+", text.lower())
    }
    if words - {"all", *map(str.lower, KIND_NAMES)}:
        raise ValueError(f"expected all, or some of {', '.join(KIND_NAMES)}")
    first, *others = KIND_NAMES
    return first, *(name for name in others if words & {"all", name.lower()})


def container_name(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise ValueError("expected the name of a container")
    return name


def seconds_text(seconds: float) -> str:
    """A number of seconds with no exponent and no needless decimals."""
    return f"{seconds:.3f}".rstrip("0").rstrip(".")


def quoted(value: object, limit: int = 60) -> str:
    """Someone else's text, made short and safe for one line of a log or a warning."""
    text = str(value)
    return json.dumps(text if len(text) <= limit else text[:limit] + "...")
