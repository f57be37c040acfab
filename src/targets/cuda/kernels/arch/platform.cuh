// All that generated kernels need of CUDA. Another dialect replaces this file alone.
#pragma once

#define DEVICE __device__ __forceinline__
#define NOT_INLINED __device__ __noinline__
// Declares a kernel. `bounds` is (threads) or (threads, least CTAs per SM), and the rest are its
// parameters.
#define ENTRY(name, bounds, ...) \
  extern "C" __global__ void __launch_bounds__ bounds name(__VA_ARGS__)
#define CLUSTER_ENTRY(name, ctas, bounds, ...) \
  extern "C" __global__ void __launch_bounds__ bounds __cluster_dims__(ctas, 1, 1) name(__VA_ARGS__)
#define BLOCK_SHARED __shared__
#define GRID_CONSTANT __grid_constant__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE unsigned thread_index() { return threadIdx.x; }
DEVICE unsigned block_index() { return blockIdx.x; }
DEVICE unsigned block_count() { return gridDim.x; }
DEVICE void block_barrier() { __syncthreads(); }

// The launch's dynamic shared memory, from the byte `offset` on.
template <class T>
DEVICE T* dynamic_shared(int offset) {
  extern __shared__ __attribute__((aligned(128))) char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes + offset);
}

DEVICE unsigned shuffle_xor(unsigned lanes, unsigned word, int distance) {
  return __shfl_xor_sync(lanes, word, distance);
}

// A value that all the lanes of a warp have. Only so does ptxas know that no branch on it diverges.
DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }

// A barrier that also tells whether any thread of the block has passed it true.
DEVICE bool any_in_block(bool own) { return __syncthreads_or(own); }

// `word`, with its lowest byte replaced by byte `number` of `bytes`.
DEVICE unsigned with_low_byte(unsigned word, unsigned bytes, int number) {
  constexpr int KEEP_UPPER_BYTES = 0x7650;  // A selector of prmt: bytes 4 to 7 are `word`'s.
  return __byte_perm(bytes, word, KEEP_UPPER_BYTES + number);
}

// The maximum of the two low 16-bit halves, and that of the two high ones, as unsigned numbers.
DEVICE unsigned max_of_pairs(unsigned a, unsigned b) { return __vmaxu2(a, b); }

// Adds one atomically, and returns what was there.
DEVICE int count_one(int& counter) { return atomicAdd(&counter, 1); }

DEVICE int count_bits(unsigned word) { return __popc(word); }

// An evict-first store, for data that should not push other lines out of L2.
DEVICE void store_streaming(void* to, const unsigned (&words)[4]) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// An evict-first load, for the same. Without the `guard`, the words stay as they are.
DEVICE void load_streaming(unsigned (&words)[4], const void* from, bool guard) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(unsigned(guard)));
}

// One or two bytes from `base + UNIT * index`, or zero unless `guard`, in a register of their own.
// The compiler would pack two such loads into one register, which waits for both at once.
template <int BYTES, int UNIT>
DEVICE unsigned load_into_word(const void* base, int index, bool guard) {
  unsigned word = 0;
#define LOAD(type)                                                       \
  asm volatile(                                                          \
      "{ .reg .pred p; .reg .b64 at; setp.ne.u32 p, %3, 0;"              \
      "  mad.wide.s32 at, %2, %4, %1; @p ld.global." type " %0, [at]; }" \
      : "+r"(word)                                                       \
      : "l"(base), "r"(index), "r"(unsigned(guard)), "n"(UNIT))
  if constexpr (BYTES == 1) {
    LOAD("u8");
  } else {
    LOAD("u16");
  }
#undef LOAD
  return word;
}

DEVICE void prefetch_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }
DEVICE void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Programmatic dependent launch (PDL). A kernel may start while the one before it still runs, so it
// must call this before it touches anything but weights, and before it returns. The call also lets
// the next kernel start in turn.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Both round to nearest even, and put `low` in the low 16 bits.
DEVICE unsigned floats_to_halves(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

DEVICE unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto rounded = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

// Four floats as the nearest integers that a byte holds, with the first in the low bits.
template <bool IS_SIGNED>
DEVICE unsigned floats_to_bytes(const float* x) {
  unsigned word = 0;
  UNROLL for (int i = 2; i >= 0; i -= 2) {
    int low, high;
    asm("cvt.rni.s32.f32 %0, %1;" : "=r"(low) : "f"(x[i]));
    asm("cvt.rni.s32.f32 %0, %1;" : "=r"(high) : "f"(x[i + 1]));
    if constexpr (IS_SIGNED)
      asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(low), "r"(high));
    else
      asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(low), "r"(high));
  }
  return word;
}

#if __CUDA_ARCH__ >= 890
#define HAS_FLOATS_TO_E4M3
// Four floats as the nearest finite e4m3fn numbers.
DEVICE unsigned floats_to_e4m3(const float* x) {
  unsigned word;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h}; }"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}
#endif

DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// With an explicit rounding mode, a product is never contracted with a sum into an FMA.
DEVICE float multiply_without_fma(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE double multiply_without_fma(double a, double b) {
  asm("mul.rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b));
  return a;
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}
