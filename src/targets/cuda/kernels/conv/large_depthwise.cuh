// Direct depthwise convolution and pooling for windows that are large or have three axes, on images
// with their channels last. Such work is bound by instructions, and not by memory.
//
// A thread holds a vector of channels in WINDOWS windows of one line. For each line of the filter
// it loads and converts a pixel once, and adds it to every window that has it. Those pixels lie at
// constant offsets, and a line that lies in the padding is skipped.
//
// Each pixel is needed again by the threads of the lines around it. So that they find it in L1, a
// CTA has a narrow slice of the channels, and many lines.
//
// The Config has what conv/depthwise.cuh lists, FILTER_D, STRIDE_D and DILATION_D, and:
//   WINDOWS   A multiple of ITEMS.
//   SPACING   How far apart a thread's windows lie in the result. Dilated windows share pixels only
//             with those at this distance.
//   STEP      How far apart they start in the image, counted in taps.
//   TAPS      How many weights of a line a thread holds at once.
#pragma once

#include <conv/depthwise.cuh>

namespace large_depthwise {

template <class C>
struct Problem {
  const typename C::Element *image, *weights;
  const typename C::Result* bias;
  int images, depth, height, width;
  int result_depth, result_height, result_width;
  int front, top, left;  // Where the first window starts.
  int backwards;
};

// A thread's vector of channels, and the first of its windows as a pixel of the result.
struct Place {
  u32 image, z, y, x, vector;
};

// The innermost digit of `number` in a mixed radix, which this removes.
DEVICE u32 take_digit(u32& number, u32 radix) {
  const u32 digit = number % radix;
  number /= radix;
  return digit;
}

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Fragment = depthwise::Fragment<C>;
  static constexpr int THREADS = C::THREADS, WINDOWS = C::WINDOWS, V = C::V;
  static_assert(C::CHANNELS % (C::LANES * V) == 0 && C::PITCH % V == 0, "vectors are aligned");
  static_assert(WINDOWS % C::ITEMS == 0, "the windows make whole Fragments");

  using Sums = float[WINDOWS][V];

  DEVICE static Place place_of(u32 thread, const Problem<C>& problem) {
    constexpr u32 SLICES = C::CHANNELS / V / C::LANES, RUN = u32(WINDOWS) * C::SPACING;
    const u32 lane = take_digit(thread, C::LANES);
    const u32 y = take_digit(thread, problem.result_height);
    const u32 phase = take_digit(thread, C::SPACING);
    const u32 run = take_digit(thread, (problem.result_width + RUN - 1) / RUN);
    const u32 z = take_digit(thread, problem.result_depth);
    const u32 slice = take_digit(thread, SLICES);
    return {thread, z, y, run * RUN + phase, slice * C::LANES + lane};
  }

  // Adds COUNT neighbouring taps to each window. In the first window, they start at pixel `left` of
  // the `line`.
  template <int COUNT>
  DEVICE static void add_taps(Sums& sums, const Element* line, int left, int width,
                              const Element* weights) {
    float factors[COUNT][V];
    if (C::HAS_WEIGHTS) {
      EACH(tap, COUNT) load(factors[tap], weights, tap * C::CHANNELS, true);
    }
    const Element* pixels = line + i64(left) * C::PITCH;
    EACH(i, (WINDOWS - 1) * C::STEP + COUNT) {
      const bool exists = u32(left) + u32(i) * C::DILATION_W < u32(width);
      float pixel[V];
      load(pixel, pixels, i64(i) * C::DILATION_W * C::PITCH, exists);
      EACH(k, WINDOWS) {
        const int tap = i - k * C::STEP;
        if (tap < 0 || tap >= COUNT) continue;
        EACH(e, V) {
          float& sum = sums[k][e];
          sum = C::HAS_WEIGHTS   ? sum + pixel[e] * factors[tap][e]
                : !C::IS_MAXIMUM ? sum + pixel[e]
                : exists         ? max_or_nan(sum, pixel[e])
                                 : sum;
        }
      }
    }
  }

  // Adds line number `number` of the filter, counted through all its planes.
  DEVICE static void add_line(Sums& sums, const Problem<C>& problem, Place place, int number) {
    constexpr int REST = C::FILTER_W % C::TAPS;
    const int plane = C::FILTER_D == 1 ? 0 : number / C::FILTER_H;
    const u32 z = problem.front + place.z * C::STRIDE_D + plane * C::DILATION_D;
    const u32 y =
        problem.top + place.y * C::STRIDE_H + (number - plane * C::FILTER_H) * C::DILATION_H;
    if (z >= u32(problem.depth) || y >= u32(problem.height)) return;
    const Element* line =
        problem.image + place.vector * V +
        ((i64(place.image) * problem.depth + z) * problem.height + y) * problem.width * C::PITCH;
    const auto left_of = [&](int tap) {
      return problem.left + int(place.x) * C::STRIDE_W + tap * C::DILATION_W;
    };
    const auto weights_of = [&](int tap) {
      const i64 offset = (i64(number) * C::FILTER_W + tap) * C::CHANNELS + place.vector * V;
      return C::HAS_WEIGHTS ? problem.weights + offset : nullptr;
    };
    NO_UNROLL for (int tap = 0; tap < C::FILTER_W - REST; tap += C::TAPS) {
      add_taps<C::TAPS>(sums, line, left_of(tap), problem.width, weights_of(tap));
    }
    if constexpr (REST > 0) {
      constexpr int FIRST = C::FILTER_W - REST;
      add_taps<REST>(sums, line, left_of(FIRST), problem.width, weights_of(FIRST));
    }
  }

  template <class Epilogue>
  DEVICE static void finish(const Sums& sums, const Problem<C>& problem, Place place,
                            const Epilogue& epilogue) {
    const i64 line =
        (i64(place.image) * problem.result_depth + place.z) * problem.result_height + place.y;
    const int count = (problem.result_width - int(place.x) + C::SPACING - 1) / C::SPACING;
    EACH(part, WINDOWS / C::ITEMS) {
      const int first = part * C::ITEMS;
      Fragment fragment{{},
                        line * problem.result_width + place.x + i64(first) * C::SPACING,
                        C::SPACING,
                        count - first,
                        place.vector};
      EACH(k, C::ITEMS) {
        EACH(e, V) fragment.sums[k][e] = sums[first + k][e];
      }
      epilogue(fragment);
    }
  }

  template <class Epilogue>
  DEVICE static void run(const Problem<C>& problem, const Epilogue& epilogue) {
    const Place place =
        place_of(serpentine_block_index(problem.backwards) * THREADS + thread_index(), problem);
    await_previous_kernel();
    if (place.image >= problem.images || place.x >= problem.result_width) return;
    float bias[V];
    load(bias, problem.bias, C::HAS_BIAS ? place.vector * V : 0, C::HAS_BIAS);
    Sums sums;
    EACH(k, WINDOWS) {
      EACH(e, V) sums[k][e] = C::IS_MAXIMUM ? -infinity() : bias[e];
    }
    NO_UNROLL for (int number = 0; number < C::FILTER_D * C::FILTER_H; ++number) {
      add_line(sums, problem, place, number);
    }
    finish(sums, problem, place, epilogue);
  }
};

}  // namespace large_depthwise
