// Arithmetic on int64 indices, in loops that the compiler vectorises. Part of kernels.cpp.

template <ScalarOp Function>
HWY_INLINE int64_t apply_to_indices(int64_t a, int64_t b) {
  using enum ScalarOp;
  // These wrap around.
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  if (Function == Min) return a < b ? a : b;
  if (Function == Max) return a > b ? a : b;
  return static_cast<int64_t>(Function == Add ? x + y : Function == Sub ? x - y : x * y);
}

template <ScalarOp Function>
void apply_to_index_grid(const Grid& result, const std::array<Grid, 3>& operands, Extent extent) {
  const Grid left = operands[0];
  const Grid right = operands[1];
  for (int64_t row = 0; row < extent.rows; ++row) {
    const int64_t* a = left.row<int64_t>(row);
    const int64_t* b = right.row<int64_t>(row);
    auto* HWY_RESTRICT to = result.row<int64_t>(row);
    if (left.by_lane && right.by_lane) {
      for (int64_t i = 0; i < extent.lanes; ++i) to[i] = apply_to_indices<Function>(a[i], b[i]);
    } else if (left.by_lane) {
      for (int64_t i = 0; i < extent.lanes; ++i) to[i] = apply_to_indices<Function>(a[i], *b);
    } else if (right.by_lane) {
      for (int64_t i = 0; i < extent.lanes; ++i) to[i] = apply_to_indices<Function>(*a, b[i]);
    } else {
      std::fill_n(to, extent.lanes, apply_to_indices<Function>(*a, *b));
    }
  }
}

GridFunction index_function_for(ScalarOp function) {
  using enum ScalarOp;
  switch (function) {
    case Add: return apply_to_index_grid<Add>;
    case Sub: return apply_to_index_grid<Sub>;
    case Mul: return apply_to_index_grid<Mul>;
    case Min: return apply_to_index_grid<Min>;
    case Max: return apply_to_index_grid<Max>;
    default: return nullptr;
  }
}

bool copy_if_below(const int64_t* from, int64_t count, int64_t limit, int64_t* HWY_RESTRICT to) {
  // As an unsigned number, a negative index is beyond any limit.
  uint64_t greatest = 0;
  for (int64_t i = 0; i < count; ++i) {
    to[i] = from[i];
    greatest = std::max(greatest, static_cast<uint64_t>(from[i]));
  }
  return std::cmp_less(greatest, limit);
}

void gather_rows(const Grid& to, const Grid& from, const int64_t* starts, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* const source = from.row<float>(row) + starts[row];
    auto* const target = to.row<float>(row);
    for (int64_t i = 0; i < extent.lanes; i += kLanes)
      store(target + i, load(source + i, extent.lanes - i), extent.lanes - i);
  }
}

/// In a Resize, the indices of a vector lie close together. It is then a load and a shuffle.
void gather_alike(std::span<float* const> to, const float* const* rows, const int64_t* indices,
                  int64_t count) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t length = std::min<int64_t>(count - first, kLanes);
    const int64_t* const own = indices + first;
    const auto [least, most] = std::ranges::minmax(std::span(own, length));
    const int64_t reach = most - least + 1;
    if (reach > 2 * kLanes) {
      for (size_t row = 0; row < to.size(); ++row) {
        for (int64_t i = 0; i < length; ++i) to[row][first + i] = rows[row][own[i]];
      }
      continue;
    }
    std::array<int32_t, kLanes> places{};
    for (int64_t i = 0; i < length; ++i) places[i] = static_cast<int32_t>(own[i] - least);
    const auto shuffle = hn::SetTableIndices(kFloats, places.data());
    for (size_t row = 0; row < to.size(); ++row) {
      const Vector low = load(rows[row] + least, reach);
      const Vector high = reach > kLanes ? load(rows[row] + least + kLanes, reach - kLanes) : low;
      store(to[row] + first, hn::TwoTablesLookupLanes(kFloats, low, high, shuffle), length);
    }
  }
}
