"""Reads the memory beneath tensors and NumPy arrays by its address, and computes its checksum where it lies."""

import ctypes
import itertools
import mmap
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..program.objects.peek import is_a

_CRC_BELOW = 2**18
_COLUMNS = 1021  # a prime, so that rows do not line up with the tensor's own
_BATCH_WORDS = 2**18
_ODD = 0x2545F4914F6CDD1D


class ArrayBlock(NamedTuple):
    root: Any  # the array that the others are views of
    address: int
    size: int
    foreign: bool  # other code owns the memory and may have freed it, so it is not read before a cell


def raw(storage: UntypedStorage) -> Tensor:
    """Returns all of a storage as a tensor of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_bytes(address: int, size: int) -> Any:
    """Returns a view of host memory, without NumPy. The caller keeps the memory's owner alive."""
    return (ctypes.c_char * size).from_address(address) if size else b""


def bytes_of(tensor: Tensor) -> bytes:
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def block_of(array: Any) -> ArrayBlock:
    """Finds the memory that an array is a view of. Raises ValueError if that is a mapping that has been closed."""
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


def host_checksum(address: int, size: int) -> int:
    data = host_bytes(address, size)
    if size < _CRC_BELOW or address % 8:
        return zlib.crc32(data)
    return checksums([torch.frombuffer(data, dtype=torch.uint8)])[0]


def checksums(raws: list[Tensor]) -> list[int]:
    """Computes a checksum of each tensor of bytes, on the one device that has them all. None may be empty.

    Each is read as a table of 64-bit words, whose row and column sums change with any single write and with nearly any
    reordering. The sums are scrambled by position and added up, so only eight bytes for each cross to the host.
    """
    results: list[int] = []
    batch: list[list[Tensor]] = []
    words = 0
    for each in raws:
        batch.append(_row_and_column_sums(each))
        words += sum(map(len, batch[-1]))
        if words >= _BATCH_WORDS or len(results) + len(batch) == len(raws):
            results += _scrambled_totals(batch).tolist()
            batch, words = [], 0
    return results


def _row_and_column_sums(data: Tensor) -> list[Tensor]:
    whole = len(data) // 8 * 8
    words, parts = data[:whole].view(torch.int64), []
    if (rows := len(words) // _COLUMNS) > 1:
        table = words[: rows * _COLUMNS].view(rows, _COLUMNS)
        words, parts = words[rows * _COLUMNS :], [table.sum(0), table.sum(1)]
    return [*parts, words] + ([data[whole:].long()] if whole < len(data) else [])


def _scrambled_totals(batch: list[list[Tensor]]) -> Tensor:
    lengths = [sum(map(len, parts)) for parts in batch]
    words = torch.cat([part for parts in batch for part in parts])
    positions = torch.arange(1, max(lengths) + 1, device=words.device) * _ODD
    words += torch.cat([positions[:length] for length in lengths])
    for _ in range(2):
        words ^= (words >> 32) & 0xFFFFFFFF
        words *= _ODD
    totals = words.cumsum(0)
    ends = torch.stack([totals[end - 1] for end in itertools.accumulate(lengths)])
    return ends.diff(prepend=ends.new_zeros(1))
