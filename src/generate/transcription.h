#pragma once

#include "generate/token.h"
#include "generate/whisper.h"

namespace kiln::generate {

/// Whisper's sequential long-form transcription. The model hears a window of the recording at a
/// time. Speech that the window's end cuts off is thrown away, and the next window starts where it
/// began.
class Transcription {
 public:
  static constexpr const char* kFeatures = "input_features";

  /// Whether the recording is longer than a window.
  static bool is_long(const Whisper& whisper, const NamedTensors& inputs);

  /// An attention_mask among the inputs, which are on the host, gives each row's length in frames.
  Transcription(const Whisper& whisper, NamedTensors inputs);

  int64_t rows() const { return std::ssize(rows_); }
  /// The rows that have speech left. A token of the window has its place among these as its row.
  const Extents& open_rows() const { return open_rows_; }
  /// The encoder's inputs for their next window.
  NamedTensors window() const;

  /// Takes tokens of the window. Once all its rows have ended, it moves on, and gives the segments.
  std::optional<std::vector<Token>> add(const std::vector<Token>& tokens);
  /// No further window has this row.
  void drop(int64_t row) { rows_[row].frames = 0; }

 private:
  struct Row {
    int64_t frames, start = 0;  ///< Of the recording, and of the window in it.
    std::vector<Token> tokens;  ///< Of the window.
  };

  /// Gives the window's whole segments their times, and moves the window past them.
  std::vector<Token> cut_segments(Row& row) const;

  int64_t first_timestamp_, window_frames_;
  Tensor features_;
  std::vector<Row> rows_;
  Extents open_rows_;
};

}  // namespace kiln::generate
