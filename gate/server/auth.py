"""Authentication: whose token a request carries, and which repositories it may see."""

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
    """The token, if it is a reader's or an admin's. A runner's token may read nothing."""
    token = token_of(service, secret)
    return token if token and token.role != "runner" else None


def reader(service: Service, request: Request) -> Token | None:
    return reader_of(service, bearer(request) or request.cookies.get(COOKIE, ""))


def visible(service: Service, request: Request) -> list[RepositoryRow]:
    token = reader(service, request)
    with service.database.reading() as connection:
        served = [row for row in repositories.all_repositories(connection) if service.served(row.name)]
    return [row for row in served if not row.private or (token and token.covers(row.name))]


def readable(service: Service, request: Request, name: str) -> RepositoryRow | None:
    """None both for a private repository and for an unknown one, so that nobody can tell them apart."""
    return next((row for row in visible(service, request) if row.name.lower() == name.lower()), None)


def require(service: Service, request: Request, role: Role) -> Token:
    token = token_of(service, bearer(request))
    if token is None:
        raise HTTPException(401, "the token is missing, unknown or revoked", {"WWW-Authenticate": "Bearer"})
    if token.role != role:
        raise HTTPException(403, f"this needs a token with the role {role}; {token.name} has {token.role}")
    return token
