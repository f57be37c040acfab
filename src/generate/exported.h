#pragma once

#include "model/model.h"

namespace kiln::generate {

/// What config.json and generation_config.json say, where they lie beside a model.
struct Configuration {
  Extents stop_tokens;
  Extents first_tokens;  ///< With which the decoder of an encoder-decoder starts.
  Extents suppressed, suppressed_at_first;
  std::optional<int64_t> positions;
  /// For Whisper: one of the languages follows the first token, and then come the task's tokens.
  Extents languages, task;
};

/// The files of a model that generates, as exporters name them.
struct Exported {
  /// `path` is the folder, or the decoder's file in it.
  explicit Exported(const Path& path);

  Path decoder;
  /// These three are empty where there is none.
  Path encoder;
  Path first_decoder;  ///< It takes no past, and makes the keys and values of the encoder's result.
  Path tokenizer;
  Configuration configuration;
};

}  // namespace kiln::generate
