"""What a commit is held to."""

from gate.engine import cards, drivers
from gate.engine.devices import UNIDENTIFIED
from gate.engine.records import Record, Stack


class CardRequirement(Record):
    """A card on which every change must be tested."""

    card: str
    backend: str = ""  # any, if empty
    driver: str = ""  # a range, such as "NVIDIA >= 535, < 580"

    @property
    def label(self) -> str:
        return (
            self.card
            + f" on {self.backend}" * bool(self.backend)
            + f" with {self.driver}" * bool(self.driver)
        )

    def met_by(self, stack: Stack) -> bool:
        return (
            _is_card(stack, self.card)
            and self.backend in ("", stack.backend)
            and (
                not self.driver
                or drivers.parse_range(self.driver).contains(stack.driver_family, stack.driver_version)
            )
        )


class Policy(Record):
    """The part of the base branch's gate.toml that a commit's check reads."""

    folder: str = ""  # the project's, from the top of the repository
    required: list[CardRequirement] = []
    optional_backends: list[str] = []
    wanted: list[str] = []
    cards: int = 1  # how many jobs at least share a change's error rate
    settings_digest: str | None = ""  # of those that a comparison must have used; None if any will do
    problems: list[str] = []  # why it cannot be read
    accepted: list[str] = []  # in the pull requests of which a merge queue made the commit

    @property
    def demands(self) -> "Policy":
        """Without what changes no verdict."""
        return self.model_copy(update={"wanted": [], "accepted": []})


def _is_card(stack: Stack, name: str) -> bool:
    """A processor or a software device never stands in for a card, whatever it has been called."""
    if stack.card == UNIDENTIFIED or stack.backend == "build" or not cards.matching(name, [stack.card]):
        return False
    if stack.kind == "cpu":
        return stack.card.endswith(" CPU")
    return stack.kind == "gpu" or cards.resolve(name).vendor == "software"
