// out = x @ W.T + bias on tensor cores, with W in its stored layout, for up to config::height tokens. A thread block
// processes config::tile_count rows of W, and its warps split K.
//
// W is the A operand of mma.m16n8k16. The order of K inside an mma is arbitrary if both operands agree, so each thread
// decodes the 16 bytes that it loaded, and permutes its activations to match. W needs no repacking.

constexpr int ROW_TILES = config::tile_count / 16, TOKEN_TILES = config::height / 8,
              WARP_COUNT = config::thread_count / 32;
constexpr int WORD_CODES = 32 / config::bits, WORD_PAIRS = WORD_CODES / 2, VECTOR_CODES = 4 * WORD_CODES;
constexpr int STEP_CODES = 4 * VECTOR_CODES;  // The 4 threads that share a row load 64 contiguous bytes.
// The scale is applied to the float32 accumulator for blocks of at least one K step, otherwise to the weights.
constexpr bool SCALE_ROW = config::width == 0, SCALE_STEP = config::width == STEP_CODES,
               SCALE_WEIGHTS = !SCALE_ROW && !SCALE_STEP;
constexpr int VECTOR_SCALES = SCALE_ROW ? 0 : config::width < VECTOR_CODES ? VECTOR_CODES / config::width : 1;
constexpr bool IS_BF16 = config::dtype == Type::bf16;
constexpr unsigned BOTH_HALVES = 0x00010001, SIGN_BITS = 0x8000 * BOTH_HALVES;
using Vector = AlignedVector<unsigned, 4>;

DEVICE unsigned multiply_pair(unsigned a, unsigned b) { return fma_pair(a, b, SIGN_BITS); }
DEVICE unsigned subtract_pair(unsigned a, unsigned b) {
  return fma_pair(b, (IS_BF16 ? 0xBF80 : 0xBC00) * BOTH_HALVES, a);
}

// Returns the exact values of codes `pair` and `pair + WORD_PAIRS` of `word`, as two 16-bit floats.
DEVICE unsigned decode_pair(unsigned word, int pair, const CodeFormat& code_format) {
  if (!config::float_codes && config::bits == 8 && IS_BF16) {
    // bf16 has 7 mantissa bits: (128 + low bits) - (128 or 256).
    word >>= 8 * pair;
    return subtract_pair(mask_and_xor(word, 0x7F * BOTH_HALVES, 0x4300 * BOTH_HALVES),
                         mask_and_xor(word, 0x80 * BOTH_HALVES, 0x4300 * BOTH_HALVES));
  }
  if (!config::float_codes) {  // The code, with its sign bit flipped, becomes the mantissa of 128 (bf16) or 1024 (f16).
    constexpr unsigned OFFSET = ((IS_BF16 ? 0x4300 : 0x6400) | 1 << (config::bits - 1)) * BOTH_HALVES;
    return subtract_pair(mask_and_xor(word >> config::bits * pair, CODE_MASK * BOTH_HALVES, OFFSET), OFFSET);
  }
  // Moves the sign and the magnitude to their fields, then multiplies to correct the exponent's bias.
  constexpr int TARGET_MANTISSA_BITS = IS_BF16 ? 7 : 10, TARGET_BIAS = IS_BF16 ? 127 : 15;
  int shift = TARGET_MANTISSA_BITS - (23 - code_format.dropped_bits), bias = 128 - (code_format.smallest_normal >> 23);
  unsigned magnitudes = (CODE_MASK >> 1 << shift) * BOTH_HALVES, bits;
  if (config::bits == 4 && IS_BF16) {  // One integer multiplication does both shifts.
    bits = (word >> pair / 2 * 8 & (0xF << pair % 2 * 4) * BOTH_HALVES) * (0x1040 >> pair % 2 * 4) &
           (SIGN_BITS | magnitudes);
  } else {
    word <<= 16 - config::bits * (pair + 1);
    bits = (word & SIGN_BITS) | (word >> (16 - config::bits - shift) & magnitudes);
  }
  return multiply_pair(bits, ((2 * TARGET_BIAS - bias) << TARGET_MANTISSA_BITS) * BOTH_HALVES);
}

