"""The base of every group of options.

A field is a key of the network file and, if it has a description, the option of the same name.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    # A class that sets this makes its own fields keys, which `--help` lists under it.
    title: ClassVar[str]
    # Whether a study with no use for these keys notes that, so that one command can try several
    # algorithms. Otherwise it refuses them.
    harmless: ClassVar[bool] = False

    @classmethod
    def of(cls, keys: Mapping[str, Any], **more: Any) -> Self:
        """From those of `keys` that are its fields. They have been checked already."""
        own = {key: value for key, value in keys.items() if key in cls.model_fields}
        return cls.model_construct(**(own | more))

    def as_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if not type(self).model_fields[key].exclude}

    def given(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        fields = type(self).model_fields
        return {
            key: value
            for key, value in self.as_keys().items()
            if value != fields[key].get_default(call_default_factory=True)
        }


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def locate(path: str | Path, info: ValidationInfo) -> Path:
    """A path in a network file starts from that file's folder. A study has no folder."""
    folder: Path | None = (info.context or {}).get("folder", Path())
    if folder is None:
        raise ValueError("a study cannot name a path")
    return folder / Path(path).expanduser()


def _locate_source(source: str, info: ValidationInfo) -> str:
    return source if source in NAMED_SOURCES else str(locate(source, info))


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


NAMED_SOURCES = ("demo", "mnist")
Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Location = Annotated[Path, AfterValidator(locate)]
Source = Annotated[str, AfterValidator(_locate_source)]
Sources = Annotated[tuple[Source, ...], BeforeValidator(_listed)]
