"""The ClientApp, the same for every type of client and every engine."""

from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from twopfl_flwr.client import handlers
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.messages import REFUSED

app = ClientApp()


@app.query()
def describe(message: Message, context: Context) -> Message:
    return _answer(handlers.describe, message, context)


@app.train()
@app.evaluate()
def work(message: Message, context: Context) -> Message:
    return _answer(handlers.work, message, context)


def _answer(
    handler: Callable[[RecordDict, Context], RecordDict], message: Message, context: Context
) -> Message:
    try:
        return Message(handler(message.content, context), reply_to=message)
    except TwopflError as error:
        return Message(Error(REFUSED, str(error)), reply_to=message)
