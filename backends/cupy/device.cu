// Wrappers for inline PTX instructions. Under emulation, host.cpp replaces this file.

#define DEVICE __device__ __forceinline__
#define KERNEL(name)                                                                                      \
  DEVICE void run_kernel(const Arguments& args);                                                          \
  extern "C" __global__ void __launch_bounds__(config::thread_count) name(const Parameters parameters) {  \
    run_kernel(Arguments{parameters});                                                                    \
  }                                                                                                       \
  DEVICE void run_kernel(const Arguments& args)

DEVICE float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned to_halves(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Clamps `value` to [-max_value, max_value] and propagates NaN.
DEVICE float saturate_value(float value, float max_value) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(max_value));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(-max_value));
  return value;
}

// Rounds two values to `target_type` with saturation. `first` is in the low bits.
template <Type target_type>
DEVICE unsigned convert_pair(float first, float second) {
  unsigned bf16_pair = 0;
  unsigned short pair = 0;
  if constexpr (target_type == Type::bf16)
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(bf16_pair) : "f"(first), "f"(second));
  if constexpr (target_type == Type::e4m3)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  if constexpr (target_type == Type::e5m2)
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  if constexpr (target_type == Type::e2m1)
    asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u16.u8 %0, pair; }"
        : "=h"(pair) : "f"(first), "f"(second));
  return bf16_pair | pair;
}

// a * b + c on two values of config::dtype, rounded once.
DEVICE unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  if (config::dtype == Type::bf16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (value & mask) ^ constant in one instruction. The compiler emits two when both are immediates.
DEVICE unsigned mask_and_xor(unsigned value, unsigned mask, unsigned constant) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(constant));
  return result;
}

// mma.m16n8k16 on config::dtype, with float32 accumulators. All threads of the warp must call it.
DEVICE void multiply_accumulate(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(type)                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if (config::dtype == Type::bf16) MMA("bf16");
  else MMA("f16");
}

// Loads 128 bits without allocating in L1, which caches the activations. Does nothing if `mask` is false.
DEVICE void load_streaming(unsigned (&words)[4], const void* address, bool mask) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(address), "r"(int(mask)));
}
