"""The guest, the servers and the client of the network tests. Each runs in a namespace that lab.ts made."""
import ctypes, fcntl, json, os, select, socket, struct, sys, threading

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
            try:
                os.write(inner if source == outer else outer, os.read(source, 65536))
            except OSError:
                pass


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
    """Each request is 'PROTOCOL ADDRESS:PORT [SOURCE]'. 'send' is UDP that waits for no answer."""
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
        except socket.timeout:
            return "silence"
        except OSError:
            return "refused"


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


{"guest": guest, "serve": serve, "ask": ask}[sys.argv[1]](*sys.argv[2:])
