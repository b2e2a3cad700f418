"""A stand-in `libcuda.so.1`, written without a compiler.

vLLM's extensions link against the driver. With the stub they load and register their real op
schemas, and every driver call answers "stub library".
"""

import ctypes
import glob
import mmap
import os
import platform
import re
import struct

from vmend.rehearsal.worker.seams import UnrehearsableError

_SONAME = b"libcuda.so.1"
_STUB_LIBRARY = 34  # the driver's own error code for this
_MACHINES = {  # e_machine, and the code of `return _STUB_LIBRARY`
    "x86_64": (62, struct.pack("<BIB", 0xB8, _STUB_LIBRARY, 0xC3)),
    "aarch64": (183, struct.pack("<II", 0x52800000 | _STUB_LIBRARY << 5, 0xD65F03C0)),
}
_ALWAYS = {b"cuDriverGetVersion", b"cuGetProcAddress_v2", b"cuInit"}
_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_PAGE = 1 << 16


def load_stub(vllm_folder: str) -> None:
    if platform.system() != "Linux" or platform.machine() not in _MACHINES:
        raise UnrehearsableError("a rehearsal needs Linux on x86-64 or AArch64")
    symbols = set(_ALWAYS)
    for pattern in ("*.so", "*/*.so", "third_party/*/*.so"):
        for library in glob.glob(os.path.join(glob.escape(vllm_folder), pattern)):
            symbols |= driver_symbols(library)
    # Keep the descriptor open: a later library with the same path would be taken for this one.
    descriptor = os.memfd_create(_SONAME.decode())
    os.write(descriptor, build_stub(sorted(symbols), platform.machine()))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", ctypes.RTLD_GLOBAL)


def driver_symbols(library: str) -> set[bytes]:
    """The driver functions that a shared library names."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
            header = _HEADER.unpack_from(elf)
            table, count = header[6], header[12]
            sections = [_SECTION.unpack_from(elf, table + i * _SECTION.size) for i in range(count)]
            dynamic_symbols = next(section for section in sections if section[1] == 11)
            start, size = sections[dynamic_symbols[6]][4:6]
            return set(re.findall(rb"(?<=\0)cu[A-Z]\w+", elf[start : start + size]))
    except (OSError, ValueError, IndexError, StopIteration, struct.error):
        return set()


def build_stub(symbols: list[bytes], machine: str) -> bytes:
    """The smallest shared object that exports `symbols`, all as one function."""
    machine_number, code = _MACHINES[machine]
    image = bytearray(_HEADER.size + 4 * _SEGMENT.size)

    def place(data: bytes) -> int:
        image.extend(bytes(-len(image) % 8) + data)
        return len(image) - len(data)

    function = place(code)
    names = b"\0" + b"\0".join([_SONAME, *symbols]) + b"\0"
    entries = [
        _SYMBOL.pack(names.index(b"\0" + name + b"\0") + 1, 0x12, 0, 1, function, len(code))
        for name in symbols
    ]
    # A hash table of one bucket, whose chain runs from the last symbol down to the first.
    count = len(symbols)
    chain = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))
    tags = {  # DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_NULL
        14: 1,
        4: place(chain),
        5: place(names),
        6: place(bytes(_SYMBOL.size) + b"".join(entries)),
        10: len(names),
        11: _SYMBOL.size,
        0: 0,
    }
    dynamic = place(b"".join(struct.pack("<QQ", *tag) for tag in tags.items()))
    size, address = len(image) - dynamic, dynamic + _PAGE
    identity = b"\x7fELF\x02\x01\x01"
    sizes = (_HEADER.size, _SEGMENT.size, 4, _SECTION.size, 0, 0)
    headers = [
        _HEADER.pack(identity, 3, machine_number, 1, 0, _HEADER.size, 0, 0, *sizes),
        _SEGMENT.pack(1, 5, 0, 0, 0, dynamic, dynamic, _PAGE),  # code and tables: read, execute
        _SEGMENT.pack(1, 6, dynamic, address, address, size, size, _PAGE),  # read, write
        _SEGMENT.pack(2, 6, dynamic, address, address, size, size, 8),  # PT_DYNAMIC
        _SEGMENT.pack(0x6474E551, 6, 0, 0, 0, 0, 0, 16),  # a stack that is not executable
    ]
    image[:function] = b"".join(headers)
    return bytes(image)
