"""YAML made from data, in a form that Compose, Kubernetes and Prometheus all read alike."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from peer.provision.output import HEADER, File


class Inherited(dict[str, Any]):
    """Written once. A mapping takes over its entries by holding it under the key MERGE."""


class _MergeKey(str):
    pass


MERGE = _MergeKey("<<")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return not isinstance(data, Inherited)

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML leaves y, n, 1e3 and 0o7 bare, and Go's readers take them for truths and numbers.
    quoted = re.fullmatch(r"[yYnN]|[-+]?[.0-9][\w.+-]*", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "'" if quoted else None)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(Inherited, _Dumper.represent_dict)
_Dumper.add_representer(
    _MergeKey, lambda dumper, key: dumper.represent_scalar("tag:yaml.org,2002:merge", str(key))
)


def yaml_file(*documents: Mapping[str, Any], mode: int = 0o644, preface: str = "") -> File:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000, allow_unicode=True)
    return File(HEADER + preface + text, mode)
