"""The HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from gate.db.connection import DatabaseError
from gate.service.context import Service


def create_app(service: Service) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so only /openapi.json is served.
    app = FastAPI(title="gate", version=version("gpu-kernel-gate"), docs_url=None, redoc_url=None)
    app.add_exception_handler(DatabaseError, _unavailable)
    return app


def _unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "the database does not answer"}, 503, {"Retry-After": "5"})
