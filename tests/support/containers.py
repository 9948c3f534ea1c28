"""Commands as PID 1 of containers that share a private network, with no route out and no cluster."""

import contextlib
import itertools
import json
import shlex
import signal
import subprocess
from pathlib import Path

import psutil

from hyperpod_graceful_patch import variables
from tests.support.agent import CLI, ENVIRONMENT, training_environ
from tests.support.closing import assert_clean_end
from tests.support.ranks import OFFLINE
from tools import toolchain
from tools.waiting import until

_TOOLS = "/usr/sbin:/usr/bin:/sbin:/bin"
_ETCD_CLIENT = toolchain.Environment(
    ("python=3.10",), ("python-etcd==0.4.5", "urllib3==2.5.0", "dnspython==2.7.0")
)


def available():
    probe = "unshare -rnmpf --mount-proc sh -c 'ip link add name one type veth peer name two'"
    return subprocess.run(probe, shell=True, env={"PATH": _TOOLS}, capture_output=True).returncode == 0


class Network:
    """Each container gets a new address, and its name then leads there, as a replaced pod's Service does."""

    def __init__(self, folder):
        self.folder, self.containers = Path(folder), []
        self._addresses, self._numbers = {"localhost": "127.0.0.1"}, itertools.count(2)
        self._hosts = self.folder / "hosts"
        script = "ip link add name switch type bridge && ip link set switch up && echo up && exec cat"
        self._switch = subprocess.Popen(
            ["unshare", "-rn", "sh", "-c", script],
            env={"PATH": _TOOLS},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._switch.stdout.readline() == b"up\n"

    def start(self, name, *command, run=(), stock=False, env=None, environment=ENVIRONMENT):
        """`run` holds the options of `hyperpod-graceful run`."""
        number, switch = next(self._numbers), self._switch.pid
        self._addresses[name] = f"10.9.0.{number}"
        self._publish()
        setup = (
            f"ip link add name eth0 type veth peer name port{number} netns {switch}",
            f"nsenter -t {switch} -n ip link set port{number} master switch up",
            f"ip address add {self._addresses[name]}/24 dev eth0",
            "ip link set eth0 up && ip link set lo up",
            f"hostname {name} && mount --bind {shlex.quote(str(self._hosts))} /etc/hosts",
            # OpenMP names a file there by its pid, and crashes if another container's has the same name.
            "mount -t tmpfs shm /dev/shm",
        )
        script = f'(PATH={_TOOLS} && {" && ".join(setup)}) && exec unshare -pf --mount-proc --kill-child "$@"'
        enter = ["nsenter", "-t", str(switch), "-U", "-n", "--preserve-credentials", "unshare", "-num"]
        front = [] if stock else [CLI, "run", *run, "--"]
        private = self.folder / f"{name}-{number}"
        private.mkdir()
        environ = {**training_environ(self.folder, environment), **OFFLINE, "GLOO_SOCKET_IFNAME": "eth0"}
        environ |= {"GO": str(self.folder), variables.RECORD: str(private / "record")}
        environ |= {variables.STATE: str(private), variables.LINK_SECRET: "ours", **(env or {})}
        words = [*enter, "sh", "-c", script, "sh", *front, *map(str, command)]
        self.containers.append(Container(words, environ, self.folder, private))
        return self.containers[-1]

    def start_etcd(self):
        """Starts the real server as `etcd`. Returns the variables that give torchrun its client."""
        urls = ("--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://etcd:2379")
        etcd = toolchain.prefix("node") / "bin/etcd"
        self.start("etcd", etcd, "--enable-v2", *urls, stock=True).prints("ready to serve client requests")
        packages = toolchain.prefix("etcd-client", _ETCD_CLIENT) / "lib/python3.10/site-packages"
        return {"PYTHONPATH": str(packages)}

    def forget_names(self):
        """As when a suspension deletes the Services."""
        self._addresses = {"localhost": "127.0.0.1"}
        self._publish()

    def touch(self, name):
        (self.folder / name).touch()

    def close(self):
        for container in self.containers:
            container.kill()
        self._switch.communicate()

    def _publish(self):
        # In place and in one write, because the containers have the file mounted and may be reading it.
        text = "".join(f"{address} {name}\n" for name, address in self._addresses.items())
        with self._hosts.open("r+" if self._hosts.exists() else "w") as file:
            file.write(text.ljust(1000) + "\n")


class Container:
    def __init__(self, words, environ, folder, private):
        self.state = private
        with (private / "log").open("w") as log:
            self._process = subprocess.Popen(
                words, env=environ, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def log(self):
        return (self.state / "log").read_text()

    @property
    def record(self):
        return json.loads((self.state / "record").read_text())

    @property
    def running(self):
        return self._process.poll() is None

    @property
    def first(self):
        """PID 1 of the container."""
        return psutil.Process(self._process.pid).children()[0]

    def find(self, text):
        """The processes that have this among their arguments."""
        found = []
        for process in self.first.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if any(word.endswith(text) for word in process.cmdline()) else []
        return found

    def wait(self, condition, what, seconds=180):
        def met():
            running, value = self.running, condition()
            assert value or running, (
                f"exited with {self._process.returncode} before {what}:\n{self.log[-4000:]}"
            )
            return value

        until(met, lambda: f"{what}:\n{self.log[-4000:]}", seconds)
        return self

    def prints(self, text, times=1):
        return self.wait(lambda: self.log.count(text) >= times, f"{times} x {text!r}")

    def terminate(self, number=signal.SIGTERM):
        self.first.send_signal(number)
        return self

    def terminate_every_process(self, parent_first=True):
        """As systemd, Slurm and an init that is told to do so send it."""
        every = sorted([self.first, *self.first.children(recursive=True)], key=lambda each: each.pid)
        for process in every if parent_first else reversed(every):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        return self

    def freeze(self):
        for process in [self.first, *self.first.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def vanish(self):
        """Its node loses power, so not even its kernel tells the others."""
        self.freeze()
        enter = ["nsenter", "-t", str(self.first.pid), "-U", "-n", "--preserve-credentials"]
        subprocess.run([*enter, "ip", "link", "set", "eth0", "down"], env={"PATH": _TOOLS}, check=True)
        self.kill()

    def exec(self, *command):
        """Runs a command in the container, as the kubelet runs a hook."""
        enter = ["nsenter", "-t", str(self.first.pid), "-U", "-m", "-p", "-n", "--preserve-credentials"]
        environ = {"PATH": _TOOLS, variables.STATE: str(self.state)}
        return subprocess.run([*enter, *map(str, command)], env=environ, timeout=120).returncode

    def exit_code(self):
        until(lambda: not self.running, lambda: f"the exit:\n{self.log[-4000:]}", 180)
        return self._process.returncode

    def ends(self, outcome, code):
        """Ends with no traceback, and the closing line and the record agree. Returns their detail."""
        actual = self.exit_code()
        detail = assert_clean_end(self.log, actual, outcome, code)
        assert "outcome=" in self.log.splitlines()[-1], self.log[-4000:]
        assert [self.record[key] for key in ("outcome", "exit", "detail")] == [outcome, code, detail]
        return detail

    def kill(self):
        self._process.kill()
        self._process.wait()
