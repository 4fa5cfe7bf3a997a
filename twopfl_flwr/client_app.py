"""The ClientApp, the same for every type of client and every engine."""

import logging

from flwr.app import Context, Error, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from twopfl_flwr.client.node import Node, is_deployed
from twopfl_flwr.console import show_log
from twopfl_flwr.errors import (
    DataChanged,
    DeviceError,
    InvalidUpdate,
    MaskingError,
    MethodError,
    TwopflError,
)
from twopfl_flwr.messages import ADVERTISE, ASSESS, DELIVER, SHARE, SURVEY, UNMASK, Failure
from twopfl_flwr.privacy.policy import Refusal

log = logging.getLogger(__name__)
app = ClientApp()
_CODES = {
    DataChanged: Failure.CHANGED,
    DeviceError: Failure.DEVICE,
    InvalidUpdate: Failure.DIVERGED,
    MaskingError: Failure.MASKING,
    MethodError: Failure.METHOD,
}


@app.query()
@app.query("advertise")
@app.query("share")
@app.query("unmask")
@app.query("assess")
@app.query("keep")
@app.query("survey")
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    if is_deployed(context):
        return Message(_discreetly(message, context), reply_to=message)
    try:
        return Message(_handle(message, context), reply_to=message)
    except InvalidUpdate:
        return Message(Error(Failure.DIVERGED), reply_to=message)
    except TwopflError as error:
        return Message(Error(Failure.EXPLAINED, str(error)), reply_to=message)


def _discreetly(message: Message, context: Context) -> RecordDict | Error:
    """Flower would send an exception's text, which may name a patient. It stays in our log."""
    show_log()
    try:
        return _handle(message, context)
    except TwopflError as error:
        log.error("%s", error)
        if isinstance(error, Refusal):
            return Error(error.code)
        return Error(_CODES.get(type(error), Failure.DATA))
    except Exception:
        log.exception("This site could not answer")
        return Error(Failure.UNEXPECTED)


def _handle(message: Message, context: Context) -> RecordDict:
    # Imported here, so that the text of a failed import stays at the site too.
    from twopfl_flwr.client import handlers

    by_type = {
        MessageType.QUERY: handlers.describe,
        ADVERTISE: handlers.advertise,
        SHARE: handlers.share,
        UNMASK: handlers.unmask,
        SURVEY: handlers.survey,
        ASSESS: handlers.assess,
        DELIVER: handlers.keep,
    }
    handler = by_type.get(message.metadata.message_type, handlers.work)
    return handler(message.content, Node.of(context))
