// Weight-only quantisation: products with the words of an op::Unpack. Part of kernels.cpp.

/// One vector of columns of a block.
struct BlockHead {
  Vector zero, scale;

  /// `words` is the block's first row.
  HWY_INLINE static BlockHead at(const Fields& fields, const uint32_t* words, int64_t width) {
    const auto* head = reinterpret_cast<const float*>(words);
    if (!fields.zero_point) return {load(head), load(head + width)};
    return {splat(static_cast<float>(*fields.zero_point)), load(head)};
  }

  template <int Bits>
  HWY_INLINE Vector dequantise(Integers word, int field) const {
    const Integers value =
        hn::ShiftRightSame(word, field * Bits) & hn::Set(kIntegers, (1 << Bits) - 1);
    return (hn::ConvertTo(kFloats, value) - zero) * scale;
  }
};

HWY_INLINE Integers load_words(const uint32_t* from) {
  return hn::LoadU(kIntegers, reinterpret_cast<const int32_t*>(from));
}

template <int Bits>
void unpack_words(const Fields fields, const uint32_t* panel, int64_t width, int64_t first,
                  int64_t last, float* to) {
  for (int64_t block = first / fields.words; first < last; ++block) {
    const int64_t count = std::min(last, (block + 1) * fields.words) - first;
    const uint32_t* start = panel + block * (fields.words + fields.head()) * width;
    const uint32_t* words = panel + (first + fields.head() * (block + 1)) * width;
    for (int64_t column = 0; column < width; column += kLanes) {
      const BlockHead head = BlockHead::at(fields, start + column, width);
      float* row = to + column;
      for (int64_t i = 0; i < count; ++i) {
        const Integers word = load_words(words + i * width + column);
        EACH(field, 32 / Bits) {
          store(row, head.dequantise<Bits>(word, field));
          row += width;
        }
      }
    }
    first += count;
    to += count * (32 / Bits) * width;
  }
}

void unpack(const Fields& fields, const uint32_t* panel, int64_t width, int64_t first, int64_t last,
            float* to) {
  (fields.bits == 4 ? unpack_words<4> : unpack_words<8>)(fields, panel, width, first, last, to);
}

template <int Bits>
struct DequantisingTile {
  const PackedProduct& p;

  template <int Rows, int Vectors>
  HWY_NOINLINE void operator()(int64_t row, int64_t column) const {
    constexpr int kFields = 32 / Bits;
    const Fields fields = p.fields;
    const int64_t width = hwy::RoundUpTo(p.columns, kLanes);
    const int64_t pitch = fields.blocks * fields.words * kFields;
    const float* a = static_cast<const float*>(p.a) + row * pitch;
    const uint32_t* b = p.b + column;
    Sums<Rows, Vectors> sums;
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = splat(0);
    for (int64_t block = 0; block < fields.blocks; ++block) {
      std::array<BlockHead, Vectors> heads;
      fetch_ahead<Vectors, 4>(b);
      EACH(v, Vectors) heads[v] = BlockHead::at(fields, b + v * kLanes, width);
      b += fields.head() * width;
      for (int64_t i = 0; i < fields.words; ++i, a += kFields, b += width) {
        fetch_ahead<Vectors, 4>(b);
        EACH(field, kFields) {
          EACH(v, Vectors) {
            const Vector weight =
                heads[v].template dequantise<Bits>(load_words(b + v * kLanes), field);
            EACH(r, Rows) sums[r][v] = hn::MulAdd(splat(a[r * pitch + field]), weight, sums[r][v]);
          }
        }
      }
    }
    pour<Rows, Vectors>(sums, p.sink.from(row, column), p.columns - column);
  }
};

/// Adds the products of four unsigned 4-bit values and four signed bytes to each sum.
template <bool HasVnni>
HWY_INLINE Integers add_nibbles(Integers sums, Integers nibbles, const int8_t* bytes) {
  int32_t word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  const Integers signs = hn::Set(kIntegers, word);
  if constexpr (HasVnni) return add_words<true>(sums, nibbles, signs);
  // Values this small cannot saturate 16 bits.
  const auto pairs =
      hn::SatWidenMulPairwiseAdd(kPairs, hn::BitCast(hn::Repartition<uint8_t, Floats>(), nibbles),
                                 hn::BitCast(hn::Repartition<int8_t, Floats>(), signs));
  return sums + hn::WidenMulPairwiseAdd(kIntegers, pairs, hn::Set(kPairs, 1));
}

