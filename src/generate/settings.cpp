#include "generate/settings.h"

#include <charconv>
#include <cmath>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

void check_penalty(std::optional<double> penalty) {
  if (penalty && (!std::isnormal(static_cast<float>(*penalty)) || *penalty < 0))
    reject("the repetition penalty must be positive, found {}", *penalty);
}

void check_sampling(std::optional<double> temperature, std::optional<double> top_p) {
  if (temperature && !(std::isfinite(static_cast<float>(*temperature)) && *temperature >= 0))
    reject("the temperature must be at least zero, found {}", *temperature);
  if (top_p && !(*top_p > 0 && *top_p <= 1))
    reject("top-p must be above 0 and at most 1, found {}", *top_p);
}

void check_range(std::string_view name, std::optional<int64_t> count, int64_t least,
                 int64_t most = INT64_MAX) {
  if (count && *count < least) reject("{} must be at least {}, found {}", name, least, *count);
  if (count > most) reject("{} can be at most {}, found {}", name, most, *count);
}

void check_configuration(const Configuration& c) {
  constexpr int64_t kMostBeams = 256;
  check_penalty(c.repetition_penalty);
  check_range("'max_new_tokens'", c.max_new_tokens, 1);
  check_range("'num_beams'", c.num_beams, 1, kMostBeams);
  check_range("'prompt_lookup_num_tokens'", c.prompt_lookup_tokens, 0);
  if (!std::isfinite(c.length_penalty.value_or(1)))
    reject("'length_penalty' must be finite, found {}", *c.length_penalty);
  if (contains(c.stop_strings, "")) reject("a stop string is empty");
  if (!c.samples) return;
  check_sampling(c.temperature, c.top_p);
  check_range("'top_k'", c.top_k, 0);
  if (c.min_p && !(*c.min_p >= 0 && *c.min_p <= 1))
    reject("'min_p' must be from 0 to 1, found {}", *c.min_p);
}

void refuse_unfollowed(const Configuration& configuration, bool finds_stop_strings) {
  std::vector<std::string> found;
  for (const auto& [key, setting] : configuration.unfollowed) {
    if (configuration.samples || !setting.is_for_sampling)
      found.push_back(fmt::format("{}={:.40}", key, setting.value));
  }
  if (!found.empty())
    reject(
        "these settings of the model's folder would change the text, and are not supported: {}; "
        "set each to null to go without it",
        join(found));
  if (!configuration.stop_strings.empty() && !finds_stop_strings)
    reject("'stop_strings' needs text, and so the Python package and a tokenizer.json");
}

}  // namespace

void Settings::set(const std::string& name, const std::string& value) {
  const auto parse = [&]<class Number>(std::optional<Number>& to) {
    const char* end = value.data() + value.size();
    const auto [stop, error] = std::from_chars(value.data(), end, to.emplace());
    if (error != std::errc() || stop != end)
      reject("'{}' must be a whole number, found '{:.80}'", name, value);
  };
  if (name == "max_new_tokens") return parse(max_new_tokens);
  if (name == "capacity") return parse(capacity);
  if (name == "logprobs") return parse(logprobs);
  if (name == "seed") return parse(seed);
  overrides[name] = value;
}

void Settings::check() const {
  constexpr int64_t kMostLogprobs = 1024;
  check_range("the number of new tokens", max_new_tokens, 1);
  check_range("the capacity", capacity, 1);
  check_range("top-k", top_k, 1);
  check_range("the number of log-probabilities", logprobs, 0, kMostLogprobs);
  check_sampling(temperature, top_p);
  check_penalty(repetition_penalty);
}

Configuration Settings::over(const Exported& files) const {
  Configuration result = files.configuration;
  // A decoder's max_length often just repeats its positions, and nobody means that as a length.
  const bool repeats_positions = files.encoder.empty() && result.positions &&
                                 result.max_length >= std::max(*result.positions, kUsualNewTokens);
  if (capacity || repeats_positions) result.max_length.reset();
  if (capacity) result.max_new_tokens.reset();
  result.samples = temperature || top_k || top_p;
  result.override_with(overrides);
  if (temperature) result.temperature = temperature;
  if (top_k) result.top_k = top_k;
  if (top_p) result.top_p = top_p;
  if (max_new_tokens) result.max_new_tokens = max_new_tokens;
  if (repetition_penalty) result.repetition_penalty = repetition_penalty;
  if (stop_tokens) result.stop_tokens = *stop_tokens;
  check_configuration(result);
  result.samples &= std::isnormal(static_cast<float>(result.temperature.value_or(1)));
  refuse_unfollowed(result, finds_stop_strings);
  return result;
}

}  // namespace kiln::generate
