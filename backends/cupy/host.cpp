// Replaces device.cu and the CUDA built-ins, so that the kernels run on the CPU. Each CUDA thread is a fiber that
// yields at every shuffle and barrier. This cannot detect data races or errors of the device compiler.

#include <stdlib.h>
#include <ucontext.h>

#define DEVICE inline
#define __shared__ static
#define KERNEL(name) static void run_kernel(const Arguments& args)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, fibers[config::thread_count];
static enum State { AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED } states[config::thread_count];
static const Arguments* arguments;
static void run_kernel(const Arguments& args);

template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define ceilf __builtin_ceilf
#define fmaf __builtin_fmaf
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __vmaxu2(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF); }
static void atomicMax(unsigned* address, unsigned value) { *address = max(*address, value); }
static void atomicAdd(unsigned long long* address, unsigned long long value) { *address += value; }
static unsigned __float2uint_rz(float value) { return value >= 0 && value < 0x1p32f ? unsigned(value) : 0; }
static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
static unsigned to_halves(float first, float second) { return to_half(first) | to_half(second) << 16; }
// Returns the GPU's canonical NaN, whose payload bits are all set.
static float saturate_value(float value, float max_value) {
  return value != value ? __uint_as_float(0x7FFFFFFF) : max(min(value, max_value), -max_value);
}
template <Type target_type> static unsigned convert_pair(float, float) { abort(); }

static void suspend_fiber(State state) {
  states[threadIdx.x] = state;
  swapcontext(&fibers[threadIdx.x], &scheduler);
}
static void __syncthreads() { suspend_fiber(AT_BLOCK_BARRIER); }
static void __syncwarp() { suspend_fiber(AT_WARP_BARRIER); }

// Returns `read(the values of the caller's warp, the caller's lane)`.
template <class T, class Read>
static auto exchange_in_warp(const T& value, Read read) {
  static T lane_values[config::thread_count];
  lane_values[threadIdx.x] = value;
  __syncwarp();
  auto result = read(lane_values + threadIdx.x / 32 * 32, threadIdx.x % 32);
  __syncwarp();
  return result;
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  return exchange_in_warp(value, [&](const T* warp, int lane) { return warp[lane ^ lane_mask]; });
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int index = 0; index < 4; index++) result |= (bytes >> (selector >> 4 * index & 7) * 8 & 0xFF) << 8 * index;
  return result;
}

static unsigned mask_and_xor(unsigned value, unsigned mask, unsigned constant) { return (value & mask) ^ constant; }

static void load_streaming(unsigned (&words)[4], const void* address, bool mask) {
  struct alignas(16) Vector { unsigned words[4]; };
  for (int index = 0; mask && index < 4; index++) words[index] = static_cast<const Vector*>(address)->words[index];
}

static double get_half(unsigned pair, int index) {
  unsigned bits = pair >> 16 * index & 0xFFFF;
  return config::dtype == Type::bf16 ? __uint_as_float(bits << 16) : from_half(bits);
}

// Rounds once. Adding a constant whose ULP equals the result's ULP rounds to the nearest bf16, ties to even.
static unsigned round_half(double value) {
  if (config::dtype == Type::f16) return __builtin_bit_cast(unsigned short, _Float16(value));
  if (value - value == 0 && value != 0) {
    double magic = __builtin_ldexp(1.5, max(__builtin_ilogb(value), -126) + 45);
    value = value + magic - magic;
  }
  return __float_as_uint(value) >> 16;
}

static unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  auto compute_half = [&](int index) {
    return round_half(get_half(a, index) * get_half(b, index) + get_half(c, index));
  };
  return compute_half(0) | compute_half(1) << 16;
}

// mma.m16n8k16. With g = lane / 4 and t = lane % 4, A's register f holds row g + 8 * (f % 2) and the two columns from
// 2 * t + 8 * (f / 2); B's register f holds column g and the two rows from 2 * t + 8 * f; C's value i is row
// g + 8 * (i / 2) and column 2 * t + i % 2.
static void multiply_accumulate(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Operands { unsigned a[4], b[2]; };
  exchange_in_warp(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](const Operands* warp, int lane) {
    for (int i = 0; i < 4; i++) {
      double sum = c[i];
      for (int k = 0; k < 16; k++)
        sum += get_half(warp[lane / 4 * 4 + k % 8 / 2].a[i / 2 + k / 8 * 2], k % 2) *
               get_half(warp[(lane % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8], k % 2);
      c[i] = sum;
    }
    return 0;
  });
}

// Aborts if the threads have diverged at a barrier, which is undefined behavior on a GPU too.
static State get_common_state(int first, int count) {
  for (int thread = first; thread < first + count; thread++)
    if (states[thread] != states[first]) abort();
  return states[first];
}

extern "C" void launch_kernel(const Parameters* parameters, unsigned grid) {
  constexpr int STACK_BYTES = 1 << 16;
  char* stacks = static_cast<char*>(malloc(config::thread_count * STACK_BYTES));
  const Arguments launch_arguments{*parameters};
  arguments = &launch_arguments, gridDim.x = grid;
  for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++) {
    for (int thread = 0; thread < config::thread_count; thread++) {
      getcontext(&fibers[thread]);
      fibers[thread].uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES};
      fibers[thread].uc_link = &scheduler;
      makecontext(&fibers[thread], [] { run_kernel(*arguments), states[threadIdx.x] = FINISHED; }, 0);
    }
    do {
      for (unsigned first = 0; first < config::thread_count; first += 32) {
        do {
          for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
            swapcontext(&scheduler, &fibers[threadIdx.x]);
        } while (get_common_state(first, 32) == AT_WARP_BARRIER);
      }
    } while (get_common_state(0, config::thread_count) == AT_BLOCK_BARRIER);
  }
  free(stacks);
}
