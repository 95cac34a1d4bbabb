// Kernels for matrix views. A thread block processes one square tile of a row-major tensor. Each thread processes a
// square fragment of the tile, which it transposes in registers. The tile's scales are in shared memory.

constexpr int FRAGMENT_EDGE = 8, FRAGMENTS_PER_ROW = TILE_EDGE / FRAGMENT_EDGE;
static_assert(config::thread_count == FRAGMENTS_PER_ROW * FRAGMENTS_PER_ROW);
// A warp's fragments are arranged so that its accesses fill whole sectors of both buffers.
#ifdef TILED_REPACK
constexpr int WARP_WIDTH = 8;
#else
constexpr int WARP_WIDTH = config::transposed_data ? 4 : 16;
#endif

// The origins of the calling thread's tile and fragment.
struct TilePosition {
  Index batch, tile_row, tile_col, col_count;
  int row_in_tile, col_in_tile;

  DEVICE explicit TilePosition(const Arguments& args) : col_count(args.row_vectors * VECTOR_WIDTH) {
    Index col_tile_count = (col_count - 1) / TILE_EDGE + 1, row_tile_count = (args.row_count - 1) / TILE_EDGE + 1;
    batch = blockIdx.x / col_tile_count / row_tile_count;
    tile_row = blockIdx.x / col_tile_count % row_tile_count * TILE_EDGE;
    tile_col = blockIdx.x % col_tile_count * TILE_EDGE;
    constexpr int WARPS_PER_ROW = FRAGMENTS_PER_ROW / WARP_WIDTH;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    row_in_tile = (warp / WARPS_PER_ROW * (32 / WARP_WIDTH) + lane / WARP_WIDTH) * FRAGMENT_EDGE;
    col_in_tile = (warp % WARPS_PER_ROW * WARP_WIDTH + lane % WARP_WIDTH) * FRAGMENT_EDGE;
  }

  DEVICE Index get_row() const { return tile_row + row_in_tile; }
  DEVICE Index get_col() const { return tile_col + col_in_tile; }
  DEVICE bool has_row(int row, const Arguments& args) const {
    return get_row() + row < args.row_count && get_col() < col_count;
  }
};

// A fragment's codes in the layout of `data`, as contiguous segments.
template <bool packed_rows, bool transposed>
struct PackedFragment {
  // A segment is parallel to the packed axis, or perpendicular to it with one whole word per position.
  static constexpr bool IS_PARALLEL = packed_rows == transposed;
  static constexpr int WORD_CODES = IS_PARALLEL ? 1 : config::codes_per_word,
                       SEGMENT_COUNT = FRAGMENT_EDGE / WORD_CODES;
  static constexpr int SEGMENT_BYTES = FRAGMENT_EDGE * WORD_CODES * config::bits / 8;
  using Segment = AlignedVector<unsigned, (SEGMENT_BYTES + 3) / 4>;
  Segment segments[SEGMENT_COUNT] = {};

  // Whether consecutive codes of a segment are adjacent in a column rather than in a row.
  static constexpr bool HAS_VERTICAL_PAIRS = WORD_CODES > 1 ? packed_rows : transposed;
  DEVICE static int get_segment(int row, int col) { return (transposed ? col : row) / WORD_CODES; }
  DEVICE static int get_bit(int row, int col) {
    return ((transposed ? row : col) * WORD_CODES + (transposed ? col : row) % WORD_CODES) * config::bits;
  }

  DEVICE unsigned get_word(int row, int col) const {
    return segments[get_segment(row, col)].items[get_bit(row, col) / 32];
  }
  DEVICE static int get_code_index(int row, int col) { return get_bit(row, col) % 32 / config::bits; }
  DEVICE void insert_codes(int row, int col, unsigned codes) {
    segments[get_segment(row, col)].items[get_bit(row, col) / 32] |= codes << get_bit(row, col) % 32;
  }

  // Loads or stores the segments that are in bounds. The strides are in bytes.
  template <bool is_store>
  DEVICE void transfer_segments(void* data, Index batch_stride, Index leading_stride, const TilePosition& position,
                                const Arguments& args) {
    Index first_segment = (transposed ? position.get_col() : position.get_row()) / WORD_CODES;
    Index segment_offset = (transposed ? position.get_row() : position.get_col()) / FRAGMENT_EDGE * SEGMENT_BYTES;
#pragma unroll
    for (int segment = 0; segment < SEGMENT_COUNT; segment++) {
      if (!position.has_row(transposed ? 0 : segment * WORD_CODES, args)) continue;
      void* address = static_cast<char*>(data) +
                      (position.batch * batch_stride + (first_segment + segment) * leading_stride + segment_offset);
      if (SEGMENT_BYTES == 2 && is_store) *static_cast<unsigned short*>(address) = segments[segment].items[0];
      else if (SEGMENT_BYTES == 2) segments[segment].items[0] = *static_cast<const unsigned short*>(address);
      else if (is_store) *static_cast<Segment*>(address) = segments[segment];
      else segments[segment] = *static_cast<const Segment*>(address);
    }
  }
};
using StoredFragment = PackedFragment<config::packed_rows, config::transposed_data>;

