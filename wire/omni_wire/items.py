"""Any value that a stage hands on, as bytes. A head that only serves HTTP never opens one."""

from typing import Any

import msgspec
import numpy as np

_ARRAY = 1


def _encode_other(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):  # A subclass of it.
        return str.__str__(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return msgspec.msgpack.Ext(
            _ARRAY, msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes()))
        )
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent")


def _decode_array(code: int, data: memoryview) -> Any:
    dtype, shape, content = msgspec.msgpack.decode(data, type=tuple[str, tuple[int, ...], bytearray])
    return np.frombuffer(content, dtype).reshape(shape)


pack_item = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
unpack_item = msgspec.msgpack.Decoder(ext_hook=_decode_array).decode
