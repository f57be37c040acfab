#pragma once

#include "generate/exported.h"

namespace kiln::generate {

/// What a caller asks of one generation.
struct Settings {
  static constexpr int64_t kUsualNewTokens = 256;

  /// For each prompt. By default all that a given capacity holds, or else as the folder says, or
  /// else kUsualNewTokens.
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> capacity;  ///< The most tokens of a row that the model reads.
  /// Tokens are drawn if any of these three is given, unless the temperature is zero. The folder
  /// then supplies the others.
  std::optional<double> temperature, top_p;
  std::optional<int64_t> top_k;
  std::optional<double> repetition_penalty;  ///< By default that of the folder.
  std::optional<uint64_t> seed;              ///< By default drawn from entropy.
  std::optional<Extents> stop_tokens;        ///< By default those of the folder.
  /// Of the folder's other settings, as Configuration::override_with() takes them.
  std::map<std::string, std::string> overrides;
  /// With a number, each token comes with its log-probability, and with that many likeliest ones.
  std::optional<int64_t> logprobs;
  bool keeps_logits = false;
  /// Whether the caller ends the text at the stop strings. Only it can, as it has the tokenizer.
  bool finds_stop_strings = false;

  /// Any of these settings or the overrides, by its name in generation_config.json or else here.
  void set(const std::string& name, const std::string& value);
  void check() const;
  /// The folder's configuration, with these settings over it. Refuses what is not supported.
  Configuration over(const Exported& files) const;
};

}  // namespace kiln::generate
