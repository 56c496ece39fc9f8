"""A checksum of a tensor's bytes, computed on its device. It is Freivalds' fingerprint.

The bytes are read as rows of 16,384 int8, and multiplied by a fixed random matrix of 16 columns:

    sums[row, column] = sum(bytes[row, i] * keys[i, column] for i in range(16_384))

That reads each byte once, and leaves 64 bytes of each row. The sums are exact in int32, so no
order of addition can change them. Two rows that differ agree in a column with a chance of at most
2**-8, and so in all with 2**-128. The sums are folded again in the same way, and the host takes
the SHA-256 of the little that is left. Only a model made to collide with another would.
"""

import functools
import hashlib
from collections.abc import Iterator

import torch

_ROW, _COLUMNS = 16_384, 16
# cuBLAS multiplies int8 only from 17 rows up, and from aligned addresses.
_TILE, _ALIGNMENT = 32 * _ROW, 16
# The most bytes that are folded at once in place, and that are copied at once to be folded.
_MAX_IN_PLACE, _MAX_COPY = 1 << 30, 16 << 20


def checksum(tensor: torch.Tensor) -> bytes:
    """It takes about 16 MiB on the device at most, whatever the tensor's size and strides."""
    digest = hashlib.sha256(repr((tensor.dtype, tuple(tensor.shape), tensor.stride())).encode())
    # In the order of memory, a transposed weight is contiguous.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    # Torch cannot copy every narrow float.
    bits = tensor.view(torch.int8) if tensor.element_size() == 1 else tensor
    for rest in _pieces(bits.permute(order)):
        while whole := len(rest) - len(rest) % _TILE:
            digest.update(rest[whole:].cpu().numpy().data)
            sums = torch._int_mm(rest[:whole].view(-1, _ROW), _keys(rest.device))
            rest = sums.flatten().view(torch.int8)
        digest.update(rest.cpu().numpy().data)
    return digest.digest()


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's bytes, in order, as aligned vectors of int8."""
    if not tensor.numel():
        return
    is_in_place = tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
    limit = _MAX_IN_PLACE if is_in_place else _MAX_COPY
    if tensor.nbytes <= limit:
        whole = tensor if is_in_place else tensor.clone(memory_format=torch.contiguous_format)
        yield whole.as_strided((whole.numel(),), (1,)).view(torch.int8)
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        for part in torch.split(tensor, max(limit // tensor[0].nbytes, 1)):
            yield from _pieces(part)


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    """They come from a hash function, since torch's generators differ by device and release."""
    keys = bytearray(hashlib.shake_128(b"kvtide").digest(_ROW * _COLUMNS))
    return torch.frombuffer(keys, dtype=torch.int8).view(_COLUMNS, _ROW).to(device).t()
