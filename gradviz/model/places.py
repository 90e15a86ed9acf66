"""Locations in the user's code, and edits to it."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

Safety = Literal["safe", "changes-gradients", "advice"]


class LibraryFrame(Struct, frozen=True):
    """A frame of library code that ran beneath the user's line."""

    file: str
    line: int | None
    function: str


class PackageLine(Struct, frozen=True, kw_only=True):
    """The span in an installed package, other than torch, at which a call was made."""

    package: str
    version: str | None = None
    file: str
    line: int | None = None
    function: str
    source: str = ""
    column: int | None = None
    end_column: int | None = None


class Place(Struct, frozen=True, kw_only=True):
    """A span on one line of the user's own code.

    `file` is null in a notebook cell. `line` counts from 1 as the editor shows it. `source` is
    that whole line, and `column` and `end_column` index its Unicode code points from 0.
    `library` is innermost last. A finding's places say where `inside` a package the call was made, if it was.
    A place `is_outdated` if its file had changed since it was loaded.
    """

    file: str | None = None
    cell: int | None = None
    cell_id: str | None = None
    line: int | None = None
    source: str = ""
    column: int | None = None
    end_column: int | None = None
    function: str | None = None
    module: str | None = None
    library: tuple[LibraryFrame, ...] = ()
    inside: PackageLine | UnsetType = UNSET
    is_outdated: bool | UnsetType = UNSET


class Related(Place, frozen=True, kw_only=True):
    """A place that plays a part in a finding, such as "saved", "carried", "freed" or "backward"."""

    role: str
    label: str = ""


class Edit(Struct, frozen=True, kw_only=True):
    """Replaces lines [start, stop) by `text`.

    `original` is what those lines held when traced, and `digest` the SHA-256 of the whole text then.
    """

    file: str | None
    cell: int | None
    cell_id: str | None
    start: int
    stop: int
    text: str
    original: str = ""
    digest: str = ""


class Fix(Struct, frozen=True, kw_only=True):
    """One way to cure a finding. `effect` says in a sentence what it does to training."""

    title: str
    safety: Safety
    effect: str = ""
    edits: tuple[Edit, ...] = ()
