#pragma once

#include <algorithm>
#include <cmath>

#include "ir/ops.h"

namespace kiln {

/// The samples of one bin of an op::RoiAlign, along one axis of the image. T is the type of the
/// boxes, whose rounding decides whether a sample on the very edge counts.
template <class T>
class BinSamples {
 public:
  /// A pixel that a sample interpolates, with its weight.
  struct Tap {
    int64_t pixel;
    T weight;
  };

  /// The box reaches from `from` to `to`, and the image has `length` pixels.
  BinSamples(const op::RoiAlign& op, T from, T to, int64_t bin, int64_t bins, int64_t length)
      : length_(length),
        size_((op.is_centred ? to - from : std::max<T>(to - from, 1)) / static_cast<T>(bins)),
        start_(from - static_cast<T>(op.is_centred ? 0.5 : 0) + static_cast<T>(bin) * size_),
        count_(op.ratio > 0 ? static_cast<T>(op.ratio) : std::max<T>(std::ceil(size_), 0)),
        visits_(op.ratio) {
    if (op.ratio > 0 || !(count_ > 0)) return;
    // A bin may be of any size. Its samples outside the image are all zero, so it is enough to
    // visit a run that covers the image and a little more.
    const T run = std::min(count_, static_cast<T>(length + 5));
    const T last_before_image = std::floor((-1 - start_) * count_ / size_ - static_cast<T>(0.5));
    first_ = count_ > run ? std::clamp<T>(last_before_image, 0, count_ - run) : 0;
    visits_ = static_cast<int64_t>(run);
  }

  /// What a mean divides by.
  T count() const { return count_ > 0 ? count_ : 1; }
  int64_t visits() const { return visits_; }

  /// Nothing, if that sample lies outside the image.
  std::optional<std::array<Tap, 2>> taps(int64_t visit) const {
    const T at = start_ + (first_ + static_cast<T>(visit) + static_cast<T>(0.5)) * size_ / count_;
    if (length_ == 0 || !(at >= -1 && at <= static_cast<T>(length_))) return std::nullopt;
    const T inside = std::clamp<T>(at, 0, static_cast<T>(length_ - 1)),
            fraction = inside - std::floor(inside);
    const int64_t pixel = std::min(static_cast<int64_t>(inside), length_ - 1);
    return {{{{pixel, 1 - fraction}, {std::min(pixel + 1, length_ - 1), fraction}}}};
  }

 private:
  int64_t length_;
  T size_, start_, count_, first_ = 0;
  int64_t visits_;
};

}  // namespace kiln
