"""Keeps Gapless from locking an application out of its own SQLite file.

Whoever opens the file first makes its -wal and -shm files. They get the file's mode, but that process's user and
group. If the application cannot write to them, it cannot write to its database.
"""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import apsw

from gapless.errors import ConfigError


def refuse_to_lock_out_owner(path: Path) -> None:
    if sys.platform == "win32":
        return
    try:
        path = path.resolve()  # SQLite follows links too
        file, folder = path.stat(), path.parent.stat()
    except OSError:  # opening it will say what is wrong
        return
    if os.geteuid() in (0, file.st_uid):  # under root, SQLite gives those files to the owner
        return
    if _would_make_files(path) and not _stays_writable(file, folder) and not _has_default_acl(path.parent):
        raise ConfigError(
            f"The database {path} belongs to another user (uid {file.st_uid}). If Gapless opened it first, "
            "that user could not write to its -wal and -shm files, and so to the database.",
            hint="Run Gapless as that user. Or put both users in one group, and run: "
            f"chgrp GROUP {path.parent} {path}; chmod g+ws {path.parent}; chmod g+w {path}",
        )


def _would_make_files(path: Path) -> bool:
    if not (os.access(path.parent, os.W_OK) and os.access(path, os.R_OK)):
        return False
    if os.access(path, os.W_OK):
        return True
    # Read the header through SQLite: to close a descriptor of our own would drop this process's locks on the file.
    file = apsw.VFSFile("", str(path), [apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_MAIN_DB, 0])
    try:
        return file.xRead(1, 18) == b"\2"  # WAL mode
    finally:
        file.xClose()


def _stays_writable(file: os.stat_result, folder: os.stat_result) -> bool:
    """Whether all who can write to the database could write to files that we make beside it."""
    if file.st_mode & stat.S_IWOTH:
        return True
    if not file.st_mode & stat.S_IWGRP:
        return file.st_uid == 0
    inherits_group = folder.st_mode & stat.S_ISGID or sys.platform != "linux"
    group = folder.st_gid if inherits_group else os.getegid()
    return group == file.st_gid and _may_be_member(file.st_uid, group)


def _may_be_member(uid: int, group: int) -> bool:
    import pwd

    try:
        user = pwd.getpwuid(uid)
    except KeyError:  # a user of another container
        return True
    return uid == 0 or group in os.getgrouplist(user.pw_name, user.pw_gid)


def _has_default_acl(folder: Path) -> bool:
    """With one, an administrator has decided who may write to new files."""
    with suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_default" in os.listxattr(folder)
    return False
