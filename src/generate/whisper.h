#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "model/tensor.h"

namespace kiln::generate {

/// Whisper's own settings: the tokens with which its decoder starts, and its timestamps.
struct Whisper {
  /// Stands for the token of the language that the model hears.
  static constexpr int64_t kDetected = -1;

  bool is_configured() const { return no_timestamps_token || !language_tokens.empty(); }
  /// What follows the decoder's start token in one row of a batch. Only the first may be kDetected.
  Extents tokens_after_start(int64_t row, int64_t rows) const;

  /// The timestamps are the last tokens of the vocabulary.
  int64_t first_timestamp() const { return no_timestamps_token.value_or(INT64_MAX - 1) + 1; }
  /// Bans what would break the grammar of timestamps after these new tokens: they come in pairs
  /// around text, and never go back. It also bans text where a timestamp is likelier than any word.
  void apply_timestamp_rules(std::span<float> scores, std::span<const int64_t> generated,
                             int64_t stop_token) const;

  std::map<std::string, int64_t> language_tokens, task_tokens;
  std::optional<int64_t> no_timestamps_token;
  std::vector<std::string> language;  ///< One for all rows, or one for each.
  std::optional<std::string> task;
  Extents forced;  ///< From forced_decoder_ids. A language or a task replaces them.
  bool returns_timestamps = false;
  std::optional<int64_t> latest_first_timestamp, encoder_positions;
};

}  // namespace kiln::generate
