"""Starts the operator, and stops it without dropping an admission."""

import asyncio
import logging
import os
import signal
import socket
import sys

from aiohttp import web
from pythonjsonlogger.json import JsonFormatter

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.controller.controller import Controller
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.injection.pod import SKIPS
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.config import METRICS_PORT, WEBHOOK_PORT, Config, read_config
from hyperpod_graceful.webhook.admission import Admission
from hyperpod_graceful.webhook.server import probe_app, webhook_app
from hyperpod_graceful.webhook.tls import Tls

_LINGER_SECONDS = 5  # calls keep coming until every API server has seen our endpoint go


def main(_args: object = None) -> int:
    config = read_config(os.environ)
    handler = logging.StreamHandler(sys.stdout)
    fields = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=fields, timestamp=True)
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("kopf").setLevel(logging.WARNING)  # it logs every event that it handles
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # warns of being in a thread
    sys.setswitchinterval(0.001)  # an admission does not wait 5 ms at a time for the watches' thread
    asyncio.run(_operate(config, Kube.in_cluster()))
    return 0


async def _operate(config: Config, kube: Kube) -> None:
    from hyperpod_graceful.controller.watches import Watches  # kopf is not there on Python 3.10

    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    cache, events, sidecars = ClusterCache(kube, config.read_seconds), Events(kube), SidecarClient()
    admission = Admission(config, cache, events)
    lease = Lease(kube, config.namespace, config.name, socket.gethostname())
    controller = Controller(config, cache, events, sidecars, lease)
    tls = Tls(config, kube)
    for reason in (*SKIPS, "error"):
        metrics.skips.labels(reason)

    def not_ready() -> str | None:
        return "stopping" if stopping.is_set() else None if tls.ready else "no valid certificate yet"

    # The webhook listens before the probes do, so ready means that it can be called.
    webhook = web.AppRunner(webhook_app(admission, stopping), access_log=None, shutdown_timeout=2)
    probes = web.AppRunner(probe_app(not_ready), access_log=None)
    for runner, port, context in ((webhook, WEBHOOK_PORT, tls.context), (probes, METRICS_PORT, None)):
        await runner.setup()
        await web.TCPSite(runner, port=port, ssl_context=context, backlog=1024).start()
    watches = [Watches(kube, cache, controller, KINDS[name]) for name in config.kinds]
    for each in watches:
        if each is watches[0]:
            each.add_shared(config.node_health)
        each.start()

    # A loop that ends has crashed, and takes the process with it so that it is restarted.
    loops = (tls.keep(), lease.keep(), controller.run_rounds(), controller.reporter.run(), stopping.wait())
    tasks = [asyncio.create_task(work) for work in loops]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()

    async def hand_over() -> None:
        await asyncio.gather(controller.reporter.close(2), background.settle(2 if lease.held else 0))
        await lease.release()

    await asyncio.gather(hand_over(), asyncio.sleep(_LINGER_SECONDS))
    await webhook.cleanup()
    await background.settle(1)
    await sidecars.close()
