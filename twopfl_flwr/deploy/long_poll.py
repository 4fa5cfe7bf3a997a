"""Lets a site hear of a message at once, though it polls only every few seconds."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twopfl_flwr.flower_internals import POLL_PATH, SEND_PATH

_HOLD_SECONDS = 3


class LongPoll:
    """Holds back the SuperLink's answer of "no message" until a job next sends some.

    The site then asks again. So a poll that a dead site has left open takes no message with it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._sent = app, asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, sent = scope.get("path"), self._sent

        async def hold(part: Message) -> None:
            if part.get("status") == 200 and (b"content-length", b"0") in part["headers"]:
                with suppress(TimeoutError):
                    await asyncio.wait_for(sent.wait(), _HOLD_SECONDS)
            await send(part)

        await self._app(scope, receive, hold if path == POLL_PATH else send)
        if path == SEND_PATH:
            self._sent.set()
            self._sent = asyncio.Event()
