// Elementwise work on tiles. Part of kernels.cpp.

/// Highway states the accuracy of its sine and cosine up to this.
constexpr float kMostAngle = 39000;

HWY_INLINE Vector truth(hn::Mask<Floats> mask) { return hn::IfThenElseZero(mask, splat(1)); }

template <ScalarOp Function>
HWY_INLINE Vector apply(Vector a, Vector b, Vector c) {
  using enum ScalarOp;
  switch (Function) {
    case Cast: return a;
    case Select: return hn::IfThenElse(a == splat(0), c, b);
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Min: return lesser_of(a, b);
    case Max: return greater_of(a, b);
    case Neg: return hn::Neg(a);
    case Abs: return hn::Abs(a);
    case Sqrt: return hn::Sqrt(a);
    case Rsqrt: return splat(1) / hn::Sqrt(a);
    case Exp: return exp(a);
    case Log: return within(1e-37F, 1e38F, a, hn::Log(kFloats, a), logf);
    case Log1p: return within(0, 1e38F, a, hn::Log1p(kFloats, a), log1pf);
    case Expm1: return within(-80, 80, a, hn::Expm1(kFloats, a), expm1f);
    case Sin: return within(-kMostAngle, kMostAngle, a, hn::Sin(kFloats, a), sinf);
    case Cos: return within(-kMostAngle, kMostAngle, a, hn::Cos(kFloats, a), cosf);
    case Tanh: return tanh(a);
    case Erf: return erf(a);
    case Sigmoid: return sigmoid(a);
    case Gelu: return gelu(a);
    case GeluTanh: return gelu_tanh(a);
    case Floor: return hn::Floor(a);
    case Ceil: return hn::Ceil(a);
    case Round: return hn::Round(a);
    case Equal: return truth(a == b);
    case Less: return truth(a < b);
    case LessEqual: return truth(a <= b);
    case IsNan: return truth(hn::IsNaN(a));
    case And: return hn::And(a, b);
    case Or: return hn::Or(a, b);
    default: return splat(1) - a;
  }
}

/// Bit k of `ByLane` says whether operand k varies along a row.
template <int Arity, int ByLane, class Function>
HWY_INLINE void for_each_vector(const Grid result, const std::array<Grid, 3> operands,
                                Extent extent, const Function& function) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    auto* to = result.row<float>(row);
    std::array<const float*, 3> from{};
    std::array<Vector, 3> x = {splat(0), splat(0), splat(0)};
    for (int k = 0; k < Arity; ++k) {
      from[k] = operands[k].row<float>(row);
      if (!(ByLane >> k & 1)) x[k] = splat(*from[k]);
    }
    const auto step = [&](int64_t i, int64_t count) HWY_ATTR {
      for (int k = 0; k < Arity; ++k) {
        if (ByLane >> k & 1) x[k] = load(from[k] + i, count);
      }
      store(to + i, function(x[0], x[1], x[2]), count);
    };
    int64_t i = 0;
    for (; i + kLanes <= extent.lanes; i += kLanes) step(i, kLanes);
    if (i < extent.lanes) step(i, extent.lanes - i);
  }
}

template <int Arity, int ByLane = (1 << Arity) - 1, class Function>
HWY_INLINE void map_grid(const Grid& result, const std::array<Grid, 3>& operands, Extent extent,
                         const Function& function) {
  int by_lane = 0;
  for (int k = 0; k < Arity; ++k) by_lane |= (operands[k].by_lane ? 1 : 0) << k;
  if (by_lane == ByLane) return for_each_vector<Arity, ByLane>(result, operands, extent, function);
  if constexpr (ByLane > 0) map_grid<Arity, ByLane - 1>(result, operands, extent, function);
}

template <ScalarOp Function, int Arity>
HWY_FLATTEN void apply_to_grid(const Grid& result, const std::array<Grid, 3>& operands,
                               Extent extent) {
  map_grid<Arity>(result, operands, extent,
                  [](Vector a, Vector b, Vector c) HWY_ATTR { return apply<Function>(a, b, c); });
}

HWY_FLATTEN void silu(const Grid& result, const std::array<Grid, 3>& operands, Extent extent) {
  map_grid<1>(result, operands, extent,
              [](Vector x, Vector, Vector) HWY_ATTR { return gated(x, x); });
}

