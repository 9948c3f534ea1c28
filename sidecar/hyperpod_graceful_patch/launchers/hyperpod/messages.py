"""What the agent asks the parent. Each question is answered with Go, when the agent may go on."""

from dataclasses import dataclass

from ...protocol.codec import Verbatim
from ...protocol.launcher_link import WorkerStatus


@dataclass(frozen=True)
class Constructed:
    ranks: int
    in_process_restart: bool
    state: str
    nproc_per_node: str | None = None


@dataclass(frozen=True)
class StartRequest:
    """The body of a /start."""

    fault_count: int = 0
    nodes: int = 1
    node_rank: int = 0
    master: str = ""
    master_port: int = 0


@dataclass(frozen=True)
class StateChanged:
    """It is answered at once, since the agent's API must never be held."""

    state: str
    start: StartRequest
    reason: str | None = None
    message: str = ""


@dataclass(frozen=True)
class Spawning:
    """Asks to start the workers of a stage."""


@dataclass(frozen=True)
class Spawned:
    workers: tuple[WorkerStatus, ...]  # There are none if they could not be started.
    stage: str
    is_last_stage: bool


@dataclass(frozen=True)
class Exited:
    pid: int
    workers: tuple[WorkerStatus, ...]


@dataclass(frozen=True)
class Monitoring:
    """Asks to act on the workers' exits, or on a log rule."""

    workers: tuple[WorkerStatus, ...]


@dataclass(frozen=True)
class Stopping:
    """Asks to stop or pause the workers, for a /stop."""

    graceful: bool
    timeout: float = 0.0


@dataclass(frozen=True)
class Signalling:
    """Asks to send a signal to the workers with those pids."""

    workers: tuple[WorkerStatus, ...]
    pids: tuple[int, ...]
    number: int


@dataclass(frozen=True)
class Terminated:
    """The agent itself got a signal, or /shutdown."""

    cause: str


@dataclass(frozen=True)
class Closed:
    """The agent has done as Close said."""


@dataclass(frozen=True)
class Go:
    """The defaults are what the agent does on stock."""

    withhold: bool = False  # It is to stay in its state, although workers have exited or /start has come.
    abort_reason: str | None = None  # The attempt cannot complete, and no worker here is to blame.
    spare: bool = False  # It is not to send that signal.


@dataclass(frozen=True)
class Terminating:
    """An order: the agent is to start nothing more, and never to say `ready` again."""


@dataclass(frozen=True)
class Draining:
    """An order: workers that run a function are to exit as soon as it returns."""


@dataclass(frozen=True)
class Close:
    """An order: the agent is to stop its server, flush its workers' logs, and print this as its last line."""

    line: Verbatim
    seconds: float


QUESTIONS = (
    *(Constructed, StateChanged, Spawning, Spawned, Exited),
    *(Monitoring, Stopping, Signalling, Terminated, Closed),
)
ORDERS = (Terminating, Draining, Close)
