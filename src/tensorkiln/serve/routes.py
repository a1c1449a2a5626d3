"""The routes of the Open Inference Protocol, and one for images, as an ASGI application."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tensorkiln.engine.errors import InputError, KilnError, OptionError, OutOfMemoryError, did_you_mean
from tensorkiln.engine.memory import format_bytes
from tensorkiln.engine.release import RELEASE
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.inputs import check_shapes, require_numbers, require_unspoiled
from tensorkiln.runtime.predictor import Predictor
from tensorkiln.serve import protocol
from tensorkiln.serve.merging import Arrays
from tensorkiln.serve.triton import model_config
from tensorkiln.vision.images import read_image
from tensorkiln.vision.sources import Frame

_WINDOWS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_THRESHOLDS = ("score", "iou")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """`run` gives a request's outputs, perhaps from a batch of up to `batch_rows` that it shares."""

    name: str
    engine: Engine
    run: Callable[[Arrays], Awaitable[Arrays]]
    batch_rows: int
    request_bytes: int

    def application(self) -> Starlette:
        routes = [
            Route("/v2", _server_metadata),
            Route("/v2/health/live", _constant({"live": True})),
            Route("/v2/health/ready", _constant({"ready": True})),
        ]
        engine = self.engine
        metadata = {
            "name": self.name,
            "versions": ["1"],
            "platform": "tensorkiln",
            "inputs": [protocol.describe(spec) for spec in engine.inputs],
            "outputs": [protocol.describe(spec) for spec in engine.outputs],
        }
        # Triton's form gives a batch of scalars one more axis, which this server does not take.
        scalars = any(len(spec.shape or ()) < 2 for spec in (*engine.inputs, *engine.outputs))
        config = model_config(self.name, engine.inputs, engine.outputs, 0 if scalars else self.batch_rows)
        for model in (f"/v2/models/{self.name}", f"/v2/models/{self.name}/versions/1"):
            routes.insert(0, Route(f"{model}/infer", self._infer, methods=["POST"]))  # they are tried in turn
            routes += [
                Route(model, _constant(metadata)),
                Route(f"{model}/ready", _constant({"name": self.name, "ready": True})),
                Route(f"{model}/config", _constant(config)),
                Route(f"{model}/predict", self._predict, methods=["POST"]),
            ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._refusal})

    async def _infer(self, request: Request) -> Response:
        specs = self.engine.inputs
        with _as_http_errors():
            header_length = request.headers.get(protocol.HEADER_LENGTH)
            body = protocol.joined(await _read_body(request, self.request_bytes), header_length)
            inference = protocol.read_request(body, header_length, specs, self.engine.outputs)
            check_shapes(specs, [inference.feeds[spec.name].shape for spec in specs])
            require_numbers(inference.feeds, self.engine.data.report)
            outputs = await self.run(inference.feeds)
            require_unspoiled(inference.feeds, {each.name: outputs[each.name] for each in inference.outputs})
            content, length = protocol.write_response(self.name, inference, outputs)
        if length is None:
            return Response(content, media_type="application/json")
        headers = {protocol.HEADER_LENGTH: str(length)}
        return Response(content, headers=headers, media_type="application/octet-stream")

    async def _predict(self, request: Request) -> Response:
        """The body is an image's file. It is decoded in a thread, and shares batches with other requests."""
        loop, engine = asyncio.get_running_loop(), self.engine

        async def outputs(feeds: Arrays) -> Arrays:
            return await self.run(feeds)

        def answer() -> str:
            image = read_image(body, self.request_bytes // 3)
            (result,) = predictor.predict([Frame(lambda: image)])
            if isinstance(result, InputError):
                raise result
            return result.to_json()

        with _as_http_errors():
            if request.headers.get("content-type", "").startswith("multipart/"):
                raise HTTPException(
                    415, "Send the image itself as the body, as `curl --data-binary @FILE` does."
                )
            predictor = Predictor(
                lambda feeds: asyncio.run_coroutine_threadsafe(outputs(feeds), loop).result(),
                engine.inputs,
                engine.preprocess,
                engine.choose_head().with_settings(**_thresholds(request.query_params)),
            )
            body = b"".join(await _read_body(request, self.request_bytes))
            return Response(await run_in_threadpool(answer), media_type="application/json")

    async def _refusal(self, request: Request, error: Any) -> Response:
        asked = f"{request.method} {request.scope['path'][:200]}"
        message = {
            404: f"There is no model or route for {asked}. The model is /v2/models/{self.name}, version 1.",
            405: f"{asked} is not allowed. Use POST to infer or predict, and GET for the rest.",
        }.get(error.status_code, error.detail)
        # A name that is not valid Unicode must not turn a refusal into a failure.
        printable = message.encode(errors="backslashreplace").decode()
        return JSONResponse({"error": printable}, error.status_code, error.headers)


def _thresholds(query: Mapping[str, str]) -> dict[str, float]:
    if unknown := query.keys() - set(_THRESHOLDS):
        name = min(unknown)[:40]
        raise InputError(f"There is no parameter {name!r}.", did_you_mean(name, _THRESHOLDS))
    try:
        return {key: float(value) for key, value in query.items()}
    except ValueError as error:
        raise InputError(f"The query is {dict(query)!r:.100}.", "Give numbers from 0 to 1.") from error


@contextlib.contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        refused = isinstance(error, InputError | OptionError)
        status = 400 if refused else 503 if isinstance(error, OutOfMemoryError) else 500
        raise HTTPException(status, f"{error.message} {error.hint}".strip()) from error
    except HTTPException:
        raise
    except Exception as error:
        _log.exception("A request met a bug.")
        raise HTTPException(500, f"tensorkiln met a bug of its own: {type(error).__name__}.") from error


def _constant(content: object) -> Callable[[Request], Awaitable[Response]]:
    async def answer(_: Request) -> Response:
        return JSONResponse(content)

    return answer


_server_metadata = _constant(
    {
        "name": "tensorkiln",
        "version": RELEASE,
        "extensions": ["binary_tensor_data", "classification", "model_configuration"],
    }
)


async def _read_body(request: Request, limit: int) -> list[bytes]:
    """In parts. The limit holds for the stated length, the bytes that come, and what they inflate to."""
    too_large = HTTPException(
        413, f"The request is larger than {format_bytes(limit)}. Send less, or raise --max-request-size."
    )
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding != "identity" and encoding not in _WINDOWS:
        raise HTTPException(415, f"Content-Encoding is {encoding[:40]!r}. Use gzip, deflate or none.")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > limit:
        raise too_large
    parts, size = [], 0
    try:
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise too_large
    except ClientDisconnect as error:
        raise HTTPException(400, "The connection closed before the request was whole.") from error
    if encoding == "identity":
        return parts
    inflater = zlib.decompressobj(_WINDOWS[encoding])
    try:
        body = inflater.decompress(b"".join(parts), limit + 1)
    except zlib.error as error:
        raise HTTPException(400, f"The body is not {encoding} data. Check Content-Encoding.") from error
    if len(body) > limit:
        raise too_large
    if not inflater.eof:
        raise HTTPException(400, f"The {encoding} data is cut short. Send the whole body.")
    return [body]