template <int Arity, ScalarOp... Functions>
GridFunction find_among(ScalarOp function) {
  GridFunction found = nullptr;
  ((found = function == Functions ? apply_to_grid<Functions, Arity> : found), ...);
  return found;
}

GridFunction function_for(ScalarOp function) {
  using enum ScalarOp;
  switch (traits_of(function).arity) {
    case 1:
      return find_among<1, Cast, Neg, Abs, Sqrt, Rsqrt, Exp, Log, Log1p, Expm1, Sin, Cos, Tanh, Erf,
                        Sigmoid, Gelu, GeluTanh, Floor, Ceil, Round, IsNan, Not>(function);
    case 2:
      return find_among<2, Add, Sub, Mul, Div, Min, Max, Equal, Less, LessEqual, And, Or>(function);
    default: return find_among<3, Select>(function);
  }
}

HWY_INLINE void transpose_square(const float* from, int64_t from_pitch, float* to,
                                 int64_t to_pitch) {
  constexpr hn::FixedTag<float, 4> kFour;
  const auto row = [&](int i) HWY_ATTR { return hn::LoadU(kFour, from + i * from_pitch); };
  const auto low_even = hn::InterleaveLower(kFour, row(0), row(2));
  const auto low_odd = hn::InterleaveLower(kFour, row(1), row(3));
  const auto high_even = hn::InterleaveUpper(kFour, row(0), row(2));
  const auto high_odd = hn::InterleaveUpper(kFour, row(1), row(3));
  hn::StoreU(hn::InterleaveLower(kFour, low_even, low_odd), kFour, to);
  hn::StoreU(hn::InterleaveUpper(kFour, low_even, low_odd), kFour, to + to_pitch);
  hn::StoreU(hn::InterleaveLower(kFour, high_even, high_odd), kFour, to + 2 * to_pitch);
  hn::StoreU(hn::InterleaveUpper(kFour, high_even, high_odd), kFour, to + 3 * to_pitch);
}

/// The transpose of two or three rows into dense pixels. Returns how many lanes it has done.
HWY_INLINE int64_t interleave(const Grid to, const Grid from, Extent extent) {
  int64_t j = 0;
  for (; j + kLanes <= extent.lanes; j += kLanes) {
    const Vector a = load(from.row<float>(0) + j), b = load(from.row<float>(1) + j);
    extent.rows == 2
        ? hn::StoreInterleaved2(a, b, kFloats, to.row<float>(j))
        : hn::StoreInterleaved3(a, b, load(from.row<float>(2) + j), kFloats, to.row<float>(j));
  }
  return j;
}

/// Rows that lie far apart evict each other from the cache. So the side that has them is walked
/// along four of its rows at a time, and each of its lines is finished at once.
void transpose(const Grid& to, const Grid& from, Extent extent) {
  if ((extent.rows == 2 || extent.rows == 3) && to.pitch == extent.rows) {
    for (int64_t j = interleave(to, from, extent); j < extent.lanes; ++j) {
      for (int64_t i = 0; i < extent.rows; ++i) to.row<float>(j)[i] = from.row<float>(i)[j];
    }
    return;
  }
  const int64_t rows = extent.rows / 4 * 4, lanes = extent.lanes / 4 * 4;
  const auto square = [target = to, source = from](int64_t i, int64_t j) HWY_ATTR {
    transpose_square(source.row<float>(i) + j, source.pitch, target.row<float>(j) + i,
                     target.pitch);
  };
  if (std::abs(from.pitch) > std::abs(to.pitch)) {
    for (int64_t i = 0; i < rows; i += 4) {
      for (int64_t j = 0; j < lanes; j += 4) square(i, j);
    }
  } else {
    for (int64_t j = 0; j < lanes; j += 4) {
      for (int64_t i = 0; i < rows; i += 4) square(i, j);
    }
  }
  for (int64_t i = 0; i < extent.rows; ++i) {
    for (int64_t j = i < rows ? lanes : 0; j < extent.lanes; ++j)
      to.row<float>(j)[i] = from.row<float>(i)[j];
  }
}

