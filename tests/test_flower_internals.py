"""These fail when Flower changes something that twopfl_flwr/flower_internals.py relies on."""

import ast
import inspect
import logging
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name

import flwr
import pytest
from cryptography.fernet import InvalidToken
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Context, Message, RecordDict

from twopfl_flwr import flower_internals as internals

FLOWER = Path(flwr.__file__).parent
MODULE = Path(internals.__file__)
PUBLIC = (
    "flwr.app",
    "flwr.clientapp",
    "flwr.clientapp.mod",
    "flwr.serverapp",
    "flwr.serverapp.strategy",
)
PARTS = "supercore.inflatable.inflatable_utils"
CONNECT = "server_address insecure root_certificates interceptors"
# The leading parameters. Any later ones must have defaults.
SIGNATURES = {
    "cli.build:build_fab_from_files": "files",
    "superlink.cli.flower_superlink:_parse_superlink_lifespan_config": "",
    "superlink.cli.flower_superlink:_run_superlink_http_api": "lifespan_config",
    "supercore.control:ControlHttpClient.from_server_address": CONNECT,
    "supercore.run:Run.create_empty": "run_id",
    "supernode.fleet_http_client:FleetHttpClient": (
        "base_url interceptors verify timeout retry_invoker"
    ),
    "supernode.node_auth_http_interceptor:NodeAuthHttpInterceptor": "private_key public_key",
    f"{PARTS}:pull_objects": (
        "object_ids pull_object_fn max_concurrent_pulls max_time max_tries_per_object "
        "initial_backoff"
    ),
    f"{PARTS}:push_objects": "objects push_object_fn object_ids_to_push",
    f"{PARTS}:inflate_object_from_contents": "object_id object_contents",
}
# Attributes, or the fields of a dataclass or a protobuf message.
MEMBERS = {
    "common.constant:Status": "FINISHED",
    "common.constant:SubStatus": "COMPLETED",
    "proto.control_pb2:ListNodesResponse": "nodes_info",
    "proto.control_pb2:ListRunsRequest": "run_id",
    "proto.control_pb2:ListRunsResponse": "run_dict",
    "proto.control_pb2:RegisterNodeRequest": "public_key",
    "proto.control_pb2:RegisterNodeResponse": "node_id",
    "proto.control_pb2:StartRunRequest": "fab override_config override_federation_config",
    "proto.control_pb2:StartRunResponse": "run_id",
    "proto.control_pb2:StopRunRequest": "run_id",
    "proto.control_pb2:StreamLogsRequest": "run_id",
    "proto.control_pb2:StreamLogsResponse": "log_output",
    "proto.control_pb2:UnregisterNodeRequest": "node_id",
    "proto.fab_pb2:Fab": "hash_str content",
    "proto.federation_config_pb2:SimulationConfig": (
        "num_supernodes client_resources_num_cpus client_resources_num_gpus"
    ),
    "proto.fleet_pb2:ActivateNodeRequest": "public_key heartbeat_interval",
    "proto.fleet_pb2:PullMessagesResponse": "messages_list message_object_trees",
    "proto.fleet_pb2:PushMessagesRequest": "node messages_list message_object_trees",
    "proto.fleet_pb2:PushMessagesResponse": "objects_to_push session_id",
    "proto.node_pb2:Node": "node_id",
    "proto.node_pb2:NodeInfo": "node_id public_key status",
    "proto.run_pb2:GetRunRequest": "node run_id",
    "proto.run_pb2:Run": "status",
    "proto.run_pb2:RunStatus": "status sub_status details",
    "supercore.constant:NodeStatus": "ONLINE UNREGISTERED",
    "supercore.control:ControlHttpClient": (
        "ListNodes RegisterNode UnregisterNode StartRun StreamLogs ListRuns StopRun close"
    ),
    "supercore.run:Run": "run_id",
    "superlink.auth_plugin:NoOpControlAuthnPlugin": "validate_tokens_in_metadata",
    "superlink.cli.flower_superlink:": "_get_superexec_command",
    "superlink.config_loader:SuperLinkLifespanConfig": "authn_plugin superexec_auth_secret",
    "supernode.fleet_http_client:FleetHttpClient": (
        "ActivateNode DeactivateNode SendNodeHeartbeat GetRun GetFab PullMessages PushMessages "
        "PullObject PushObject ConfirmMessageReceived"
    ),
}


