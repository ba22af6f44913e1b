"""Hands a userfaultfd to a server as Firecracker does, or in an odd way, and prints its memory's SHA-256.

Arguments: the socket, the image's size, and a JSON object with any of
  descriptor  "userfaultfd" (the default), "pipe" or "none"
  region      fields that replace those of the last region
  text        what to send in place of the regions
  pieces      how many writes to send it in
  next        "read" (the default), "close" or "wait"
"""

import ctypes
import fcntl
import hashlib
import json
import mmap
import os
import socket
import struct
import sys
import time

SYS_USERFAULTFD, USER_MODE_ONLY = 323, 1
UFFDIO_API, UFFDIO_REGISTER, MODE_MISSING = 0xC018AA3F, 0xC020AA00, 1
FIRST_REGION_BYTES = 65536

path, size, plan = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
uffd = ctypes.CDLL(None).syscall(SYS_USERFAULTFD, USER_MODE_ONLY)
fcntl.ioctl(uffd, UFFDIO_API, bytearray(struct.pack("QQQ", 0xAA, 0, 0)))

mappings, regions = [], []
for offset, length in [(0, FIRST_REGION_BYTES), (FIRST_REGION_BYTES, size - FIRST_REGION_BYTES)]:
    mappings.append(mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE))
    address = ctypes.addressof(ctypes.c_char.from_buffer(mappings[-1]))
    fcntl.ioctl(uffd, UFFDIO_REGISTER, bytearray(struct.pack("QQQQ", address, length, MODE_MISSING, 0)))
    regions.append({"base_host_virt_addr": address, "size": length, "offset": offset, "page_size_kib": 4096})
regions[-1].update(plan.get("region", {}))

text = plan.get("text", json.dumps(regions[::-1])).encode()
descriptors = {"userfaultfd": [uffd], "pipe": [os.pipe()[0]], "none": []}[
    plan.get("descriptor", "userfaultfd")
]
step = -(-len(text) // plan.get("pieces", 1))
connection = socket.socket(socket.AF_UNIX)
connection.connect(path)
socket.send_fds(connection, [text[:step]], descriptors)
for start in range(step, len(text), step):
    time.sleep(0.005)
    connection.sendall(text[start : start + step])

next_step = plan.get("next", "read")
if next_step == "close":
    connection.close()
if next_step == "read":
    print(hashlib.sha256(b"".join(mapping[:] for mapping in mappings)).hexdigest(), flush=True)
sys.stdin.read()
