// Kernels for row-major tensors. A thread block processes config::tile_count tiles, one per thread group.

constexpr int TILE_ELEMENTS = config::height * config::width,
              THREADS_PER_TILE = config::thread_count / config::tile_count,
              VECTORS_PER_THREAD = TILE_ELEMENTS / VECTOR_WIDTH / THREADS_PER_TILE;

struct Tile {
  Index block, tile_in_block, row, col;

  DEVICE Tile(int tile_index, bool is_split, const Arguments& args) {
    Index tiles_per_block = is_split ? args.tiles_per_block : 1;
#ifdef VECTOR_AMAX
    // Iterates in reverse, so that the start of the tensor is in the L2 cache for the following quantize kernel.
    Index index = gridDim.x - 1 - blockIdx.x;
#else
    Index index = blockIdx.x;
#endif
    block = index / tiles_per_block * config::tile_count + tile_index, tile_in_block = index % tiles_per_block;
    row = config::flat ? 0 : block / args.scale_cols * args.block_rows;
    col = (config::flat ? block : block % args.scale_cols) * args.block_vectors * VECTOR_WIDTH;
  }

  // Sets `offset` to that of the tile's element `item`. Returns whether the element is in bounds.
  DEVICE bool compute_offset(int item, const Arguments& args, Index& offset) const {
    Index row_in_block = item / config::width, col_in_block = tile_in_block * config::width + item % config::width,
          col_count = args.row_vectors * VECTOR_WIDTH;
    offset = (row + row_in_block) * col_count + col + col_in_block;
    return block < args.block_count && col_in_block < args.block_vectors * VECTOR_WIDTH &&
           col + col_in_block < col_count &&
           (config::flat || (row_in_block < args.block_rows && row + row_in_block < args.row_count));
  }
};

#ifndef VECTOR_DEQUANTIZE
// Encodes 8 elements starting at `first`. Multiplications pack the magnitudes, and byte permutations the signs.
template <int count>
DEVICE unsigned encode_e2m1_word(const AlignedVector<unsigned, count>& elements, int first, const Divider& divide) {
  unsigned word = 0, signs[2];
#pragma unroll
  for (int item = 7; item >= 0; item--)
    word = word * 16 + encode_e2m1_magnitude(get_element(elements, first + item), divide);
  const unsigned* raw = elements.items + first * sizeof(Element) / 4;
#pragma unroll
  for (int odd = 0; odd < 2; odd++) {
    auto gather_sign_pair = [&](int pair) {
      return sizeof(Element) == 4 ? __byte_perm(raw[4 * pair + odd], raw[4 * pair + 2 + odd], 0x73)
                                  : __byte_perm(raw[2 * pair], raw[2 * pair + 1], 0x7351);
    };
    signs[odd] = __byte_perm(gather_sign_pair(0), gather_sign_pair(1), sizeof(Element) == 2 && odd ? 0x7632 : 0x5410);
  }
  return (word - __float_as_uint(ROUNDING_MAGIC) * 0x11111111) | (signs[0] >> 4 & 0x08080808) | (signs[1] & 0x80808080);
}

// The part of a tile that one thread holds.
struct Fragment {
  AlignedVector<unsigned, VECTOR_WIDTH * sizeof(Element) / 4> vectors[VECTORS_PER_THREAD];
  Index offsets[VECTORS_PER_THREAD];
  bool mask[VECTORS_PER_THREAD];

  DEVICE Fragment(const Tile& tile, const Arguments& args) {
#pragma unroll
    for (int vector = 0; vector < VECTORS_PER_THREAD; vector++) {
      mask[vector] = tile.compute_offset((vector * THREADS_PER_TILE + threadIdx.x % THREADS_PER_TILE) * VECTOR_WIDTH,
                                         args, offsets[vector]);
      vectors[vector] = {};
      if (mask[vector])
        vectors[vector] = static_cast<const decltype(+vectors)>(args.tensor)[offsets[vector] / VECTOR_WIDTH];
    }
  }

