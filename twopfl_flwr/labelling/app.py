"""The page's web application: who may use it, and what it answers."""

import mimetypes
import secrets
from pathlib import Path

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from twopfl_flwr.data.tree import CANNOT_TELL
from twopfl_flwr.errors import TwopflError
from twopfl_flwr.labelling.pictures import Pictures
from twopfl_flwr.labelling.worklist import Worklist

LOOPBACK = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",  # Patients' images stay out of the browser's cache on disk.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Answer(BaseModel):
    file: str
    label: str
    was: str


def build_app(worklist: Worklist, token: str) -> Starlette:
    """Every address starts with the token. A cookie would also be sent to other ports."""
    pictures = Pictures(worklist.site, worklist.path.parent)

    async def guard(request: Request, call_next: RequestResponseEndpoint) -> Response:
        given, own = request.url.path.split("/")[1], f"http://{request.headers['host']}"
        if not secrets.compare_digest(given.encode(), token.encode()):
            return PlainTextResponse("Open the address that `twopfl label` last printed.", 403)
        if request.headers.get("origin", own) != own:
            return PlainTextResponse("Other web sites may not use this page.", 403)
        response = await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def state(_: Request) -> Response:
        return JSONResponse(
            {
                "title": f"{worklist.site.root.name} · {worklist.path.name}",
                "classes": worklist.classes,
                "cannotTell": CANNOT_TELL,
                "rows": list(worklist.labels().items()),
                "restored": worklist.restored,
                "nextStep": worklist.next_step,
            }
        )

    def image(request: Request) -> Response:
        file = request.query_params.get("file", "")
        if problem := worklist.entry(file).problem:
            raise TwopflError(problem)
        return Response(pictures.png(file), media_type="image/png")

    def suggestion(request: Request) -> Response:
        return JSONResponse(worklist.entry(request.query_params.get("file", "")).suggestion)

    async def answer(request: Request) -> Response:
        try:
            given = Answer.model_validate_json(await request.body())
        except ValidationError:
            return PlainTextResponse("Send JSON with the texts file, label and was.", 400)
        await run_in_threadpool(worklist.answer, given.file, given.label, given.was)
        return await run_in_threadpool(state, request)

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may call it plain text.
    routes = [
        Route("/state", state),
        Route("/image", image),
        Route("/suggestion", suggestion),
        Route("/answer", answer, methods=["POST"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    return Starlette(
        routes=[Mount(f"/{token}", routes=routes)],
        middleware=[
            # Against DNS rebinding, where another site's name is made to point at this machine.
            Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"]),
            Middleware(BaseHTTPMiddleware, dispatch=guard),
        ],
        exception_handlers={TwopflError: _refusal},
    )


def _refusal(_: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error).encode(errors="replace"), 409)
