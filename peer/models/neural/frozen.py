"""The frozen parts of a module, and the features of a frozen backbone, computed once a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

_MOST_BYTES = 256 << 20
_BYTES_AN_ENTRY = 600  # its key and its tensor's header


@dataclass(frozen=True)
class FrozenPart:
    """A submodule with parameters and none to train, or else a `Sequential`'s first `layers`."""

    owner: nn.Module
    layers: tuple[nn.Module, ...] = ()

    @property
    def module(self) -> nn.Module:
        return nn.Sequential(*self.layers) if self.layers else self.owner

    @property
    def depth(self) -> int:
        """How many weight matrices it has. An embedding is as quick as any cache."""
        layers = (each for each in self.module.modules() if not isinstance(each, nn.Embedding))
        return sum(own.ndim > 1 for each in layers for own in each.parameters(recurse=False))


def frozen_parts(module: nn.Module) -> Iterator[FrozenPart]:
    """The largest ones. A dropout after the last frozen layer belongs to what is trained."""
    if not _is_trained(module):
        yield from [FrozenPart(module)] * _has_parameters(module)
        return
    children = list(module.children())
    if type(module) is nn.Sequential:
        first = list(takewhile(lambda each: not _is_trained(each), module))
        while first and not _has_parameters(first[-1]):
            first.pop()
        yield from [FrozenPart(module, tuple(first))] * bool(first)
        children = list(module)[len(first) :]
    for child in children:
        yield from frozen_parts(child)


def _is_trained(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


class FeatureCache:
    """Memoises the deepest frozen part row by row, under a hash of what it was given.

    So a row that is augmented at random never meets stale features. The cache gives up for good
    if it outgrows its room, if trained weights come before the part, or if rows affect each other.
    """

    def __init__(self, parts: Sequence[FrozenPart]) -> None:
        self._part = max(parts, key=lambda each: each.depth, default=FrozenPart(nn.Identity()))
        self._is_usable = self._part.depth > 1
        self.clear()

    def clear(self) -> None:
        self._rows: dict[bytes, list[torch.Tensor]] = {}
        self._structure: Any = None
        self._bytes = 0

    @contextmanager
    def in_use(self, training: bool) -> Iterator[None]:
        """From the first training on, so for validation rows too. Mere predictions keep none."""
        owner, layers = self._part.owner, self._part.layers
        if not (self._is_usable and (training or self._rows)) or "forward" in vars(owner):
            yield
            return
        cached = partial(self._features, self._part.module.forward)
        rest = nn.Sequential(*list(owner)[len(layers) :]) if layers else None  # type: ignore[call-overload]
        vars(owner)["forward"] = cached if rest is None else lambda batch: rest(cached(batch))
        try:
            yield
        finally:
            del vars(owner)["forward"]

    def _features(self, forward: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
        def of(rows: list[int]) -> Any:
            some, named = tree_map_only(torch.Tensor, lambda each: each[rows], (given, keywords))
            return forward(*some, **named)

        if self._is_usable:
            keys = _keys(given, keywords)
            new = {key: row for row, key in enumerate(keys) if key not in self._rows}
            self._is_usable = bool(keys) and (not new or self._add(new, of))
            if self._is_usable:
                columns = zip(*(self._rows[key] for key in keys), strict=True)
                return tree_unflatten([torch.stack(each) for each in columns], self._structure)
            self.clear()
        return forward(*given, **keywords)

    def _add(self, new: dict[bytes, int], of: Callable[[list[int]], Any]) -> bool:
        rows = list(new.values())
        # The part is then run as usual, where a failure of its own is reported.
        with suppress(Exception):
            leaves, structure = tree_flatten(of(rows))
            if any(len(each) != len(rows) or each.requires_grad for each in leaves):
                return False
            if not self._rows:
                alone = tree_flatten(of(rows[-1:]))[0]
                torch.testing.assert_close(alone, [e[-1:] for e in leaves], rtol=1e-3, atol=1e-4)
                self._structure = structure
            leaves = [each.clone() for each in leaves]  # a view would keep all that it is cut from
            self._rows |= {key: [each[at] for each in leaves] for at, key in enumerate(new)}
            self._bytes += sum(each.nbytes + _BYTES_AN_ENTRY * len(rows) for each in leaves)
            return structure == self._structure and self._bytes < _MOST_BYTES
        return False


def _keys(*arguments: Any) -> list[bytes]:
    """One a row, or none unless all tensors have the rows first and all else is a plain value."""
    leaves, structure = tree_flatten(arguments)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    others = [each for each in leaves if not isinstance(each, torch.Tensor)]
    if (
        len({each.shape[:1] for each in tensors}) != 1
        or any(each.requires_grad or not each.ndim or each.is_sparse for each in tensors)
        or not all(isinstance(each, int | float | str | None) for each in others)
    ):
        return []
    form = repr((structure, others, [(each.shape[1:], each.dtype) for each in tensors])).encode()
    hashes = [sha256(form) for _ in tensors[0]]
    for tensor in tensors:
        rows = tensor.reshape(len(tensor), -1).contiguous().view(torch.uint8).numpy(force=True)
        for own, row in zip(hashes, rows, strict=True):
            own.update(row)
    return [each.digest() for each in hashes]
