"""Everything that relies on Flower's private modules, or on the wording of its logs.

tests/test_flower_internals.py checks these against the installed release. Flower is slow to import,
and some commands need only the log patterns, so each function imports what it uses.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from ssl import SSLContext
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import (
        EllipticCurvePrivateKey,
        EllipticCurvePublicKey,
    )
    from flwr.app import Context, Message
    from flwr.common.constant import ErrorCode as ErrorCode
    from flwr.supercore.fab import Fab
    from flwr.supercore.run import Run as Run
else:
    _LAZY_EXPORTS = {"ErrorCode": "flwr.common.constant", "Run": "flwr.supercore.run"}

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY_EXPORTS[name]), name)


# Log and error text.

_LEVEL_PREFIX = re.compile(r"\S{0,6}(DEBUG|INFO|WARNING|ERROR) *\S{0,5}:")  # With colour codes.
_INSTALLED = "Successfully installed"
_CONNECTED = "SuperNode ID:"
_RAISED = ("raised an exception", "An exception was raised")
_BEFORE_EXCEPTION = "exception: "


def is_flower_log(line: str) -> bool:
    """Whether Flower wrote this line, and not the app."""
    return bool(_LEVEL_PREFIX.match(line)) or line.startswith(_INSTALLED)


def reports_connection(line: str) -> bool:
    """Whether a SuperNode's line says that the SuperLink has accepted it."""
    return _CONNECTED in line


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
    from flwr.supercore.task_identity import TaskIdentity

    run = Run.create_empty(1)
    TaskIdentity.task_id = 1
    TaskIdentity.run_id = run.run_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
    return run


def set_message_id(message: "Message", message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


# The SuperLink's control API, which the `flwr` command uses.

SECRET_FLAG = "--superexec-auth-secret-file"  # Without that secret, no task is handed out.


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


def run_superlink(secret: Path) -> None:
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
    config = program._parse_superlink_lifespan_config()
    program._run_superlink_http_api(
        replace(config, authn_plugin=SecretRequired(), superexec_auth_secret=expected)
    )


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
    """Its calls raise httpx's errors. Without a `certificate`, it does not use TLS."""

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
        import httpx
        from flwr.proto.control_pb2 import StopRunRequest

        with suppress(httpx.HTTPStatusError):  # It has just ended by itself.
            self._client.StopRun(StopRunRequest(run_id=run))


# The SuperLink's fleet API, which SuperNodes use.

FLEET_PATH = "/v1/fleet"
# Those that a registered node needs. Registering itself is left out on purpose.
FLEET_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)


def refuses_run(
    url: str, tls: SSLContext, key: "EllipticCurvePrivateKey", node: int, run: int, timeout: float
) -> bool:
    """Whether the SuperLink denies this node the run, as it does once the run has ended."""
    import httpx
    from flwr.proto.node_pb2 import Node
    from flwr.proto.run_pb2 import GetRunRequest
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    signer = NodeAuthHttpInterceptor(key, key.public_key())
    with FleetHttpClient(url, interceptors=[signer], verify=tls, timeout=timeout) as server:
        try:
            server.GetRun(GetRunRequest(node=Node(node_id=node), run_id=run))
        except httpx.HTTPStatusError as error:
            return error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)
    return False


# A SuperNode's runtime API, which `flower-superexec` and `flwr-clientapp` use.


class ClientTask(NamedTuple):
    """One message for a ClientApp, with its job's bundle."""

    message: "Message"
    context: "Context"
    run: "Run"
    bundle: "Fab"


class RuntimeClient:
    """With the node's `secret` it acquires tokens. With a `token`, it serves that one's task."""

    def __init__(self, address: str, *, secret: bytes = b"", token: str = "") -> None:
        from flwr.supercore.interceptors import (
            RuntimeTokenHttpInterceptor,
            SuperExecAuthHttpInterceptor,
        )
        from flwr.supercore.runtime import RuntimeHttpClient

        acquire = ["/flwr.proto.Runtime/AcquireTask"]
        proof = (
            RuntimeTokenHttpInterceptor(token)
            if token
            else SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=acquire)
        )
        self._client = RuntimeHttpClient.from_server_address(address, True, None, [proof])

    def close(self) -> None:
        self._client.close()

    def acquire_token(self) -> str:
        """The next task's token, or "" if no task is waiting."""
        from flwr.proto.runtime_pb2 import AcquireTaskRequest
        from flwr.supercore.constant import TaskType

        request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        return self._client.AcquireTask(request).token

    def pull_task(self) -> ClientTask:
        from flwr.supernode.runtime.run_clientapp import pull_task_input

        return ClientTask(*pull_task_input(self._client))

    def push_reply(self, reply: "Message", context: "Context") -> None:
        from flwr.common.constant import SubStatus
        from flwr.supernode.runtime.run_clientapp import push_message, push_task_output

        push_message(self._client, reply, context)
        push_task_output(self._client, context, SubStatus.COMPLETED, "")

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Sends them from a thread. The node abandons a task after a minute without one."""
        from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http

        sender = HeartbeatSender(make_task_heartbeat_fn_http(self._client))
        sender.start()
        try:
            yield
        finally:
            if sender.is_running:
                sender.stop()


def serialise_reply(reply: "Message", context: "Context") -> Iterator[bytes]:
    """Yields the two arguments of `parse_reply`."""
    from flwr.common import serde

    yield serde.message_to_proto(reply).SerializeToString()
    yield serde.context_to_proto(context).SerializeToString()


def parse_reply(reply: bytes, context: bytes) -> tuple["Message", "Context"]:
    from flwr.common import serde
    from flwr.proto import message_pb2

    return (
        serde.message_from_proto(message_pb2.Message.FromString(reply)),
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
