"""The base of every group of settings.

A field is a key of the network file and, if it has a description, the option of the same name.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def locate(path: str | Path, info: ValidationInfo) -> Path:
    """A path in a network file starts from that file's folder."""
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / Path(path).expanduser()


def _locate_source(source: str, info: ValidationInfo) -> str:
    return source if source in NAMED_SOURCES else str(locate(source, info))


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


NAMED_SOURCES = ("demo", "mnist")

Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Location = Annotated[Path, AfterValidator(locate)]
Source = Annotated[str, AfterValidator(_locate_source)]
Sources = Annotated[tuple[Source, ...], BeforeValidator(_listed)]
