"""Two hosts on one machine. Each has its own network, name, processes and disk, and a veth pair is all that joins them.

Neither has a route out. Their namespaces have no name, so the kernel removes them, with every process and file in them,
however the script ends.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESSES = {"host-a": "192.0.2.1", "host-b": "192.0.2.2"}  # Of a range that is reserved for examples.
DEVICE = "wire"
DISK = Path("/run")  # Each host mounts an empty one here.
NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
UNSHARE = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
SET_UP = f"""
set -e
hostname "$0"
ip link set lo up
mount -t tmpfs disk {DISK}
cd {DISK}
printf '127.0.0.1 localhost\\n{ADDRESSES["host-a"]} host-a\\n{ADDRESSES["host-b"]} host-b\\n' > hosts
echo 'hosts: files' > nsswitch.conf
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
"$@"
exit
"""


def become_host_a():
    """Start this script again as host A, unless it is that already."""
    if socket.gethostname() == "host-a" and [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    folder = Path(__file__).resolve().parent
    python_path = [str(folder), str(folder.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environ = {"PYTHONPATH": os.pathsep.join(python_path), "TMPDIR": str(DISK), "ROLLSPEC_CACHE_DIR": f"{DISK}/cache"}
    command = [*UNSHARE, "sh", "-c", SET_UP, "host-a", sys.executable, "-u", str(folder), *sys.argv[1:]]
    os.execvpe("unshare", command, os.environ | environ)


class Host:
    """`pid` is that of a process on it."""

    def __init__(self, name, pid, lifeline=None):
        self.name = name
        self.address = ADDRESSES[name]
        self.pid = pid
        self._lifeline = lifeline

    @classmethod
    def this(cls):
        return cls(socket.gethostname(), os.getpid())

    @classmethod
    def another(cls):
        command = [*UNSHARE, "sh", "-c", SET_UP, "host-b", "sh", "-c", "echo ready; cat"]
        lifeline = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert lifeline.stdout.readline(), "host B has not started"
        [first_process] = psutil.Process(lifeline.pid).children()
        return cls("host-b", first_process.pid, lifeline)

    def start(self, *command, **options):
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES, "--wd"]
        return psutil.Popen([*enter, *map(str, command)], **options)

    def run(self, command, check=True):
        """Return whether it succeeded."""
        has_succeeded = self.start(*command.split(), stderr=None if check else subprocess.DEVNULL).wait() == 0
        assert has_succeeded or not check, f"on {self.name}, this has failed: {command}"
        return has_succeeded

    def try_to_delay(self, megabits):
        return self.run(f"tc qdisc replace dev {DEVICE} root netem delay 1ms rate {megabits}mbit limit 10000", False)

    def limit(self, megabits):
        """Limit what it sends, and delay it too if the kernel can."""
        if not self.try_to_delay(megabits):
            self.run(f"tc qdisc replace dev {DEVICE} root tbf rate {megabits}mbit burst 128kb latency 50ms")


class Link:
    def __init__(self, host_a, host_b):
        self.host_a = host_a
        self.host_b = host_b
        self.hosts = (host_a, host_b)
        host_a.run(f"ip link add name {DEVICE} type veth peer name {DEVICE} netns {host_b.pid}")
        for host in self.hosts:
            host.run(f"ip address add {host.address}/30 dev {DEVICE}")
            host.run(f"ip link set {DEVICE} up")
        can_delay = host_a.try_to_delay(1000)
        print("Each way has a delay of 1 ms." if can_delay else "This kernel has no netem, so there is no delay.")

    def limit(self, megabits):
        for host in self.hosts:
            host.limit(megabits)

    def bytes_received(self):
        """By host A, with all headers."""
        return psutil.net_io_counters(pernic=True)[DEVICE].bytes_recv

    def wait_for_traffic(self, num_bytes):
        goal = self.bytes_received() + num_bytes
        wait_until(lambda: self.bytes_received() > goal, 300, "traffic on the link")

    @contextlib.contextmanager
    def cut(self):
        """Host B's end goes down, as when its cable is pulled. No connection is told of it."""
        self.host_b.run(f"ip link set {DEVICE} down")
        try:
            yield
        finally:
            self.host_b.run(f"ip link set {DEVICE} up")


def wait_until(condition, limit, what):
    """Return the seconds that it took."""
    began = time.monotonic()
    while not condition():
        assert time.monotonic() - began < limit, f"a hang: waited {limit} s for {what}"
        time.sleep(0.05)
    return time.monotonic() - began


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
