#include "ir/evaluate_lowered.h"

#include <bit>
#include <cmath>

#include "ir/products.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln {
namespace {

/// Writes sums * scale + bias. A bias and a scale come third and fourth, where there are any.
void write_sums(Tensor& out, std::vector<double> sums, const std::vector<Tensor>& in,
                bool is_quantised) {
  const int64_t columns = out.shape().back();
  const bool is_scaled = is_quantised && is_float(out.dtype());
  const auto bias = in.size() > 2 ? in[2].values<double>() : std::vector<double>(columns);
  const auto scale = is_scaled ? in[3].values<double>() : std::vector<double>(columns, 1);
  for (size_t i = 0; i < sums.size(); ++i)
    sums[i] = sums[i] * scale[i % columns] + bias[i % columns];
  if (is_float(out.dtype())) return out.write<double>(0, sums);
  // Through int64, so that a sum wraps around.
  out.write<int64_t>(0, mapped(sums, [](double x) { return static_cast<int64_t>(x); }));
}

/// The number of the image's pixel that one tap of one window reads, unless it lies outside.
std::optional<int64_t> pixel_under(const Extents& image, const Extents& result, const Extents& taps,
                                   const op::Sliding& sliding, int64_t window, int64_t tap,
                                   SizeValues sizes) {
  int64_t pixel = 0, stride = 1;
  for (size_t axis = taps.size(); axis-- > 0;) {
    const int64_t at = window % result[1 + axis] * sliding.strides[axis] +
                       tap % taps[axis] * sliding.dilations[axis] -
                       sliding.before[axis].evaluate(sizes);
    if (at < 0 || at >= image[1 + axis]) return std::nullopt;
    pixel += at * stride;
    stride *= image[1 + axis];
    window /= result[1 + axis];
    tap /= taps[axis];
  }
  return pixel + window * stride;
}

float logit_of_zero(const ScoreMod& mod, const std::vector<std::vector<double>>& terms, int64_t i) {
  float score = 0;
  auto term = terms.begin();
  for (const auto& [kind, wide_number] : mod) {
    const auto number = static_cast<float>(wide_number);
    switch (kind) {
      case ScoreStep::Add: score += static_cast<float>((*term++)[i]); break;
      case ScoreStep::Fill: score = (*term++)[i] != 0 ? number : score; break;
      case ScoreStep::Multiply: score *= number; break;
      case ScoreStep::Max: score = std::max(score, number); break;
      case ScoreStep::Min: score = std::min(score, number); break;
    }
  }
  return score;
}

}  // namespace

void evaluate_convolution(Tensor& out, const Node& node, const std::vector<Tensor>& in,
                          SizeValues sizes) {
  const op::Conv& conv = *node.conv();
  const Extents taps = evaluate(taps_of(&node), sizes);
  const std::vector<double> image = in[0].values<double>(), weights = in[1].values<double>();
  const int64_t filters = out.shape().back(), channels = in[0].shape().back();
  const int64_t group_channels = channels / conv.groups, group_filters = filters / conv.groups;
  const double padding = ProductOperands::of(&node).padding ? in.back().values<double>()[0] : 0;

  std::vector<double> sums(out.count());
  for (int64_t window = 0; window < out.count() / filters; ++window) {
    for (int64_t tap = 0; tap < count_of(taps); ++tap) {
      const auto pixel =
          pixel_under(in[0].shape(), out.shape(), taps, conv.sliding, window, tap, sizes);
      for (int64_t i = 0; i < group_channels * filters; ++i) {
        const int64_t filter = i % filters;
        const int64_t channel = filter / group_filters * group_channels + i / filters;
        const double weight = weights[tap * group_channels * filters + i];
        if (conv.pads_weights && weight == 0 && std::signbit(weight)) continue;
        sums[window * filters + filter] +=
            (pixel ? image[*pixel * channels + channel] : padding) * weight;
      }
    }
  }
  write_sums(out, sums, in, node.is_quantised());
}

void evaluate_into(Tensor& out, const op::QuantisedMatMul&, const std::vector<Tensor>& in) {
  const std::vector<double> a = in[0].values<double>(), b = in[1].values<double>();
  const int64_t m = out.shape()[out.rank() - 2], n = out.shape().back(), k = in[0].shape().back();
  std::vector<double> sums(out.count());
  for (int64_t row = 0; row < out.count() / n; ++row) {
    const double* matrix = b.data() + (in[1].rank() == 2 ? 0 : row / m * k * n);
    for (int64_t i = 0; i < k * n; ++i) sums[row * n + i % n] += a[row * k + i / n] * matrix[i];
  }
  write_sums(out, sums, in, true);
}

