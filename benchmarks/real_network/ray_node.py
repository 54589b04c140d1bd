"""One node of the Ray cluster, until its input closes. Host A has the head, with no CPU for actors."""

import socket
import sys
import tempfile
from pathlib import Path

from hosts import ADDRESSES, DISK

from rollspec.collectors.ray.cluster import keeping_to_this_machine

PORT = 6379
HEAD = f"{ADDRESSES['host-a']}:{PORT}"

if __name__ == "__main__":
    host = socket.gethostname()
    with keeping_to_this_machine(Path(tempfile.mkdtemp())):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        options = {"node_ip_address": ADDRESSES[host], "object_store_memory": 400_000_000, "temp_dir": f"{DISK}/ray"}
        options |= {"num_gpus": 0, "include_dashboard": False, "include_log_monitor": False}
        if host == "host-a":
            options |= {"num_cpus": 0, "gcs_server_port": PORT, "no_monitor": True}
        else:
            options |= {"num_cpus": 2, "gcs_address": HEAD, "node_manager_port": 0}
        node = Node(RayParams(**options), head=host == "host-a", spawn_reaper=False)
        print("ready", flush=True)
        sys.stdin.read()
        node.kill_all_processes(check_alive=False, allow_graceful=False)
