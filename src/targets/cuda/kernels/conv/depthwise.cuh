// Direct depthwise convolution and pooling, on images with their channels last (NHWC). Larger
// windows are for conv/large_depthwise.cuh.
//
// A thread holds a vector of channels in ITEMS windows, one below the other, and loads each pixel
// that they share once. Neighbouring threads have the rest of those cache lines, and share them
// through L1. There is no shared memory and no barrier.
//
// The Config has:
//   Element, Result         The types of the image and of the result.
//   THREADS, CHANNELS
//   ITEMS, V                Of a Fragment; see common/epilogue.cuh.
//   LANES                   The vectors in a slice of the channels. With narrow slices a CTA has
//                           more neighbouring windows, whose pixels it finds in L1.
//   N                       The columns that the epilogue sees: CHANNELS, except in a fused pair.
//   PITCH                   The elements from one pixel of the image to the next.
//   FILTER_H, STRIDE_H, DILATION_H, and the same for W
//   HAS_WEIGHTS, HAS_BIAS   Without weights it pools: it takes the sum or, with IS_MAXIMUM, the
//   IS_MAXIMUM              maximum.
#pragma once

#include <common/memory.cuh>

namespace depthwise {

template <class C>
struct Problem {
  const typename C::Element *image, *weights;
  const typename C::Result* bias;
  int images, height, width;
  int result_height, result_width;
  int top, left;  // Where the first window starts.
  int backwards;
};

// See common/epilogue.cuh. A row is a pixel of the result.
template <class C>
struct Fragment {
  static constexpr int ITEMS = C::ITEMS, V = C::V;

  float sums[ITEMS][V];
  i64 first_row;
  int rows_apart, count;
  u32 vector;

  DEVICE void wait() const {}
  DEVICE i64 row(int k) const { return first_row + i64(k) * rows_apart; }
  template <class T>
  DEVICE void read(T (&to)[V], int k, int /*distance*/) const {
    if constexpr (is_byte<T>) {
      EACH(e, V) to[e] = op::saturate<T>(sums[k][e]);
    } else {
      EACH(e, V) to[e] = op::cast<typename C::Result>(sums[k][e]);
    }
  }

  template <u32 FIRST, u32 COUNT>
  DEVICE bool overlaps() const {
    return COUNT == C::N || vector - FIRST / V < COUNT / V;
  }
  template <u32 FIRST>
  DEVICE i64 position(int /*k*/) const {
    return vector - FIRST / V;
  }
  template <u32 FIRST, u32 COUNT>
  DEVICE bool exists(int k) const {
    return k < count;
  }
};

// The uppermost of a thread's windows, as a pixel of the result.
template <class C>
struct Window {
  u32 image, x;
  int y;

  DEVICE static Window number(u32 place, const Problem<C>& problem) {
    const u32 band = place / problem.result_width;
    const u32 bands = u32(problem.result_height + C::ITEMS - 1) / C::ITEMS;
    const u32 image = band / bands;
    return {image, place - band * problem.result_width, int(band - image * bands) * C::ITEMS};
  }

  DEVICE Fragment<C> fragment(const Problem<C>& problem, u32 vector) const {
    return {{},
            (i64(image) * problem.result_height + y) * problem.result_width + x,
            problem.result_width,
            problem.result_height - y,
            vector};
  }
};

// The pixels, one below the other, that make one column of each of a thread's windows.
template <class C>
struct Strip {
  static constexpr int HEIGHT =
      (C::ITEMS - 1) * C::STRIDE_H + (C::FILTER_H - 1) * C::DILATION_H + 1;

  const Problem<C>& problem;
  const typename C::Element* pixels;
  int top;
  bool is_inside;

  DEVICE bool has(int y) const { return is_inside && u32(top + y) < u32(problem.height); }
  DEVICE auto at(int y) const { return pixels + y * (i64(problem.width) * C::PITCH); }

  // Which row of the filter meets pixel y in window k, or -1.
  DEVICE static int tap_on(int y, int k) {
    const int down = y - k * C::STRIDE_H;
    return down < 0 || down % C::DILATION_H != 0 || down / C::DILATION_H >= C::FILTER_H
               ? -1
               : down / C::DILATION_H;
  }
};

template <class C>
DEVICE void add_strip(float (&sums)[C::ITEMS][C::V], const Strip<C>& strip,
                      const typename C::Element* weights) {
  float factors[C::FILTER_H][C::V];
  if (C::HAS_WEIGHTS) {
    EACH(i, C::FILTER_H) load(factors[i], weights, i * C::FILTER_W * C::CHANNELS, true);
  }
  EACH(y, Strip<C>::HEIGHT) {
    float pixel[C::V];
    load(pixel, strip.at(y), 0, strip.has(y));
    EACH(k, C::ITEMS) {
      const int i = Strip<C>::tap_on(y, k);
      if (i < 0) continue;
      EACH(e, C::V) {
        float& sum = sums[k][e];
        sum = C::HAS_WEIGHTS   ? sum + pixel[e] * factors[i][e]
              : !C::IS_MAXIMUM ? sum + pixel[e]
              : strip.has(y)   ? max_or_nan(sum, pixel[e])
                               : sum;
      }
    }
  }
}

// Max pooling of 8-bit integers, without converting them. The greater of two 16-bit numbers has the
// greater high byte, so one instruction serves two channels. Signed values are made unsigned first.
template <class C>
struct ByteMaximum {
  static constexpr bool APPLIES = C::IS_MAXIMUM && is_byte<typename C::Element> && C::V % 4 == 0;
  static constexpr u32 WORDS = (C::V + 3) / 4;
  static constexpr u32 OFFSET = is_same<typename C::Element, i8> ? 128 : 0;