template <ScalarOp Function>
HWY_INLINE float fold_by(const float* x, int64_t count) {
  constexpr int kChains = 4;
  const Vector start = splat(Function == ScalarOp::Add   ? 0
                             : Function == ScalarOp::Max ? -HUGE_VALF
                                                         : HUGE_VALF);
  std::array<Vector, kChains> chains = {start, start, start, start};
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    for (int k = 0; k < kChains; ++k)
      chains[k] = apply<Function>(chains[k], load(x + i + k * kLanes), start);
  }
  Vector total = apply<Function>(apply<Function>(chains[0], chains[1], start),
                                 apply<Function>(chains[2], chains[3], start), start);
  for (; i + kLanes <= count; i += kLanes) total = apply<Function>(total, load(x + i), start);
  if (i < count)
    total = apply<Function>(total, hn::LoadNOr(start, kFloats, x + i, count - i), start);
  if (Function == ScalarOp::Add) return hn::ReduceSum(kFloats, total);
  if (!hn::AllFalse(kFloats, hn::IsNaN(total))) return NAN;
  return Function == ScalarOp::Max ? hn::ReduceMax(kFloats, total) : hn::ReduceMin(kFloats, total);
}

template <ScalarOp Function>
void fold_rows_by(const Grid x, Extent extent, float* totals) {
  for (int64_t row = 0; row < extent.rows; ++row)
    totals[row] = fold_by<Function>(x.row<float>(row), extent.lanes);
}

void fold_rows(ScalarOp function, const Grid& x, Extent extent, float* totals) {
  if (function == ScalarOp::Add) return fold_rows_by<ScalarOp::Add>(x, extent, totals);
  function == ScalarOp::Max ? fold_rows_by<ScalarOp::Max>(x, extent, totals)
                            : fold_rows_by<ScalarOp::Min>(x, extent, totals);
}

template <ScalarOp Function, int Vectors>
HWY_INLINE void fold_strip(const Grid x, int64_t rows, int64_t first, int64_t count,
                           float* totals) {
  std::array<Vector, Vectors> sums;
  for (int v = 0; v < Vectors; ++v) sums[v] = load(x.row<float>(0) + first + v * kLanes, count);
  for (int64_t row = 1; row < rows; ++row) {
    for (int v = 0; v < Vectors; ++v)
      sums[v] =
          apply<Function>(sums[v], load(x.row<float>(row) + first + v * kLanes, count), sums[v]);
  }
  for (int v = 0; v < Vectors; ++v) store(totals + first + v * kLanes, sums[v], count);
}

template <ScalarOp Function>
void fold_columns_by(const Grid x, Extent extent, float* totals) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= extent.lanes; i += 4 * kLanes)
    fold_strip<Function, 4>(x, extent.rows, i, kLanes, totals);
  for (; i < extent.lanes; i += kLanes)
    fold_strip<Function, 1>(x, extent.rows, i, extent.lanes - i, totals);
}

void fold_columns(ScalarOp function, const Grid& x, Extent extent, float* totals) {
  if (function == ScalarOp::Add) return fold_columns_by<ScalarOp::Add>(x, extent, totals);
  function == ScalarOp::Max ? fold_columns_by<ScalarOp::Max>(x, extent, totals)
                            : fold_columns_by<ScalarOp::Min>(x, extent, totals);
}

float fold(ScalarOp function, const float* x, int64_t count) {
  float total = 0;
  fold_rows(function, {const_cast<float*>(x)}, {1, count}, &total);
  return total;
}

// The narrow side goes by bytes, as a model's weights need not be aligned.
constexpr hn::Rebind<uint16_t, Floats> kHalfWords;
constexpr hn::Repartition<uint8_t, decltype(kHalfWords)> kHalfBytes;
constexpr hn::Rebind<hwy::float16_t, Floats> kHalves;
constexpr hn::Rebind<hwy::bfloat16_t, Floats> kBrainFloats;

// Without an instruction for it, Highway's float16 has no infinity.
constexpr bool kHasHalves = HWY_TARGET != HWY_SSE2 && HWY_TARGET != HWY_EMU128;

