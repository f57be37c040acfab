// The transforms of Winograd's F(2 by 2, 3 by 3). Part of kernels.cpp.

using Four = std::array<Vector, 4>;

HWY_INLINE Four spread(Vector a, Vector b, Vector c, Vector d) {
  return {a - c, b + c, c - b, b - d};
}
HWY_INLINE std::array<Vector, 2> join(Vector a, Vector b, Vector c, Vector d) {
  return {a + b + c, b - c - d};
}

void spread_square(const std::array<const float*, 16>& pixels, int64_t channels, float* planes,
                   int64_t plane_size) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    const int64_t count = channels - c;
    std::array<Four, 4> rows;
    for (int i = 0; i < 4; ++i) {
      const float* const* row = &pixels[4 * i];
      rows[i] = spread(load(row[0] + c, count), load(row[1] + c, count), load(row[2] + c, count),
                       load(row[3] + c, count));
    }
    for (int j = 0; j < 4; ++j) {
      const Four column = spread(rows[0][j], rows[1][j], rows[2][j], rows[3][j]);
      for (int i = 0; i < 4; ++i) store(planes + (4 * i + j) * plane_size + c, column[i], count);
    }
  }
}

int64_t join_square(const float* planes, int64_t plane_size, int64_t channels, const Sink& sink,
                    const std::array<int64_t, 4>& results) {
  for (int64_t c = 0; c < channels; c += kLanes) {
    std::array<std::array<Vector, 2>, 4> rows;
    for (int i = 0; i < 4; ++i) {
      const float* row = planes + 4 * plane_size * i + c;
      rows[i] = join(load(row), load(row + plane_size), load(row + 2 * plane_size),
                     load(row + 3 * plane_size));
    }
    const std::array columns = {join(rows[0][0], rows[1][0], rows[2][0], rows[3][0]),
                                join(rows[0][1], rows[1][1], rows[2][1], rows[3][1])};
    const Vector total = (columns[0][0] + columns[0][1]) + (columns[1][0] + columns[1][1]);
    if (!hn::AllTrue(kFloats, hn::IsFinite(total))) return c;
    for (int j = 0; j < 2; ++j) {
      for (int i = 0; i < 2; ++i) {
        Sums<1, 1> sum = {{{columns[j][i]}}};
        if (results[2 * i + j] >= 0)
          pour<1, 1>(sum, sink.from(results[2 * i + j], c), channels - c);
      }
    }
  }
  return channels;
}

/// One row of the planes, from the nine taps that `tap(number)` loads.
template <int Row>
HWY_INLINE Four spread_filter(const auto& tap) {
  const Vector half = splat(0.5F);
  std::array<Vector, 3> x;
  EACH(j, 3) {
    x[j] = Row == 0   ? tap(j)
           : Row == 1 ? half * (tap(j) + tap(6 + j) + tap(3 + j))
           : Row == 2 ? half * (tap(j) + tap(6 + j) - tap(3 + j))
                      : tap(6 + j);
  }
  const Vector ends = half * (x[0] + x[2]);
  return {x[0], hn::MulAdd(half, x[1], ends), hn::NegMulAdd(half, x[1], ends), x[2]};
}

template <bool Pairs, int Row>
HWY_FLATTEN void spread_row_of_taps(const float* taps, int64_t count, float* planes,
                                    int64_t plane_size) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto word = [&](int tap) HWY_ATTR { return load(taps + tap * count + i); };
    Four row;
    if constexpr (Pairs) {
      const Four even = spread_filter<Row>([&](int tap) HWY_ATTR {
        return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kIntegers, word(tap))));
      });
      const Four odd = spread_filter<Row>([&](int tap) HWY_ATTR {
        return hn::And(word(tap), hn::BitCast(kFloats, hn::Set(kIntegers, ~0xffff)));
      });
      EACH(j, 4) row[j] = pair_lanes(even[j], odd[j]);
    } else {
      row = spread_filter<Row>(word);
    }
    EACH(j, 4) store(planes + j * plane_size + i, row[j]);
  }
}

template <bool Pairs>
constexpr std::array kTapSpreaders = {spread_row_of_taps<Pairs, 0>, spread_row_of_taps<Pairs, 1>,
                                      spread_row_of_taps<Pairs, 2>, spread_row_of_taps<Pairs, 3>};

void spread_taps(bool has_pairs, int row, const float* taps, int64_t count, float* planes,
                 int64_t plane_size) {
  (has_pairs ? kTapSpreaders<true> : kTapSpreaders<false>)[row](taps, count, planes, plane_size);
}
