"""Memory for machine code. It is never writable and executable at once, and stays until the process ends."""

from __future__ import annotations

import ctypes
import mmap
import sys

from hybrid.ir.base.errors import DeviceError

_REFUSAL = "the system does not let this process run generated code"

if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _READ_WRITE, _EXECUTE_READ, _THIS_PROCESS = 0x3000, 0x04, 0x20, ctypes.c_void_p(-1)
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.restype = ctypes.c_void_p
    LIBRARIES = [ctypes.pythonapi, ctypes.CDLL("ucrtbase"), ctypes.CDLL("ntdll")]

    def reserve(size: int) -> int:
        """The address of fresh pages."""
        if not (address := _kernel.VirtualAlloc(None, ctypes.c_size_t(size), _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise MemoryError(f"cannot allocate {size:,} bytes for code")
        return int(address)

    def seal(address: int, code: bytes) -> None:
        """Puts the code into reserved pages, which can then be run."""
        ctypes.memmove(address, code, len(code))
        span = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
        if not _kernel.VirtualProtect(*span, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32())):
            raise DeviceError(f"{_REFUSAL}: {ctypes.WinError(ctypes.get_last_error())}")
        _kernel.FlushInstructionCache(_THIS_PROCESS, *span)

else:
    _process = ctypes.CDLL(None, use_errno=True)
    LIBRARIES = [_process]

    def reserve(size: int) -> int:
        """The address of fresh pages."""
        pages = ctypes.c_char.from_buffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))  # workers may still run the code while Python exits
        return ctypes.addressof(pages)

    def seal(address: int, code: bytes) -> None:
        """Puts the code into reserved pages, which can then be run."""
        ctypes.memmove(address, code, len(code))
        span = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
        if _process.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise DeviceError(f"{_REFUSAL}: error {ctypes.get_errno()} from mprotect")
        if sys.platform == "darwin":  # Linux does this itself when a page first becomes executable
            _process.sys_icache_invalidate(*span)
