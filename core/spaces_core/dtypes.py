"""The dtypes that can be published, by the names that torch gives them."""

from functools import cache

ITEMSIZE: dict[str, int] = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
        "float8_e8m0fnu float4_e2m1fn_x2",
        2: "uint16 int16 float16 bfloat16",
        4: "uint32 int32 float32 complex32",
        8: "uint64 int64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}

# A plain value is published as the bytes of its msgpack form, under a dtype of its own.
VALUE = "msgpack"
ITEMSIZE[VALUE] = 1

# For each item size, a dtype in which every bit pattern survives a copy by torch.
CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


@cache
def dtype_name(dtype: object) -> str:
    """The name of a torch dtype on the wire."""
    return str(dtype).removeprefix("torch.")


# A holder converts only between these dtypes, because all devices and releases round them alike.
_CASTABLE = ("float64", "float32", "float16", "bfloat16")


def narrows(source: str, target: str) -> bool:
    """Whether a holder may convert `source` to `target`, and would then send fewer bytes."""
    return source in _CASTABLE and target in _CASTABLE and ITEMSIZE[target] < ITEMSIZE[source]
