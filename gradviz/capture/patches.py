"""Stands a function in for one of torch's while any trace runs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Patch:
    """If another library has replaced the same function, before or since, its version is left in place."""

    owner: object
    name: str
    original: object
    stand_in: object
    users: list[Any] = field(default_factory=list)

    def install(self, user: object) -> None:
        self.users.append(user)
        if getattr(self.owner, self.name, None) is self.original:
            setattr(self.owner, self.name, self.stand_in)

    def uninstall(self, user: object) -> None:
        if user in self.users:
            self.users.remove(user)
        if not self.users and getattr(self.owner, self.name, None) is self.stand_in:
            setattr(self.owner, self.name, self.original)
