"""A local process in the place of a container.

It has a root folder of its own, so its files are at their real paths, and it can write only to its volumes.
It runs as its own user, with only its own environment. Its address is one of 127.0.0.0/8, so it keeps its
real ports. The one change to its command is that 0.0.0.0 becomes that address. This Python is its image.
"""

import itertools
import os
import platform
import shlex
import sys
from pathlib import Path

from tests.cluster import BIN, ROOT

NETWORK = f"127.{10 + os.getpid() % 240}"
_ADDRESSES = (f"{NETWORK}.{high}.{low}" for high, low in itertools.product(range(128), range(1, 255)))
_NUMBERS = itertools.count()
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64")


def new_address():
    return next(_ADDRESSES)


class Hosts:
    """The one /etc/hosts of a group of containers, in the place of DNS."""

    def __init__(self, folder):
        self.path, self.addresses = folder / "hosts", {}
        self.add("localhost", "127.0.0.1")

    def add(self, name, address):
        self.addresses[name] = address
        with self.path.open("a") as file:
            file.write(f"{address} {name}\n")


class Container:
    def __init__(self, cluster, hosts, address, user, group, packages=()):
        """`packages` are folders that come first on Python's path, for an image of another release."""
        assert os.geteuid() == 0, "a mount namespace needs root"
        self._cluster, self.address, self._user, self._group = cluster, address, user, group
        self.root = cluster.folder / f"root{next(_NUMBERS)}"
        self._kept, self._packages = {}, packages
        self.write("/etc/nsswitch.conf", "hosts: files\n")
        self.write("/etc/resolv.conf", f"nameserver {address}\n")  # So that no question leaves this machine.
        (self.root / "etc/hosts").hardlink_to(hosts.path)

    def write(self, path, content, mode=0o644, group=0):
        file = self._inside(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
        os.chown(file, 0, group)
        file.chmod(mode)

    def make_writable(self, path):
        self._inside(path).mkdir(parents=True, exist_ok=True)
        self._inside(path).chmod(0o777)

    def attach(self, path, claim):
        """A folder that outlives this container."""
        self._kept[path] = folder = self._cluster.folder / claim
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)

    def start(self, command, environment):
        image = {"PATH": f"{BIN}:/usr/local/bin:/usr/bin"}
        if self._packages:
            image["PYTHONPATH"] = os.pathsep.join(self._packages)
        if command[0] == "valkey-server":  # Debian has Redis, which takes the same arguments.
            command = ["redis-server", *command[1:]]
        if platform.machine() == "aarch64":
            image["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        return self._cluster.start(
            *("unshare", "--mount", "--propagation=private", "sh", "-e", self._write_script()),
            *("chroot", f"--userspec={self._user}:{self._group}", f"--groups={self._group}", self.root),
            *("env", "-i", *(f"{name}={value}" for name, value in (image | environment).items())),
            *(word.replace("0.0.0.0", self.address) for word in command),
        )

    def _write_script(self):
        """It mounts what the root folder lacks, and then becomes its arguments."""
        script = self.root.with_name(f"{self.root.name}.sh")
        python = (sys.prefix, sys.base_prefix, *sys.path, *self._packages)
        wanted = {Path(path) for path in (*_SYSTEM, ROOT, *python) if path}
        folders = {path for path in wanted if path.is_dir() and not wanted & set(path.parents)}
        mounts = [("--bind -o ro", folder, folder) for folder in sorted(folders)]
        mounts += [("--bind", folder, path) for path, folder in self._kept.items()]
        mounts += [("--rbind", path, path) for path in ("/proc", "/dev/null", "/dev/urandom")]
        lines = []
        for how, source, path in mounts:
            if Path(source).is_dir():
                self._inside(path).mkdir(parents=True, exist_ok=True)
            else:
                self.write(path, "")
            lines.append(f"mount -n {how} {shlex.join(map(str, (source, self._inside(path))))}")
        script.write_text("\n".join([*lines, 'exec "$@"']))
        return script

    def _inside(self, path):
        return self.root / Path(path).relative_to("/")
