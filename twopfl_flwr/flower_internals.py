"""Everything that relies on Flower's private modules, or on the wording of its logs.

tests/test_flower_internals.py checks these against the installed release. Flower is slow to import,
and some commands need only the log patterns, so each function imports what it uses.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from ssl import SSLContext
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import (
        EllipticCurvePrivateKey,
        EllipticCurvePublicKey,
    )
    from flwr.app import Context, Message
    from flwr.supercore.run import Run as Run
    from starlette.middleware import Middleware
    from starlette.types import ASGIApp
else:

    def __getattr__(name: str) -> object:
        if name != "Run":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("flwr.supercore.run").Run


# Log and error text.

_LEVEL_PREFIX = re.compile(r"\S{0,6}(DEBUG|INFO|WARNING|ERROR) *\S{0,5}:")  # With colour codes.
_INSTALLED = "Successfully installed"
_RAISED = ("raised an exception", "An exception was raised")
_BEFORE_EXCEPTION = "exception: "


def is_flower_log(line: str) -> bool:
    """Whether Flower wrote this line, and not the app."""
    return bool(_LEVEL_PREFIX.match(line)) or line.startswith(_INSTALLED)


def starts_traceback(line: str) -> bool:
    return any(text in line for text in _RAISED)


def exception_message(failure: str) -> str:
    """The app's own message in a run's failure, without Flower's prefix."""
    return failure.partition(_BEFORE_EXCEPTION)[2] or failure


# A Grid inside this process.


def become_server() -> "Run":
    """Set the task, run and node ids that Flower stamps on each new message."""
    from flwr.common.constant import SUPERLINK_NODE_ID
    from flwr.supercore.run import Run

    run = Run.create_empty(1)
    _become(run.run_id, SUPERLINK_NODE_ID)
    return run


def _become(run: int, node: int) -> None:
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run, node


