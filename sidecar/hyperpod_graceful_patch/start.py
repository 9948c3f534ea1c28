"""Starts the patch in the agent's interpreter, before the agent is imported."""

import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import console, protocol, shutdown, waiting
from .config import PatchConfig
from .links.sidecar import SidecarConnection
from .processes.state_folder import StateFolder
from .supervisor import Supervisor


def start(stock_handlers: dict[int, Any], early_signals: list[int]) -> None:
    config = PatchConfig.read(os.environ)
    folder, sidecar = StateFolder(config.state), SidecarConnection()
    supervisor = Supervisor(config, sidecar)

    def patch_agent() -> None:
        try:
            from .adapters import agent

            agent.patch(supervisor)
        except Exception as error:
            supervisor.step_aside()
            for number, handler in stock_handlers.items():
                signal.signal(number, handler)
            why = f"this agent is not one that the patch knows ({error}); running as stock"
            folder.step_aside(why)
            supervisor.report("unpatched", why)
            console.say(why)
        else:
            if config.drain_signal == signal.SIGUSR1:  # otherwise elastic_event_detected() is always false
                os.environ.setdefault("HYPERPOD_SIGNAL_COORDINATION", "distributed")

    for number in stock_handlers:
        signal.signal(number, supervisor.on_signal)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    for number in early_signals:
        supervisor.on_signal(number)
    if folder.register():
        supervisor.terminate("SIGTERM" if folder.age(protocol.POD_GOING) is None else "pod deletion")

    supervisor.report("loading", "the agent has started, with the patch")
    if config.state and config.record:  # in a pod
        sidecar.open(config.state, supervisor.on_message)
    arguments = (supervisor, folder)
    threading.Thread(target=shutdown.run, args=arguments, name="hyperpod-graceful", daemon=True).start()
    if supervisor.terminating:
        waiting.forever()  # the shutdown thread ends the process, so torch need not load
    sys.meta_path.insert(0, _AfterImport("hyperpod_elastic_agent", patch_agent))


class _AfterImport:
    """Calls back once, when a package has been imported and before any of its modules is run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_then_call(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:  # a loader can serve other modules too
                    self._callback()

            spec.loader.exec_module = load_then_call  # type: ignore[method-assign]
        return spec