// Sets the high bit of each byte that encodes NaN or infinity, which `decode_pair` decodes as a finite value.
DEVICE unsigned mark_non_finite(unsigned word, const CodeFormat& code_format) {
  return (word & 0x7F7F7F7F) + (0x7F - (code_format.max_f16_bits >> (code_format.dropped_bits - 13))) * 0x01010101;
}

// Computes `pair * scale` as `pair + remainder`. `remainder` is needed only if config::splits_weights is set.
DEVICE void scale_pair(unsigned& pair, unsigned& remainder, float scale, const ScaleFormat& scale_format) {
  unsigned code = pair, high = IS_BF16 ? __byte_perm(__float_as_uint(scale), 0, 0x3232) : to_halves(scale, scale);
  pair = multiply_pair(code, high);
  remainder = fma_pair(code, high, pair ^ SIGN_BITS);
  unsigned low = __float_as_uint(scale - __uint_as_float(high << 16));
  if (scale_format.dropped_bits < 16) remainder = fma_pair(code, __byte_perm(low, 0, 0x3232), remainder);
}

KERNEL(gemm) {
  constexpr int THREAD_ROWS = 2 * ROW_TILES;  // Weight rows per thread.
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const Index first_row = Index(blockIdx.x) * config::tile_count;
  const Vector* row_data[THREAD_ROWS];
  Index scale_offsets[THREAD_ROWS];
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; r++) {
    // Out-of-bounds rows are clamped to the last row, and are not stored.
    Index row = min(first_row + 8 * r + group, args.row_count - 1);
    row_data[r] = static_cast<const Vector*>(args.data) + row * args.row_code_vectors;
    scale_offsets[r] = (args.block_rows == 1 ? row : row / args.block_rows) * args.scale_cols;
  }

  float accumulators[ROW_TILES][TOKEN_TILES][4] = {};
  unsigned non_finite_marks[THREAD_ROWS] = {};
  constexpr int WARP_VECTORS = 4 * config::stage_count;
  for (Index first_vector = WARP_VECTORS * warp; first_vector < args.row_code_vectors;
       first_vector += WARP_VECTORS * WARP_COUNT) {
    unsigned weights[config::stage_count][THREAD_ROWS][4] = {},
             scale_codes[config::stage_count][THREAD_ROWS][VECTOR_SCALES + SCALE_ROW];
#pragma unroll
    for (int item = 0; item < config::stage_count * THREAD_ROWS; item++) {
      int step = item / THREAD_ROWS, r = item % THREAD_ROWS;
      Index vector = first_vector + 4 * step + quad_lane,
            column = min(vector, args.row_code_vectors - 1) * VECTOR_CODES;
      load_streaming(weights[step][r], row_data[r] + min(vector, args.row_code_vectors - 1),
                     vector < args.row_code_vectors);
#pragma unroll
      for (int s = 0; s < VECTOR_SCALES; s++)
        scale_codes[step][r][s] = load_scale_code(
            args.scales, scale_offsets[r] + ((column + s * config::width) >> args.block_shift), args.scale_format);
    }
    // Keeps all loads in flight. Otherwise ptxas moves them down to their uses.
    __syncwarp();
#pragma unroll
    for (int step = 0; step < config::stage_count; step++) {
      // Out-of-bounds indices are clamped: the extra tokens are not stored, and the extra weights are zero.
      const Index vector = min(first_vector + 4 * step + quad_lane, args.row_code_vectors - 1);
      AlignedVector<unsigned, VECTOR_CODES / 2> activations[TOKEN_TILES];
#pragma unroll
      for (int tile = 0; tile < TOKEN_TILES; tile++) {
        Index token = min(Index(8 * tile + group), args.token_count - 1);
        activations[tile] =
            static_cast<const decltype(+activations)>(args.tensor)[token * args.row_code_vectors + vector];
      }
#pragma unroll
      for (int row_tile = 0; row_tile < ROW_TILES; row_tile++) {
        float step_sums[TOKEN_TILES][4] = {};
#pragma unroll
        for (int item = 0; item < 2 * WORD_PAIRS; item++) {
          // One mma takes two pairs from each of a thread's two rows.
          const int w = item / (WORD_PAIRS / 2), half = item % (WORD_PAIRS / 2);
          unsigned fragment[4], remainders[4];
#pragma unroll
          for (int f = 0; f < 4; f++) {
            int r = 2 * row_tile + f % 2;
            fragment[f] = decode_pair(weights[step][r][w], 2 * half + f / 2, args.code_format);
            if (config::float_codes && config::bits == 8)
              non_finite_marks[r] |= mark_non_finite(weights[step][r][w], args.code_format);
            if (SCALE_WEIGHTS) {
              float scale = decode_scale(scale_codes[step][r][w * VECTOR_SCALES / 4], args.scale_format);
              scale_pair(fragment[f], remainders[f], scale, args.scale_format);
            }
          }
#pragma unroll
          for (int tile = 0; tile < TOKEN_TILES; tile++) {
            const unsigned* pairs = activations[tile].items + w * WORD_PAIRS + half;
            unsigned b0 = __byte_perm(pairs[0], pairs[WORD_PAIRS / 2], 0x5410);
            unsigned b1 = __byte_perm(pairs[0], pairs[WORD_PAIRS / 2], 0x7632);
            multiply_accumulate(SCALE_STEP ? step_sums[tile] : accumulators[row_tile][tile], fragment, b0, b1);
            if (config::splits_weights) multiply_accumulate(accumulators[row_tile][tile], remainders, b0, b1);
          }
        }
#pragma unroll
        for (int item = 0; item < 4 * TOKEN_TILES * SCALE_STEP; item++) {
          float& sum = accumulators[row_tile][item / 4][item % 4];
          float scale = decode_scale(scale_codes[step][2 * row_tile + item % 4 / 2][0], args.scale_format);
          sum = fmaf(step_sums[item / 4][item % 4], scale, sum);
        }
      }
    }
  }

  float row_factors[THREAD_ROWS];
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; r++) {
    row_factors[r] =
        SCALE_ROW ? decode_scale(load_scale_code(args.scales, scale_offsets[r], args.scale_format), args.scale_format)
                  : 1;
    if (config::float_codes && config::bits == 8 &&
        reduce_over_group<4>(non_finite_marks[r], [](unsigned a, unsigned b) { return a | b; }) & 0x80808080)
      row_factors[r] = __uint_as_float(NAN_BITS);
  }
  // The warps' partial sums are added in a fixed order, so the result is deterministic.
  __shared__ float partial_sums[WARP_COUNT][config::height][config::tile_count + 4];
#pragma unroll
  for (int item = 0; item < ROW_TILES * TOKEN_TILES * 4; item++) {
    int row_tile = item / (4 * TOKEN_TILES), tile = item / 4 % TOKEN_TILES, c = item % 4, r = 2 * row_tile + c / 2;
    partial_sums[warp][8 * tile + 2 * quad_lane + c % 2][8 * r + group] =
        accumulators[row_tile][tile][c] * row_factors[r];
  }
  __syncthreads();
  for (Index index = threadIdx.x; index < config::tile_count * args.token_count; index += config::thread_count) {
    Index token = index / config::tile_count, row = first_row + index % config::tile_count;
    if (row >= args.row_count) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARP_COUNT; w++) sum += partial_sums[w][token][index % config::tile_count];
    store_output(sum * get_global_scale(args), token * args.row_count + row, row, args);
  }
}
