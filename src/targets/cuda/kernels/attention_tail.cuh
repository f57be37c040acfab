// An attention's result as an epilogue sees it: a row for each query, with its heads side by side.
#pragma once

#include <prelude.cuh>

constexpr int ITEMS = 1, V = 8;

// One vector of it.
struct Chunk {
  const Element* elements;
  i64 own_row;
  u32 vector;

  DEVICE void await_sums() const {}
  DEVICE i64 row(int /*k*/) const { return own_row; }
  DEVICE void read(float (&to)[V], int /*k*/, int /*distance*/) const {
    load(to, elements, 0, true);
  }
};

// The same for a kernel that has COUNT of the columns, from FIRST on.
template <u32 FIRST, u32 COUNT>
struct Columns : Chunk {
  DEVICE bool is_touched() const { return vector - FIRST / V < COUNT / V; }
  DEVICE i64 at(int /*k*/) const { return vector - FIRST / V; }
  DEVICE bool has(int /*k*/) const { return true; }
};
