// RoiAlign. A thread pools one channel of one bin, so a warp reads neighbouring channels of a
// pixel.
//
// The Config has Element, its register type Number, THREADS, RATIO, IS_CENTRED and AVERAGES.
#pragma once

#include <common/scalar.cuh>

namespace roi_align {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Number = typename C::Number;
  static constexpr int THREADS = C::THREADS;

  struct Problem {
    const Element* pixels;
    const Number* boxes;
    const i64* images;
    Element* result;
    i64 batch, height, width, regions, rows, columns, channels;
  };

  // A sample lies between two pixels of an axis.
  struct Sample {
    bool is_inside;
    i64 pixels[2];
    Number weights[2];
  };

  // Those of a bin along one axis, as BinSamples of ir/roi_align.h places them.
  struct Samples {
    i64 length, visits = C::RATIO;
    Number size, start, count, first = 0;

    DEVICE Samples(Number from, Number to, i64 bin, i64 bins, i64 pixels) : length(pixels) {
      size = (C::IS_CENTRED ? to - from : op::max<Number>(to - from, 1)) / Number(bins);
      start = from - Number(C::IS_CENTRED ? 0.5 : 0) + Number(bin) * size;
      count = C::RATIO > 0 ? C::RATIO : op::max<Number>(op::ceil(size), 0);
      if (C::RATIO > 0 || !(count > 0)) return;
      const Number run = op::min(count, Number(length + 5));
      const Number last_before_image = op::floor((-1 - start) * count / size - Number(0.5));
      if (count > run) first = op::min(op::max<Number>(last_before_image, 0), count - run);
      visits = i64(run);
    }

    DEVICE Sample operator[](i64 visit) const {
      const Number at = start + (first + Number(visit) + Number(0.5)) * size / count;
      if (length == 0 || !(at >= -1 && at <= Number(length))) return {};
      const Number inside = op::min(op::max<Number>(at, 0), Number(length - 1));
      const Number fraction = inside - op::floor(inside);
      const i64 pixel = op::min(i64(inside), length - 1);
      return {true, {pixel, op::min(pixel + 1, length - 1)}, {1 - fraction, fraction}};
    }
  };

  // A sample outside the image is zero.
  DEVICE static Number pool(const Problem& p, const Element* channel, const Samples& down,
                            const Samples& across) {
    if (down.visits == 0 || across.visits == 0) return 0;
    Number total = C::AVERAGES ? 0 : -infinity();
    for (i64 i = 0; i < down.visits; ++i) {
      const Sample y = down[i];
      for (i64 j = 0; j < across.visits; ++j) {
        const Sample x = across[j];
        EACH(tap, 4) {
          const i64 pixel = y.pixels[tap / 2] * p.width + x.pixels[tap % 2];
          const Number value = y.is_inside && x.is_inside ? Number(channel[pixel * p.channels]) : 0;
          const Number term = y.weights[tap / 2] * x.weights[tap % 2] * value;
          total = C::AVERAGES ? total + term : op::max(total, term);
        }
      }
    }
    return C::AVERAGES ? total / (down.count * across.count) : total;
  }

  DEVICE static void pool_bins(const Problem& p) {
    const i64 thread = i64(block_index()) * THREADS + thread_index();
    const i64 bin = thread / p.channels, region = bin / p.columns / p.rows;
    await_previous_kernel();
    if (region >= p.regions) return;
    const i64 image = p.images[region];
    const Number* const box = p.boxes + 4 * region;
    Number value = 0;
    if (image >= 0 && image < p.batch) {
      value = pool(p, p.pixels + image * p.height * p.width * p.channels + thread % p.channels,
                   {box[1], box[3], bin / p.columns % p.rows, p.rows, p.height},
                   {box[0], box[2], bin % p.columns, p.columns, p.width});
    }
    p.result[thread] = op::cast<Element>(value);
  }
};

}  // namespace roi_align
