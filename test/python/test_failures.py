"""Wrong arguments, and replies that a daemon on the simulator does not give."""

import inspect
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import vmfork


@pytest.fixture
def stub():
    state = SimpleNamespace(status=200, headers={}, body="", requests=[], answer=threading.Event())
    state.answer.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("content-length", 0)))
            state.requests.append((self.path, self.headers["x-api-key"], sent and json.loads(sent)))
            state.answer.wait()
            self.send_response(state.status)
            for name, value in state.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(state.body.encode())

        do_POST = do_PATCH = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        with vmfork.Client(state.url, "key") as state.client:
            yield state
        state.answer.set()
        server.shutdown()


def failure_of(call, *args, **options):
    with pytest.raises(vmfork.VmforkError) as caught:
        call(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "Set E2B_API_URL"),
        ({"url": "http://127.0.0.1:1"}, "Set E2B_API_KEY"),
        ({"url": "127.0.0.1:1", "api_key": "key"}, "must be like http://"),
        ({"url": "http://127.0.0.1:1", "store": "store"}, "not both"),
        ({"store": "x" * 200}, "symbolic link"),
    ],
)
def test_there_is_no_default_server(options, complaint):
    for kind in (vmfork.Client, vmfork.AsyncClient):
        with pytest.raises(ValueError, match=complaint):
            kind(**options)


@pytest.mark.parametrize(
    ("call", "kind", "complaint"),
    [
        (lambda client: client.fork("a", env={}), TypeError, "no option 'env'. Choose from name, "),
        (lambda client: client.fork("a", children=[{"timeout": 1}]), TypeError, "no option 'timeout'"),
        (lambda client: client.fork("a", children=["b"]), TypeError, "like vmfork.Child"),
        (lambda client: client.fork("a", timeout="1m"), TypeError, "number of seconds"),
        (lambda client: client.run("a", "true", timeout=-1), ValueError, "not negative"),
        (lambda client: client.kill(None), TypeError, "Expected an id"),
        (lambda client: client.kill(".."), ValueError, "no id or name"),
        (lambda client: client.write_file("a", "b", {"c": 1}), TypeError, "str or bytes"),
        (lambda client: client.set_reward("a", float("nan")), ValueError, "JSON"),
        (lambda client: client.set_metadata("a", {"b": {1}}), TypeError, "is not JSON"),
    ],
)
def test_a_wrong_argument_sends_nothing(stub, call, kind, complaint):
    with pytest.raises(kind, match=complaint):
        call(stub.client)
    assert stub.requests == []


def test_options_get_the_servers_names(stub):
    stub.body = '{"vms": [], "snapshot": "s"}'
    child = {"limits": {"memory_mib": 64}, "metadata": {"memory_mib": SimpleNamespace(tolist=lambda: [1])}}
    stub.client.restore("image", children=[child], memory_mib=128, timeout=1.5, on_timeout="suspend")
    expected = {"from": "image", "memoryMiB": 128, "expiresInMs": 1500, "onExpiry": "suspend"}
    expected["children"] = [{"limits": {"memoryMiB": 64}, "metadata": {"memory_mib": [1]}}]
    assert stub.requests == [("/v1/vms", "key", expected)]


def test_changed_files(stub):
    stub.body = '[{"path": "/a", "change": "added", "type": "file"}]'
    changes = stub.client.changes(SimpleNamespace(sandbox_id="vm-1"), since="a b")
    assert changes == [vmfork.Change("/a", "added", "file")]
    assert stub.requests[0][0] == "/v1/vms/vm-1/changes?since=a+b"


def test_a_refusal_keeps_its_facts_through_pickling(stub):
    stub.status, stub.headers = 429, {"retry-after": "2"}
    stub.body = '{"error": {"code": "RESOURCE_LIMIT", "message": "Full.", "details": {"free": 1}}}'
    error = pickle.loads(pickle.dumps(failure_of(stub.client.create, "image")))
    assert (str(error), error.details) == ("RESOURCE_LIMIT: Full.", {"free": 1})
    assert (error.status, error.retry_after) == (429, 2)


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [(200, "<html>", "BAD_REPLY"), (200, "[]", "BAD_REPLY"), (404, "", "BAD_REPLY"), (502, "", "CLOSED")],
)
def test_replies_of_another_server(stub, status, body, code):
    stub.status, stub.body = status, body
    assert failure_of(stub.client.get, "a").code == code


def test_a_silent_server(stub):
    stub.answer.clear()
    with vmfork.Client(stub.url, "key", request_timeout=0.05) as client:
        assert failure_of(client.vms).code == "TIMEOUT"


async def test_a_store_without_a_daemon():
    with vmfork.Client(store="nowhere") as client:
        assert "vmfork serve" in failure_of(client.vms).message
    async with vmfork.AsyncClient(store="nowhere") as client:
        with pytest.raises(vmfork.VmforkError, match=r"^CLOSED: .*nowhere/holder/socket"):
            await client.vms()


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(each) for name, each in vars(kind).items() if name[0] != "_"}

    assert methods(vmfork.Client) == methods(vmfork.AsyncClient)
    assert list(methods(vmfork.Client)["rollback"].parameters) == ["self", "sandbox", "to"]