template <DType Narrow>
HWY_INLINE Vector load_narrow(const char* from, int64_t count = kLanes) {
  const auto* source = reinterpret_cast<const uint8_t*>(from);
  const auto bytes =
      count >= kLanes ? hn::LoadU(kHalfBytes, source) : hn::LoadN(kHalfBytes, source, 2 * count);
  if (Narrow == DType::BF16) return hn::PromoteTo(kFloats, hn::BitCast(kBrainFloats, bytes));
  const Vector x = hn::PromoteTo(kFloats, hn::BitCast(kHalves, bytes));
  if (kHasHalves) return x;
  return hn::Or(x, hn::IfThenElseZero(hn::Abs(x) >= splat(0x1p16F), splat(HUGE_VALF)));
}

void widen(DType dtype, const char* from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i,
          dtype == DType::F16 ? load_narrow<DType::F16>(from + 2 * i, count - i)
                              : load_narrow<DType::BF16>(from + 2 * i, count - i),
          count - i);
  }
}

void narrow(DType dtype, const float* from, char* to, int64_t count) {
  if (!kHasHalves && dtype == DType::F16) {
    for (Float16 x; count > 0; --count, to += 2) {
      x = Float16(*from++);
      std::memcpy(to, &x, 2);
    }
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector x = load(from + i, count - i);
    const auto bytes = dtype == DType::F16 ? hn::BitCast(kHalfBytes, hn::DemoteTo(kHalves, x))
                                           : hn::BitCast(kHalfBytes, hn::DemoteTo(kBrainFloats, x));
    auto* target = reinterpret_cast<uint8_t*>(to) + 2 * i;
    count - i >= kLanes ? hn::StoreU(bytes, kHalfBytes, target)
                        : hn::StoreN(bytes, kHalfBytes, target, 2 * (count - i));
  }
}

constexpr hn::Repartition<uint16_t, Floats> kBrainPairs;

/// The bfloat16s of `low`, and then those of `high`.
HWY_INLINE auto round_both(Vector low, Vector high) {
#if HWY_TARGET == HWY_AVX3
  auto both = hn::Zero(kBrainPairs);
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.raw) : "v"(low.raw), "v"(high.raw));
  return both;
#else
  return hn::BitCast(kBrainPairs,
                     hn::OrderedDemote2To(hn::Repartition<hwy::bfloat16_t, Floats>(), low, high));
#endif
}

void round_to_pairs(const Grid& result, const Grid& source, Extent extent) {
  const Grid to = result, from = source;
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t i = 0; i < extent.lanes; i += 2 * kLanes) {
      const int64_t count = extent.lanes - i;
      const float* const x = from.row<float>(row) + i;
      const auto both =
          round_both(load(x, count), count > kLanes ? load(x + kLanes, count - kLanes) : splat(0));
      count >= 2 * kLanes ? hn::StoreU(both, kBrainPairs, to.row<uint16_t>(row) + i)
                          : hn::StoreN(both, kBrainPairs, to.row<uint16_t>(row) + i, count);
    }
  }
}

/// Rounds two vectors to bfloat16, and makes a word of each lane of both.
HWY_INLINE Vector pair_lanes(Vector even, Vector odd) {
  static constexpr auto kPlaces = [] {
    std::array<int16_t, 2 * kLanes> places{};
    for (int i = 0; i < 2 * kLanes; ++i) places[i] = static_cast<int16_t>(i / 2 + i % 2 * kLanes);
    return places;
  }();
  return hn::BitCast(kFloats,
                     hn::TableLookupLanes(round_both(even, odd),
                                          hn::SetTableIndices(kBrainPairs, kPlaces.data())));
}

void pair_rows(const Grid& result, const Grid& source, Extent extent) {
  const Grid to = result, from = source;
  for (int64_t row = 0; row < extent.rows; row += 2) {
    for (int64_t i = 0; i < extent.lanes; i += kLanes) {
      const int64_t count = extent.lanes - i;
      const Vector odd =
          row + 1 < extent.rows ? load(from.row<float>(row + 1) + i, count) : splat(0);
      store(to.row<float>(row / 2) + i, pair_lanes(load(from.row<float>(row) + i, count), odd),
            count);
    }
  }
}
