// Arithmetic on floats, scales and codes. source.py generates config, Index, Arguments and the format constants.

constexpr unsigned MAGNITUDE_MASK = 0x7FFFFFFF, NAN_BITS = 0x7FC00000, CODE_MASK = (1u << config::bits) - 1,
                   FULL_WARP_MASK = ~0u;
#ifdef VECTOR_SEARCH
constexpr bool CAN_CLIP = true;
#else
constexpr bool CAN_CLIP = config::has_scale_input;
#endif
// Adding this to a float rounds it to the nearest integer, ties to even, stored in the low mantissa bits.
constexpr float ROUNDING_MAGIC = 0x1.8p23f;

DEVICE float upcast_element(unsigned raw) {
  return config::dtype == Type::f16 ? from_half(raw) : __uint_as_float(config::dtype == Type::bf16 ? raw << 16 : raw);
}

DEVICE unsigned round_to_bf16(float value) {
  // The GPU's NaN has all payload bits set, so the rounding addition would overflow it to zero.
  unsigned bits = min(__float_as_int(value), int(NAN_BITS));
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Rounds two values to the 16-bit dtype. `first` is in the low bits.
DEVICE unsigned round_pair(float first, float second) {
  if (config::conversion == Type::bf16) return convert_pair<config::conversion>(first, second);
  return config::dtype == Type::f16 ? to_halves(first, second) : round_to_bf16(first) | round_to_bf16(second) << 16;
}

DEVICE Element round_element(float value) {
  return config::dtype == Type::f32 ? __float_as_uint(value) : round_pair(value, value);
}

// An aligned array that is loaded or stored with vector instructions.
template <class Item, int count>
struct alignas(sizeof(Item) * count < 16 ? sizeof(Item) * count : 16) AlignedVector {
  Item items[count];
};

template <int count>
DEVICE float get_element(const AlignedVector<unsigned, count>& vector, int index) {
  return upcast_element(sizeof(Element) == 4 ? vector.items[index * sizeof(Element) / 4]
                                             : vector.items[index / 2] >> index % 2 * 16 & 0xFFFF);
}

// Element-wise max(amax, abs(word)) on packed elements. Compared as integers, NaN and infinity are the largest.
DEVICE unsigned update_packed_amax(unsigned amax, unsigned word) {
  return sizeof(Element) == 4 ? max(amax, word & MAGNITUDE_MASK) : __vmaxu2(amax, word & 0x7FFF7FFF);
}

// Returns the largest element in a word from `update_packed_amax`.
DEVICE unsigned reduce_packed_amax(unsigned amax) {
  return sizeof(Element) == 4 ? amax : max(amax & 0xFFFF, amax >> 16);
}

struct Scale {
  float effective;
  unsigned code;
};

template <class Arguments>
DEVICE float get_global_scale(const Arguments& args) {
  return config::two_level ? *static_cast<const float*>(args.global_scale) : 1;
}

// Clamps `raw_scale` to the scale range, and rounds it up to the scale type.
DEVICE Scale round_scale(float raw_scale, float global_scale, const ScaleFormat& scale_format) {
  raw_scale = fminf(fmaxf(raw_scale, scale_format.floor), scale_format.max_value);
  unsigned dropped_mask = (1u << scale_format.dropped_bits) - 1,
           bits = (__float_as_uint(raw_scale) + dropped_mask) & ~dropped_mask;
  Scale scale{__uint_as_float(bits), (bits - scale_format.rebias) >> scale_format.dropped_bits};
  if (scale_format.floor < scale_format.smallest_normal && raw_scale < scale_format.smallest_normal) {
    float steps = ceilf(raw_scale * scale_format.inverse_spacing);
    scale = {steps * scale_format.spacing, unsigned(steps)};
  }
  return {config::two_level ? fminf(scale.effective * global_scale, F32_MAX) : scale.effective, scale.code};
}

// Returns the scale that maps a block's `amax` (float32 bits) to `target`.
DEVICE Scale compute_scale(unsigned amax, float target, float global_scale, const ScaleFormat& scale_format) {
  return round_scale(__uint_as_float(amax) / target / global_scale, global_scale, scale_format);
}

// `source` holds the float32 bits of a block's amax, or of its scale if `args.has_precomputed_scales` is set.
template <class Arguments>
DEVICE Scale choose_scale(unsigned source, const Arguments& args) {
  if (config::has_scale_input && args.has_precomputed_scales)
    return round_scale(__uint_as_float(source), get_global_scale(args), args.scale_format);
  return compute_scale(source, args.code_format.half_range, get_global_scale(args), args.scale_format);
}

// Sets `error_flag` if `amax` (float32 bits) is NaN, infinite, or so large that the maximum scale may clip it.
template <class Arguments>
DEVICE void check_amax(unsigned amax, const Arguments& args) {
  float limit = fminf(args.amax_limit * get_global_scale(args), F32_MAX);
  if (amax > __float_as_uint(limit)) *static_cast<unsigned*>(args.error_flag) = 1;
}

DEVICE void store_scale(void* scales, Index offset, unsigned code, int size) {
  if (size == 1) static_cast<unsigned char*>(scales)[offset] = code;
  if (size == 2) static_cast<unsigned short*>(scales)[offset] = code;
  if (size == 4) static_cast<unsigned*>(scales)[offset] = code;
}

DEVICE unsigned load_scale_code(const void* scales, Index index, const ScaleFormat& scale_format) {
  return scale_format.size == 1   ? static_cast<const unsigned char*>(scales)[index]
         : scale_format.size == 2 ? static_cast<const unsigned short*>(scales)[index]
                                  : static_cast<const unsigned*>(scales)[index];
}

// Decodes infinity as NaN, so that saturation cannot make it finite.
DEVICE float decode_scale(unsigned code, const ScaleFormat& scale_format) {
  // Moves the bit fields to their float32 positions, which also handles subnormals. Multiplying corrects the bias.
  int left_aligned = code << (32 - 8 * scale_format.size),
      exponent_gap = 32 - 8 * scale_format.size - scale_format.dropped_bits;
  unsigned bits =
      scale_format.code_zero
          ? max(code << scale_format.dropped_bits, unsigned(scale_format.code_zero))
          : left_aligned >> exponent_gap & (scale_format.magnitude_mask << scale_format.dropped_bits | ~MAGNITUDE_MASK);
  float scale = __uint_as_float(bits) * __uint_as_float(scale_format.rebias + 0x3F800000);
  return fabsf(scale) > scale_format.max_value ? __uint_as_float(NAN_BITS) : scale;
}

// Returns the stored scale at `offset` times the global scale.
template <class Arguments>
DEVICE float load_effective_scale(Index offset, const Arguments& args) {
  float scale = decode_scale(load_scale_code(args.scales, offset, args.scale_format), args.scale_format),
        global_scale = get_global_scale(args);
  if (!config::two_level) return scale;
  return global_scale - global_scale == 0 ? saturate_value(scale * global_scale, F32_MAX) : __uint_as_float(NAN_BITS);
}

// Computes the clamped, correctly rounded quotient with only one division per block. Scaling both operands by a power
// of two prevents the remainder from underflowing. Clamping before the division prevents overflow, and changes the
// quotient by far less than the spacing of the codes.
struct Divider {
  float prescale, scale, reciprocal, min_value, max_value;
  // A power of two has an exact reciprocal, which needs no correction.
  bool is_exact;

  DEVICE Divider(float effective, const CodeFormat& code_format, const ScaleFormat& scale_format)
      : is_exact(scale_format.dropped_bits == 23) {
    prescale = is_exact ? 1 : effective < 0x1p-64f ? 0x1p64f : effective > 0x1p64f ? 0x1p-64f : 1;
    scale = effective * prescale, min_value = code_format.quant_min * scale, max_value = code_format.quant_max * scale;
    reciprocal = is_exact ? __uint_as_float(max(0x7F000000 - __float_as_uint(scale), 0x00400000u)) : 1 / scale;
  }

  DEVICE float operator()(float value, bool is_signed = true) const {
    value = is_signed ? value * prescale : fabsf(value) * prescale;
    // If the scale comes from the block's amax, float codes cannot overflow and need no clamping.
    if (!config::float_codes || CAN_CLIP)
      value = is_signed ? fmaxf(fminf(value, max_value), min_value) : fminf(value, max_value);
    float estimate = value * reciprocal;
    // This operand order preserves negative zero.
    return is_exact ? estimate : fmaf(-fmaf(estimate, scale, -value), reciprocal, estimate);
  }
};

// Returns the bits of ROUNDING_MAGIC plus the code's magnitude. The e2m1 code is a concave, piecewise linear function
// of the value, so it is the minimum of its three segments.
DEVICE unsigned encode_e2m1_magnitude(float value, const Divider& divide) {
  float quotient = divide(value, false);
  unsigned first_segment = __float_as_uint(fmaf(quotient, 2, ROUNDING_MAGIC)),
           second_segment = __float_as_uint(quotient + (ROUNDING_MAGIC + 2));
  return min(min(first_segment, second_segment), __float_as_uint(fmaf(quotient, 0.5f, ROUNDING_MAGIC + 4)));
}

DEVICE unsigned encode_value(float value, const Divider& divide, const CodeFormat& code_format) {
  if (!config::float_codes) return __float_as_uint(divide(value) + ROUNDING_MAGIC) & CODE_MASK;
  unsigned sign = __float_as_uint(value) >> 31 << (config::bits - 1);
  if (config::bits == 4) return (encode_e2m1_magnitude(value, divide) & CODE_MASK >> 1) | sign;
  float quotient = divide(value, false);
  unsigned binade = max(__float_as_uint(quotient) & 0x7F800000, unsigned(code_format.smallest_normal));
  // Adding a power of two whose ULP equals the code spacing rounds to the step within the binade, ties to even.
  unsigned steps = __float_as_uint(fmaf(__uint_as_float(binade), float(1 << code_format.dropped_bits), quotient));
  unsigned magnitude =
      steps + (binade >> code_format.dropped_bits) - (code_format.smallest_normal >> code_format.dropped_bits);
  return (magnitude & CODE_MASK >> 1) | sign;
}

// Encodes two values. The code of `first` is in the low bits.
DEVICE unsigned encode_pair(float first, const Divider& divide_first, float second, const Divider& divide_second,
                            const CodeFormat& code_format) {
  if (config::conversion != Type::none)
    return convert_pair<config::conversion>(divide_first(first), divide_second(second));
  return encode_value(first, divide_first, code_format) |
         encode_value(second, divide_second, code_format) << config::bits;
}

// Returns the value of the code that is nearest to `quotient`. For float codes, `quotient` must not be negative.
DEVICE float round_to_code_value(float quotient, const CodeFormat& code_format) {
  float clamped = config::float_codes ? fminf(quotient, code_format.quant_max)
                                      : fmaxf(fminf(quotient, code_format.quant_max), code_format.quant_min);
  unsigned binade = max(__float_as_uint(clamped) & 0x7F800000, unsigned(code_format.smallest_normal));
  float magic = config::float_codes ? __uint_as_float(binade + (code_format.dropped_bits << 23)) : ROUNDING_MAGIC;
  return clamped + magic - magic;
}

// The same for a `quotient` of either sign.
DEVICE float round_quotient(float quotient, const CodeFormat& code_format) {
  if (!config::float_codes) return round_to_code_value(quotient, code_format);
  float magnitude = round_to_code_value(fabsf(quotient), code_format);
  return quotient < 0 ? -magnitude : magnitude;
}

// Returns one element's weighted squared error in fixed point.
DEVICE unsigned compute_error_term(float quotient, float importance, float rounding_bias,
                                   const CodeFormat& code_format) {
  if (config::float_codes) quotient = fabsf(quotient);
  float error = quotient - round_to_code_value(quotient, code_format);
  return __float2uint_rz(error * error * importance + rounding_bias);
}

// Returns the value of the code at `code_index` in `word`. Decodes infinity as NaN.
DEVICE float decode_code(unsigned word, int code_index, const CodeFormat& code_format) {
  if (!config::float_codes) {
    // Inserting the code, as offset binary, into the mantissa of 2^23 avoids a shift and an int-to-float conversion.
    int shift = code_index * config::bits % 16, offset = 1 << (config::bits - 1);
    unsigned half = (word ^ 0xFFFFFFFF / CODE_MASK * offset) >> code_index * config::bits / 16 * 16;
    float inverse_shift = 1.0f / (1 << shift);
    return fmaf(__uint_as_float((half & CODE_MASK << shift) | 0x4B000000), inverse_shift,
                -0x1p23f * inverse_shift - offset);
  }
  int left_aligned = word << (32 - config::bits - code_index * config::bits);
  // Moves the bit fields to their float32 positions. GPUs process the resulting subnormals at full speed.
  unsigned field_mask = (CODE_MASK >> 1) << code_format.dropped_bits | ~MAGNITUDE_MASK;
  float value = __uint_as_float(left_aligned >> (code_format.unused_exponent_bits + 3) & field_mask) *
                (code_format.bias_factor * 0x1p112f);
  return config::bits == 8 && fabsf(value) > code_format.quant_max ? __uint_as_float(NAN_BITS) : value;
}

// Saturates `count` consecutive values, and rounds them to the dtype.
template <int count, class GetValue>
DEVICE auto round_elements(GetValue get_value) {
  auto get_saturated = [&](int index) {
    return config::conversion == Type::bf16 ? get_value(index) : saturate_value(get_value(index), DTYPE_MAX);
  };
  AlignedVector<unsigned, count * sizeof(Element) / 4> elements;
#pragma unroll
  for (int item = 0; item < count * int(sizeof(Element)) / 4; item++)
    elements.items[item] = sizeof(Element) == 4 ? round_element(get_saturated(item))
                                                : round_pair(get_saturated(2 * item), get_saturated(2 * item + 1));
  return elements;
}

// Adds the bias of `row` to `sum`, and stores the rounded result in `out`.
template <class Arguments>
DEVICE void store_output(float sum, Index offset, Index row, const Arguments& args) {
  if (args.bias_size == 4) sum += static_cast<const float*>(args.bias)[row];
  if (args.bias_size == 2) sum += upcast_element(static_cast<const unsigned short*>(args.bias)[row]);
  static_cast<Element*>(args.out)[offset] = round_element(sum);
}

// Contains `__syncthreads()`, so all threads of the block must call it. Returns `value` reduced over the caller's
// group of `size` consecutive threads.
template <int size, class Combine>
DEVICE unsigned reduce_over_group(unsigned value, Combine combine) {
#pragma unroll
  for (int lane_mask = 1; lane_mask < size && lane_mask < 32; lane_mask *= 2)
    value = combine(value, __shfl_xor_sync(FULL_WARP_MASK, value, lane_mask));
  if (size <= 32) return value;
  __shared__ unsigned warp_values[config::thread_count / 32];
  if (threadIdx.x % 32 == 0) warp_values[threadIdx.x / 32] = value;
  __syncthreads();
  value = warp_values[(threadIdx.x / size * size + threadIdx.x * 32 % size) / 32];
  __syncthreads();
#pragma unroll
  for (int lane_mask = 1; lane_mask < size / 32; lane_mask *= 2)
    value = combine(value, __shfl_xor_sync(FULL_WARP_MASK, value, lane_mask));
  return value;
}
