"""What the text of one cell means: a number, a missing value, a yes or no, a date."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable

# What databases, data frames, spreadsheets, SPSS, MATLAB, Stata and SAS write, case-folded.
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "?", ".", "\\n", "$null$"}
    | {"#n/a", "#na", "#n/d", "#nv", "#n/b", "<missing>", "<undefined>"}
    | {"#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#spill!", "#calc!", "#error!"}
    | {"#wert!", "#zahl!", "#bezug!", "#valeur!", "#valor!", "#\xa1valor!", "#\xa1div/0!"}
    | {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}
)
# Among numbers these mean missing. Among labels they are levels, as in "treatment: none".
NO_NUMBER = MISSING | {
    *("none", "missing", "-", "--", "\u2013", "\u2014", "..", "*", "nat"),
    *("-nan", "nan(ind)", "-nan(ind)", "1.#qnan", "-1.#ind"),
}

YES_NO_WORDS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
YES_NO = YES_NO_WORDS | {"y": "yes", "t": "yes", "1": "yes", "n": "no", "f": "no", "0": "no"}

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\ufeff]")
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c\xa0\u202f\u2009\u2019", "--+.,   '")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{2,4}}|(?:19|20)\d\d-[01]\d"
    rf"|\d\d?[ -]{_MONTH}[ ,-]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}|\d\d?:\d\d(?::[\d.]+)?)"
    r"(?:[ t,].*)?",
    re.IGNORECASE,
)


def _numeral(mark: str, groups: str) -> re.Pattern[str]:
    # The middle groups have two digits in India: 12,34,567.
    whole = rf"(?:\d+|(?!0)\d{{1,3}}([{groups}])(?:\d{{2,3}}\1)*\d{{3}})"
    exponent = r"(?:[eE][+-]?\d+|[dD][+-]\d\d+)"  # Fortran writes 1.5D+02.
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+){exponent}?")


_NUMERALS = {".": _numeral(".", ", '"), ",": _numeral(",", ". '")}


def tidy(text: str) -> str:
    """The text without padding or invisible characters, in one Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).split())


def key(text: str) -> str:
    """Equal for names that mean the same."""
    return tidy(text).casefold()


def parse_number(text: str, mark: str | None) -> float | None:
    """The finite number written with this decimal mark. With no mark, if it has one reading."""
    if mark is None:
        found = readings(text)
        return found.pop() if len(found) == 1 else None
    text = text.strip()
    if not text.isascii():
        text = text.translate(_SIGNS)
    match = _NUMERALS[mark].fullmatch(text)
    if match is None:
        return None
    text = text.replace(match[1], "") if match[1] else text
    value = float(text.replace(",", ".").lower().replace("d", "e"))
    return value if math.isfinite(value) else None


def readings(text: str) -> set[float]:
    """The values of the text under either decimal mark: two for 1,234."""
    return {value for mark in ".," if (value := parse_number(text, mark)) is not None}


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text.strip()) is not None


def quoted(text: str) -> str:
    """A user's text, safe and short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def first_few(names: Iterable[str], most: int = 20) -> str:
    """A list that is short enough for a message."""
    every = list(names)
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)