#ifdef TILED_REPACK
KERNEL(tiled_repack) {
  TilePosition position(args);
  StoredFragment source;
  source.transfer_segments<false>(args.source_data, args.data_batch_stride * DATA_ALIGNMENT,
                                  args.data_leading_stride * DATA_ALIGNMENT, position, args);
  PackedFragment<false, false> target;
#pragma unroll
  for (int item = 0; item < FRAGMENT_EDGE * FRAGMENT_EDGE; item++) {
    int row = item / FRAGMENT_EDGE, col = item % FRAGMENT_EDGE;
    target.insert_codes(row, col,
                        source.get_word(row, col) >> source.get_code_index(row, col) * config::bits & CODE_MASK);
  }
  Index row_bytes = args.row_vectors * (VECTOR_WIDTH * config::bits / 8);
  target.transfer_segments<true>(args.data, args.row_count * row_bytes, row_bytes, position, args);
}
#else

// The tile has one shared-memory slot per block that it intersects, ordered along the contiguous axis of `data`.
constexpr int SLOT_ROWS = TILE_EDGE / config::height, SLOT_COLS = TILE_EDGE / config::width;
constexpr int SLOT_COUNT = SLOT_ROWS * SLOT_COLS;
constexpr int ROW_WORDS = FRAGMENT_EDGE * sizeof(Element) / 4;
using FragmentRow = AlignedVector<unsigned, ROW_WORDS>;

// Returns the slot of the fragment's element (row, col).
DEVICE int get_slot(const TilePosition& position, int row, int col) {
  int slot_row = position.row_in_tile / config::height + row / config::height,
      slot_col = position.col_in_tile / config::width + col / config::width;
  return config::transposed_data ? slot_col * SLOT_ROWS + slot_row : slot_row * SLOT_COLS + slot_col;
}

// Calls `visit(slot, scale_offset, contiguous_scale_offset, is_block_start)` for each of the calling thread's slots
// that is in bounds.
template <class Visit>
DEVICE void visit_slots(const TilePosition& position, const Arguments& args, Visit visit) {
#pragma unroll 1
  for (int slot = threadIdx.x; slot < SLOT_COUNT; slot += config::thread_count) {
    Index row = position.tile_row + (config::transposed_data ? slot % SLOT_ROWS : slot / SLOT_COLS) * config::height;
    Index col = position.tile_col + (config::transposed_data ? slot / SLOT_ROWS : slot % SLOT_COLS) * config::width;
    if (row >= args.row_count || col >= position.col_count) continue;
    Index block_row = row / (config::height < TILE_EDGE ? config::height : args.block_rows);
    Index block_col = col / (config::width < TILE_EDGE ? config::width : args.block_cols);
    visit(slot,
          position.batch * args.scale_batch_stride + block_row * args.scale_row_stride +
              block_col * args.scale_col_stride,
          position.batch * args.scale_input_batch_stride + block_row * args.scale_input_row_stride +
              block_col * args.scale_input_col_stride,
          block_row * args.block_rows == row && block_col * args.block_cols == col);
  }
}

DEVICE FragmentRow* get_row_address(const TilePosition& position, int row, const Arguments& args) {
  Index vector_offset = position.batch * args.tensor_batch_stride + (position.get_row() + row) * args.tensor_row_stride;
  return static_cast<FragmentRow*>(args.tensor) +
         (vector_offset * (VECTOR_WIDTH / FRAGMENT_EDGE) + position.get_col() / FRAGMENT_EDGE);
}

