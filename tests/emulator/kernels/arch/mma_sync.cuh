// The host's stand-in for arch/mma_sync.cuh.
#pragma once

#include <common/memory.cuh>

#define UNROLL_COPIES

inline void cp_async(void* to, const void* from, bool exists) {
  using Chunk = Vector<u32, 4>;
  *static_cast<Chunk*>(to) = load(static_cast<const Chunk*>(from), 0, exists);
}

inline void cp_async_streamed(void* to, const void* from, bool exists) {
  cp_async(to, from, exists);
}
inline void cp_async_whole_lines(void* to, const void* from, bool exists) {
  cp_async(to, from, exists);
}

inline void cp_async_commit() {}
template <int PENDING>
void cp_async_wait() {}
inline void cp_async_wait_all() {}

inline void ldmatrix(u32 (&to)[4], const void* row) {
  MatrixLoad own = {to, row, false};
  as_one_warp(&own, emulate_matrix_load);
}

inline void ldmatrix_transposed(u32 (&to)[4], const void* row) {
  MatrixLoad own = {to, row, true};
  as_one_warp(&own, emulate_matrix_load);
}

template <class Element, class Sum>
void mma_sync(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
  MatrixProduct own = {is_same<Element, half>     ? MatrixProduct::Half
                       : is_same<Element, bfloat> ? MatrixProduct::BFloat
                       : is_same<Element, e4m3fn> ? MatrixProduct::E4m3
                       : is_same<Element, i8>     ? MatrixProduct::I8
                       : is_same<Element, u8>     ? MatrixProduct::U8
                                                  : MatrixProduct::Tf32,
                       d, a, b0, b1};
  as_one_warp(&own, emulate_matrix_product);
}