def set_message_id(message: "Message", message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


# The SuperLink's control API, which the `flwr` command uses.

SECRET_FLAG = "--superexec-auth-secret-file"  # Without that secret, no task is handed out.
_RUNTIME_PATH = "/v1/runtime"
_CONTROL_LAYERS = [
    f"Control{name}Middleware"
    for name in ("SensitiveResponse", "Authentication", "License", "EventLog")
]


class Node(NamedTuple):
    id: int
    online: bool


class Simulation(NamedTuple):
    nodes: int
    cpus_per_node: int
    gpus_per_node: float


def build_bundle(files: dict[str, bytes | Path]) -> bytes:
    """A Flower App Bundle (FAB) of these files, keyed by their path in it."""
    from flwr.cli.build import build_fab_from_files

    return build_fab_from_files(files)[0]


def run_superlink(secret: Path, wrap: Callable[["ASGIApp"], "ASGIApp"]) -> None:
    """`flower-superlink`, which refuses to start, list or hand out a run without the secret.

    Flower has both checks, but its command line offers neither with its own executor.
    """
    from flwr.common.constant import ACCESS_TOKEN_KEY
    from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin

    program: Any = import_module("flwr.superlink.cli.flower_superlink")
    expected, executor = secret.read_bytes(), program._get_superexec_command

    class SecretRequired(NoOpControlAuthnPlugin):
        def validate_tokens_in_metadata(self, metadata: Any) -> Any:
            if hmac.compare_digest(dict(metadata).get(ACCESS_TOKEN_KEY, "").encode(), expected):
                return super().validate_tokens_in_metadata(metadata)
            return False, None

    program._get_superexec_command = lambda **given: [*executor(**given), SECRET_FLAG, str(secret)]
    server: Any = import_module("flwr.superlink.main")
    create_app, layers = server.create_app, server._get_middleware
    server._get_middleware = lambda: list(map(_scoped, layers()))
    server.create_app = lambda *given: wrap(create_app(*given))
    config = program._parse_superlink_lifespan_config()
    program._run_superlink_http_api(
        replace(config, authn_plugin=SecretRequired(), superexec_auth_secret=expected)
    )


def _scoped(layer: "Middleware") -> "Middleware":
    """Flower's layers for its control API pass other calls on, at half a millisecond each."""
    from starlette.middleware import Middleware

    def build(app: "ASGIApp") -> "ASGIApp":
        own = layer.cls(app, *layer.args, **layer.kwargs)
        return lambda scope, *channels: (
            app
            if scope.get("path", "").startswith((f"{FLEET_PATH}/", f"{_RUNTIME_PATH}/"))
            else own
        )(scope, *channels)

    return Middleware(build) if getattr(layer.cls, "__name__", "") in _CONTROL_LAYERS else layer


def cli_credentials(address: str, secret: bytes) -> dict[str, str]:
    """The credentials.yaml with which the `flwr` command sends this secret."""
    entries = {"authn-type": b"oidc", "oidc-access-token": secret, "oidc-refresh-token": b"none"}
    return {
        f"flower.account-auth.{address}.{key}": base64.b64encode(value).decode()
        for key, value in entries.items()
    }


class _Bearer(NamedTuple):
    secret: bytes

    def intercept(self, context: Any, call_next: Any) -> Any:
        context.request.headers["Authorization"] = f"Bearer {self.secret.decode()}"
        return call_next(context)


class ControlClient:
    """Its calls raise httpx's or Flower's errors. Without a `certificate`, it does not use TLS."""

    def __init__(self, address: str, certificate: bytes | None, secret: bytes) -> None:
        from flwr.supercore.control import ControlHttpClient

        self._client = ControlHttpClient.from_server_address(
            address, certificate is None, certificate, [_Bearer(secret)]
        )

    def close(self) -> None:
        self._client.close()

    def nodes(self) -> dict[bytes, Node]:
        """Registered nodes, by public key."""
        from flwr.proto.control_pb2 import ListNodesRequest
        from flwr.supercore.constant import NodeStatus

        return {
            node.public_key: Node(node.node_id, node.status == NodeStatus.ONLINE)
            for node in self._client.ListNodes(ListNodesRequest()).nodes_info
            if node.status != NodeStatus.UNREGISTERED
        }

    def register(self, public_key: bytes) -> int:
        """Returns the new node's id."""
        from flwr.proto.control_pb2 import RegisterNodeRequest

        return self._client.RegisterNode(RegisterNodeRequest(public_key=public_key)).node_id

    def unregister(self, node: int) -> None:
        from flwr.proto.control_pb2 import UnregisterNodeRequest

        self._client.UnregisterNode(UnregisterNodeRequest(node_id=node))

    def start_run(
        self, bundle: bytes, run_config: dict[str, str], simulation: Simulation | None
    ) -> int:
        """Returns the run's id."""
        from flwr.common.serde import user_config_to_proto
        from flwr.proto.control_pb2 import StartRunRequest
        from flwr.proto.fab_pb2 import Fab
        from flwr.proto.federation_config_pb2 import SimulationConfig

        federation = None
        if simulation:
            federation = SimulationConfig(
                num_supernodes=simulation.nodes,
                client_resources_num_cpus=simulation.cpus_per_node,
                client_resources_num_gpus=simulation.gpus_per_node,
            )
        request = StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(dict(run_config)),
            override_federation_config=federation,
        )
        return self._client.StartRun(request).run_id

    def log(self, run: int) -> Iterator[str]:
        """Follows the run's output until it ends."""
        from flwr.proto.control_pb2 import StreamLogsRequest

        for reply in self._client.StreamLogs(StreamLogsRequest(run_id=run)):
            yield reply.log_output

    def failure(self, run: int) -> str | None:
        """Why a finished run did not complete, or None if it did."""
        from flwr.common.constant import SubStatus
        from flwr.proto.control_pb2 import ListRunsRequest

        status = self._client.ListRuns(ListRunsRequest(run_id=run)).run_dict[run].status
        if status.sub_status == SubStatus.COMPLETED:
            return None
        return str(status.details or status.sub_status)

    def unfinished(self) -> list[int]:
        from flwr.common.constant import Status
        from flwr.proto.control_pb2 import ListRunsRequest

        runs = self._client.ListRuns(ListRunsRequest()).run_dict
        return [run for run in runs if runs[run].status.status != Status.FINISHED]

    def stop(self, run: int) -> None:
        from flwr.proto.control_pb2 import StopRunRequest
        from flwr.supercore.error import FlowerError

        with suppress(FlowerError):  # It has just ended by itself.
            self._client.StopRun(StopRunRequest(run_id=run))


# The SuperLink's fleet API, which SuperNodes use.

FLEET_PATH = "/v1/fleet"
# Those that a registered node needs. Registering itself is left out on purpose.
FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
POLL_PATH, SEND_PATH = f"{FLEET_PATH}/pull-messages", f"{_RUNTIME_PATH}/push-messages"
# The least that a SuperLink allows. A node counts as offline after two of these without a sign.
HEARTBEAT_SECONDS = 10


def hasten_downloads() -> None:
    """A message is announced before its parts are uploaded, and Flower waits a second for each."""
    from flwr.supercore.inflatable.inflatable_utils import pull_objects

    defaults: Any = pull_objects.__kwdefaults__
    defaults["initial_backoff"] = 0.01


