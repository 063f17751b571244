"""Reads the memory beneath tensors and NumPy arrays by its address."""

from __future__ import annotations

import ctypes
import mmap
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..program.objects.peek import is_a
from .checksum import checksums

_CRC_BELOW = 2**18


class ArrayBlock(NamedTuple):
    root: Any  # the array that the others are views of
    address: int
    size: int
    foreign: bool  # other code owns the memory and may have freed it, so it is not read before a cell


def raw(storage: UntypedStorage) -> Tensor:
    """All of a storage, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_bytes(address: int, size: int) -> Any:
    """A view, which needs no NumPy. The caller keeps the owner alive."""
    return (ctypes.c_char * size).from_address(address) if size else b""


def host_checksum(address: int, size: int) -> int:
    data = host_bytes(address, size)
    if size < _CRC_BELOW or address % 8:
        return zlib.crc32(data)
    return checksums([torch.frombuffer(data, dtype=torch.uint8)])[0]


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def block_of(array: Any) -> ArrayBlock:
    """Raises ValueError if the memory is a mapping that has been closed."""
    ndarray: Any = type(array).__mro__[-2]
    root = array
    while is_a(base := ndarray.base.__get__(root), ndarray):
        root = base
    if type(base) is mmap.mmap and base.closed:
        raise ValueError("its memory map is closed")
    root = root if type(root).__module__ == "numpy" and type(root).__name__ in ("ndarray", "memmap") else array
    reaches = [stride * (length - 1) for stride, length in zip(root.strides, root.shape, strict=True)]
    before = sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + root.itemsize if root.size else 0
    foreign = base is not None and not is_a(base, bytes, bytearray, Tensor)
    return ArrayBlock(root, address_of(root) + before, size, foreign)
