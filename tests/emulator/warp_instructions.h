#pragma once

/// sm_80's instructions that a whole warp executes, for as_one_warp(). Each lane brings one of
/// these.
extern "C" {
struct MatrixLoad {
  unsigned* to;
  const void* row;
  bool transposes;
};
void emulate_matrix_load(void* const* lanes);

struct MatrixProduct {
  enum Type { Half, BFloat, Tf32, E4m3, I8, U8 } type;  ///< With a U8 A, B is I8.
  void* d;                                              ///< Floats, or 32-bit integers.
  const unsigned* a;
  unsigned b0, b1;
};
void emulate_matrix_product(void* const* lanes);

/// The shared memory that the launch has asked for, of exactly that size.
void set_dynamic_shared_bytes(int bytes);
void* dynamic_shared_memory();
}
