#include "ir/roi_align.h"

#include "ir/evaluate_extern.h"
#include "ir/scalar_math.h"
#include "support/progress.h"

namespace kiln {
namespace {

/// Joins the weighted taps of all samples of a bin. A sample outside the image is zero.
template <class T>
void pool_bin(bool averages, const BinSamples<T>& down, const BinSamples<T>& across,
              const double* image, int64_t width, std::span<double> results) {
  const auto add = [&](const double* pixel, double weight) {
    for (size_t c = 0; c < results.size(); ++c) {
      const double term = pixel ? weight * pixel[c] : 0;
      results[c] =
          averages ? results[c] + term : apply_scalar<double>(ScalarOp::Max, results[c], term, 0);
    }
  };
  std::ranges::fill(results,
                    averages || down.visits() == 0 || across.visits() == 0 ? 0 : -HUGE_VAL);
  for (int64_t i = 0; i < down.visits(); ++i) {
    for (int64_t j = 0; j < across.visits(); ++j) {
      check_deadline_if_due();
      const auto rows = down.taps(i), columns = across.taps(j);
      if (!rows || !columns) {
        add(nullptr, 0);
        continue;
      }
      for (const auto& y : *rows) {
        for (const auto& x : *columns)
          add(image + (y.pixel * width + x.pixel) * results.size(), double{y.weight} * x.weight);
      }
    }
  }
  for (double& result : results) result /= averages ? double{down.count()} * across.count() : 1;
}

template <class T>
void align_regions(Tensor& out, const op::RoiAlign& op, const std::vector<Tensor>& in) {
  const int64_t height = in[0].shape()[1], width = in[0].shape()[2], channels = in[0].shape()[3],
                rows = out.shape()[1], columns = out.shape()[2];
  const std::vector<double> pixels = in[0].values<double>(), boxes = in[1].values<double>();
  const Extents images = in[2].values<int64_t>();
  std::vector<double> results(out.count());
  for (int64_t bin = 0; bin < out.count() / channels; ++bin) {
    const int64_t region = bin / columns / rows, image = images[region];
    if (image < 0 || image >= in[0].shape()[0]) continue;
    const auto corner = [&](int number) { return static_cast<T>(boxes[4 * region + number]); };
    pool_bin<T>(op.averages, {op, corner(1), corner(3), bin / columns % rows, rows, height},
                {op, corner(0), corner(2), bin % columns, columns, width},
                pixels.data() + image * height * width * channels, width,
                std::span(results).subspan(bin * channels, channels));
  }
  out.write<double>(0, results);
}

}  // namespace

void evaluate_into(Tensor& out, const op::RoiAlign& op, const std::vector<Tensor>& in) {
  (in[1].dtype() == DType::F64 ? align_regions<double> : align_regions<float>)(out, op, in);
}

}  // namespace kiln
