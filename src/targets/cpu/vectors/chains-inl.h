// Chains of arithmetic, interpreted on a patch of a tile that stays in registers. Part of
// kernels.cpp.

/// `Rows` by `Vectors` vectors. Only the last of each row may have fewer than kLanes elements.
template <int Rows, int Vectors>
struct Patch {
  int64_t row, lane, last_count;
  bool is_one_row;  ///< If so, the patch's rows follow each other within one row of the tile.

  HWY_INLINE float* corner(const Grid& x) const { return x.row<float>(row) + lane * x.by_lane; }
  HWY_INLINE int64_t pitch(const Grid& x) const {
    return is_one_row ? Vectors * kLanes * x.by_lane : x.pitch;
  }
  HWY_INLINE int64_t count(int v) const { return v + 1 < Vectors ? kLanes : last_count; }

  template <class Function>
  HWY_INLINE void combine(Sums<Rows, Vectors>& x, const Grid& operand, Function function) const {
    if (!operand.by_lane && operand.pitch == 0) {
      const Vector scalar = splat(*operand.row<float>(0));
      EACH(r, Rows)
        EACH(v, Vectors) x[r][v] = function(x[r][v], scalar);
      return;
    }
    const float* from = corner(operand);
    const int64_t down = pitch(operand);
    if (operand.by_lane) {
      EACH(r, Rows)
        EACH(v, Vectors) x[r][v] = function(x[r][v], load(from + r * down + v * kLanes, count(v)));
    } else {
      EACH(r, Rows)
        EACH(v, Vectors) x[r][v] = function(x[r][v], splat(from[r * down]));
    }
  }

  template <ScalarOp Function>
  HWY_INLINE void bound(Sums<Rows, Vectors>& x, const Grid& limit) const {
    if (limit.by_lane || limit.pitch != 0 || std::isnan(*corner(limit)))
      return combine(x, limit,
                     [](Vector a, Vector b) HWY_ATTR { return apply<Function>(a, b, b); });
    const Vector b = splat(*corner(limit));
    EACH(r, Rows)
      EACH(v, Vectors)
        x[r][v] =
            hn::IfThenElse(Function == ScalarOp::Max ? x[r][v] <= b : x[r][v] >= b, b, x[r][v]);
  }

  HWY_INLINE void gate(Sums<Rows, Vectors>& x, const HardSwish& by) const {
    const Vector slope = splat(by.slope), offset = splat(by.offset), low = splat(by.low),
                 high = splat(by.high);
    EACH(r, Rows)
      EACH(v, Vectors) x[r][v] *= at_most(at_least(hn::MulAdd(x[r][v], slope, offset), low), high);
  }

  HWY_INLINE void run(const Grid& result, const Grid& first, std::span<const Link> links) const {
    using enum ScalarOp;
    Sums<Rows, Vectors> x;
    EACH(r, Rows)
      EACH(v, Vectors) x[r][v] = splat(0);
    combine(x, first, [](Vector, Vector b) HWY_ATTR { return b; });
    for (const auto& [function, is_reversed, operand, hard_swish] : links) {
      if (hard_swish) {
        gate(x, *hard_swish);
      } else if (function == Mul) {
        combine(x, operand, [](Vector a, Vector b) HWY_ATTR { return a * b; });
      } else if (function == Add) {
        combine(x, operand, [](Vector a, Vector b) HWY_ATTR { return a + b; });
      } else if (function == Max) {
        bound<Max>(x, operand);
      } else if (function == Min) {
        bound<Min>(x, operand);
      } else if (function == Div) {
        combine(x, operand, [](Vector a, Vector b) HWY_ATTR { return a / b; });
      } else if (function == Select) {
        combine(x, operand,
                [](Vector a, Vector b) HWY_ATTR { return hn::IfThenElse(a < splat(0), a * b, a); });
      } else if (is_reversed) {
        combine(x, operand, [](Vector a, Vector b) HWY_ATTR { return b - a; });
      } else {
        combine(x, operand, [](Vector a, Vector b) HWY_ATTR { return a - b; });
      }
    }
    float* const to = result.row<float>(row) + lane;
    const int64_t down = is_one_row ? Vectors * kLanes : result.pitch;
    EACH(r, Rows)
      EACH(v, Vectors) store(to + r * down + v * kLanes, x[r][v], count(v));
  }
};

constexpr int kPatchVectors = HWY_REGISTERS / 2;

/// Runs a chain down a strip of columns, `Vectors` wide, which starts at `lane`.
template <int Vectors, bool IsWhole>
HWY_NOINLINE HWY_FLATTEN void run_strip(const Grid& result, const Grid& first,
                                        std::span<const Link> links, int64_t rows, int64_t lane,
                                        int64_t last_count) {
  constexpr int kRows = std::min(kPatchVectors / Vectors, 8);
  const int64_t count = IsWhole ? kLanes : last_count;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows)
    Patch<kRows, Vectors>{row, lane, count, false}.run(result, first, links);
  for (; row < rows; ++row) Patch<1, Vectors>{row, lane, count, false}.run(result, first, links);
}

HWY_FLATTEN void run_chain(const Grid& result, const Grid& first, std::span<const Link> links,
                           Extent extent) {
  constexpr int64_t kLong = kPatchVectors * kLanes;
  const int64_t long_lanes = extent.lanes / kLong * kLong;
  for (int64_t row = 0; row < extent.rows && long_lanes > 0; ++row) {
    for (int64_t lane = 0; lane < long_lanes; lane += kLong)
      Patch<kPatchVectors / 4, 4>{row, lane, kLanes, true}.run(result, first, links);
  }
  int64_t lane = long_lanes;
  for (; lane + 4 * kLanes <= extent.lanes; lane += 4 * kLanes)
    run_strip<4, true>(result, first, links, extent.rows, lane, kLanes);
  // What is left is one strip, where it can be, so that each cache line is visited once.
  for (; extent.lanes - lane > 2 * kLanes; lane += 2 * kLanes)
    run_strip<2, true>(result, first, links, extent.rows, lane, kLanes);
  const int64_t rest = extent.lanes - lane;
  if (rest == 2 * kLanes)
    return run_strip<2, true>(result, first, links, extent.rows, lane, kLanes);
  if (rest > kLanes)
    return run_strip<2, false>(result, first, links, extent.rows, lane, rest - kLanes);
  if (rest == kLanes) return run_strip<1, true>(result, first, links, extent.rows, lane, kLanes);
  if (rest > 0) run_strip<1, false>(result, first, links, extent.rows, lane, rest);
}
