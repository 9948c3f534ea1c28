"""From a file, in whichever encoding it was saved, to text, and back."""

import json
import sys
from dataclasses import dataclass

from hyperpod_graceful.model.errors import InputError

MAX_MIB = 3  # the API server takes no larger request
MAX_BYTES = MAX_MIB * 1024 * 1024


@dataclass(frozen=True)
class Source:
    name: str
    text: str  # every line ends with \n
    newline: str = "\n"  # as in the file
    encoding: str = "utf-8"

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.name}:{line}: {cause}")

    def line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def encode(self, text: str) -> bytes:
        """UTF-8 with no byte-order mark, which every tool reads, and the file's own line endings."""
        return text.replace("\n", self.newline).encode(errors="backslashreplace")


def read_source(file: str) -> Source:
    return decode(*read_bytes(file))


def read_bytes(file: str) -> tuple[str, bytes]:
    """The file's name for messages, and its content. `-` is standard input."""
    name = "<stdin>" if file == "-" else file
    try:
        if file == "-":
            return name, sys.stdin.buffer.read(MAX_BYTES + 1)
        with open(file, "rb") as stream:
            return name, stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None


def decode(name: str, data: bytes, errors: str = "strict") -> Source:
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: the file is larger than the limit of {MAX_MIB} MiB; split it")
    encoding = json.detect_encoding(data)  # YAML and JSON tell their encoding in the same way
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(f"{name}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    newline = "\r\n" if 2 * text.count("\r\n") > text.count("\n") else "\n"
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # joined files bring a byte-order mark each
    return Source(name, text if text.endswith("\n") else text + "\n", newline, encoding)