// Contains `__syncthreads()`. Loads the fragment, and writes the float32 bits of each block's amax to `slots`.
DEVICE void load_fragment(FragmentRow (&rows)[FRAGMENT_EDGE], unsigned* slots, const TilePosition& position,
                          const Arguments& args) {
#pragma unroll
  for (int row = 0; row < FRAGMENT_EDGE; row++) {
    rows[row] = {};
    if (position.has_row(row, args)) rows[row] = *get_row_address(position, row, args);
  }
#pragma unroll 1
  for (int slot = threadIdx.x; slot < SLOT_COUNT; slot += config::thread_count) slots[slot] = 0;
  __syncthreads();
  constexpr int HEIGHT = config::height < FRAGMENT_EDGE ? config::height : FRAGMENT_EDGE;
  constexpr int WIDTH = config::width < FRAGMENT_EDGE ? config::width : FRAGMENT_EDGE;
#pragma unroll
  for (int first_row = 0; first_row < FRAGMENT_EDGE; first_row += HEIGHT) {
    FragmentRow column_amax = {};
#pragma unroll
    for (int item = 0; item < HEIGHT * ROW_WORDS; item++) {
      unsigned& amax = column_amax.items[item % ROW_WORDS];
      amax = update_packed_amax(amax, rows[first_row + item / ROW_WORDS].items[item % ROW_WORDS]);
    }
#pragma unroll
    for (int first_col = 0; first_col < FRAGMENT_EDGE; first_col += WIDTH) {
      unsigned amax = 0;
#pragma unroll
      for (int word = 0; word < WIDTH * ROW_WORDS / FRAGMENT_EDGE; word++)
        amax = update_packed_amax(amax, column_amax.items[first_col * ROW_WORDS / FRAGMENT_EDGE + word]);
      float value = WIDTH == 1 ? get_element(column_amax, first_col) : upcast_element(reduce_packed_amax(amax));
      atomicMax(slots + get_slot(position, first_row, first_col), __float_as_uint(value) & MAGNITUDE_MASK);
    }
  }
  __syncthreads();
}
#endif

#ifdef TILED_AMAX
KERNEL(tiled_amax) {
  __shared__ unsigned slots[SLOT_COUNT];
  TilePosition position(args);
  FragmentRow rows[FRAGMENT_EDGE];
  load_fragment(rows, slots, position, args);
  visit_slots(position, args, [&](int slot, Index offset, Index, bool) {
    atomicMax(static_cast<unsigned*>(args.block_amax) + offset, slots[slot]);
  });
}
#endif

#ifdef TILED_QUANTIZE
KERNEL(tiled_quantize) {
  __shared__ unsigned slots[SLOT_COUNT];
  TilePosition position(args);
  FragmentRow rows[FRAGMENT_EDGE];
  load_fragment(rows, slots, position, args);
  visit_slots(position, args, [&](int slot, Index offset, Index contiguous_scale_offset, bool is_block_start) {
    check_amax(slots[slot], args);
    Scale scale = choose_scale(
        config::has_scale_input ? static_cast<const unsigned*>(args.scale_input)[contiguous_scale_offset] : slots[slot],
        args);
    if (is_block_start) store_scale(args.scales, offset, scale.code, args.scale_format.size);
    slots[slot] = __float_as_uint(scale.effective);
  });
  __syncthreads();
  auto get_divider = [&](int row, int col) {
    return Divider(__uint_as_float(slots[get_slot(position, row, col)]), args.code_format, args.scale_format);
  };
  StoredFragment fragment;
#pragma unroll
  for (int item = 0; item < FRAGMENT_EDGE * FRAGMENT_EDGE; item += 2) {
    constexpr bool IS_VERTICAL = StoredFragment::HAS_VERTICAL_PAIRS;
    int row = IS_VERTICAL ? item % FRAGMENT_EDGE : item / FRAGMENT_EDGE, next_row = row + IS_VERTICAL;
    int col = IS_VERTICAL ? item / FRAGMENT_EDGE : item % FRAGMENT_EDGE, next_col = col + !IS_VERTICAL;
    unsigned pair =
        encode_pair(get_element(rows[row], col), get_divider(row, col), get_element(rows[next_row], next_col),
                    get_divider(next_row, next_col), args.code_format);
    fragment.insert_codes(row, col, pair);
  }
  fragment.transfer_segments<true>(args.data, args.data_batch_stride * DATA_ALIGNMENT,
                                   args.data_leading_stride * DATA_ALIGNMENT, position, args);
}
#endif

#ifdef TILED_DEQUANTIZE
KERNEL(tiled_dequantize) {
  __shared__ float slots[SLOT_COUNT];
  TilePosition position(args);
  StoredFragment fragment;
  fragment.transfer_segments<false>(args.data, args.data_batch_stride * DATA_ALIGNMENT,
                                    args.data_leading_stride * DATA_ALIGNMENT, position, args);
  visit_slots(position, args,
              [&](int slot, Index offset, Index, bool) { slots[slot] = load_effective_scale(offset, args); });
  __syncthreads();
#pragma unroll
  for (int row = 0; row < FRAGMENT_EDGE; row++) {
    auto elements = round_elements<FRAGMENT_EDGE>([&](int col) {
      float code = decode_code(fragment.get_word(row, col), fragment.get_code_index(row, col), args.code_format);
      return code * slots[get_slot(position, row, col)];
    });
    if (position.has_row(row, args)) *get_row_address(position, row, args) = elements;
  }
}
#endif
