#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace kiln::generate {

enum class Ending : uint8_t { None, StopToken, Length, Capacity };

/// "stop", "length" or "capacity"
std::string_view name_of(Ending ending);

struct Token {
  int64_t row = 0, id = 0;
  Ending ending = Ending::None;  ///< Why it is the last of its row, if it is.

  // These three are there if the settings ask for them. They are the model's own, before any
  // penalty, bias or temperature.
  std::optional<float> logprob;
  std::vector<std::pair<int64_t, float>> likeliest;  ///< With their log-probabilities.
  std::shared_ptr<const std::vector<float>> logits;

  /// With Whisper's timestamps, the seconds at which its segment starts and ends.
  std::optional<std::pair<double, double>> segment;
  bool is_timestamp = false;

  /// Whether it adds to the text.
  bool has_text() const { return ending != Ending::StopToken && !is_timestamp; }
};

/// The logarithm of the sum of their exponentials.
float log_sum_exp(std::span<const float> scores);

}  // namespace kiln::generate
