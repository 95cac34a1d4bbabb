// Rounds one tile with feedback along both axes, in one warp. backends/feedback.py describes the buffers. Within a
// block, each lane evaluates one candidate scale. Everywhere else, the lanes process different columns.

static_assert(config::thread_count == 32);

// The tile's current row. The padding of the [column][candidate] arrays prevents bank conflicts along a candidate.
struct RowState {
  float errors[MAX_FEEDBACK_TILE_EDGE], mixed_errors[MAX_FEEDBACK_TILE_EDGE], values[MAX_FEEDBACK_TILE_EDGE];
  float optimum[config::width], rounded[config::width][33], block_errors[config::width][33];
};

// Returns `total` plus the products of `count` coefficients and the items that are `stride` apart, added in order.
DEVICE float add_products(float total, const float* coefficients, const float* items, Index stride, unsigned count) {
#pragma unroll 8
  for (unsigned index = 0; index < count; index++) total += coefficients[index] * items[index * stride];
  return total;
}

// Rounds the block from column `start` of the tile, whose first column is `first_col`. `offset` locates the block in
// the weight. All lanes must call it. Returns the lane of the best candidate.
DEVICE unsigned round_block(RowState& state, unsigned start, Index first_col, Index offset, const Arguments& args) {
  const float* factor = static_cast<const float*>(args.column_factor) + (first_col + start) * (args.col_count + 1);
  const float* importance = static_cast<const float*>(args.importance) + first_col + start;
  float* scales = static_cast<float*>(args.scales);
  unsigned lane = threadIdx.x, amax = 0;
  auto get_minimum = [](unsigned a, unsigned b) { return min(a, b); };
  for (unsigned col = lane; col < args.block_cols; col += 32)
    if (state.errors[start + col] != 0) amax = max(amax, __float_as_uint(state.optimum[col]) & MAGNITUDE_MASK);
  amax = ~reduce_over_group<32>(~amax, get_minimum);
  float global_scale = get_global_scale(args), cost = 0,
        amax_target = args.search_format.first_target + (lane - 1.0f) * args.search_format.target_step;
  Scale absmax_scale = compute_scale(amax, args.code_format.half_range, global_scale, args.scale_format),
        candidate = lane ? compute_scale(amax, amax_target, global_scale, args.scale_format) : absmax_scale;
  for (unsigned col = 0; col < args.block_cols; col++) {
    float scale = config::has_scale_input ? scales[offset + col] : candidate.effective, target = state.optimum[col];
#pragma unroll 8
    for (unsigned earlier_col = 0; earlier_col < col; earlier_col++)
      target += state.block_errors[earlier_col][lane] * factor[earlier_col * args.col_count + col];
    float quotient = target * fminf(1 / scale, F32_MAX),
          nearest = state.errors[start + col] == 0 ? 0 : round_quotient(quotient, args.code_format);
    cost += (quotient - nearest) * (quotient - nearest) * importance[col];
    state.rounded[col][lane] = nearest * scale;
    state.block_errors[col][lane] = state.optimum[col] - nearest * scale;
  }
  if (config::has_scale_input) return 0;
  // Costs are not negative, so their bits have the same order.
  float ratio = candidate.effective / absmax_scale.effective;
  unsigned cost_bits = __float_as_uint(cost * (ratio * ratio)),
           min_bits = reduce_over_group<32>(cost_bits, get_minimum),
           best = reduce_over_group<32>(cost_bits == min_bits ? lane : 32, get_minimum);
  if (lane == best) scales[offset / args.block_cols] = decode_scale(candidate.code, args.scale_format);
  return best;
}

KERNEL(feedback) {
  __shared__ RowState state;
  float *errors = static_cast<float*>(args.errors), *mixed_errors = static_cast<float*>(args.mixed_errors),
        *values = static_cast<float*>(args.values);
  Index group = blockIdx.x / args.tiles_per_group, row_tile = args.first_row_tile + blockIdx.x % args.tiles_per_group,
        first_row = row_tile * args.tile_rows, first_col = (args.diagonal - row_tile) * args.tile_cols,
        tile_offset = (group * args.row_count + first_row) * args.col_count + first_col;
  unsigned lane = threadIdx.x, height = min(args.tile_rows, args.row_count - first_row),
           width = min(args.tile_cols, args.col_count - first_col);
  const float* column_factor = static_cast<const float*>(args.column_factor) + first_col * (args.col_count + 1);
  for (unsigned row = 0; row < height; row++) {
    Index offset = tile_offset + row * args.col_count;
    const float* coefficients = static_cast<const float*>(args.row_factor) +
                                (group * args.row_count + first_row + row) * args.row_count + first_row;
    // A lane reads only those errors of earlier rows that it wrote itself.
    for (unsigned col = lane; col < width; col += 32) {
      state.errors[col] = errors[offset + col], state.values[col] = values[offset + col];
      state.mixed_errors[col] =
          add_products(mixed_errors[offset + col], coefficients, errors + tile_offset + col, args.col_count, row);
    }
    __syncwarp();
    for (unsigned start = 0; start < width; start += args.block_cols) {
      for (unsigned col = start + lane; col < start + args.block_cols; col += 32)
        state.optimum[col - start] = add_products(state.mixed_errors[col] + state.values[col], state.mixed_errors,
                                                  column_factor + col, args.col_count, start);
      __syncwarp();
      unsigned best = round_block(state, start, first_col, offset + start, args);
      __syncwarp();
      for (unsigned col = start + lane; col < start + args.block_cols; col += 32) {
        float value = state.values[col] = state.rounded[col - start][best];
        state.errors[col] -= value, state.mixed_errors[col] -= value;
      }
      __syncwarp();
    }
    for (unsigned col = lane; col < width; col += 32) {
      errors[offset + col] = state.errors[col], values[offset + col] = state.values[col];
      mixed_errors[offset + col] = state.mixed_errors[col];
    }
  }
}
