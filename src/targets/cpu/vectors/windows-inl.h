// Direct convolutions and poolings, with a channel of the result to each lane. Part of kernels.cpp.

/// What the lanes of a vector combine.
enum class Lanes : uint8_t {
  Sum,
  Max,
  Depthwise,
  SmallGroups,  ///< A vector holds several whole groups, and a shuffle spreads a channel over each.
  Groups,       ///< A vector lies in one group, whose channels are broadcast.
  WideGroups,   ///< So do two vectors, which share those broadcasts.
};

/// `count` lanes of each vector are in use.
template <Lanes Kind, int Windows, int Vectors>
HWY_INLINE void slide_tile(const Slide& s, int64_t first, int64_t channel, int64_t count) {
  using enum Lanes;
  constexpr bool kIsPooling = Kind == Sum || Kind == Max, kBroadcasts = Kind >= Groups;
  Sums<Windows, Vectors> sums;
  EACH(w, Windows)
    EACH(v, Vectors) sums[w][v] = splat(Kind == Max ? -HUGE_VALF : 0);
  std::array<int64_t, Vectors> starts;
  EACH(v, Vectors) {
    const int64_t own = channel + v * kLanes;
    starts[v] = first * s.step + (kBroadcasts ? own / s.group_filters * s.group_channels : own);
  }
  const auto leaders = hn::Iota(kIntegers, 0) & hn::Set(kIntegers, -s.group_channels);
  for (const Tap& tap : s.taps) {
    for (int64_t term = 0; term < (Kind >= SmallGroups ? s.terms : 1); ++term) {
      const auto weight = [&](int v) HWY_ATTR {
        return kIsPooling ? splat(1)
                          : load(tap.weights + term * s.channels + channel + v * kLanes, count);
      };
      if constexpr (Kind == WideGroups && Vectors == 2) {
        const std::array weights = {weight(0), weight(1)};
        EACH(w, Windows) {
          const Vector x = splat(tap.x[starts[0] + w * s.step + term]);
          EACH(v, Vectors) sums[w][v] = hn::MulAdd(x, weights[v], sums[w][v]);
        }
        continue;
      }
      const auto spread = hn::IndicesFromVec(kFloats, leaders + hn::Set(kIntegers, term));
      EACH(v, Vectors) {
        const Vector factor = weight(v);
        EACH(w, Windows) {
          const float* const from = tap.x + starts[v] + w * s.step;
          Vector x = kBroadcasts ? splat(from[term]) : load(from, count);
          if (Kind == SmallGroups) x = hn::TableLookupLanes(x, spread);
          sums[w][v] = Kind == Max ? greater_of(sums[w][v], x) : hn::MulAdd(x, factor, sums[w][v]);
        }
      }
    }
  }
  pour<Windows, Vectors>(sums, s.sink.from(first, channel), (Vectors - 1) * kLanes + count);
}

/// Few windows, as at the edges of an image, take more channels at a time. That keeps enough
/// independent sums to hide the latency of an FMA.
template <Lanes Kind, int Windows = kTileRows>
HWY_NOINLINE HWY_FLATTEN void slide_from(const Slide s, int64_t first) {
  constexpr int kVectors = Windows == kTileRows ? 2 : 4;
  const int64_t share = s.next.size() / s.windows;
  for (; first + Windows <= s.windows; first += Windows) {
    const char *next = s.next.data() + first * share, *const end = next + Windows * share;
    const int64_t piece = Windows * share * kVectors * kLanes / s.channels;
    int64_t channel = 0;
    for (; channel + kVectors * kLanes <= s.channels; channel += kVectors * kLanes) {
      for (const char* last = std::min(next + piece, end); next < last; next += kLineBytes)
        __builtin_prefetch(next, 0, 2);
      slide_tile<Kind, Windows, kVectors>(s, first, channel, kLanes);
    }
    for (; channel < s.channels; channel += kLanes)
      slide_tile<Kind, Windows, 1>(s, first, channel,
                                   std::min<int64_t>(s.channels - channel, kLanes));
  }
  if constexpr (Windows > 1) {
    if (first < s.windows)
      slide_from<Kind, Windows == kTileRows ? Windows / 2 : Windows - 1>(s, first);
  }
}

