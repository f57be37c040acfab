#pragma once

#include "generate/configuration.h"

namespace kiln::generate {

/// The files of a model that generates, as exporters name them.
struct Exported {
  /// `path` is the folder, or the decoder's file in it.
  explicit Exported(const Path& path);

  Path decoder;
  /// These four are empty where there is none.
  Path embeddings;  ///< It makes the decoder's inputs_embeds of the tokens.
  Path encoder;
  Path first_decoder;  ///< It takes no KV cache, and makes the cross-attention keys and values.
  Path tokenizer;
  Configuration configuration;
};

/// For a message: the files in a folder and in its `onnx`. If any are models, only those.
std::string files_in(const Path& folder);

}  // namespace kiln::generate
