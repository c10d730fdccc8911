"""A small internet in network namespaces, with real address translation. It needs root, and has no way out.

Site 0 has the public address 198.51.100.1. Each other site has the private address 192.168.0.2, behind a
router of its own that masquerades and lets nothing in.
"""

import os
import signal
import subprocess
from contextlib import suppress

PUBLIC = "198.51.100.1"

_ROUTER = """
table ip router {
    chain out { type nat hook postrouting priority 100; oifname "wan" masquerade; }
    chain through { type filter hook forward priority 0; iifname "wan" ct state new,invalid drop; }
}
"""


class Internet:
    def __init__(self, sites: int) -> None:
        self._sites, self._made = sites, list[str]()

    def __enter__(self) -> "Internet":
        try:
            self._add("core", "link add br0 type bridge", "link set br0 up")
            self._add("site0")
            self._plug("site0", "port0", PUBLIC)
            for n in range(1, self._sites):
                self._add(f"site{n}")
                self._add(
                    f"router{n}", f"link add lan type veth peer name wan netns {self._name(f'site{n}')}"
                )
                self._ip(f"router{n}", "addr add 192.168.0.1/24 dev lan", "link set lan up")
                self._ip(f"site{n}", "addr add 192.168.0.2/24 dev wan", "link set wan up")
                self._ip(f"site{n}", "route add default via 192.168.0.1")
                self._plug(f"router{n}", f"port{n}", f"198.51.100.{10 + n}")
                self.run(f"router{n}", "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
                self.run(f"router{n}", "nft", _ROUTER)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._made:
            for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def prefix(self, host: str) -> list[str]:
        """For a command at `site0`, `router1` and so on."""
        return ["ip", "netns", "exec", self._name(host)]

    def run(self, host: str, *command: str) -> None:
        subprocess.run([*self.prefix(host), *command], check=True, timeout=30)

    def cut(self, site: int) -> None:
        """Without a word to either end."""
        self._ip(f"router{site}", "addr flush dev wan")

    def restore(self, site: int) -> str:
        """Returns its new public address."""
        self._ip(f"router{site}", f"addr add {(address := f'198.51.100.{100 + site}')}/24 dev wan")
        return address

    def throttle(self, site: int, rate: int) -> None:
        """To so many bytes a second, each way."""
        for device in ("wan", "lan"):
            shape = f"qdisc add dev {device} root tbf rate {8 * rate}bit burst 3000 latency 2s"
            self.run(f"router{site}", "tc", *shape.split())

    def _name(self, host: str) -> str:
        return f"dc{os.getpid()}-{host}"

    def _add(self, host: str, *commands: str) -> None:
        subprocess.run(["ip", "netns", "add", self._name(host)], check=True, capture_output=True)
        self._made.append(self._name(host))
        self._ip(host, "link set lo up", *commands)

    def _plug(self, host: str, port: str, address: str) -> None:
        self._ip("core", f"link add {port} type veth peer name wan netns {self._name(host)}")
        self._ip("core", f"link set {port} master br0 up")
        self._ip(host, f"addr add {address}/24 dev wan", "link set wan up")

    def _ip(self, host: str, *commands: str) -> None:
        for command in commands:
            subprocess.run(["ip", "-n", self._name(host), *command.split()], check=True, timeout=30)
