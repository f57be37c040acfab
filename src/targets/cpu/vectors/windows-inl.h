// Depthwise convolutions and poolings, with a channel to each lane. Part of kernels.cpp.

template <ScalarOp Function, int Windows>
HWY_INLINE void slide_vector(const Slide& s, int64_t first, int64_t channel, int64_t count) {
  Sums<Windows, 1> sums;
  EACH(w, Windows) sums[w][0] = splat(Function == ScalarOp::Max ? -HUGE_VALF : 0);
  for (const Tap& tap : s.taps) {
    const Vector weight = Function == ScalarOp::Mul ? load(tap.weights + channel, count) : splat(1);
    EACH(w, Windows) {
      const Vector x = load(tap.x + (first + w) * s.step + channel, count);
      sums[w][0] =
          Function == ScalarOp::Max ? greater_of(sums[w][0], x) : hn::MulAdd(x, weight, sums[w][0]);
    }
  }
  pour<Windows, 1>(sums, s.sink.from(first, channel), count);
}

template <ScalarOp Function, int Windows = kTileRows>
void slide_from(const Slide s, int64_t first) {
  const int64_t share = s.next.size() / s.windows;
  for (; first + Windows <= s.windows; first += Windows) {
    const char *next = s.next.data() + first * share, *const end = next + Windows * share;
    const int64_t piece = Windows * share * kLanes / s.channels;
    int64_t channel = 0;
    for (; channel + kLanes <= s.channels; channel += kLanes) {
      for (const char* last = std::min(next + piece, end); next < last; next += kLineBytes)
        __builtin_prefetch(next, 0, 2);
      slide_vector<Function, Windows>(s, first, channel, kLanes);
    }
    if (channel < s.channels)
      slide_vector<Function, Windows>(s, first, channel, s.channels - channel);
  }
  if constexpr (Windows > 1) {
    if (first < s.windows) slide_from<Function, Windows - 1>(s, first);
  }
}

void slide(const Slide& s) {
  if (s.function == ScalarOp::Mul) return slide_from<ScalarOp::Mul>(s, 0);
  s.function == ScalarOp::Max ? slide_from<ScalarOp::Max>(s, 0) : slide_from<ScalarOp::Add>(s, 0);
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