void slide(const Slide& s) {
  if (s.function == ScalarOp::Add) return slide_from<Lanes::Sum>(s, 0);
  if (s.function == ScalarOp::Max) return slide_from<Lanes::Max>(s, 0);
  if (s.group_filters == s.channels || s.group_filters % (2 * kLanes) == 0)
    return slide_from<Lanes::WideGroups>(s, 0);
  if (s.group_filters == 1) return slide_from<Lanes::Depthwise>(s, 0);
  s.group_filters < kLanes ? slide_from<Lanes::SmallGroups>(s, 0) : slide_from<Lanes::Groups>(s, 0);
}

/// Enough independent sums to hide the latency of an FMA.
constexpr int kLineWindows = 8;

/// Each pixel is loaded once, for all the windows that it lies in.
template <int Taps, int Stride, bool IsInside>
HWY_INLINE void convolve_windows(const DepthwiseLine& d, int64_t first, int64_t channel,
                                 int64_t count) {
  constexpr int kPixels = (kLineWindows - 1) * Stride + Taps;
  const int64_t start = first * Stride - d.first_inside;
  const auto inside = static_cast<uint64_t>(d.last_inside - d.first_inside);
  Sums<kLineWindows, 1> sums;
  EACH(w, kLineWindows) sums[w][0] = splat(0);
  for (const Tap& line : d.lines) {
    std::array<Vector, Taps> weights;
    EACH(t, Taps) weights[t] = load(line.weights + t * d.channels + channel, count);
    int64_t offset = start * d.pitch + channel;
    HWY_UNROLL(kUnrolled * kUnrolled)
    for (int pixel = 0; pixel < kPixels; ++pixel, offset += d.pitch) {
      if (!IsInside && static_cast<uint64_t>(start + pixel) >= inside) continue;
      const Vector x = load(line.x + offset, count);
      EACH(t, Taps) {
        const int w = (pixel - t) / Stride;
        if (pixel >= t && (pixel - t) % Stride == 0 && w < kLineWindows)
          sums[w][0] = hn::MulAdd(x, weights[t], sums[w][0]);
      }
    }
  }
  pour<kLineWindows, 1>(sums, d.sink.from(first, channel), count,
                        IsInside ? kLineWindows : d.windows - first);
}

template <int Taps, int Stride>
void convolve_line(const DepthwiseLine& line) {
  const DepthwiseLine d = line;
  const int64_t tiles = hwy::DivCeil(d.windows, kLineWindows) * hwy::DivCeil(d.channels, kLanes);
  const int64_t share = std::ssize(d.next) / tiles;
  int64_t fetched = 0, due = 0;
  for (int64_t first = 0; first < d.windows; first += kLineWindows) {
    const bool is_inside = first * Stride >= d.first_inside && first + kLineWindows <= d.windows &&
                           (first + kLineWindows - 1) * Stride + Taps <= d.last_inside;
    for (int64_t channel = 0; channel < d.channels; channel += kLanes) {
      for (due += share; fetched < due; fetched += kLineBytes)
        __builtin_prefetch(d.next.data() + fetched, 0, 2);
      if (channel + kLanes > d.channels) {
        convolve_windows<Taps, Stride, false>(d, first, channel, d.channels - channel);
      } else if (is_inside) {
        convolve_windows<Taps, Stride, true>(d, first, channel, kLanes);
      } else {
        convolve_windows<Taps, Stride, false>(d, first, channel, kLanes);
      }
    }
  }
}

DepthwiseFunction depthwise_for(int64_t taps, int64_t stride) {
  if (stride > 2) return nullptr;
  switch (taps) {
    case 3: return stride == 1 ? convolve_line<3, 1> : convolve_line<3, 2>;
    case 5: return stride == 1 ? convolve_line<5, 1> : convolve_line<5, 2>;
    case 7: return stride == 1 ? convolve_line<7, 1> : nullptr;
    default: return nullptr;
  }
}
