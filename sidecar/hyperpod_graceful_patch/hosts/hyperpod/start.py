"""Starts the patch in the agent's interpreter, before the agent is imported."""

import os
import signal
import threading
from typing import Any

from ... import console, waiting
from ...config import PatchConfig
from ...imports import AfterImport
from .host import HyperPodHost


def start(stock_handlers: dict[int, Any], early_signals: list[int]) -> None:
    config = PatchConfig.read(os.environ)
    host = HyperPodHost(config)
    supervisor = host.supervisor

    def patch_agent(_package: object) -> None:
        try:
            from . import agent

            agent.patch(host)
        except Exception as error:
            supervisor.step_aside()
            if supervisor.terminating:
                waiting.forever()  # Termination came first, and our thread ends the process.
            for number, handler in stock_handlers.items():
                signal.signal(number, handler)
            why = f"this agent is not one that the patch knows ({error}); running as stock"
            supervisor.folder.step_aside(why)
            supervisor.report("unpatched", why)
            console.say(why)
        else:
            if config.drain_signal == signal.SIGUSR1:  # Without this, elastic_event_detected() stays false.
                os.environ.setdefault("HYPERPOD_SIGNAL_COORDINATION", "distributed")

    for number in stock_handlers:
        signal.signal(number, supervisor.on_signal)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    for number in early_signals:
        supervisor.on_signal(number)
    supervisor.report("loading", "the agent has started, with the patch")
    supervisor.open()
    threading.Thread(target=host.run, name="hyperpod-graceful", daemon=True).start()
    if supervisor.terminating:
        waiting.forever()  # That thread ends the process, so torch need not load.
    AfterImport({"hyperpod_elastic_agent": patch_agent}).install()