class FleetClient:
    """A SuperNode's calls. They raise httpx's errors. `retry` makes those that move messages."""

    def __init__(
        self,
        url: str,
        tls: SSLContext,
        key: "EllipticCurvePrivateKey",
        retry: Callable[[Callable[[], Any]], Any],
    ) -> None:
        from flwr.proto.node_pb2 import Node
        from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
        from flwr.supernode.fleet_http_client import FleetHttpClient
        from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

        version = RuntimeVersionHttpInterceptor(component_name="SuperNode")
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        connect = partial(FleetHttpClient, url, interceptors=[version, signer], verify=tls)
        invoker: Any = SimpleNamespace(invoke=retry)
        self._once, self._retried = connect(timeout=5), connect(retry_invoker=invoker)
        self._key, self._node = key, Node()
        self._parts: dict[str, bytes] = {}

    @property
    def node(self) -> int:
        return self._node.node_id

    def close(self) -> None:
        self._once.close()
        self._retried.close()

    def activate(self) -> None:
        from flwr.proto.fleet_pb2 import ActivateNodeRequest
        from flwr.supercore.primitives.asymmetric import public_key_to_bytes

        public = public_key_to_bytes(self._key.public_key())
        request = ActivateNodeRequest(public_key=public, heartbeat_interval=HEARTBEAT_SECONDS)
        self._node.node_id = self._retried.ActivateNode(request).node_id

    def deactivate(self) -> None:
        from flwr.proto.fleet_pb2 import DeactivateNodeRequest

        self._once.DeactivateNode(DeactivateNodeRequest(node_id=self.node))

    def heartbeat(self) -> None:
        from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest

        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
        self._once.SendNodeHeartbeat(request)

    def check_run(self, run: int) -> None:
        """The SuperLink refuses this once the run has ended."""
        from flwr.proto.run_pb2 import GetRunRequest

        self._once.GetRun(GetRunRequest(node=self._node, run_id=run))

    def bundle(self, run: int) -> bytes:
        from flwr.proto.fab_pb2 import GetFabRequest
        from flwr.proto.run_pb2 import GetRunRequest

        name = self._retried.GetRun(GetRunRequest(node=self._node, run_id=run)).run.fab_hash
        request = GetFabRequest(node=self._node, hash_str=name, run_id=run)
        return self._retried.GetFab(request).fab.content

    def receive(self) -> "Message | None":
        """Parts are named by their hash, so those that the last message had are not fetched."""
        from flwr.app import Message
        from flwr.proto.fleet_pb2 import PullMessagesRequest
        from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
        from flwr.supercore.inflatable import inflatable_utils as parts
        from flwr.supercore.inflatable.inflatable_object import iterate_object_tree

        answer = self._retried.PullMessages(PullMessagesRequest(node=self._node))
        if not answer.messages_list:
            return None
        run, tree = answer.messages_list[0].metadata.run_id, answer.message_object_trees[0]
        names = dict.fromkeys(part.object_id for part in iterate_object_tree(tree))
        self._parts = {name: part for name, part in self._parts.items() if name in names}
        pull = calls.make_pull_object_fn_protobuf(self._retried.PullObject, self._node, run)
        self._parts |= parts.pull_objects([name for name in names if name not in self._parts], pull)
        confirm = self._retried.ConfirmMessageReceived
        calls.make_confirm_message_received_fn_protobuf(confirm, self._node, run)(tree.object_id)
        _become(run, self.node)
        message = parts.inflate_object_from_contents(tree.object_id, dict(self._parts))
        if not isinstance(message, Message):
            raise TypeError(f"The server sent a {type(message).__name__} in place of a message.")
        set_message_id(message, tree.object_id)
        return message

    def send(self, reply: "Message") -> None:
        from flwr.app.message import remove_content_from_message
        from flwr.common.serde import message_to_proto
        from flwr.proto.fleet_pb2 import PushMessagesRequest
        from flwr.supercore.inflatable import inflatable_object as objects
        from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
        from flwr.supercore.inflatable import inflatable_utils as parts

        with objects.no_object_id_recompute():
            set_message_id(reply, reply.object_id)
            request = PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            answer = self._retried.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self._retried.PushObject, self._node, reply.metadata.run_id, answer.session_id
            )
            wanted = set(answer.objects_to_push)
            parts.push_objects(
                objects.get_all_nested_objects(reply), push, object_ids_to_push=wanted
            )


# Between a site and its worker.


def serialise(message: "Message", context: "Context") -> Iterator[bytes]:
    """Yields the two arguments of `parse`."""
    from flwr.common import serde

    yield serde.message_to_proto(message).SerializeToString()
    yield serde.context_to_proto(context).SerializeToString()


def parse(message: bytes, context: bytes) -> tuple["Message", "Context"]:
    from flwr.common import serde
    from flwr.proto import message_pb2

    return (
        serde.message_from_proto(message_pb2.Message.FromString(message)),
        serde.context_from_proto(message_pb2.Context.FromString(context)),
    )


# Secure aggregation.


class Primitives(NamedTuple):
    """Those that Flower's own SecAgg+ is made of."""

    shared_key: Callable[["EllipticCurvePrivateKey", "EllipticCurvePublicKey"], bytes]  # ECDH.
    encrypt: Callable[[bytes, bytes], bytes]  # Fernet, which is authenticated.
    decrypt: Callable[[bytes, bytes], bytes]
    split: Callable[[bytes, int, int], list[bytes]]  # Shamir: a secret, the threshold, the shares.
    combine: Callable[[list[bytes]], bytes]


@cache
def primitives() -> Primitives:
    from flwr.common.secure_aggregation.crypto import shamir
    from flwr.common.secure_aggregation.crypto import symmetric_encryption as symmetric

    return Primitives(
        symmetric.generate_shared_key,
        symmetric.encrypt,
        symmetric.decrypt,
        shamir.create_shares,
        shamir.combine_shares,
    )
