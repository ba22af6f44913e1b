"""Does to a test's own processes what a loaded or locked-down host would."""

import ctypes
import errno
import os
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)


def call(number, *arguments):
    result = libc.syscall(*(ctypes.c_long(each) for each in (number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def reclaim(pid):
    """Unmaps the shared pages that only this process has mapped, as a host with swap would."""
    process_madvise, pageout = 440, 21
    with open(f"/proc/{pid}/maps") as maps:
        ranges = [line.split()[0] for line in maps if "vmfork-shared" in line]
    for each in ranges:
        start, end = (int(part, 16) for part in each.split("-"))
        piece = (ctypes.c_ulong * 2)(start, end - start)
        call(process_madvise, os.pidfd_open(int(pid)), ctypes.addressof(piece), 1, pageout, 0)


def reap(pid):
    """Frees the memory of a dying process, as the OOM reaper does."""
    process_mrelease = 448
    call(process_mrelease, os.pidfd_open(int(pid)), 0)


def debug(pid):
    """Traces a process until standard input closes."""
    ptrace, seize = 101, 0x4206
    call(ptrace, seize, int(pid), 0, 0)
    print(flush=True)
    sys.stdin.read()


def deny(what, *command):
    """Runs a command for which one system call fails, if its second argument has these bits."""
    number, mask, bits, error = {
        "ptrace": (101, 0, 0, errno.EPERM),
        "notifiers": (317, 8, 8, errno.EBUSY),
        # UFFDIO_CONTINUE, as Linux 6.1 answers it when it is asked to protect.
        "protected-mapping": (16, 0xFFFFFFFF, 0xC020AA07, errno.EINVAL),
    }[what]
    load, bitwise_and, jump_if_equal, answer = 0x20, 0x54, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 4, number),
        (load, 0, 0, 24),
        (bitwise_and, 0, 0, mask),
        (jump_if_equal, 0, 1, bits),
        (answer, 0, 0, 0x50000 | error),
        (answer, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl, no_new_privileges, set_seccomp = 157, 38, 22
    call(prctl, no_new_privileges, 1, 0, 0, 0)
    call(prctl, set_seccomp, 2, ctypes.addressof(program), 0, 0)
    os.execvp(command[0], command)


{"reclaim": reclaim, "reap": reap, "debug": debug, "deny": deny}[sys.argv[1]](*sys.argv[2:])
