"""Starts the patch in the agent's interpreter, before the agent is imported."""

import os
import signal
import threading
from typing import Any

from ... import console, protocol, shutdown, waiting
from ...config import PatchConfig
from ...imports import AfterImport
from ...links.sidecar import SidecarConnection
from ...processes.state_folder import StateFolder
from ...supervisor import Supervisor


def start(stock_handlers: dict[int, Any], early_signals: list[int]) -> None:
    config = PatchConfig.read(os.environ)
    folder, sidecar = StateFolder(config.state), SidecarConnection()
    supervisor = Supervisor(config, sidecar, folder)

    def patch_agent(_package: object) -> None:
        try:
            from . import agent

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
    AfterImport({"hyperpod_elastic_agent": patch_agent}).install()
