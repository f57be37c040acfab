// Quantised values of 8 bits and fewer: their products, and their conversions. Part of kernels.cpp.

using Integers = hn::Vec<decltype(kIntegers)>;
constexpr hn::Repartition<int16_t, Floats> kPairs;

/// Adds the products of four unsigned and four signed bytes to each sum or, without VNNI, those of
/// two pairs of 16 bits. Nothing saturates.
template <bool HasVnni>
HWY_INLINE Integers add_words(Integers sums, Integers a, Integers b) {
  // Highway has this instruction only in a target that also needs much else.
  if constexpr (HasVnni) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(a.raw), "x"(b.raw));
    return sums;
#endif
  }
  return sums + hn::WidenMulPairwiseAdd(kIntegers, hn::BitCast(kPairs, a), hn::BitCast(kPairs, b));
}

void split_quads(DType dtype, const char* from, int64_t count, int32_t* to) {
  constexpr hn::Repartition<uint8_t, Floats> kBytes;
  const auto mask = hn::Set(kPairs, dtype == DType::I8 ? -1 : 0xff);
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto quads = hn::BitCast(kPairs, count - i >= kLanes
                                               ? hn::LoadU(kBytes, bytes + 4 * i)
                                               : hn::LoadN(kBytes, bytes + 4 * i, 4 * (count - i)));
    auto* even = reinterpret_cast<float*>(to + i);
    store(even, hn::BitCast(kFloats, hn::ShiftRight<8>(hn::ShiftLeft<8>(quads)) & mask), count - i);
    store(even + count, hn::BitCast(kFloats, hn::ShiftRight<8>(quads) & mask), count - i);
  }
}

template <int Rows, int Vectors>
HWY_INLINE void store_int8_sums(const std::array<std::array<Integers, Vectors>, Rows>& sums,
                                const Sink sink, int64_t columns) {
  const auto count = [&](int v) { return v + 1 < Vectors ? kLanes : columns - v * kLanes; };
  if (sink.scale) {
    Sums<Rows, Vectors> scaled;
    EACH(v, Vectors) {
      const Vector scale = load(sink.scale + v * kLanes, count(v));
      EACH(r, Rows) scaled[r][v] = hn::ConvertTo(kFloats, sums[r][v]) * scale;
    }
    return pour<Rows, Vectors>(scaled, sink, columns);
  }
  EACH(v, Vectors) {
    const Integers bias =
        hn::BitCast(kIntegers, sink.bias ? load(sink.bias + v * kLanes, count(v)) : splat(0));
    EACH(r, Rows)
      store(sink.data + r * sink.pitch + v * kLanes, hn::BitCast(kFloats, sums[r][v] + bias),
            count(v));
  }
}

template <bool HasVnni, int Rows, int Vectors>
void multiply_int8_tiles(const Int8Product& p, int64_t first, int64_t tiles) {
  const int64_t a_pitch = p.a_pitch, words = p.words;
  auto [next, lines] = prefetches_from(p, first, Rows, words);
  for (int64_t row = first; row < first + tiles * Rows; row += Rows) {
    std::array<std::array<Integers, Vectors>, Rows> sums;
    EACH(v, Vectors) {
      const Integers start =
          p.start ? hn::LoadU(kIntegers, p.start + v * kLanes) : hn::Zero(kIntegers);
      EACH(r, Rows) sums[r][v] = start;
    }
    const Sink sink = p.sink.from(row, 0);
    EACH(r, Rows)
      EACH(v, Vectors) __builtin_prefetch(sink.data + r * sink.pitch + v * kLanes);
    const uint8_t* a = p.a + row * a_pitch;
    const int32_t* b = p.b;
    for (int64_t k = 0; k < words; ++k, a += 4, b += Vectors * kLanes) {
      if (k < lines) {
        __builtin_prefetch(next, 0, 2);
        next += kLineBytes;
      }
      std::array<Integers, Vectors> right;
      EACH(v, Vectors) right[v] = hn::LoadU(kIntegers, b + v * kLanes);
      EACH(r, Rows) {
        int32_t word = 0;
        std::memcpy(&word, a + r * a_pitch, sizeof(word));
        const Integers left = hn::Set(kIntegers, word);
        EACH(v, Vectors) sums[r][v] = add_words<HasVnni>(sums[r][v], left, right[v]);
      }
    }
    store_int8_sums<Rows, Vectors>(sums, sink, p.columns);
  }
}

