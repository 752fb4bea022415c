"""Keeps the memory that one page used for the next.

glibc gives freed memory back to the system once there is twice as much of it as the largest block that it has ever
freed (see M_MMAP_THRESHOLD in mallopt(3)). A page is made of small slices, so at both ends of the connection each page
would fault all its memory in again, which took a third of its time. Freeing one large block ends that. Under another
allocator it does nothing.
"""

from gapless.db.postgres import Connection

_KIB = 8192


def keep_memory(db: Connection) -> None:
    bytes(_KIB * 1024)
    db.execute(f"SELECT octet_length(repeat(repeat('x', 1024), {_KIB}))")
