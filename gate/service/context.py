"""What the parts of a running server share."""

from dataclasses import dataclass, replace
from typing import Self

from gate.db.connection import Database
from gate.db.service import repositories
from gate.github.client import GitHub
from gate.service.settings import ServerSettings


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    database: Database
    github: GitHub | None = None

    @classmethod
    def open(cls, settings: ServerSettings, database: Database, github: GitHub | None = None) -> Self:
        with database.writing() as connection:
            names = repositories.register(connection, settings.repositories)
        return cls(replace(settings, repositories=tuple(names)), database, github)

    def served(self, spelling: str) -> str | None:
        """A repository's name as the database has it, if it is one of ours."""
        return next((name for name in self.settings.repositories if name.lower() == spelling.lower()), None)
