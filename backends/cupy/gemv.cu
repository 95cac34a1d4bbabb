// out = x @ W.T + bias for up to config::height tokens. A warp processes config::tile_count rows of W and one split of
// K. Each lane processes config::width codes per iteration.

KERNEL(gemv) {
  Index warp = (Index(blockIdx.x) * config::thread_count + threadIdx.x) / 32, lane = threadIdx.x % 32;
  Index first_row = warp % args.row_group_count * config::tile_count, split = warp / args.row_group_count,
        col_count = args.row_vectors * VECTOR_WIDTH;
  Index rows[config::tile_count], scale_offsets[config::tile_count];
  float accumulators[config::tile_count][config::height] = {};
#pragma unroll
  for (int r = 0; r < config::tile_count; r++) {
    rows[r] = min(first_row + r, args.row_count - 1);  // Out-of-bounds rows are clamped to the last row.
    scale_offsets[r] = rows[r] / args.block_rows * args.scale_cols;
  }
  Index split_k_size = args.split_k_vectors * VECTOR_WIDTH, end = min((split + 1) * split_k_size, col_count);
  for (Index col = split * split_k_size + lane * config::width; col < end; col += 32 * config::width) {
    AlignedVector<unsigned, config::width * config::bits / 32> words[config::tile_count];
    float scales[config::tile_count];
#pragma unroll
    for (int r = 0; r < config::tile_count; r++) {
      words[r] = static_cast<const decltype(+words)>(args.data)[(rows[r] * col_count + col) / config::width];
      scales[r] = load_effective_scale(scale_offsets[r] + (col >> args.block_shift), args);
    }
#pragma unroll
    for (int start = 0; start < config::width; start += 8) {
      float weights[config::tile_count][8];
#pragma unroll
      for (int item = 0; item < 8 * config::tile_count; item++) {
        int r = item / 8, index = start + item % 8;
        weights[r][item % 8] =
            decode_code(words[r].items[index * config::bits / 32], index % (32 / config::bits), args.code_format) *
            scales[r];
      }
#pragma unroll
      for (int token = 0; token < config::height; token++) {
        Index offset = min(Index(token), args.token_count - 1) * col_count + col + start;
        auto x = static_cast<const AlignedVector<unsigned, 8 * sizeof(Element) / 4>*>(args.tensor)[offset / 8];
#pragma unroll
        for (int item = 0; item < 8 * config::tile_count; item++)
          accumulators[item / 8][token] =
              fmaf(weights[item / 8][item % 8], get_element(x, item % 8), accumulators[item / 8][token]);
      }
    }
  }
#pragma unroll
  for (int pair = 0; pair < config::tile_count * config::height; pair++) {
    Index r = pair % config::tile_count, token = pair / config::tile_count;
    float sum = accumulators[r][token];
#pragma unroll
    for (int lane_mask = 1; lane_mask < 32; lane_mask *= 2) sum += __shfl_xor_sync(FULL_WARP_MASK, sum, lane_mask);
    if (lane > 0 || first_row + r >= args.row_count || token >= args.token_count || split >= args.split_count) continue;
    Index offset = token * args.row_count + first_row + r;
    if (args.split_count == 1) store_output(sum, offset, first_row + r, args);
    else static_cast<float*>(args.partial_sums)[split * args.token_count * args.row_count + offset] = sum;
  }
}
