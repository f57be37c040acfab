// Products of bfloat16 and of int8 on Intel's AMX. Part of kernels.cpp.
//
// AMX has eight tile registers of up to 16 rows, and a row here is one vector of words. Its right
// operand has a word for each column and each two or four terms, which is how panels are packed.

constexpr int kAmxRows = VectorKernels::kAmxRows, kAmxRowBytes = 4 * kLanes;
// Two tiles of each operand make four tiles of sums.
constexpr int kFirstSums = 0, kFirstLeft = 4, kFirstRight = 6, kAmxTiles = 8;

/// The operand of LDTILECFG.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0;
  std::array<uint8_t, 14> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};

  /// For left tiles of `height` rows by `depth` words.
  TileConfig(int64_t height, int64_t depth) {
    for (int tile = 0; tile < kAmxTiles; ++tile) {
      rows[tile] = tile < kFirstRight ? height : depth;
      row_bytes[tile] = tile >= kFirstLeft && tile < kFirstRight ? 4 * depth : kAmxRowBytes;
    }
  }
};
static_assert(sizeof(TileConfig) == 64);

#if HWY_TARGET == HWY_AVX3
/// The tile registers, for as long as it lives. Other libraries may use them in between.
struct AmxTiles {
  explicit AmxTiles(const TileConfig& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
  AmxTiles(const AmxTiles&) = delete;
  ~AmxTiles() { asm volatile("tilerelease"); }

  template <int Tile>
  HWY_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  HWY_INLINE void load(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(Tile) : "memory");
  }
  template <int Tile>
  HWY_INLINE void store(void* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(pitch), "i"(Tile) : "memory");
  }
  template <bool IsInt8, int Sums, int Left, int Right>
  HWY_INLINE void add_products() {
    if constexpr (IsInt8) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
    }
  }
};
#endif

/// The same instructions as Intel's manual defines them, so that any processor can test the rest.
class EmulatedTiles {
 public:
  explicit EmulatedTiles(const TileConfig& config) : config_(config) {
    for (int tile = 0; tile < kAmxTiles; ++tile) {
      ensure(config.rows[tile] > 0 && config.rows[tile] <= kAmxRows && config.row_bytes[tile] > 0 &&
                 config.row_bytes[tile] <= kAmxRowBytes,
             "a tile has a shape that AMX refuses");
    }
  }

  template <int Tile>
  void zero() {
    words_[Tile] = {};
  }
  template <int Tile>
  void load(const void* from, int64_t pitch) {
    for (int row = 0; row < config_.rows[Tile]; ++row)
      std::memcpy(&words_[Tile][row], static_cast<const char*>(from) + row * pitch,
                  config_.row_bytes[Tile]);
  }
  template <int Tile>
  void store(void* to, int64_t pitch) {
    for (int row = 0; row < config_.rows[Tile]; ++row)
      std::memcpy(static_cast<char*>(to) + row * pitch, &words_[Tile][row],
                  config_.row_bytes[Tile]);
  }
  template <bool IsInt8, int Sums, int Left, int Right>
  void add_products() {
    add_products<IsInt8>(Sums, Left, Right);
  }

 private:
  using Row = std::array<uint32_t, kLanes>;

  template <bool IsInt8>
  HWY_NOINLINE void add_products(int sums, int left, int right) {
    const int depth = config_.rows[right];
    ensure(config_.rows[sums] == config_.rows[left] && config_.row_bytes[left] == 4 * depth &&
               config_.row_bytes[sums] == config_.row_bytes[right],
           "the shapes of three tiles do not make a product");
    for (int row = 0; row < config_.rows[sums]; ++row) {
      for (int column = 0; column < kLanes; ++column) {
        uint32_t& sum = words_[sums][row][column];
        float even = 0, odd = 0;
        for (int k = 0; k < depth; ++k) {
          const uint32_t a = words_[left][row][k], b = words_[right][k][column];
          if constexpr (IsInt8) {
            for (const int shift : {0, 8, 16, 24})
              sum += static_cast<uint8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
          } else {
            even = flushed(even + flushed(a << 16) * flushed(b << 16));
            odd = flushed(odd + flushed(a & 0xffff0000) * flushed(b & 0xffff0000));
          }
        }
        if (!IsInt8) sum = std::bit_cast<uint32_t>(flushed(flushed(sum) + flushed(even + odd)));
      }
    }
  }

  /// AMX takes subnormal numbers for zero.
  static float flushed(auto bits) {
    const auto x = std::bit_cast<float>(bits);
    return std::fabs(x) < std::numeric_limits<float>::min() ? 0 : x;
  }

