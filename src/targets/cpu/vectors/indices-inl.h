// Arithmetic on int64 indices, in loops that the compiler vectorises. Part of kernels.cpp.

template <ScalarOp Function>
HWY_INLINE auto apply_to_indices(int64_t a, int64_t b) {
  using enum ScalarOp;
  if constexpr (Function == Equal || Function == Less || Function == LessEqual) {
    return (Function == Equal ? a == b : Function == Less ? a < b : a <= b) ? 1.F : 0.F;
  } else {
    // These wrap around.
    const auto x = static_cast<uint64_t>(a);
    const auto y = static_cast<uint64_t>(b);
    if (Function == Min) return a < b ? a : b;
    if (Function == Max) return a > b ? a : b;
    if (Function == BitAnd) return a & b;
    return static_cast<int64_t>(Function == Add   ? x + y
                                : Function == Sub ? x - y
                                : Function == Neg ? -x
                                                  : x * y);
  }
}

/// Calls `body` with functions from a lane to its element in one row of each operand. Each loop
/// that this inlines knows which operands are the same in all lanes.
HWY_INLINE void with_lanes(const Grid& left, const Grid& right, int64_t row, const auto& body) {
  const int64_t *a = left.row<int64_t>(row), *b = right.row<int64_t>(row);
  const auto each = [](const int64_t* x) { return [x](int64_t i) { return x[i]; }; };
  const auto same = [](const int64_t* x) { return [value = *x](int64_t) { return value; }; };
  if (left.by_lane) return right.by_lane ? body(each(a), each(b)) : body(each(a), same(b));
  right.by_lane ? body(same(a), each(b)) : body(same(a), same(b));
}

template <ScalarOp Function>
HWY_FLATTEN void apply_to_index_grid(const Grid& result, const std::array<Grid, 3>& operands,
                                     Extent extent) {
  const Grid left = operands[0], right = operands[Function == ScalarOp::Neg ? 0 : 1];
  for (int64_t row = 0; row < extent.rows; ++row) {
    auto* const to = result.row<decltype(apply_to_indices<Function>(0, 0))>(row);
    with_lanes(left, right, row, [=](auto a, auto b) HWY_ATTR {
      for (int64_t i = 0; i < extent.lanes; ++i) to[i] = apply_to_indices<Function>(a(i), b(i));
    });
  }
}

HWY_FLATTEN void select_indices(const Grid& result, const std::array<Grid, 3>& operands,
                                Extent extent) {
  const auto [truths, yes, no] = operands;
  for (int64_t row = 0; row < extent.rows; ++row) {
    auto* const to = result.row<int64_t>(row);
    const float* const truth = truths.row<float>(row);
    with_lanes(yes, no, row, [=, by_lane = truths.by_lane](auto a, auto b) HWY_ATTR {
      const auto choose = [&](int64_t i, float condition) {
        const int64_t mask = condition != 0 ? -1 : 0;
        to[i] = (a(i) & mask) | (b(i) & ~mask);
      };
      for (int64_t i = 0; by_lane && i < extent.lanes; ++i) choose(i, truth[i]);
      for (int64_t i = 0; !by_lane && i < extent.lanes; ++i) choose(i, *truth);
    });
  }
}

template <ScalarOp... Functions>
GridFunction find_index_function(ScalarOp function) {
  GridFunction found = nullptr;
  ((found = function == Functions ? apply_to_index_grid<Functions> : found), ...);
  return found;
}

GridFunction index_function_for(ScalarOp function) {
  using enum ScalarOp;
  if (function == Select) return select_indices;
  return find_index_function<Add, Sub, Mul, Min, Max, Neg, BitAnd, Equal, Less, LessEqual>(
      function);
}

bool copy_if_below(const int64_t* from, int64_t count, int64_t limit, int64_t* HWY_RESTRICT to) {
  // Only AVX-512 has a maximum of 64-bit integers. So this collects the signs of each index and of
  // its distance below the limit.
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    to[i] = from[i];
    signs |= from[i] | (static_cast<uint64_t>(limit - 1) - from[i]);
  }
  return signs >> 63 == 0;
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