void evaluate_into(Tensor& out, const op::Unpack& op, const std::vector<Tensor>& in) {
  constexpr uint64_t kZeroPointBits = 0xff;
  const std::vector<uint64_t> words = in[0].values<uint64_t>();
  const auto as_float = [](uint64_t word) {
    return std::bit_cast<float>(static_cast<uint32_t>(word));
  };
  const int64_t rows = out.shape()[0], columns = out.shape()[1], pitch = in[0].shape()[1];
  const int64_t fields = 32 / op.bits, blocks = ceil_div(rows, op.block);
  std::vector<double> weights(out.count());
  for (int64_t i = 0; i < out.count(); ++i) {
    const int64_t row = i / columns, column = i % columns, block = row / op.block;
    int64_t field = row % fields;
    uint64_t word = 0;
    double zero = 0, scale = 0;
    if (op.by_columns) {
      if (op.bits == 4) field = field / 2 + field % 2 * fields / 2;
      word = words[column * pitch + row / fields];
      const uint64_t both = words[column * pitch + blocks * op.block / fields + block];
      zero = static_cast<double>(both & kZeroPointBits);
      scale = as_float(both & ~kZeroPointBits);
    } else {
      const auto at = [&](int64_t line) {
        return words[(block * pitch + line) * columns + column];
      };
      const int64_t head = op.zero_point ? 1 : 2;
      word = at(head + row % op.block / fields);
      zero = op.zero_point ? static_cast<float>(*op.zero_point) : as_float(at(0));
      scale = as_float(at(head - 1));
    }
    const uint64_t value = word >> (field * op.bits) & ((1U << op.bits) - 1);
    weights[i] = (static_cast<double>(value) - zero) * scale;
  }
  out.write<double>(0, weights);
}

void evaluate_into(Tensor& out, const op::Statistics& op, const std::vector<Tensor>& in) {
  const std::vector<double> x = in[0].values<double>();
  const int64_t pixels = in[0].shape()[1], size = in[0].shape()[3], channels = out.shape()[2];
  const int64_t plane = out.count() / 2;
  std::vector<double> statistics(out.count());
  for (int64_t first = 0; first < plane; first += size) {
    const auto mean_of = [&](const auto& function) {
      const int64_t start = first / channels * pixels * channels + first % channels;
      double sum = 0;
      for (int64_t i = 0; i < pixels * size; ++i)
        sum += function(x[start + i / size * channels + i % size]);
      return sum / static_cast<double>(pixels * size);
    };
    const double mean = mean_of([](double value) { return value; });
    const double variance = mean_of([&](double value) { return (value - mean) * (value - mean); });
    std::fill_n(statistics.begin() + first, size, mean);
    std::fill_n(statistics.begin() + plane + first, size, 1 / std::sqrt(variance + op.epsilon));
  }
  out.write<double>(0, statistics);
}

void evaluate_into(Tensor& out, const op::BlockMask& op, const std::vector<Tensor>& in) {
  using Mask = op::BlockMask;
  const auto terms = mapped(in, [](const Tensor& term) { return term.values<double>(); });
  const int64_t queries = in[0].shape()[2], keys = in[0].shape()[3];
  const bool is_relative = std::isfinite(op.certain_gap);
  std::vector<uint64_t> codes(out.count());
  for (int64_t row = 0; row < in[0].count() / keys; ++row) {
    const auto logit_of = [&](int64_t key) {
      return logit_of_zero(op.score_mod, terms, row * keys + key);
    };
    float best = -HUGE_VALF;
    for (int64_t key = 0; key < keys; ++key) best = std::fmax(best, logit_of(key));
    const int64_t line = row / queries * out.shape()[2] + row % queries / Mask::kBlock;
    for (int64_t key = 0; key < keys; ++key) {
      const float logit = logit_of(key);
      const auto is_within = [&](double gap) {
        return logit != -HUGE_VALF && !(is_relative && logit < best - static_cast<float>(gap));
      };
      const auto is_nonzero = [&](const std::vector<double>& x) {
        return x[row * keys + key] != 0;
      };
      uint64_t& code = codes[line * out.shape()[3] + key / Mask::kBlock];
      if (is_within(op.certain_gap)) code |= Mask::kVisible;
      if (std::ranges::any_of(terms, is_nonzero)) code |= Mask::kBiased;
      if (is_relative && is_within(Mask::kSmallestHidingGap)) code |= Mask::kProminent;
    }
  }
  out.write<uint64_t>(0, codes);
}

}  // namespace kiln
