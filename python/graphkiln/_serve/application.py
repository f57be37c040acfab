"""The ASGI application: its routes, and the models behind them."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from graphkiln import _core
from graphkiln._core import InputError, SystemFailure
from graphkiln._serve import protocol
from graphkiln._serve.errors import Refusal, json_response
from graphkiln._serve.fields import Fields, bad_field
from graphkiln._serve.guard import check_access
from graphkiln._serve.metrics import Metrics, exposition
from graphkiln._serve.models import TEXT_PATHS, ServedModel
from graphkiln._serve.traffic import Events, Exchange, Traffic, unavailable


class Application:
    """It answers from the start: with 503, until load() has returned."""

    def __init__(self, settings: Namespace) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.traffic = Traffic(settings, self.metrics)
        self.models: dict[str, ServedModel] = {}
        # On Ray, this gives the sums over all replicas instead.
        self.collect_metrics: Callable[[], Awaitable[list[Any]]] = self._own_metrics
        self.metrics.replicas.set_function(self.is_ready)

        routes = [Route(path, self._run_text, methods=["POST"]) for path in TEXT_PATHS]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/1"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/config", self._configuration),
                Route(model, self._metadata),
            ]
        routes += [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name}", self._show_model),
            Route("/v2", self._about),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/metrics", self._metrics),
        ]
        self._router = Router(routes, redirect_slashes=False)

    def load(self) -> None:
        models = {
            name: ServedModel(name, path, self.settings, self.metrics)
            for name, path in self.settings.models.items()
        }
        self.traffic.private_paths = [str(model.folder.file) for model in models.values()]
        self.models = models

    def text_paths(self) -> dict[str, list[str]]:
        return {name: [*model.text_routes] for name, model in self.models.items()}

    def is_ready(self) -> bool:
        return bool(self.models) and not self.traffic.is_stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        scope["path"] = path = scope["path"].rstrip("/") or "/"
        scope["app"] = self  # With this, the router raises its 404 and 405, and does not send them.
        try:
            check_access(self.settings, path, Headers(scope=scope))
            await self._router(scope, receive, send)
            return
        except HTTPException as error:
            message = f"there is no {scope['method']} {path:.200}"
            refusal = Refusal(error.status_code, message, headers=dict(error.headers or {}))
        except (Refusal, InputError, SystemFailure) as error:
            refusal = self.traffic.refusal_for(error)
        await refusal.response(path)(scope, receive, send)

    def _model_named(self, name: str) -> ServedModel:
        if name not in self.settings.models:
            message = f"there is no model '{name:.100}'; the models are {[*self.settings.models]}"
            raise Refusal(404, message, param="model", code="model_not_found")
        self._require_models()
        return self.models[name]

    def _require_models(self) -> None:
        if not self.models:
            raise unavailable("the server is starting")

    def _text_model(self, name: str | None, path: str) -> ServedModel:
        """A request need not name the model where only one has the route."""
        self._require_models()
        able = [model.name for model in self.models.values() if path in model.text_routes]
        if name is None and len(able) != 1:
            raise bad_field("model", f"must name one of the models that have {path}: {able}")
        model = self._model_named(able[0] if name is None else name)
        if path not in model.text_routes:
            others = [*model.text_routes, f"/v2/models/{name}/infer"]
            raise Refusal(400, f"the model '{name}' has no {path}, only {others}", param="model")
        return model

    async def _run_text(self, request: Request) -> Exchange:
        path = request.scope["path"]

        async def answer(body: bytes) -> Response | Events:
            fields = Fields.parse(body)
            return await self._text_model(fields.take("model", str), path).text_routes[path](fields)

        return Exchange(self.traffic, request, answer)

    async def _infer(self, request: Request) -> Exchange:
        async def answer(body: bytes) -> Response:
            tensors = await self._model_named(request.path_params["name"]).tensors()
            return await tensors.infer(body, request.headers.get(protocol.JSON_LENGTH))

        return Exchange(self.traffic, request, answer)

    async def _metadata(self, request: Request) -> Response:
        tensors = await self._model_named(request.path_params["name"]).tensors()
        return json_response(tensors.metadata())

    async def _configuration(self, request: Request) -> Response:
        tensors = await self._model_named(request.path_params["name"]).tensors()
        return json_response(tensors.configuration())

    async def _model_ready(self, request: Request) -> Response:
        # It needs no key, so it does not list the models.
        if request.path_params["name"] not in self.settings.models:
            raise Refusal(404, "there is no such model")
        return await self._ready(request)

    async def _list_models(self, _request: Request) -> Response:
        self._require_models()
        return json_response({"object": "list", "data": [*map(card_of, self.models.values())]})

    async def _show_model(self, request: Request) -> Response:
        return json_response(card_of(self._model_named(request.path_params["name"])))

    async def _about(self, _request: Request) -> Response:
        extensions = ["binary_tensor_data", "model_configuration"]
        return json_response(
            {"name": "graphkiln", "version": _core.version, "extensions": extensions}
        )

    async def _live(self, _request: Request) -> Response:
        return Response(status_code=503 if self.traffic.fault else 200)

    async def _ready(self, _request: Request) -> Response:
        return Response(status_code=200 if self.is_ready() else 503)

    async def _metrics(self, _request: Request) -> Response:
        return exposition(await self.collect_metrics())

    async def _own_metrics(self) -> list[Any]:
        return self.metrics.collect()


def target_after_loading(settings: Namespace) -> str:
    application = Application(settings)
    application.load()
    return next(iter(application.models.values())).target


def card_of(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "graphkiln"}


def announce(settings: Namespace, text_paths: dict[str, list[str]]) -> None:
    """A line for each model, which tells a script that the server is ready."""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    for name, paths in text_paths.items():
        routes = " and ".join([f"/v2/models/{name}", *paths])
        print(f"Serving http://{host}:{settings.port}{routes}", flush=True)