  // Returns the float32 bits of the tile's amax. The integer maximum also propagates NaN and infinity.
  DEVICE unsigned compute_amax() const {
    unsigned amax = 0;
#pragma unroll
    for (const auto& vector : vectors)
#pragma unroll
      for (unsigned bits : vector.items) amax = update_packed_amax(amax, bits);
    amax =
        reduce_over_group<THREADS_PER_TILE>(reduce_packed_amax(amax), [](unsigned a, unsigned b) { return max(a, b); });
    return __float_as_uint(upcast_element(amax)) & MAGNITUDE_MASK;
  }

  template <class Arguments>
  DEVICE void encode_and_store(const Tile& tile, Scale scale, const Arguments& args) const {
    if (tile.block < args.block_count && threadIdx.x % THREADS_PER_TILE == 0 && tile.tile_in_block == 0)
      store_scale(args.scales, tile.block, scale.code, args.scale_format.size);
    Divider divide(scale.effective, args.code_format, args.scale_format);
#pragma unroll
    for (int vector = 0; vector < VECTORS_PER_THREAD; vector++) {
      AlignedVector<unsigned, VECTOR_WIDTH * config::bits / 32> words{};
      if constexpr (config::float_codes && config::bits == 4 && config::conversion == Type::none) {
        words = {encode_e2m1_word(vectors[vector], 0, divide), encode_e2m1_word(vectors[vector], 8, divide)};
      } else {
#pragma unroll
        for (int item = 0; item < VECTOR_WIDTH; item += 2) {
          float first = get_element(vectors[vector], item), second = get_element(vectors[vector], item + 1);
          unsigned pair = encode_pair(first, divide, second, divide, args.code_format);
          words.items[item * config::bits / 32] |= pair << item * config::bits % 32;
        }
      }
      if (mask[vector]) static_cast<decltype(&words)>(args.data)[offsets[vector] / VECTOR_WIDTH] = words;
    }
  }
};
#endif

#ifdef VECTOR_AMAX
KERNEL(vector_amax) {
  Tile tile(threadIdx.x / THREADS_PER_TILE, true, args);
  unsigned amax = Fragment(tile, args).compute_amax();
  if (threadIdx.x % THREADS_PER_TILE > 0 || tile.block >= args.block_count) return;
  if (args.tiles_per_block == 1) static_cast<unsigned*>(args.block_amax)[tile.block] = amax;
  else atomicMax(static_cast<unsigned*>(args.block_amax) + tile.block, amax);
}
#endif

#ifdef VECTOR_QUANTIZE
KERNEL(vector_quantize) {
  Tile tile(threadIdx.x / THREADS_PER_TILE, config::has_scale_input, args);
  Fragment fragment(tile, args);
  unsigned amax = fragment.compute_amax();
  unsigned source = config::has_scale_input && tile.block < args.block_count
                        ? static_cast<const unsigned*>(args.scale_input)[tile.block]
                        : amax;
  fragment.encode_and_store(tile, choose_scale(source, args), args);
  check_amax(amax, args);
}
#endif

#ifdef VECTOR_SEARCH
DEVICE float compute_error_sum(const Fragment& fragment, float reciprocal, float rounding_bias, const Arguments& args) {
  unsigned sum = 0;
#pragma unroll
  for (int vector = 0; vector < VECTORS_PER_THREAD; vector++) {
    AlignedVector<float, VECTOR_WIDTH> importance{};
    if (config::weighted && fragment.mask[vector])
      importance = static_cast<const decltype(importance)*>(
          args.importance)[fragment.offsets[vector] / VECTOR_WIDTH % args.row_vectors];
#pragma unroll
    for (int item = 0; item < VECTOR_WIDTH; item++) {
      float item_importance = config::weighted ? importance.items[item] : args.search_format.fixed_point_scale;
      sum += compute_error_term(get_element(fragment.vectors[vector], item) * reciprocal, item_importance,
                                rounding_bias, args.code_format);
    }
  }
  auto add_values = [](unsigned a, unsigned b) { return a + b; };
  // The sum of a larger tile may overflow 32 bits.
  if (TILE_ELEMENTS <= 4096) return reduce_over_group<THREADS_PER_TILE>(sum, add_values);
  unsigned long long high = reduce_over_group<THREADS_PER_TILE>(sum >> 16, add_values);
  return (high << 16) + reduce_over_group<THREADS_PER_TILE>(sum & 0xFFFF, add_values);
}

