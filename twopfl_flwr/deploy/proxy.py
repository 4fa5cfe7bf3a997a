"""nginx in front of the SuperLink.

Flower serves its control API, which starts jobs, on the nodes' port. So that port stays on
loopback, and nginx passes on the nodes' own calls only. It also answers what `fleet.py` asks.
"""

import os
import shutil
import socket
from collections.abc import Iterator

from twopfl_flwr.deploy.code import installed
from twopfl_flwr.deploy.fleet import VERSION_PATH, membership_path
from twopfl_flwr.deploy.folders import ServerFolder
from twopfl_flwr.deploy.processes import Command
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.flower_internals import FLEET_CALLS, FLEET_PATH
from twopfl_flwr.storage import write_whole

# nginx resolves relative paths from this file's folder, so no user's path needs escaping.
_CONFIG = """\
daemon off;
pid nginx.pid;
error_log stderr;
worker_processes auto;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path nginx-temp;
    proxy_temp_path nginx-temp;
    fastcgi_temp_path nginx-temp;
    uwsgi_temp_path nginx-temp;
    scgi_temp_path nginx-temp;
    upstream superlink {{
        server 127.0.0.1:{superlink};
        keepalive 32;
        keepalive_timeout 3s;  # Less than the SuperLink's own.
    }}
    server {{
        {listen}
        ssl_certificate ../server.crt;
        ssl_certificate_key ../server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 64m;  # Flower cuts weights into smaller pieces.
        # The upstream URL is rebuilt from the match, so that no other path can get through.
        location ~ ^{fleet}/({calls})$ {{
            limit_except POST {{ deny all; }}
            proxy_pass https://superlink{fleet}/$1;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_request_buffering off;
            proxy_buffering off;
        }}
        {notices}
        location / {{ return 404; }}
    }}
}}
"""


def command(folder: ServerFolder, listen: str | None, superlink_port: int) -> Command:
    search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
    if not (nginx := shutil.which("nginx", path=search)):
        raise TwopflError("The server needs nginx. Install it, as with `apt install nginx-light`.")
    port = folder.address().port
    hosts = [f"[{listen}]" if ":" in listen else listen] if listen else _all_interfaces(folder)
    lines = " ".join(f"listen {host}:{port} ssl;" for host in hosts)
    config = folder.state / "nginx.conf"
    text = _CONFIG.format(
        listen=lines,
        superlink=superlink_port,
        fleet=FLEET_PATH,
        calls="|".join(FLEET_CALLS),
        notices="\n        ".join(_notices(folder)),
    )
    write_whole(config, text.encode())
    return Command([nginx, "-p", str(folder.state), "-c", str(config)])


def _notices(folder: ServerFolder) -> Iterator[str]:
    """They are in the config, as nginx's workers may not be able to read the folder."""
    notices = {VERSION_PATH: installed().hash} | {
        membership_path(one.certificate.public_key): one.model_dump_json()
        for one in folder.memberships()
    }
    for path, text in notices.items():
        yield f"location = {path} {{ return 200 {text.encode().hex()}; }}"


def _all_interfaces(folder: ServerFolder) -> list[str]:
    host = folder.address().host
    if host in ("localhost", "127.0.0.1"):
        return ["127.0.0.1"]
    return ["0.0.0.0", "[::]"] if socket.has_dualstack_ipv6() else ["0.0.0.0"]
