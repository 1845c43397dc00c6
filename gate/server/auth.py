"""Who is asking, and which repositories they may see."""

from fastapi import HTTPException, Request
from fastapi.security import HTTPBearer

from gate.db.server import repositories, runners
from gate.db.server.repositories import RepositoryRow
from gate.db.server.runners import Role, Token
from gate.server.context import Service

BEARER = HTTPBearer(auto_error=False)  # names the scheme in the OpenAPI description
COOKIE = "gate_token"  # the login page puts a reader's token here. Only reading accepts it.


def bearer(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def token_of(service: Service, secret: str) -> Token | None:
    if not secret:
        return None
    with service.database.reading() as connection:
        return runners.find_token(connection, secret)


def reader_of(service: Service, secret: str) -> Token | None:
    """A reader's or an admin's token. A runner's reads nothing."""
    token = token_of(service, secret)
    return token if token and token.role != "runner" else None


def reader(service: Service, request: Request) -> Token | None:
    return reader_of(service, bearer(request) or request.cookies.get(COOKIE, ""))


def visible(service: Service, request: Request) -> list[RepositoryRow]:
    token = reader(service, request)
    with service.database.reading() as connection:
        served = [one for one in repositories.all_repositories(connection) if service.served(one.name)]
    return [one for one in served if not one.private or (token and token.covers(one.name))]


def readable(service: Service, request: Request, spelling: str) -> RepositoryRow | None:
    """None both for a private repository and for an unknown one, so that nobody can tell them apart."""
    return next((one for one in visible(service, request) if one.name.lower() == spelling.lower()), None)


def require(service: Service, request: Request, role: Role) -> Token:
    token = token_of(service, bearer(request))
    if token is None:
        raise HTTPException(401, "the token is missing, unknown or revoked", {"WWW-Authenticate": "Bearer"})
    if token.role != role:
        raise HTTPException(
            403, f"this needs a token with the role {role}, and {token.name} has {token.role}"
        )
    return token