/// A block's products are summed exactly, and its zero point is taken out of that sum.
template <bool HasVnni>
struct Int4Tile {
  const PackedProduct& p;

  template <int Rows, int Vectors>
  HWY_NOINLINE void operator()(int64_t row, int64_t column) const {
    const Fields fields = p.fields;
    const int64_t width = hwy::RoundUpTo(p.columns, kLanes);
    const int64_t pitch = fields.blocks * fields.words * 8;
    const int8_t* a = static_cast<const int8_t*>(p.a) + row * pitch;
    const uint32_t* b = p.b + column;
    const Integers low_nibbles = hn::Set(kIntegers, 0x0f0f0f0f);
    Sums<Rows, Vectors> sums;
    EACH(r, Rows)
      EACH(v, Vectors) sums[r][v] = splat(0);
    for (int64_t block = 0; block < fields.blocks; ++block) {
      const uint32_t* const start = b;
      fetch_ahead<Vectors, 4>(b);
      b += fields.head() * width;
      std::array<std::array<Integers, Vectors>, Rows> dots;
      EACH(r, Rows)
        EACH(v, Vectors) dots[r][v] = hn::Zero(kIntegers);
      for (int64_t i = 0; i < fields.words; ++i, a += 8, b += width) {
        fetch_ahead<Vectors, 4>(b);
        EACH(half, 2) {
          EACH(v, Vectors) {
            const Integers nibbles =
                hn::ShiftRightSame(load_words(b + v * kLanes), 4 * half) & low_nibbles;
            EACH(r, Rows)
              dots[r][v] = add_nibbles<HasVnni>(dots[r][v], nibbles, a + r * pitch + 4 * half);
          }
        }
      }
      EACH(v, Vectors) {
        const BlockHead head = BlockHead::at(fields, start + v * kLanes, width);
        EACH(r, Rows) {
          const BlockScale& own = p.scales[(row + r) * fields.blocks + block];
          const Vector dot =
              hn::NegMulAdd(head.zero, splat(own.sum), hn::ConvertTo(kFloats, dots[r][v]));
          sums[r][v] = hn::MulAdd(dot, head.scale * splat(own.scale), sums[r][v]);
        }
      }
    }
    pour<Rows, Vectors>(sums, p.sink.from(row, column), p.columns - column);
  }
};

template <bool HasVnni>
void multiply_packed(const PackedProduct& p) {
  // Each of these tiles has two kinds of value to keep in registers.
  constexpr int kRows = kTileRows / 2;
  if (p.scales) return cover_panel<kRows>(0, p.rows, p.columns, Int4Tile<HasVnni>{p});
  p.fields.bits == 4 ? cover_panel<kRows>(0, p.rows, p.columns, DequantisingTile<4>{p})
                     : cover_panel<kRows>(0, p.rows, p.columns, DequantisingTile<8>{p});
}

void quantise_blocks(const float* from, int64_t blocks, int64_t block, int8_t* to,
                     BlockScale* scales) {
  constexpr float kGreatest = 127;
  for (int64_t number = 0; number < blocks; ++number, from += block, to += block) {
    Vector peaks = splat(0);
    for (int64_t i = 0; i < block; i += kLanes)
      peaks = greater_of(peaks, hn::Abs(load(from + i, block - i)));
    const bool has_nan = !hn::AllFalse(kFloats, hn::IsNaN(peaks));
    const float scale = has_nan ? NAN : hn::ReduceMax(kFloats, peaks) / kGreatest;
    Vector sums = splat(0);
    for (int64_t i = 0; i < block; i += kLanes) {
      const Vector x = load(from + i, block - i) / splat(scale);
      sums += round_to_byte(DType::I8, x) - splat(kRounder);
      store_bytes(DType::I8, reinterpret_cast<char*>(to + i), x, block - i);
    }
    scales[number] = {scale, hn::ReduceSum(kFloats, sums)};
    // The low nibbles of a word of weights hold its even terms.
    for (int8_t* x = to; x < to + block; x += 8)
      std::ranges::copy(std::array{x[0], x[2], x[4], x[6], x[1], x[3], x[5], x[7]}, x);
  }
}