template <bool HasVnni, int... Shapes>
constexpr auto int8_tile_functions(std::integer_sequence<int, Shapes...>) {
  return std::array{
      &multiply_int8_tiles<HasVnni, Shapes / kPanelVectors + 1, Shapes % kPanelVectors + 1>...};
}

template <bool HasVnni>
void multiply_int8(const Int8Product& p) {
  static constexpr auto kFunctions =
      int8_tile_functions<HasVnni>(std::make_integer_sequence<int, kTileRows * kPanelVectors>());
  run_tiles(kFunctions, p);
}

template <class Integer>
HWY_INLINE Vector load_integers(const char* from, int64_t count) {
  constexpr hn::Rebind<Integer, Floats> kSource;
  const auto* source = reinterpret_cast<const Integer*>(from);
  const auto quantised =
      count >= kLanes ? hn::LoadU(kSource, source) : hn::LoadN(kSource, source, count);
  if constexpr (sizeof(Integer) == 1) {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, quantised));
  } else {
    return hn::ConvertTo(kFloats, quantised);
  }
}

HWY_INLINE Vector load_bytes(DType dtype, const char* from, int64_t count) {
  return dtype == DType::I8 ? load_integers<int8_t>(from, count)
                            : load_integers<uint8_t>(from, count);
}

/// Adding this rounds a small number to a whole one, which the low bits of the sum then hold.
constexpr float kRounder = 0x1.8p23F;

/// Clamps to a type of 8 bits, and adds kRounder. NaN becomes zero.
HWY_INLINE Vector round_to_byte(DType dtype, Vector x) {
  const float least = dtype == DType::I8 ? -128 : 0;
  const Vector clamped = at_most(at_least(x, splat(least)), splat(least + 255));
  return hn::IfThenZeroElse(hn::IsNaN(x), clamped) + splat(kRounder);
}

HWY_INLINE void store_bytes(DType dtype, char* to, Vector x, int64_t count) {
  constexpr hn::Rebind<uint8_t, Floats> kBytes;
  const auto bytes =
      hn::TruncateTo(kBytes, hn::BitCast(hn::RebindToUnsigned<Floats>(), round_to_byte(dtype, x)));
  auto* target = reinterpret_cast<uint8_t*>(to);
  count >= kLanes ? hn::StoreU(bytes, kBytes, target) : hn::StoreN(bytes, kBytes, target, count);
}

/// Calls `step(first, count)` for each vector. In all calls but the last, `count` is a constant.
HWY_INLINE void for_vectors(int64_t count, const auto& step) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) step(i, kLanes);
  if (i < count) step(i, count - i);
}

HWY_FLATTEN void widen_integers(DType dtype, const char* from, float* to, int64_t count) {
  for_vectors(count, [=](int64_t i, int64_t own) HWY_ATTR {
    store(to + i,
          dtype == DType::I32 ? load_integers<int32_t>(from + 4 * i, own)
                              : load_bytes(dtype, from + i, own),
          own);
  });
}

HWY_FLATTEN void saturate(DType dtype, const float* from, char* to, int64_t count) {
  for_vectors(count, [=](int64_t i, int64_t own)
                         HWY_ATTR { store_bytes(dtype, to + i, load(from + i, own), own); });
}

/// The operands are copies, which the bytes that are stored cannot alias.
template <bool RoundsFirst, bool HasResidual>
HWY_FLATTEN void requantise_rows(const Requantising terms, const Requantised block) {
  for (int64_t row = 0; row < block.extent.rows; ++row) {
    const float* const sums = block.sums + row * block.extent.lanes;
    const int64_t start = row * block.pitch;
    for_vectors(block.extent.lanes, [&](int64_t i, int64_t count) HWY_ATTR {
      Vector x = load(sums + i, count);
      if (RoundsFirst) x = round_to_byte(terms.through, x) - splat(kRounder);
      x = hn::MulAdd(x, splat(terms.factor), splat(terms.constant));
      if (HasResidual)
        x = hn::MulAdd(load_bytes(terms.residual_type, block.residual + start + i, count),
                       splat(terms.residual_factor), x);
      store_bytes(terms.result_type, block.result + start + i, x, count);
    });
  }
}

void requantise(const Requantising& terms, const Requantised& block) {
  static constexpr std::array kFunctions = {
      requantise_rows<false, false>, requantise_rows<false, true>, requantise_rows<true, false>,
      requantise_rows<true, true>};
  kFunctions[(terms.through != DType::F32 ? 2 : 0) + (block.residual ? 1 : 0)](terms, block);
}
