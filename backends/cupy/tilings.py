"""The tile sizes of the CUDA gemm."""

from quantmill.backends.gpu.matmul_planning import GemmTiling

# Maps the token count to a thread block's (row_count, warp_count, stage_count).
_TILINGS = {8: (32, 8, 2), 16: (32, 8, 2), 32: (32, 4, 1)}


def choose_gemm_tiling(bits: int, token_count: int) -> GemmTiling | None:
    """`token_count` is a power of two. Returns None above 32, where loading the activations would dominate."""
    token_count = max(token_count, 8)
    if token_count not in _TILINGS:
        return None
    row_count, warp_count, stage_count = _TILINGS[token_count]
    return GemmTiling(row_count, token_count, warp_count, stage_count, step_codes=512 // bits)