  TileConfig config_;
  std::array<std::array<Row, kAmxRows>, kAmxTiles> words_{};
};

/// Stores `Rows` rows of sums, which the tiles have left in `from`.
template <int Rows, int Vectors>
HWY_INLINE void pour_tile_rows(const Product& p, const float* from, int64_t row, int64_t column) {
  Sums<Rows, Vectors> sums;
  EACH(r, Rows)
    EACH(v, Vectors) sums[r][v] = load(from + (2 * r + v) * kLanes);
  pour<Rows, Vectors>(sums, p.sink.from(row, column), p.columns - column);
}

template <int Rows, int Vectors>
HWY_INLINE void pour_tile_rows(const Int8Product& p, const float* from, int64_t row,
                               int64_t column) {
  std::array<std::array<Integers, Vectors>, Rows> sums;
  EACH(v, Vectors) {
    const Integers start =
        p.start ? hn::LoadU(kIntegers, p.start + column + v * kLanes) : hn::Zero(kIntegers);
    EACH(r, Rows) sums[r][v] = start + hn::BitCast(kIntegers, load(from + (2 * r + v) * kLanes));
  }
  store_int8_sums<Rows, Vectors>(sums, p.sink.from(row, column), p.columns - column);
}

/// Multiplies by one panel, in blocks of two tiles by two. A step takes a tile's width of words, so
/// a sum's order depends on the depth alone.
template <class Tiles, class AnyProduct>
class AmxProduct {
 public:
  /// The left operand has `words` in a row, and its rows lie `a_pitch` bytes apart.
  AmxProduct(const AnyProduct& p, int64_t words, int64_t a_pitch)
      : p_(p),
        a_pitch_(a_pitch),
        b_pitch_(4 * hwy::RoundUpTo(p.columns, kLanes)),
        height_(std::min<int64_t>(p.rows, kAmxRows)),
        depth_(std::clamp<int64_t>(words, 1, kLanes)),
        steps_(words / depth_),
        rest_(words % depth_),
        next_(p.next),
        tiles_(TileConfig(height_, depth_)) {
    const int64_t blocks = hwy::DivCeil(p.rows, 2 * kAmxRows) * hwy::DivCeil(p.columns, 2 * kLanes);
    share_ = hwy::DivCeil(next_.size(), blocks * std::max<int64_t>(steps_, 1) * kLineBytes);
    if (rest_ == 0) return;
    std::memcpy(b_rest_.data(), right_at(0) + steps_ * depth_ * b_pitch_, rest_ * b_pitch_);
    std::memset(&b_rest_[rest_ * b_pitch_], 0, (depth_ - rest_) * b_pitch_);
  }

  void run() {
    for (int64_t row = 0; row < p_.rows; row += 2 * kAmxRows)
      p_.rows - row > kAmxRows ? run_rows<2>(row) : run_rows<1>(row);
  }

 private:
  static constexpr bool kIsInt8 = std::is_same_v<AnyProduct, Int8Product>;

  /// The first row of the tile that makes the sums from `row` on. The last tile is moved up, so
  /// that it reads no row beyond the end.
  int64_t top_of(int64_t row) const { return std::min(row, p_.rows - height_); }
  const char* left_at(int64_t row) const {
    return reinterpret_cast<const char*>(p_.a) + row * a_pitch_;
  }
  const char* right_at(int64_t column) const {
    return reinterpret_cast<const char*>(p_.b) + 4 * column;
  }

  template <int Down>
  void run_rows(int64_t row) {
    // The last step is filled up with zeros on both sides, as zero times infinity would be NaN.
    constexpr hn::Repartition<uint8_t, Floats> kBytes;
    for (int i = 0; i < Down && rest_ > 0; ++i) {
      const char* from = left_at(top_of(row + i * kAmxRows)) + 4 * steps_ * depth_;
      for (int r = 0; r < height_; ++r)
        hn::StoreU(
            hn::LoadN(kBytes, reinterpret_cast<const uint8_t*>(from + r * a_pitch_), 4 * rest_),
            kBytes, reinterpret_cast<uint8_t*>(&a_rest_[i][r * kAmxRowBytes]));
    }
    for (int64_t column = 0; column < p_.columns; column += 2 * kLanes)
      p_.columns - column > kLanes ? run_block<Down, 2>(row, column)
                                   : run_block<Down, 1>(row, column);
  }

