#include "generate/token.h"

#include <algorithm>
#include <array>

namespace kiln::generate {

std::string_view name_of(Ending ending) {
  return std::array{"", "stop", "length", "capacity"}[static_cast<size_t>(ending)];
}

float log_sum_exp(std::span<const float> scores) {
  const float best = scores.empty() ? -HUGE_VALF : std::ranges::max(scores);
  if (std::isinf(best)) return best;
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - best);
  return best + static_cast<float>(std::log(sum));
}

}  // namespace kiln::generate
