// Kernels for arbitrary layouts. Each thread processes one word. strided_planning.py describes `axis_table`.

struct ElementOffsets {
  Index packed_start = 0, element = 0, word = 0, scale = 0, contiguous_scale = 0, in_block = 0;
  bool mask;

  DEVICE explicit ElementOffsets(const Arguments& args) {
    Index remaining_index = Index(blockIdx.x) * config::thread_count + threadIdx.x;
    mask = remaining_index < args.word_count;
    for (const Index *row = static_cast<const Index*>(args.axis_table), *end = row + 7 * args.rank; row < end;
         row += 7) {
      Index index = remaining_index % row[0], block = index / row[2];
      remaining_index /= row[0];
      packed_start += index * row[1], in_block += index % row[2], element += index * row[3];
      word += index * row[4], scale += block * row[5], contiguous_scale += block * row[6];
    }
  }

  // Calls `visit(code_index, offsets)` for each code of the word that is in bounds.
  template <class Visit>
  DEVICE void visit_codes(const Arguments& args, Visit visit) const {
    for (int code_index = 0;
         mask && code_index < config::codes_per_word && packed_start + code_index < args.packed_length; code_index++) {
      Index packed_index = packed_start + code_index, block = packed_index / args.packed_extent;
      ElementOffsets code = *this;
      code.element += packed_index * args.tensor_stride, code.in_block += packed_index % args.packed_extent;
      code.scale += block * args.scale_stride, code.contiguous_scale += block * args.contiguous_scale_stride;
      visit(code_index, code);
    }
  }
};

#ifdef STRIDED_AMAX
KERNEL(strided_amax) {
  ElementOffsets(args).visit_codes(args, [&](int, const ElementOffsets& offsets) {
    float value = upcast_element(static_cast<const Element*>(args.tensor)[offsets.element]);
    unsigned magnitude = __float_as_uint(value) & MAGNITUDE_MASK,
             *amax = static_cast<unsigned*>(args.block_amax) + offsets.scale;
    // The comparison avoids nearly all atomic operations.
    if (magnitude > *amax) atomicMax(amax, magnitude);
  });
}
#endif

#ifdef STRIDED_QUANTIZE
KERNEL(strided_quantize) {
  ElementOffsets word_offsets(args);
  unsigned word = 0, amax = 0;
  word_offsets.visit_codes(args, [&](int code_index, const ElementOffsets& offsets) {
    float value = upcast_element(static_cast<const Element*>(args.tensor)[offsets.element]);
    amax = max(amax, __float_as_uint(value) & MAGNITUDE_MASK);
    Scale scale = choose_scale(static_cast<const unsigned*>(args.scale_input)[offsets.contiguous_scale], args);
    if (offsets.in_block == 0) store_scale(args.scales, offsets.scale, scale.code, args.scale_format.size);
    word |= encode_value(value, Divider(scale.effective, args.code_format, args.scale_format), args.code_format)
            << code_index * config::bits;
  });
  if (word_offsets.mask) static_cast<Word*>(args.data)[word_offsets.word] = word;
  check_amax(amax, args);
}
#endif

#ifdef STRIDED_ERRORS
KERNEL(strided_errors) {
  ElementOffsets(args).visit_codes(args, [&](int, const ElementOffsets& offsets) {
    float value = upcast_element(static_cast<const Element*>(args.tensor)[offsets.element]);
    float importance = config::weighted ? static_cast<const float*>(args.importance)[offsets.packed_start]
                                        : args.search_format.fixed_point_scale;
    unsigned term = compute_error_term(value * static_cast<const float*>(args.reciprocals)[offsets.contiguous_scale],
                                       importance, args.rounding_bias, args.code_format);
    atomicAdd(static_cast<unsigned long long*>(args.error_sums) + offsets.scale, term);
  });
}
#endif

#ifdef STRIDED_DEQUANTIZE
KERNEL(strided_dequantize) {
  ElementOffsets(args).visit_codes(args, [&](int code_index, const ElementOffsets& offsets) {
    float value = decode_code(static_cast<const Word*>(args.data)[offsets.word], code_index, args.code_format) *
                  load_effective_scale(offsets.scale, args);
    static_cast<Element*>(args.tensor)[offsets.element] = round_element(saturate_value(value, DTYPE_MAX));
  });
}
#endif

#ifdef STRIDED_REPACK
KERNEL(strided_repack) {
  ElementOffsets word_offsets(args);
  unsigned word = 0;
  word_offsets.visit_codes(args, [&](int code_index, const ElementOffsets& offsets) {
    unsigned source_word = static_cast<const Word*>(args.source_data)[offsets.scale];
    word |= (source_word >> offsets.in_block * config::bits & CODE_MASK) << code_index * config::bits;
  });
  if (word_offsets.mask) static_cast<Word*>(args.data)[word_offsets.word] = word;
}
#endif