def flower_imports(source):
    """Pairs of a module and a name from it, which is None for a plain `import`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            found = [(node.module or "", alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            found = [(alias.name, None) for alias in node.names]
        else:
            continue
        yield from (pair for pair in found if pair[0].partition(".")[0] == "flwr")


def private_imports(source):
    return [
        (module, name)
        for module, name in flower_imports(source)
        if module not in PUBLIC or name not in import_module(module).__all__
    ]


def flower_strings(file):
    nodes = ast.walk(ast.parse((FLOWER / file).read_bytes()))
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def test_no_other_module_imports_flowers_private_names():
    files = set(MODULE.parent.rglob("*.py")) - {MODULE}
    assert {file: found for file in files if (found := private_imports(file.read_bytes()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import flwr",
        "from flwr import common",
        "from flwr.clientapp import utils",
        "def late():\n    from flwr.common.constant import ErrorCode",
    ],
)
def test_that_guard_sees_each_kind_of_import(source):
    assert private_imports(source)


def test_importing_the_module_does_not_import_flower():
    script = (
        "import sys, twopfl_flwr.flower_internals, twopfl_flwr.deploy.site;"
        "print(sorted({'torch', 'flwr'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_every_lazy_import_resolves():
    for module, name in flower_imports(MODULE.read_bytes()):
        resolve_name(f"{module}.{name}")
    assert internals.Run is resolve_name("flwr.supercore.run:Run")
    assert not hasattr(internals, "Missing")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    expected = SIGNATURES[name].split()
    found = list(inspect.signature(resolve_name(f"flwr.{name}")).parameters.values())
    assert [one.name for one in found[: len(expected)]] == expected
    assert all(one.default is not one.empty for one in found[len(expected) :])


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    kind = resolve_name(f"flwr.{name}")
    if name.startswith("proto."):
        found = kind.DESCRIPTOR.fields_by_name
    else:
        found = [*dir(kind), *inspect.get_annotations(kind)]
    assert set(MEMBERS[name].split()) <= set(found)


def test_the_superlink_has_the_routes_layers_and_heartbeat_that_we_name():
    layers = resolve_name("flwr.superlink.main:_get_middleware")()
    assert set(internals._CONTROL_LAYERS) < {layer.cls.__name__ for layer in layers}
    routes = resolve_name("flwr.supercore.protobuf.translation:PROTOBUF_REQUEST_TYPES")
    assert {("POST", internals.POLL_PATH), ("POST", internals.SEND_PATH)} < routes.keys()
    assert (
        resolve_name("flwr.common.constant:HEARTBEAT_MIN_INTERVAL") <= internals.HEARTBEAT_SECONDS
    )


@pytest.mark.parametrize(
    ("text", "file"),
    [
        (internals._INSTALLED, "cli/install.py"),
        (internals._RAISED[0], "superlink/runtime/run_serverapp.py"),
        (internals._RAISED[0], "simulation/app.py"),
        (internals._RAISED[1], "server/superlink/fleet/vce/backend/raybackend.py"),
        (f"failed with {internals._BEFORE_EXCEPTION}", "superlink/runtime/run_serverapp.py"),
        (f"failed with {internals._BEFORE_EXCEPTION}", "simulation/app.py"),
    ],
)
def test_flower_still_writes_the_text_that_we_match(text, file):
    assert any(text in string for string in flower_strings(file))


@pytest.mark.parametrize("colored", [False, True])
@pytest.mark.parametrize("level", ["DEBUG", "INFO", "WARNING", "ERROR"])
def test_flowers_log_lines_are_told_from_the_apps(level, colored):
    handler = resolve_name("flwr.supercore.logger:ConsoleHandler")(colored=colored)
    record = logging.makeLogRecord({"levelname": level, "msg": "text"})
    assert internals.is_flower_log(handler.format(record))
    assert not internals.is_flower_log(f"{level.title()}: text")


def test_the_proxy_passes_every_fleet_call_but_registration():
    prefix = f"{internals.FLEET_PATH}/"
    strings = flower_strings("supernode/fleet_http_client.py")
    calls = {string.removeprefix(prefix) for string in strings if string.startswith(prefix)}
    assert calls == {*internals.FLEET_CALLS, "register-node", "unregister-node"}


def test_a_message_gets_its_ids_and_its_reply_survives_serialising():
    run = internals.become_server()
    message = Message(RecordDict(), 7, "train")
    internals.set_message_id(message, "first")
    assert (message.metadata.run_id, message.metadata.src_node_id) == (run.run_id, 1)

    content = RecordDict({"config": ConfigRecord({"round": 3})})
    parts = internals.serialise(
        Message(content, reply_to=message), Context(run.run_id, 7, {}, content, {})
    )
    reply, context = internals.parse(*parts)
    assert reply.metadata.reply_to_message_id == "first"
    assert reply.content["config"]["round"] == context.state["config"]["round"] == 3


def test_two_keys_agree_on_a_third_which_seals_and_authenticates():
    crypto = internals.primitives()
    ours, theirs, other = (ec.generate_private_key(ec.SECP384R1()) for _ in range(3))
    key = crypto.shared_key(ours, theirs.public_key())
    sealed = crypto.encrypt(key, b"a share")
    assert crypto.decrypt(crypto.shared_key(theirs, ours.public_key()), sealed) == b"a share"
    assert sealed != crypto.encrypt(key, b"a share")
    with pytest.raises(InvalidToken):
        crypto.decrypt(crypto.shared_key(other, ours.public_key()), sealed)


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    crypto, secret = internals.primitives(), bytes(range(32))
    shares = crypto.split(secret, 3, 4)
    assert shares != crypto.split(secret, 3, 4)
    assert {crypto.combine(list(some)) for some in combinations(shares, 3)} == {secret}
    with suppress(ValueError):
        assert crypto.combine(shares[:2]) != secret
