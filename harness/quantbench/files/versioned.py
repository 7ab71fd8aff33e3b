"""The one way to open a file that an earlier release may have saved: its version, its migrations, its damage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from quantbench.errors import InputError
from quantbench.files.jsonfile import read_object
from quantbench.files.schema import WrongField

VERSION_FIELD = "quantbench_format"

Value = TypeVar("Value")
Fields = dict[str, Any]


@dataclass(frozen=True)
class FileFormat(Generic[Value]):
    """A kind of stored file. To change it, add a migration here and a sample under fixtures/."""

    parse: Callable[[Fields], Value]  # of the newest version. Raises WrongField
    damage: str  # as in "PATH is a damaged plan"
    fix: str = "mend that field, or delete the file"
    migrations: Sequence[Callable[[Fields], Fields]] = ()  # from version 1 to 2, from 2 to 3, and so on

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamped(self, fields: Fields) -> Fields:
        return {VERSION_FIELD: self.version, **fields}

    def read(self, path: Path) -> Value:
        return self.open(path, read_object(path))

    def open(self, path: Path, stored: Fields) -> Value:
        """A file whose JSON is already parsed."""
        version = stored.get(VERSION_FIELD)
        if type(version) is not int or version < 1:
            raise InputError(f"{path} was not saved by quantbench: check the path, or move the file away and save anew")
        if version > self.version:
            raise InputError(f"{path} has format {version}, and this release reads up to {self.version}: upgrade")
        try:
            return self.parse(self._migrated(stored, version))
        except WrongField as error:
            raise InputError(f"{path} {self.damage} ({error}): {self.fix}") from None

    def _migrated(self, stored: Fields, version: int) -> Fields:
        try:
            for migrate in self.migrations[version - 1 :]:
                stored = migrate(stored)
        # A migration runs before the fields are checked.
        except KeyError as error:
            raise WrongField(f"{error.args[0]} is missing") from None
        except (TypeError, AttributeError):
            raise WrongField(f"it is not laid out as format {version} was") from None
        return stored | {VERSION_FIELD: self.version}
