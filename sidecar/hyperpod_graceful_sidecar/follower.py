"""Follows the patched agent over the Unix socket, and passes messages on to it."""

import asyncio
import json
from typing import Any

from hyperpod_graceful_patch import protocol
from hyperpod_graceful_sidecar.timeline import note

Message = dict[str, Any]


class Follower:
    def __init__(self) -> None:
        self.agent = "none"  # or "patched" or "unpatched"
        self.latest: Message = {}
        self._writer: asyncio.StreamWriter | None = None
        self._terminating = False

    def state(self) -> Message:
        fields = {key: self.latest.get(key) for key in ("state", "rank", "attempt", "training")}
        return {"v": protocol.VERSION, "agent": self.agent, **fields}

    def tell(self, message: Message) -> bool:
        if self._writer is None:
            return False
        self._writer.write(json.dumps({"v": protocol.VERSION, **message}).encode() + b"\n")
        return True

    def terminate(self) -> None:
        self._terminating = True
        self.tell({"type": "terminate"})

    async def follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        if self._terminating:
            self.terminate()
        try:
            async for line in reader:
                self._take(json.loads(line))
        except ConnectionError:
            pass  # it exited with a message of ours unread
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            note("warning", f"dropping the agent's connection after a bad message ({error!r})")
        writer.close()
        if self._writer is writer:
            self._writer = None
            if self.latest and self.latest["state"] not in ("ended", "unpatched"):
                note("lost", "the agent went without an outcome: it crashed or was killed")

    def _take(self, message: Message) -> None:
        before, word, text = self.latest, message["state"], message["text"]
        if (word, text) != (before.get("state"), before.get("text")):
            note(word, text, message["at"])
        if "ranks" in message and "ranks" not in before and (warning := rank_mismatch(message)):
            note("warning", warning)
        self.latest = message
        self.agent = "unpatched" if word == "unpatched" else "patched"


def rank_mismatch(message: Message) -> str | None:
    asked = str(message.get("nprocPerNode")).strip()
    if not asked.isdecimal() or int(asked) == message["ranks"]:
        return None
    return (
        f"the agent starts {message['ranks']} rank(s) but NPROC_PER_NODE is {asked}: "
        "make --nproc_per_node and the job's nprocPerNode agree"
    )
