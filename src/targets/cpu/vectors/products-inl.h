// Matrix products, a tile of sums in registers at a time. Part of kernels.cpp.

constexpr int kTileRows = VectorKernels::kTileRows, kLineBytes = 64;
// The sums take three quarters of the registers.
constexpr int kPanelVectors = HWY_REGISTERS / 8;

template <int Rows, int Vectors>
using Sums = std::array<std::array<Vector, Vectors>, Rows>;

// With a sanitizer's checks in every copy, unrolled tiles take a quarter of an hour to compile.
#define EACH(i, count) \
  HWY_UNROLL(kUnrolled) for (int i = 0; i < (count); ++i)  // NOLINT(bugprone-macro-parentheses)
constexpr int kUnrolled = HWY_IS_ASAN || HWY_IS_TSAN ? 1 : 8;

/// Only the last vector of a row may reach beyond `columns`. Rows from `rows` on are dropped.
template <int Rows, int Vectors>
HWY_INLINE void pour(Sums<Rows, Vectors>& sums, const Sink sink, int64_t columns,
                     int64_t rows = Rows) {
  const int64_t last = columns - (Vectors - 1) * kLanes;
  if (sink.bias) {
    EACH(v, Vectors) {
      const Vector bias = load(sink.bias + v * kLanes, v + 1 < Vectors ? kLanes : last);
      EACH(r, Rows) sums[r][v] += bias;
    }
  }
  if (sink.addend) {
    EACH(r, Rows) {
      if (r >= rows) break;
      EACH(v, Vectors)
        sums[r][v] +=
            load(sink.addend + r * sink.pitch + v * kLanes, v + 1 < Vectors ? kLanes : last);
    }
  }
  if (sink.low > -HUGE_VALF) {
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = at_least(sums[r][v], splat(sink.low));
  }
  if (sink.high < HUGE_VALF) {
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = at_most(sums[r][v], splat(sink.high));
  }
  EACH(r, Rows) {
    if (r >= rows) break;
    EACH(v, Vectors)
      store(sink.data + r * sink.pitch + v * kLanes, sums[r][v], v + 1 < Vectors ? kLanes : last);
  }
}

