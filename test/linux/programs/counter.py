"""Counts in memory and, past the page cache, on disk. It fails when the two disagree."""

import mmap
import os
import sys
import time

SLOTS, PAGE = 8, 4096
page = mmap.mmap(-1, PAGE)
disk = os.open("/counter", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
count = 0
last = float("inf")
while count < last:
    at = count % SLOTS * PAGE
    if count >= SLOTS:
        os.preadv(disk, [page], at)
        found = int.from_bytes(page[:8], "big")
        if found != count - SLOTS:
            sys.exit(f"The disk has {found} where {count - SLOTS} was written.")
    page[:8] = count.to_bytes(8, "big")
    os.pwrite(disk, page, at)
    count += 1
    if count == SLOTS:
        print("counting", flush=True)
    if last > count + SLOTS and os.path.exists("/dev/shm/stop"):
        last = count + SLOTS
    time.sleep(0.01)
print("agreed")
