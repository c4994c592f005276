"""What kind of mount a store is on, and whether its options void the guarantees."""

import os
import re
from typing import NamedTuple

_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
_RISKS = {
    "nolock": "locks stay on one host, so writers on two hosts overwrite each other",
    "local_lock=all": "locks stay on one host, so writers on two hosts overwrite each other",
    "local_lock=flock": "locks stay on one host, so writers on two hosts overwrite each other",
    "soft": "a write that timed out can still land later, over a newer one",
    "softerr": "a write that timed out can still land later, over a newer one",
    "nocto": "this host may not see what another has written",
}


class Mount(NamedTuple):
    kind: str
    options: tuple[str, ...] = ()

    @property
    def network(self) -> bool:
        """True unless the mount is known to be local: the network protocol is safe anywhere."""
        return self.kind not in _LOCAL

    @property
    def risks(self) -> list[str]:
        if not self.kind.startswith("nfs"):
            return []
        return [
            f"the store is on NFS mounted with `{option}`: {_RISKS[option]}; remount without it"
            for option in self.options
            if option in _RISKS
        ]


def mount_of(path: str) -> Mount:
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as table:
            return find_mount(table.read(), os.path.realpath(path))
    except OSError:
        return Mount("unknown")


def find_mount(table: str, path: str) -> Mount:
    """The last mount that covers `path` is the one in force."""
    found = Mount("unknown")
    for row in table.split("\n"):
        if len(fields := row.split(" ")) >= 4:
            point = re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), fields[1])
            covers = f"{path}/".startswith(point.rstrip("/") + "/")
            if covers and (point != "/" or found.kind in ("unknown", "rootfs")):
                found = Mount(fields[2], tuple(fields[3].split(",")))
    return found
