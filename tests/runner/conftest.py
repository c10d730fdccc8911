import os
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest


@pytest.fixture
def namespaces():
    """Three hosts, 10.9.0.1 to 10.9.0.3, on a bridge with no way out: a command prefix for each."""
    names = [f"dc{os.getpid()}-{name}" for name in ("hub", 1, 2, 3)]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("needs root and iproute2")
    hub = f"ip -n {names[0]} link"
    commands = [f"{hub} add br0 type bridge", f"{hub} set br0 up"]
    for n, name in enumerate(names[1:], start=1):
        commands += [f"ip netns add {name}", f"{hub} add port{n} type veth peer name eth0 netns {name}"]
        commands += [f"{hub} set port{n} master br0 up", f"ip -n {name} addr add 10.9.0.{n}/24 dev eth0"]
        commands += [f"ip -n {name} link set eth0 up", f"ip -n {name} link set lo up"]
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield [["ip", "netns", "exec", name] for name in names[1:]]
    finally:
        for name in names:
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split():
                with suppress(psutil.Error):
                    psutil.Process(int(pid)).kill()
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
