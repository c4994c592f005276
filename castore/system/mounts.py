"""What kind of mount a store is on, and whether its options void the guarantees."""

import os
import re
from typing import NamedTuple

_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
_ONE_HOST = "locks stay on one host, so writers on two hosts overwrite each other"
_LATE = "a write that timed out can still land later, over a newer one"
_STALE = "this host may not see what another has written"
# For each kind of mount, the options that void the guarantees.
_RISKS = {
    "NFS": {
        **dict.fromkeys(["nolock", "local_lock=all", "local_lock=flock"], _ONE_HOST),
        **dict.fromkeys(["soft", "softerr"], _LATE),
        "nocto": _STALE,
    },
    "Lustre": {"localflock": _ONE_HOST, "noflock": "it has no file locks, which castore needs"},
    "CIFS": {"nobrl": _ONE_HOST, "nolock": _ONE_HOST, "cache=loose": _STALE},
    "OCFS2": {"localflocks": _ONE_HOST},
    "GFS2": {"localflocks": _ONE_HOST},
}
_WITH_LOCAL_LOCKS = ("GPFS", "sshfs")  # whatever their options
_NAMES = {
    "nfs": "NFS",
    "nfs4": "NFS",
    "lustre": "Lustre",
    "cifs": "CIFS",
    "smb3": "CIFS",
    "ocfs2": "OCFS2",
    "gfs2": "GFS2",
    "gpfs": "GPFS",
    "fuse.sshfs": "sshfs",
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
        name = _NAMES.get(self.kind, "")
        if name in _WITH_LOCAL_LOCKS:
            return [f"the store is on {name}: {_ONE_HOST}; use it from one host at a time"]
        risks, remedy = _RISKS.get(name, {}), "with `flock`" if name == "Lustre" else "without it"
        return [
            f"the store is on {name} mounted with `{option}`: {risks[option]}; remount {remedy}"
            for option in self.options
            if option in risks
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
