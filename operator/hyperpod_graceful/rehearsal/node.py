"""One pod of a local job: its command runs as a process here, and we play its sidecar and its kubelet."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful_patch import variables, waiting
from hyperpod_graceful_patch.log import ignored, suppress
from hyperpod_graceful_patch.processes import proc
from hyperpod_graceful_patch.protocol import codec, pod_files, records, sidecar_link


class Node:
    def __init__(self, command: list[str], environ: dict[str, str]) -> None:
        self.report = records.PodReport()  # the latest that the patch has sent to the sidecar
        self._scratch = tempfile.TemporaryDirectory()
        folder = self._scratch.name
        self._record = Path(folder, "record")
        self._sidecar = _listen(os.path.join(folder, pod_files.SOCKET))
        threading.Thread(target=self._accept, daemon=True).start()
        # Without resource_config_dir the agent writes under /opt/ml, which takes root.
        environ = {"PET_RDZV_CONF": f"resource_config_dir={folder}", **environ}
        environ |= {variables.RECORD: str(self._record), variables.STATE: folder}
        # In a session of its own, the command does not get the Ctrl-C that is meant for the rehearsal.
        self._process = subprocess.Popen(command, env=environ, stdout=sys.stdout, start_new_session=True)

    @property
    def exit_code(self) -> int | None:
        """As a shell would show it, or None while the command runs."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    @property
    def record(self) -> records.OutcomeRecord | None:
        try:
            return codec.decode(records.OutcomeRecord, self._record.read_bytes())
        except (OSError, ValueError):
            ignored()
            return None

    @property
    def attempt(self) -> records.AttemptReport | None:
        """The latest one. A pod that was killed has no record, and a long record leaves the attempt out."""
        record, sent = self.record, self.report.attempts
        return record.report if record and record.report else sent[-1] if sent else None

    def processes(self) -> list[proc.Process]:
        """Parents come before their children. An orphan is known by a variable that it has inherited."""
        table, mark = proc.everything(), os.fsencode(self._record)
        first = [each for each in table if each.pid == self._process.pid and self.exit_code is None]
        family = [*first, *proc.descendants([each.pid for each in first], table)]
        orphans = [each for each in table if each not in family and each.variable(variables.RECORD) == mark]
        return [*family, *sorted(orphans, key=lambda each: each.started)]

    def kill(self) -> None:
        """Parents die first, so that no shell goes on to the command that follows the training."""

        def none_left() -> bool:
            left = self.processes()
            for process in left:
                process.send(signal.SIGKILL)
            return not left

        waiting.until(none_left, time.monotonic() + 10, 0.05)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        with suppress(OSError):
            self._sidecar.shutdown(socket.SHUT_RDWR)  # this wakes the thread that waits in accept()
        self._sidecar.close()
        self._scratch.cleanup()

    def send_sigterm(self) -> None:
        self._process.terminate()

    def _accept(self) -> None:
        """Both a script's parent and the agent that the script starts may connect."""
        with suppress(OSError):
            while True:
                connection = self._sidecar.accept()[0]
                threading.Thread(target=self._read_reports, args=(connection,), daemon=True).start()

    def _read_reports(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection, connection.makefile("rb") as lines:
            for line in lines:
                state = codec.decode_line(line, sidecar_link.AgentState)
                if state and state.report:
                    self.report = state.report


def terminate(nodes: list[Node], grace: float) -> float:
    """As the kubelet does: SIGTERM to the first process, then SIGKILL to all. Returns how long it took."""
    began = time.monotonic()
    try:
        for node in nodes:
            node.send_sigterm()
        waiting.until(lambda: all(node.exit_code is not None for node in nodes), began + grace)
        return time.monotonic() - began
    finally:  # a second Ctrl-C ends the wait, and must leave nothing behind
        for node in nodes:
            node.kill()


def _listen(path: str) -> socket.socket:
    try:
        return socket.create_server(path, family=socket.AF_UNIX)
    except OSError as error:
        raise InputError(
            f"cannot make the socket {path} ({error}); set TMPDIR to a short, local path"
        ) from None
