"""Linux's system calls that can change a file: their numbers, and what their arguments mean."""

from typing import NamedTuple


class Call(NamedTuple):
    """`arguments` has a word for each, in order. A word for a path says what the call does to it.

    new      is made, and must not exist      at          the folder in which the next path starts
    gone     is removed                       descriptor  the open file that is changed
    target   is made or replaced              address     a socket's, which may hold a new path
    entry    is changed, even if a link       open_flags  these decide what happens to the path before them
    file     is changed, through links        at_flags    these say whether to follow a link
    written  is made or changed, likewise     request     an ioctl's
    """

    x86_64: int
    aarch64: int | None
    arguments: str


CONTENTS = {
    "open": Call(2, None, "file open_flags"),
    "openat": Call(257, 56, "at file open_flags"),
    "creat": Call(85, None, "written"),
    "truncate": Call(76, 45, "file"),
    "mkdir": Call(83, None, "new"),
    "mkdirat": Call(258, 34, "at new"),
    "mknod": Call(133, None, "new"),
    "mknodat": Call(259, 33, "at new"),
    "rmdir": Call(84, None, "gone"),
    "unlink": Call(87, None, "gone"),
    "unlinkat": Call(263, 35, "at gone"),
    "rename": Call(82, None, "gone target"),
    "renameat": Call(264, 38, "at gone at target"),
    "renameat2": Call(316, 276, "at gone at target"),
    "link": Call(86, None, "entry new"),  # a second name in scratch would make the user's file writable
    "linkat": Call(265, 37, "at entry at new at_flags"),
    "symlink": Call(88, None, "_ new"),
    "symlinkat": Call(266, 36, "_ at new"),
    "bind": Call(49, 200, "_ address length"),
}
METADATA = {
    "chmod": Call(90, None, "file"),
    "fchmod": Call(91, 52, "descriptor"),
    "fchmodat": Call(268, 53, "at file"),
    "fchmodat2": Call(452, 452, "at file _ at_flags"),
    "chown": Call(92, None, "file"),
    "fchown": Call(93, 55, "descriptor"),
    "lchown": Call(94, None, "entry"),
    "fchownat": Call(260, 54, "at file _ _ at_flags"),
    "utime": Call(132, None, "file"),
    "utimes": Call(235, None, "file"),
    "futimesat": Call(261, None, "at file"),
    "utimensat": Call(280, 88, "at file _ at_flags"),
    "setxattr": Call(188, 5, "file"),
    "lsetxattr": Call(189, 6, "entry"),
    "fsetxattr": Call(190, 7, "descriptor"),
    "setxattrat": Call(463, 463, "at file at_flags"),
    "removexattr": Call(197, 14, "file"),
    "lremovexattr": Call(198, 15, "entry"),
    "fremovexattr": Call(199, 16, "descriptor"),
    "removexattrat": Call(466, 466, "at file at_flags"),
    "file_setattr": Call(469, 469, "at file _ _ at_flags"),
    "ioctl": Call(16, 29, "descriptor request"),
}
CHANGING = CONTENTS | METADATA
# The requests that change a file opened only for reading: its flags, attributes, version, verity and encryption.
CHANGING_REQUESTS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
# A filter cannot tell whether these write. They fail as on an older kernel, and so does any call after NEWEST.
OPAQUE = {
    "openat2": Call(437, 437, ""),
    "open_by_handle_at": Call(304, 265, ""),
    "io_uring_setup": Call(425, 425, ""),
    "io_uring_enter": Call(426, 426, ""),
}
NEWEST = 469
