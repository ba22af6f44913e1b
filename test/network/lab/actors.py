"""The guest, the servers and the client of the network tests. Each runs in a namespace that lab.ts made."""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import socket
import struct
import sys
import threading
import time

TUNSETIFF, TAP_WITHOUT_HEADER, CLONE_NEWNET = 0x400454CA, 0x1002, 0x40000000


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def guest(name):
    """As Firecracker does, carries frames between the VM's tap and another network stack."""
    outer = open_tap(name)
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        sys.exit("unshare failed")
    inner = open_tap("eth0")
    print("ready", flush=True)
    while True:
        for source in select.select([outer, inner, 0], [], [])[0]:
            if source == 0:
                return
            with contextlib.suppress(OSError):
                os.write(inner if source == outer else outer, os.read(source, 65536))


def serve(label, *endpoints):
    """Answers TCP and UDP with its label and the peer's address, and logs each datagram."""

    def answer_tcp(listener):
        while True:
            connection, peer = listener.accept()
            with connection:
                connection.recv(100)
                connection.sendall(f"{label} {peer[0]}".encode())

    def answer_udp(listener):
        while True:
            data, peer = listener.recvfrom(100)
            print(data.decode(), flush=True)
            listener.sendto(f"{label} {peer[0]}".encode(), peer)

    for endpoint in endpoints:
        address, port = endpoint.rsplit(":", 1)
        for kind, answer in ((socket.SOCK_STREAM, answer_tcp), (socket.SOCK_DGRAM, answer_udp)):
            listener = socket.socket(family_of(address), kind)
            if address.startswith("127."):
                # As systemd-resolved does, which defeats a redirection by NAT.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            listener.bind((address, int(port)))
            if kind == socket.SOCK_STREAM:
                listener.listen()
            threading.Thread(target=answer, args=(listener,), daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()


def ask(*requests):
    """Each request is 'PROTOCOL HOST:PORT [SOURCE]'. 'send' is UDP that waits for no answer."""
    print(json.dumps([ask_one(request, *request.split()) for request in requests]))


def ask_one(request, protocol, endpoint, source=None):
    address, port = endpoint.rsplit(":", 1)
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    with socket.socket(family_of(address), kind) as client:
        client.settimeout(20)
        if source:
            client.bind((source, 0))
        try:
            client.connect((address, int(port)))
            client.send(request.encode())
            return "sent" if protocol == "send" else client.recv(100).decode()
        except socket.gaierror as error:
            return "no such name" if error.errno == socket.EAI_NONAME else "no lookup"
        except TimeoutError:
            return "silence"
        except OSError:
            return "refused"


def exchange(protocol, endpoint, *messages):
    """Sends DNS messages, given in hex, before it reads a reply to each. A lost reply is an empty one."""
    address, port = endpoint.rsplit(":", 1)
    is_tcp = protocol == "tcp"
    with socket.socket(type=socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM) as client:
        client.settimeout(20)
        client.connect((address, int(port)))
        for message in map(bytes.fromhex, messages):
            client.sendall(struct.pack(">H", len(message)) + message if is_tcp else message)
        stream = client.makefile("rb")

        def read():
            try:
                return stream.read(int.from_bytes(stream.read(2), "big")) if is_tcp else client.recv(65536)
            except ConnectionError:
                return b""

        print(json.dumps([read().hex() for _ in messages]))


def talk(role, *requests):
    """One end of lasting connections. It sends each line of its input on all, and logs what each gets."""
    senders = []

    def log(request, event):
        os.write(1, f"{request} {event}\n".encode())

    def read(request, connection):
        senders.append(connection.send)
        try:
            for line in connection.makefile():
                log(request, line.strip())
        except OSError:
            pass
        log(request, "ended")

    def accept(request, listener):
        if listener.type == socket.SOCK_STREAM:
            listener = listener.accept()[0]
        else:
            listener.connect(listener.recvfrom(100, socket.MSG_PEEK)[1])
        read(request, listener)

    for request in requests:
        protocol, endpoint = request.split()
        address, port = endpoint.rsplit(":", 1)
        end = socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
        if role == "client":
            end.connect((address, int(port)))
        else:
            end.bind((address, int(port)))
            if protocol == "tcp":
                end.listen()
        threading.Thread(
            target=read if role == "client" else accept, args=(request, end), daemon=True
        ).start()
    while role == "client" and len(senders) < len(requests):
        time.sleep(0.001)
    print("ready", flush=True)
    for line in sys.stdin:
        for send in senders:
            with contextlib.suppress(OSError):
                send(line.encode())


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


{"guest": guest, "serve": serve, "ask": ask, "exchange": exchange, "talk": talk}[sys.argv[1]](*sys.argv[2:])