KERNEL(vector_search) {
  Tile tile(threadIdx.x / THREADS_PER_TILE, false, args);
  Fragment fragment(tile, args);
  unsigned amax = fragment.compute_amax();
  Scale best_scale{};
  float min_cost = 0, inverse_absmax_scale = 0;
#pragma unroll 1
  for (int candidate = -1; candidate < args.search_format.target_count; candidate++) {
    float target = candidate < 0 ? args.code_format.half_range
                                 : candidate * args.search_format.target_step + args.search_format.first_target;
    Scale scale = compute_scale(amax, target, get_global_scale(args), args.scale_format);
    float reciprocal = 1 / scale.effective, ratio = scale.effective * inverse_absmax_scale;
    float sum = compute_error_sum(fragment, reciprocal, candidate < 0 ? 0 : ROUNDING_BIAS, args),
          cost = sum * (ratio * ratio * COST_MARGIN);
    if (candidate < 0) {
      best_scale = scale, inverse_absmax_scale = reciprocal;
      min_cost = scale.effective > MIN_SEARCHED_SCALE && scale.effective < MAX_SEARCHED_SCALE ? sum : 0;
    } else if (cost < min_cost) {
      best_scale = scale, min_cost = cost;
    }
  }
  fragment.encode_and_store(tile, best_scale, args);
  check_amax(amax, args);
}
#endif

#ifdef VECTOR_DEQUANTIZE
// Adjacent threads process adjacent half vectors, so that each store of a thread group fills whole sectors.
KERNEL(vector_dequantize) {
  constexpr int HALF_WIDTH = VECTOR_WIDTH / 2, ADJACENT_THREADS = THREADS_PER_TILE > 2 ? THREADS_PER_TILE : 2,
                ITERATIONS = 2 * VECTORS_PER_THREAD;
  constexpr int ITERATIONS_PER_TILE = TILE_ELEMENTS / HALF_WIDTH / ADJACENT_THREADS;
  AlignedVector<unsigned short, HALF_WIDTH * config::bits / 16> codes[ITERATIONS];
  Index offsets[ITERATIONS];
  bool mask[ITERATIONS];
  float scales[ITERATIONS];
#pragma unroll
  for (int index = 0; index < ITERATIONS; index++) {
    Tile tile(threadIdx.x / ADJACENT_THREADS + index / ITERATIONS_PER_TILE * (config::thread_count / ADJACENT_THREADS),
              config::tile_count == 1, args);
    int item = (index % ITERATIONS_PER_TILE * ADJACENT_THREADS + threadIdx.x % ADJACENT_THREADS) * HALF_WIDTH;
    mask[index] = tile.compute_offset(item, args, offsets[index]);
    codes[index] = {};
    if (mask[index]) codes[index] = static_cast<const decltype(+codes)>(args.data)[offsets[index] / HALF_WIDTH];
    scales[index] = index % ITERATIONS_PER_TILE ? scales[index - 1]
                                                : load_effective_scale(min(tile.block, args.block_count - 1), args);
  }
#pragma unroll
  for (int index = 0; index < ITERATIONS; index++) {
    auto elements = round_elements<HALF_WIDTH>([&](int item) {
      return decode_code(codes[index].items[item * config::bits / 16], item % (16 / config::bits), args.code_format) *
             scales[index];
    });
    if (mask[index]) static_cast<decltype(&elements)>(args.tensor)[offsets[index] / HALF_WIDTH] = elements;
  }
}
#endif
