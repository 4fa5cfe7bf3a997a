"""The ServerApp with deployed nodes, on the in-process Grid, so that every message is in reach."""

import json
import shutil
from contextlib import closing

from flwr.app import Error, Message
from flwr.clientapp import ClientApp

from tests.conftest import BRIEF, Finished
from tests.folders import three_sites
from twopfl_flwr import client_app
from twopfl_flwr.config.compose import compose
from twopfl_flwr.deploy.folders import Address, ServerFolder
from twopfl_flwr.engine.local_grid import LocalGrid
from twopfl_flwr.messages import ADVERTISE, ASSESS, DELIVER, SHARE, SURVEY, UNMASK
from twopfl_flwr.run.job import run_job

JOB = [
    *BRIEF,
    "engine=deployment",
    "dataset=sites",
    "dataset.classes=[dark,light,mid]",
    "dataset.size=8",
    "privacy.secure_aggregation=false",
]
MASKED = "privacy.secure_aggregation=true"
_QUERIES = [kind.partition(".")[2] for kind in (ADVERTISE, ASSESS, DELIVER, SHARE, SURVEY, UNMASK)]


class Federation:
    """Set `tamper` or `intercept` to return an Error, or a changed reply."""

    def __init__(self, folder, build=three_sites):
        self.folder, self.data = folder, build(folder / "data")
        self.names = sorted(path.name for path in self.data.iterdir())
        self.replies, self.exchanged, self.offline = [], [], set()
        self.tamper = lambda name, round_number, reply: reply
        self.intercept = lambda name, message, reply: reply
        server = ServerFolder(folder / "server")
        server.create(Address.parse("localhost"))
        for name in self.names:
            shutil.copytree(server.add(name, None).path, folder / name)

    def set_policy(self, name, text):
        (self.folder / name / "policy.toml").write_text(text)

    def run(self, *words, out="run"):
        app = ClientApp()
        for decorate in (*map(app.query, ["default", *_QUERIES]), app.train(), app.evaluate()):
            decorate(self._answer)
        with closing(LocalGrid(app, len(self.names), workers=len(self.names))) as grid:
            names = dict(zip(grid.get_node_ids(), self.names, strict=True))
            grid.get_node_ids = lambda: [n for n, name in names.items() if name not in self.offline]
            run_job(grid, compose([*JOB, f"out={self.folder / out}", *words]), lambda: names)
        return Finished(self.folder / out)

    def _answer(self, message, context):
        if "name" not in context.node_config:
            name = self.names[context.node_config["partition-id"]]
            places = {"data": self.data / name, "results": self.folder / name}
            context.node_config = {
                "name": name,
                "workers": len(self.names),
                **{k: str(v) for k, v in places.items()},
            }
        name, reply = context.node_config["name"], client_app.app(message, context)
        self.replies.append(reply)
        self.exchanged.append((name, message, reply))
        changed = self.intercept(name, message, self.tamper(name, round_of(message), reply))
        return Message(changed, reply_to=message) if isinstance(changed, Error) else changed


def body_of(message):
    return json.loads(message.content["body"]["json"])


def round_of(message):
    """0 for what is not a round's question, and 99 for what follows the last."""
    if message.metadata.message_type in (ASSESS, DELIVER):
        return 99
    return body_of(message).get("round", {"number": 0})["number"]
