"""The tile sizes of the Triton gemm. They are fixed, because autotuning would make the summation order vary."""

from quantmill.backends.gpu.matmul_planning import GemmTiling

STEP_CODES = 128
# Maps the token count to a program's (row_count, token_count, warp_count, stage_count, min_grid).
_TILINGS = {16: (64, 16, 4, 4, 400), 32: (64, 32, 4, 4, 400), 64: (64, 64, 4, 3, 200), 128: (64, 64, 4, 3, 200)}


def choose_gemm_tiling(bits: int, token_count: int) -> GemmTiling | None:
    """`token_count` is a power of two. Returns None above 128, where the weight is dequantized for torch's matmul."""
    if not (tiling := _TILINGS.get(max(token_count, 16))):
        return None
    return GemmTiling(*tiling[:4], STEP_CODES, tiling[4])
