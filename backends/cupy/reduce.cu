// Kernels that reduce the partial results of many thread blocks.

#ifdef REDUCE_PARTIAL_SUMS
// Sums in a fixed order, so the result is deterministic.
KERNEL(reduce_partial_sums) {
  Index offset = Index(blockIdx.x) * config::thread_count + threadIdx.x,
        output_count = args.token_count * args.row_count;
  if (offset >= output_count) return;
  float sum = 0;
  for (Index split = 0; split < args.split_count; split++)
    sum += static_cast<const float*>(args.partial_sums)[split * output_count + offset];
  store_output(sum, offset, offset % args.row_count, args);
}
#endif

#ifdef REDUCE_GLOBAL_SCALE
KERNEL(reduce_global_scale) {
  unsigned amax = 0;
  for (Index index = threadIdx.x; index < args.amax_count; index += config::thread_count)
    amax = max(amax, static_cast<const unsigned*>(args.block_amax)[index]);
  amax = reduce_over_group<config::thread_count>(amax, [](unsigned a, unsigned b) { return max(a, b); });
  float global_scale = fmaxf(__uint_as_float(amax) / args.half_range / args.max_scale, F32_MIN_NORMAL);
  if (threadIdx.x == 0) *static_cast<float*>(args.global_scale) = global_scale;
}
#endif
