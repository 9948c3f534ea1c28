import contextlib
import socket

import pytest

from tests.support.slurm.site import Site
from tools.slurm.cluster import NODES, TRACKINGS


@pytest.fixture
def make_site():
    """Starts a cluster. Its options are those of tools.slurm.cluster.Options."""
    with open("/etc/hosts") as hosts:
        assert NODES[0] in hosts.read() and socket.gethostname() == "localhost", "run `make test-slurm`"
    sites = []
    with contextlib.ExitStack() as stack:

        def make(**options):
            sites.append(stack.enter_context(Site(**options)))
            return sites[-1]

        yield make
        for job in (job for site in sites for job in site.jobs):  # pytest shows this for a test that fails.
            lines = [line for line in job.log.splitlines() if not line.startswith("step ")]
            print(f"job {job.id}: {job.state}", *lines[-60:], sep="\n")


@pytest.fixture(params=TRACKINGS)
def tracking(request):
    """The two kinds signal different processes."""
    return request.param


@pytest.fixture
def site(make_site, tracking):
    return make_site(tracking=tracking)


@pytest.fixture
def any_site(make_site):
    """For a test in which Slurm sends no signal."""
    return make_site()
