"""Holds as many MiB as its argument says, and answers each line of its input with one line."""

import sys

PAGE = 4096
size = int(sys.argv[1]) << 20
memory = bytearray(bytes(range(251)) * (size // 251 + 1))
marks = []


def place(index):
    return index * 1021 * PAGE % size


for line in sys.stdin:
    order, _, word = line.strip().partition(" ")
    if order == "mark":
        at = place(len(marks))
        memory[at : at + len(word)] = word.encode()
        marks.append(len(word))
    elif order == "checksum":
        import zlib

        print(zlib.adler32(memoryview(memory)[:size]), flush=True)
        continue
    print(",".join(memory[place(i) : place(i) + n].decode() for i, n in enumerate(marks)), flush=True)