  /// Calls `visit.operator()<I, J>()` for each tile of sums in a block.
  template <int Down, int Across>
  static HWY_INLINE void for_each_tile(const auto& visit) {
    [&]<int... N>(std::integer_sequence<int, N...>) HWY_ATTR {
      (visit.template operator()<N / Across, N % Across>(), ...);
    }(std::make_integer_sequence<int, Down * Across>());
  }

  /// Each tile is loaded just before its first product, which lets the two overlap.
  template <int Down, int Across>
  HWY_INLINE void add_step(std::array<const char*, 2> a, int64_t a_pitch, const char* b,
                           int64_t b_pitch) {
    for_each_tile<Down, Across>([&]<int I, int J>() HWY_ATTR {
      if constexpr (J == 0) tiles_.template load<kFirstLeft + I>(a[I], a_pitch);
      if constexpr (I == 0) tiles_.template load<kFirstRight + J>(b + J * kAmxRowBytes, b_pitch);
      tiles_.template add_products<kIsInt8, kFirstSums + 2 * I + J, kFirstLeft + I,
                                   kFirstRight + J>();
    });
  }

  template <int Down, int Across>
  HWY_NOINLINE HWY_FLATTEN void run_block(int64_t row, int64_t column) {
    const AnyProduct p = p_;  // The stores cannot alias a copy.
    const int64_t a_pitch = a_pitch_, b_pitch = b_pitch_, steps = steps_, share = share_;
    const int64_t end = std::min(row + Down * kAmxRows, p.rows);
    const Sink sink = p.sink.from(row, column);
    for (int64_t r = 0; r < end - row; ++r) {
      EACH(v, Across) __builtin_prefetch(sink.data + r * sink.pitch + v * kLanes);
    }
    for_each_tile<Down, Across>([&]<int I, int J>()
                                    HWY_ATTR { tiles_.template zero<kFirstSums + 2 * I + J>(); });
    const char *upper = left_at(top_of(row)), *lower = left_at(top_of(row + kAmxRows)),
               *b = right_at(column);
    size_t fetched = 0;
    for (int64_t step = 0; step < steps; ++step) {
      add_step<Down, Across>({upper + step * kAmxRowBytes, lower + step * kAmxRowBytes}, a_pitch,
                             b + step * kLanes * b_pitch, b_pitch);
      for (const size_t due = std::min(fetched + share * kLineBytes, next_.size()); fetched < due;
           fetched += kLineBytes)
        __builtin_prefetch(next_.data() + fetched, 0, 2);
    }
    next_ = next_.subspan(std::min(fetched, next_.size()));
    if (rest_ > 0)
      add_step<Down, Across>({a_rest_[0].data(), a_rest_[1].data()}, kAmxRowBytes,
                             &b_rest_[4 * column], b_pitch);

    // Where the lower tile was moved up, it overwrites some rows of the upper with the same sums.
    const int64_t top = top_of(row);
    alignas(64) std::array<float, 2 * kAmxRows * 2 * kLanes> sums;
    const auto sums_of = [&](int64_t own) { return &sums[(own - top) * 2 * kLanes]; };
    for_each_tile<Down, Across>([&]<int I, int J>() HWY_ATTR {
      tiles_.template store<kFirstSums + 2 * I + J>(
          sums_of(top_of(row + I * kAmxRows)) + J * kLanes, 2 * kAmxRowBytes);
    });
    for (; row + 4 <= end; row += 4) pour_tile_rows<4, Across>(p, sums_of(row), row, column);
    for (; row < end; ++row) pour_tile_rows<1, Across>(p, sums_of(row), row, column);
  }

  const AnyProduct& p_;
  const int64_t a_pitch_, b_pitch_, height_, depth_;
  const int64_t steps_, rest_;  ///< The whole steps, and the words that are left after them.
  std::span<const char> next_;  ///< What is still to be prefetched.
  int64_t share_;               ///< The cache lines of it that a step fetches.
  Tiles tiles_;
  alignas(64) std::array<std::array<char, kAmxRows * kAmxRowBytes>, 2> a_rest_;
  alignas(64) std::array<char, kLanes * kPanelVectors * kAmxRowBytes> b_rest_;
};

template <class Tiles>
void multiply_pairs_on_amx(const Product& p) {
  ensure(p.a_step == 1, "AMX cannot read a transposed left operand");
  if (p.rows > 0) AmxProduct<Tiles, Product>(p, p.depth, 4 * p.a_pitch).run();
}

template <class Tiles>
void multiply_int8_on_amx(const Int8Product& p) {
  if (p.rows > 0) AmxProduct<Tiles, Int8Product>(p, p.words, p.a_pitch).run();
}
