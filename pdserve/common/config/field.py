"""Settings are fields of small frozen dataclasses; the command line is generated from them."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    help: str
    aliases: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    secret: bool = False  # it can also be read from the file that `--field-name-file` names
    hidden: bool = False  # left out of --help

    @property
    def limits(self) -> str:
        """The allowed range in words, or nothing if there is none."""
        ends = {"at least": self.minimum, "at most": self.maximum}
        return " and ".join(f"{words} {end:.15g}" for words, end in ends.items() if end is not None)

    def allows(self, value: Any) -> bool:
        """The one check of limits, for flags, variables, the --config file and `LLM`."""
        return value is None or (
            (self.minimum is None or value >= self.minimum)
            and (self.maximum is None or value <= self.maximum)
        )


def setting(default: T, help: str, *aliases: str, **details: Any) -> T:
    """Declare a dataclass field that becomes `--field-name`, `PDSERVE_FIELD_NAME` and a --config key.

    `details` are the other fields of `Setting`.
    """
    spec = Setting(help, aliases, **details)
    made: Any = field(default=default, repr=not spec.secret, metadata={"setting": spec})
    return made


def port_setting(default: T, help: str) -> T:
    return setting(default, help, minimum=0, maximum=65535)
