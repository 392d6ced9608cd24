"""Copies the permissions of a file or a folder to the one that replaces it."""

from __future__ import annotations

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


@dataclass(frozen=True)
class Permissions:
    """A mode, an owner, a group and any access control lists."""

    mode: int
    owner: int
    group: int
    acls: dict[str, bytes]

    @staticmethod
    def of(path: Path) -> Permissions | None:
        """Read the permissions of a path, or return None if nothing is there."""
        try:
            facts = path.stat()
        except OSError:
            return None
        acls = {}
        for name in _ACLS if hasattr(os, "getxattr") else ():
            with contextlib.suppress(OSError):
                acls[name] = os.getxattr(path, name)
        return Permissions(stat.S_IMODE(facts.st_mode), facts.st_uid, facts.st_gid, acls)

    def apply(self, path: Path) -> None:
        """Set them. If the group cannot be kept, the new one gets what "others" had."""
        mode, acls = self.mode, self.acls
        try:
            os.chown(path, -1, self.group)
        except OSError:
            if path.stat().st_gid != self.group:
                mode, acls = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3, {}
        for name in _ACLS if hasattr(os, "setxattr") else ():
            with contextlib.suppress(OSError):
                if name in acls:
                    os.setxattr(path, name, acls[name])
                else:
                    os.removexattr(path, name)
        with contextlib.suppress(OSError):  # some file systems have no modes
            path.chmod(mode)
        if os.geteuid() == 0:  # no other user can give a file away
            with contextlib.suppress(OSError):
                os.chown(path, self.owner, -1)


def carry_over(old: Path, new: Path) -> None:
    """Give `new` the permissions of `old`. In folders, do so for entries of equal name."""
    if (permissions := Permissions.of(old)) is None or old.is_dir() != new.is_dir():
        return
    if new.is_dir():
        if permissions.mode & stat.S_ISGID:  # as if they had been made there
            for path in new.rglob("*"):
                with contextlib.suppress(OSError):
                    os.chown(path, -1, permissions.group)
        for path in new.iterdir():
            carry_over(old / path.name, path)
    permissions.apply(new)
