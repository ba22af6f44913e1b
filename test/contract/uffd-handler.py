"""The least that serves a Uffd load: uffd-handler.py SOCKET MEMORY_FILE. It reports in lines of JSON.

Node cannot receive a descriptor, and the contract must not depend on vmfork's own handler.
"""

import ctypes
import errno
import fcntl
import json
import os
import select
import socket
import struct
import sys

PAGE = 4096
UFFDIO_COPY = 0xC028AA03
PAGE_FAULT, REMOVE = 0x12, 0x15


def report(event, **facts):
    print(json.dumps({"event": event, **facts}), flush=True)


def offset_of(address):
    region = next(r for r in regions if 0 <= address - r["base_host_virt_addr"] < r["size"])
    return region["offset"] + address - region["base_host_virt_addr"]


def fill(address):
    """Tells whether the fault is dealt with."""
    offset = offset_of(address)
    page = ctypes.create_string_buffer(b"" if offset in removed else os.pread(memory, PAGE, offset), PAGE)
    try:
        fcntl.ioctl(uffd, UFFDIO_COPY, struct.pack("5Q", address, ctypes.addressof(page), PAGE, 0, 0))
    except BlockingIOError:
        return False
    except (FileExistsError, ProcessLookupError):
        pass
    return True


def can_read_memory_of(peer):
    """Reading an unmapped address gives EFAULT to one who may read, and EPERM to others."""
    pid, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    byte, one = ctypes.create_string_buffer(1), ctypes.c_ulong(1)
    local, remote = struct.pack("2Q", ctypes.addressof(byte), 1), struct.pack("2Q", 0, 1)
    ctypes.CDLL(None, use_errno=True).process_vm_readv(pid, local, one, remote, one, ctypes.c_ulong(0))
    return ctypes.get_errno() == errno.EFAULT


def read_events():
    try:
        messages = os.read(uffd, 32 * 64)
    except BlockingIOError:
        return
    for kind, first, second in struct.iter_unpack("B7x2Q8x", messages):
        if kind == PAGE_FAULT:
            faults.append(second - second % PAGE)
            report("fault", offset=offset_of(faults[-1]))
        elif kind == REMOVE:
            removed.update(range(offset_of(first), offset_of(first) + second - first, PAGE))
            report("remove", offset=offset_of(first), length=second - first)


memory = os.open(sys.argv[2], os.O_RDONLY)
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
report("listening")

peer, _ = listener.accept()
text, (uffd,), _, _ = socket.recv_fds(peer, 65536, 1)
regions = json.loads(text)
with open(f"/proc/self/fdinfo/{uffd}") as info:
    features = next(int(line.split(":")[2], 16) for line in info if line.startswith("API:"))
report(
    "handshake",
    readable=can_read_memory_of(peer),
    regions=regions,
    blocking=os.get_blocking(uffd),
    features=features & 0x7FFFFFFF,
)

removed, faults, watched = set(), [], [uffd, peer]
while True:
    ready, _, _ = select.select(watched, [], [], 0.001 if faults else None)
    if peer in ready:
        watched.remove(peer)
        report("closed")
    read_events()
    faults = [address for address in faults if not fill(address)]
