// The host's stand-in for arch/platform.cuh. It includes no standard header, as every
// kernel of every test compiles it.
#pragma once

#include <threads.h>
#include <warp_instructions.h>

#define DEVICE inline
#define NOT_INLINED inline
// Beside each kernel it defines call_NAME(void**), which is what a launch calls. All else is
// hidden, or modules would share the statics of functions that have one name.
#define ENTRY(name, bounds, ...)                                                         \
  void name(__VA_ARGS__);                                                                \
  extern "C" __attribute__((visibility("default"))) void call_##name(void** arguments) { \
    call_with(name, arguments);                                                          \
  }                                                                                      \
  void name(__VA_ARGS__)
#define CLUSTER_ENTRY(name, ctas, bounds, ...) ENTRY(name, bounds, __VA_ARGS__)
#define BLOCK_SHARED static
#define GRID_CONSTANT
#define UNROLL
#define NO_UNROLL

#define memcpy __builtin_memcpy
#define MATH(name)                                              \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define MATH2(name)                                                         \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); } \
  inline double name(double a, double b) { return __builtin_##name(a, b); }

// clang-format off
MATH(fabs) MATH(sqrt) MATH(exp) MATH(log) MATH(sin) MATH(cos) MATH(tanh) MATH(erf)
MATH(expm1) MATH(log1p) MATH(tan) MATH(asin) MATH(acos) MATH(atan) MATH(sinh) MATH(cosh)
MATH(asinh) MATH(acosh) MATH(atanh) MATH(floor) MATH(ceil) MATH(rint) MATH2(fmod) MATH2(pow)
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
// clang-format on

inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline void load_streaming(unsigned (&words)[4], const void* from, bool guard) {
  if (guard) memcpy(words, from, 16);
}

inline void store_streaming(void* to, const unsigned (&words)[4]) { memcpy(to, words, 16); }
template <int BYTES, int UNIT>
unsigned load_into_word(const void* base, int index, bool guard) {
  unsigned word = 0;
  if (guard) memcpy(&word, static_cast<const char*>(base) + long{UNIT} * index, BYTES);
  return word;
}
// AddressSanitizer checks that the byte exists.
inline void prefetch_l2(const void* at) { (void)*static_cast<const volatile char*>(at); }
inline void prefetch_l1(const void* at) { prefetch_l2(at); }
template <class T>
T* dynamic_shared(int offset) {
  return reinterpret_cast<T*>(static_cast<char*>(dynamic_shared_memory()) + offset);
}
template <bool IS_SIGNED>
unsigned floats_to_bytes(const float* x) {
  constexpr float LEAST = IS_SIGNED ? -128 : 0;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) {
    const float nearest = __builtin_fminf(fmaxf(rint(x[i]), LEAST), LEAST + 255);
    word |= (x[i] != x[i] ? 0U : unsigned(int(nearest) & 255)) << 8 * i;
  }
  return word;
}
inline unsigned with_low_byte(unsigned word, unsigned bytes, int number) {
  return (word & ~255U) | (bytes >> 8 * number & 255);
}
inline unsigned max_of_pairs(unsigned a, unsigned b) {
  return ((a > b ? a : b) & 0xffff0000) | ((a << 16 > b << 16 ? a : b) & 0xffff);
}
inline int warp_uniform(int value) { return value; }
inline bool any_in_block(bool own) {
  static bool any;
  any |= own;
  block_barrier();
  const bool result = any;
  block_barrier();
  any = false;
  block_barrier();
  return result;
}
inline int count_one(int& counter) { return counter++; }
inline int count_bits(unsigned word) { return __builtin_popcount(word); }
template <class T>
T multiply_without_fma(T a, T b) {
  return a * b;
}
inline float exp2_fast(float x) { return __builtin_exp2f(x); }
inline float reciprocal_fast(float x) { return 1 / x; }

extern "C" {
double sum_of_products(const float* a, const float* b, int count);
float half_to_float(unsigned short bits);
unsigned floats_to_halves(float low, float high);
unsigned floats_to_bfloats(float low, float high);
}

// Calls a kernel with the arguments that an array points to, as the driver does.
template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};  // Braces go from left to right.
}