/// With `Pairs`, a lane of `a` and of `b` holds two bfloat16s, and both products are added.
template <bool Pairs>
HWY_INLINE Vector add_product(Vector sum, Vector a, Vector b) {
#if HWY_TARGET == HWY_AVX3
  // Highway has this instruction only in a target that also needs much else.
  if constexpr (Pairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

template <bool Pairs, int Rows, int Vectors>
HWY_INLINE void add_term(Sums<Rows, Vectors>& sums, const float* a, int64_t a_pitch,
                         const float* b) {
  std::array<Vector, Vectors> right;
  EACH(v, Vectors) right[v] = load(b + v * kLanes);
  EACH(r, Rows) {
    const Vector left = splat(a[r * a_pitch]);
    EACH(v, Vectors) sums[r][v] = add_product<Pairs>(sums[r][v], left, right[v]);
  }
}

/// The part of what comes next that the tiles from some row on prefetch, a line at each term.
struct Prefetches {
  const char* next;
  int64_t lines;  ///< For each tile.
};

HWY_INLINE Prefetches prefetches_from(const auto& p, int64_t row, int tile_rows, int64_t terms) {
  const int64_t bytes = std::ssize(p.next);
  return {p.next.data() + bytes / p.rows * row,
          std::min(hwy::DivCeil(bytes * tile_rows, p.rows * kLineBytes), terms)};
}

/// Does `tiles` tiles from the row `first`.
template <bool Pairs, int Rows, int Vectors>
void multiply_tiles(const Product& p, int64_t first, int64_t tiles) {
  const int64_t a_pitch = p.a_pitch, a_step = p.a_step, depth = p.depth;
  auto [next, lines] = prefetches_from(p, first, Rows, depth);
  for (int64_t row = first; row < first + tiles * Rows; row += Rows) {
    Sums<Rows, Vectors> sums;
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = splat(0);
    const float *a = p.a + row * a_pitch, *b = p.b;
    const Sink sink = p.sink.from(row, 0);
    EACH(r, Rows)
      EACH(v, Vectors)
        __builtin_prefetch((sink.addend ? sink.addend : sink.data) + r * sink.pitch + v * kLanes);
    for (int64_t k = 0; k < lines; ++k, a += a_step, b += Vectors * kLanes, next += kLineBytes) {
      __builtin_prefetch(next, 0, 2);
      add_term<Pairs, Rows, Vectors>(sums, a, a_pitch, b);
    }
    for (int64_t k = lines; k < depth; ++k, a += a_step, b += Vectors * kLanes)
      add_term<Pairs, Rows, Vectors>(sums, a, a_pitch, b);
    pour<Rows, Vectors>(sums, sink, p.columns);
  }
}

template <bool Pairs, int... Shapes>
constexpr auto tile_functions(std::integer_sequence<int, Shapes...>) {
  return std::array{
      &multiply_tiles<Pairs, Shapes / kPanelVectors + 1, Shapes % kPanelVectors + 1>...};
}

/// `functions` has one for each count of rows and of vectors. A tile of few rows waits for the
/// latency of its FMAs, so the rows are divided evenly: 32 make two tiles of 6 and four of 5.
void run_tiles(const auto& functions, const auto& p) {
  if (p.rows == 0) return;
  const int64_t vectors = hwy::DivCeil(p.columns, kLanes), tiles = hwy::DivCeil(p.rows, kTileRows);
  const int64_t rows = p.rows / tiles, taller = p.rows % tiles;
  if (taller > 0) functions[rows * kPanelVectors + vectors - 1](p, 0, taller);
  functions[(rows - 1) * kPanelVectors + vectors - 1](p, taller * (rows + 1), tiles - taller);
}

template <bool Pairs>
void multiply(const Product& p) {
  static constexpr auto kFunctions =
      tile_functions<Pairs>(std::make_integer_sequence<int, kTileRows * kPanelVectors>());
  run_tiles(kFunctions, p);
}

/// A product of few rows waits for its weights, which it asks for this many bytes ahead.
constexpr int64_t kStreamingDistance = 4096;

/// For the bytes that follow `Vectors` vectors of `Bytes` bytes a lane.
template <int Vectors, int Bytes>
HWY_INLINE void fetch_ahead(const void* weights) {
  EACH(line, (Vectors * kLanes * Bytes + kLineBytes - 1) / kLineBytes)
    __builtin_prefetch(static_cast<const char*>(weights) + kStreamingDistance + line * kLineBytes);
}

/// Calls `tile.operator()<Rows, Vectors>(first row, first column)` to cover one panel. A panel that
/// is not whole goes a vector at a time.
template <int MostRows>
HWY_INLINE void cover_panel(int64_t first, int64_t rows, int64_t columns, const auto& tile) {
  for (; first + MostRows <= rows; first += MostRows) {
    if (columns > (kPanelVectors - 1) * kLanes) {
      tile.template operator()<MostRows, kPanelVectors>(first, 0);
      continue;
    }
    for (int64_t column = 0; column < columns; column += kLanes)
      tile.template operator()<MostRows, 1>(first, column);
  }
  if constexpr (MostRows > 1) cover_panel<MostRows - 1>(first, rows, columns, tile);
}

template <DType Narrow>
struct NarrowTile {
  const Product& p;

  template <int Rows, int Vectors>
  HWY_NOINLINE void operator()(int64_t row, int64_t column) const {
    const int64_t width = hwy::RoundUpTo(p.columns, kLanes), a_pitch = p.a_pitch;
    const float* a = p.a + row * a_pitch;
    const char* b = reinterpret_cast<const char*>(p.b) + 2 * column;
    Sums<Rows, Vectors> sums;
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = splat(0);
    for (int64_t k = 0; k < p.depth; ++k, b += 2 * width) {
      fetch_ahead<Vectors, 2>(b);
      std::array<Vector, Vectors> right;
      EACH(v, Vectors) right[v] = load_narrow<Narrow>(b + 2 * v * kLanes);
      EACH(r, Rows)
        EACH(v, Vectors) sums[r][v] = hn::MulAdd(splat(a[r * a_pitch + k]), right[v], sums[r][v]);
    }
    pour<Rows, Vectors>(sums, p.sink.from(row, column), p.columns - column);
  }
};

void multiply_narrow(DType narrow, const Product& p) {
  narrow == DType::F16 ? cover_panel<kTileRows>(0, p.rows, p.columns, NarrowTile<DType::F16>{p})
                       : cover_panel<kTileRows>(0, p.rows, p.columns, NarrowTile<DType::BF16>{p});
}

template <DType Weights>
void multiply_row_by(const Product& p, int64_t stride) {
  constexpr int kStreams = VectorKernels::kStreams, kAhead = 512,
                kVectorBytes = kLanes * (Weights == DType::F32 ? 4 : 2);
  std::array<Sums<1, kPanelVectors>, kStreams> sums;
  EACH(i, kStreams)
    EACH(v, kPanelVectors) sums[i][0][v] = splat(0);
  const char* b = reinterpret_cast<const char*>(p.b);
  for (int64_t k = 0; k < p.depth; ++k, b += kPanelVectors * kVectorBytes) {
    const Vector left = splat(p.a[k]);
    EACH(i, kStreams) {
      EACH(v, kPanelVectors) {
        const char* const from = b + i * stride + v * kVectorBytes;
        if (v * kVectorBytes % kLineBytes == 0) __builtin_prefetch(from + kAhead);
        Vector right;
        if constexpr (Weights == DType::F32) {
          right = load(reinterpret_cast<const float*>(from));
        } else {
          right = load_narrow<Weights>(from);
        }
        sums[i][0][v] = hn::MulAdd(left, right, sums[i][0][v]);
      }
    }
  }
  constexpr int kPanel = kPanelVectors * kLanes;
  EACH(i, kStreams) pour<1, kPanelVectors>(sums[i], p.sink.from(0, i * kPanel), kPanel);
}

void multiply_row(DType weights, const Product& p, int64_t stride) {
  if (weights == DType::F32) return multiply_row_by<DType::F32>(p, stride);
  weights == DType::F16 ? multiply_row_by<DType::F16>(p, stride)
                        : multiply_row_by<DType::BF16>(p, stride);
}
