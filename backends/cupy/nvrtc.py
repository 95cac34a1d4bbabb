"""Compiles CUDA source with NVRTC, which needs no GPU.

CuPy's own compile step always appends `-ftz=true`, which would flush subnormals and change the bytes.
"""

from typing import Any

from cuda.bindings import nvrtc

from quantmill.formats.errors import BackendError

_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true")
# From this compute capability on, the fp4 conversion requires an architecture-specific target such as sm_100a.
_MIN_ARCH_SPECIFIC_SM = 100


def get_version() -> str:
    return ".".join(map(str, _unwrap_result(nvrtc.nvrtcVersion())))


def compile_source(source: str, sm: int) -> tuple[bytes, str]:
    """Returns the cubin and its PTX."""
    target = f"--gpu-architecture=sm_{sm}{'a' if sm >= _MIN_ARCH_SPECIFIC_SM else ''}"
    options = [option.encode() for option in (*_OPTIONS, target)]
    (program,) = _unwrap_result(nvrtc.nvrtcCreateProgram(source.encode(), b"quantmill.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BackendError(f"NVRTC failed: {_get_output(program, 'ProgramLog').decode().rstrip(chr(0))}")
        return _get_output(program, "CUBIN"), _get_output(program, "PTX").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _get_output(program: Any, output_name: str) -> bytes:
    (size,) = _unwrap_result(getattr(nvrtc, f"nvrtcGet{output_name}Size")(program))
    content = bytearray(size)
    _unwrap_result(getattr(nvrtc, f"nvrtcGet{output_name}")(program, content))
    return bytes(content)


def _unwrap_result(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BackendError(f"NVRTC failed with status {result[0]!r}")
    return result[1:]
