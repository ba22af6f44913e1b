"""Generated requests against a daemon whose VMs have no agent, network or disk, so none acts on this host."""

import os
import socket
from collections import Counter
from pathlib import Path

import pytest
import requests
import schemathesis
import urllib3
from hypothesis import HealthCheck, Phase, seed, settings

import vmfork

STORE = os.environ["VMFORK_TEST_STORE"]
# It adds the boundary values of every field, and takes minutes.
IS_THOROUGH = bool(os.environ.get("VMFORK_TEST_THOROUGH"))
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
]

config = schemathesis.Config.from_dict(
    {
        "checks": {"enabled": False, **{name: {"enabled": True} for name in CHECKS}},
        "phases": {"coverage": {"enabled": IS_THOROUGH}},
        "generation": {"with-security-parameters": False},
    }
)
schema = schemathesis.openapi.from_path(Path(__file__).parents[2] / "api/openapi.json", config=config)
# These two would read the host's files and pull from registries.
schema = schema.exclude(operation_id=["boot", "build"])

answers = Counter()


class Connection(urllib3.connection.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(f"{STORE}/holder/socket")


class Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = Connection


class DaemonAdapter(requests.adapters.HTTPAdapter):
    pool = Pool("localhost")

    def get_connection_with_tls_context(self, *_, **__):
        return self.pool


@pytest.fixture(scope="module")
def session():
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, DaemonAdapter())
        yield session


@pytest.fixture(scope="module")
def client():
    with vmfork.Client(store=STORE) as client:
        yield client


def only_running_vm(client):
    """Earlier requests may have ended, suspended or multiplied it."""
    vms = client.vms()
    kept = next((vm for vm in vms if vm.state == "running" and vm.expires_at is None), None)
    for vm in vms:
        if vm is not kept:
            client.kill(vm)
    return kept or client.create("probe")


def aim(case, client):
    """A generated name finds nothing, so most are replaced by real ones. Valid sizes are made small."""
    name = case.operation.definition.raw["operationId"]
    vm = only_running_vm(client)
    invalid = {kind.name for kind, part in case.meta.components.items() if part.mode.is_negative}
    for place, values in [("PATH", case.path_parameters), ("QUERY", case.query), ("BODY", case.body)]:
        if not isinstance(values, dict):
            continue
        if values.get("follow") in (True, "true"):
            values["follow"] = "false"
        if type(values.get("count")) is int and 3 < values["count"] <= 1000:
            values["count"] = 3
        if place in invalid:
            continue
        if "children" in values:
            values["children"] = values["children"][:3]
        # Limits would make cgroups on this host.
        for options in [values, *values.get("children", [])] if place == "BODY" else []:
            options.pop("limits", None)
        for key, value in values.items():
            if len(str(value)) % 5 == 4:
                continue
            if key in ("vm", "record"):
                values[key] = vm.id
            elif key in ("snapshot", "from") or (key, name) in [("to", "rollback"), ("since", "changes")]:
                values[key] = client.checkpoint(vm, timeout=60).id


@schema.parametrize()
@seed(int(os.environ.get("VMFORK_TEST_SEED", "1")))
@settings(
    max_examples=60 if IS_THOROUGH else 10,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
def test_replies_follow_the_document(case, session, client):
    aim(case, client)
    response = case.call_and_validate(base_url="http://localhost", session=session, timeout=60)
    answers[case.operation.definition.raw["operationId"], response.status_code] += 1


def test_the_requests_got_past_the_checks_of_their_arguments():
    succeeded = {name for name, status in answers if status == 200}
    assert succeeded >= {"restore", "fork", "checkpoint", "snapshot", "rollback", "updateRecord", "kill"}
    assert {status for _, status in answers} >= {200, 400, 404, 409}