  u32 odd[C::ITEMS][WORDS] = {}, even[C::ITEMS][WORDS] = {};

  DEVICE void add(const Strip<C>& strip) {
    EACH(y, Strip<C>::HEIGHT) {
      const auto pixel =
          load(reinterpret_cast<const Words<u32, WORDS>*>(strip.at(y)), 0, strip.has(y));
      EACH(i, WORDS) {
        const u32 word = pixel.elements[i] ^ (strip.has(y) ? OFFSET * EACH_BYTE : 0);
        EACH(k, C::ITEMS) {
          if (Strip<C>::tap_on(y, k) < 0) continue;
          odd[k][i] = max_of_pairs(odd[k][i], word);
          even[k][i] = max_of_pairs(even[k][i], word << 8);
        }
      }
    }
  }

  DEVICE float value(int k, int e) const {
    return byte_to_float(e % 2 ? odd[k][e / 4] : even[k][e / 4], e % 4 | 1, OFFSET);
  }
};

template <class C>
DEVICE Fragment<C> sum_windows(const Problem<C>& problem, Window<C> first, u32 vector) {
  constexpr int V = C::V, WIDEST_UNROLLED = 3;
  Fragment<C> fragment = first.fragment(problem, vector);
  EACH(k, C::ITEMS) {
    if (C::HAS_BIAS) load(fragment.sums[k], problem.bias, vector * V, true);
    if (C::IS_MAXIMUM) {
      EACH(e, V) fragment.sums[k][e] = -infinity();
    }
  }
  const int top = problem.top + first.y * C::STRIDE_H;
  const int left = problem.left + int(first.x) * C::STRIDE_W;
  const auto* corner =
      problem.image + vector * V +
      ((i64(first.image) * problem.height + top) * problem.width + left) * C::PITCH;
  ByteMaximum<C> bytes;
  const auto add = [&](int j) {
    const Strip<C> strip{problem, corner + i64(j) * C::DILATION_W * C::PITCH, top,
                         u32(left + j * C::DILATION_W) < u32(problem.width)};
    if constexpr (ByteMaximum<C>::APPLIES) {
      bytes.add(strip);
    } else {
      add_strip(fragment.sums, strip,
                C::HAS_WEIGHTS ? problem.weights + j * C::CHANNELS + vector * V : nullptr);
    }
  };
  if constexpr (C::FILTER_W <= WIDEST_UNROLLED) {
    EACH(j, C::FILTER_W) add(j);
  } else {
    NO_UNROLL for (int j = 0; j < C::FILTER_W; ++j) add(j);
  }
  if (ByteMaximum<C>::APPLIES) {
    EACH(k, C::ITEMS) {
      EACH(e, V) fragment.sums[k][e] = bytes.value(k, e);
    }
  }
  return fragment;
}

template <class C>
struct Kernel {
  using Fragment = depthwise::Fragment<C>;
  static constexpr int THREADS = C::THREADS;
  static constexpr u32 SLICES = C::CHANNELS / C::V / C::LANES;
  static_assert(C::CHANNELS % (C::LANES * C::V) == 0 && C::PITCH % C::V == 0,
                "vectors are aligned");

  template <class Epilogue>
  DEVICE static void run(const Problem<C>& problem, const Epilogue& epilogue) {
    const u32 thread = serpentine_block_index(problem.backwards) * THREADS + thread_index();
    // The threads of a band go through its pixels once for each slice of the channels.
    const u32 place = thread / C::LANES;
    const u32 pass = SLICES == 1 ? 0 : place / problem.result_width;
    const u32 repeats = (pass - pass / SLICES) * problem.result_width;
    const auto first = Window<C>::number(place - repeats, problem);
    const u32 vector = pass % SLICES * C::LANES + thread % C::LANES;
    await_previous_kernel();
    if (first.image < problem.images) epilogue(sum_windows(problem, first, vector));
  }
};

}  // namespace depthwise
