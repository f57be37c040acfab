#include "tools/comparison.h"

#include <cmath>

#include "support/text.h"

namespace kiln {
namespace {

std::string describe_element(const Tensor& got, const Tensor& want, int64_t position) {
  Extents at = got.shape();
  int64_t rest = position;
  for (auto axis = at.rbegin(); axis != at.rend(); ++axis) {
    const int64_t extent = *axis;
    *axis = rest % extent, rest /= extent;
  }
  const auto spell = [&](const Tensor& tensor) {
    double real = 0;
    int64_t whole = 0;
    tensor.read<double>(position, {&real, 1}), tensor.read<int64_t>(position, {&whole, 1});
    return is_float(tensor.dtype()) ? fmt::format("{:.8g}", real) : std::to_string(whole);
  };
  return fmt::format("at {}: expected {}, found {}", bracketed(at), spell(want), spell(got));
}

}  // namespace

std::string Comparison::describe_outliers() const {
  return fmt::format("{} of {} elements are outside the tolerance; the worst is {}", outside, count,
                     worst);
}

Comparison compare(const Tensor& got, const Tensor& want, Tolerance tolerance) {
  const bool is_exact = !is_float(want.dtype());
  const std::vector<double> found = got.values<double>(), expected = want.values<double>();
  const Extents found_whole = is_exact ? got.values<int64_t>() : Extents(),
                expected_whole = is_exact ? want.values<int64_t>() : Extents();
  Comparison result{.count = want.count()};
  double error_squares = 0, expected_squares = 0, worst_excess = 0;
  int64_t worst = 0;
  for (int64_t i = 0; i < result.count; ++i) {
    const double a = found[i], b = expected[i];
    double excess = std::fabs(a - b) - tolerance.atol - tolerance.rtol * std::fabs(b);
    if (is_exact)
      excess = found_whole[i] == expected_whole[i] ? 0 : std::max(std::fabs(a - b), 1.0);
    if (std::isfinite(a) && std::isfinite(b)) {
      error_squares += (a - b) * (a - b), expected_squares += b * b;
    } else {
      excess = a == b || (std::isnan(a) && std::isnan(b)) ? 0 : HUGE_VAL;
      result.stray_non_finite += excess > 0 ? 1 : 0;
    }
    result.outside += excess > 0 ? 1 : 0;
    if (excess > worst_excess) worst_excess = excess, worst = i;
  }
  result.relative_error = error_squares == 0 ? 0 : std::sqrt(error_squares / expected_squares);
  if (result.outside > 0) result.worst = describe_element(got, want, worst);
  return result;
}

double root_mean_square(const Tensor& tensor) {
  double squares = 0, count = 0;
  for (const double x : tensor.values<double>()) {
    if (std::isfinite(x)) squares += x * x, ++count;
  }
  return count == 0 ? 0 : std::sqrt(squares / count);
}

}  // namespace kiln
