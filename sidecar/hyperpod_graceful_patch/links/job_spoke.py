"""The job link on every node but rank 0."""

import math
import socket
import time
from collections.abc import Callable

from .. import console, log
from ..core import losses
from ..core.hub import LOST_SECONDS, UNLINKED_SECONDS
from ..protocol import codec
from ..protocol.peer_link import JobState, PeerState
from ..protocol.rank_link import Loss
from .framing import read_lines
from .handshake import OTHER_RELEASE, greet_hub
from .job import HEARTBEAT, HEARTBEAT_SECONDS, LONGEST_LINE, SUSPECT_SECONDS, JobLink

_CONNECT_SECONDS = 3.0
_FIRST_RETRY_SECONDS = 0.05
_EARLY_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 5.0


class SpokeLink(JobLink):
    """`on_down` is called now and then while the hub is out of reach."""

    def __init__(
        self,
        address: Callable[[], tuple[str, int]],
        secret: str,
        state: PeerState,
        began: float,
        receive: Callable[[JobState], None],
        on_down: Callable[[], None],
    ) -> None:
        super().__init__(state, began, receive)
        self._address, self._secret, self._on_down = address, secret, on_down
        self._socket: socket.socket | None = None
        self._down_since: float | None = time.monotonic()
        self._warned = False
        self._job, self._heard_at = JobState(), math.inf

    @property
    def down_for(self) -> float:
        since = self._down_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def flushed(self) -> bool:
        return self._sent == self._state or self.down_for > LOST_SECONDS or self._closed

    def suspect(self) -> Loss | None:
        job, is_down = self._job, self._down_since is not None
        is_silent = not (is_down or job.leaving) and time.monotonic() - self._heard_at > SUSPECT_SECONDS
        if not (is_silent or (is_down and job.hub_followed)):
            return None
        summary = losses.SILENT if is_silent else losses.VANISHED
        return Loss(job.hub_name, 0, job.hub_followed, summary, is_whole_node=True)

    def retire(self) -> None:
        super().retire()
        if self._down_since is not None:
            self.close()

    def close(self) -> None:
        super().close()
        self._hang_up(self._socket)

    def _run(self) -> None:
        """Sends. A second thread connects and reads, so that neither direction can block the other."""
        console.start_thread("connecting the job link", self._stay_connected)
        while not self._closed:
            busy = self.always_beats or self._state.notice or self._down_since is not None
            self._wake.wait(HEARTBEAT_SECONDS / 2 if busy else None)
            self._wake.clear()
            state, connection = self._state, self._socket
            if connection and (state != self._sent or state.notice or self.always_beats):
                try:
                    line = HEARTBEAT if state == self._sent else codec.encode_line(self._stamped(state))
                    connection.sendall(line, socket.MSG_NOSIGNAL)
                    self._sent = state if connection is self._socket else None
                except OSError:
                    log.ignored()
                    self._hang_up(connection)
            if self._down_since is not None:
                self._on_down()

    def _stay_connected(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while not self._retired:
            try:
                why = self._listen()
            except (OSError, ValueError) as error:
                why = str(error)
            log.debug("the job link is down: %s", why)
            if self._down_since is None:
                self._down_since, pause = time.monotonic(), _FIRST_RETRY_SECONDS
            elif not (self._state.hub_id or self._state.notice) and self.awaits_newcomers():
                self._down_since = time.monotonic()
            self._socket = self._sent = None
            self._wake.set()
            if why == OTHER_RELEASE:
                self._down_since -= UNLINKED_SECONDS  # Nobody need wait for this link any longer.
            if self.down_for >= UNLINKED_SECONDS and self._state.alive and not self._state.notice:
                self._warn(why)
            if why == OTHER_RELEASE:
                return
            if self.down_for >= UNLINKED_SECONDS and not self._state.alive:
                return  # The attempt is over here, and the hub may be in the next one.
            time.sleep(pause)
            # The hub may begin the attempt a moment after us, so the first retries are close together.
            pause = min(
                pause * 2, _EARLY_RETRY_SECONDS if self.down_for < UNLINKED_SECONDS else _LAST_RETRY_SECONDS
            )

    def _listen(self) -> str:
        """Returns why the connection has ended."""
        if not (address := self._address())[0]:
            return "it has not said where it listens"
        with socket.create_connection(address, _CONNECT_SECONDS) as connection:
            lines = read_lines(connection.recv, LONGEST_LINE)
            if why := greet_hub(connection, lines, self._secret):
                return why
            _notice_silence(connection)
            self._socket, self._sent = connection, None
            self._wake.set()
            for line in lines:
                if self._closed:
                    break
                self._down_since, self._heard_at = None, time.monotonic()
                if line:
                    self._job = codec.decode(JobState, line)
                    self._receive(self._job)
        return "it closed the connection"

    def _warn(self, why: str) -> None:
        if not (self._warned or self._retired):
            self._warned = True
            host, port = self._address()
            where = f" at {host} port {port}" if host else ""
            console.say(
                f"no job link to node rank 0{where} ({why}); until there is one, "
                "this pod cannot drain or save together with the others"
            )

    @staticmethod
    def _hang_up(connection: socket.socket | None) -> None:
        if connection:
            with log.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _notice_silence(connection: socket.socket) -> None:
    """Has the kernel end the connection if the other node vanishes, since no read has a time limit."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 2),
        (socket.TCP_USER_TIMEOUT, 15_000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
