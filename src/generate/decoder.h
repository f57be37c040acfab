#pragma once

#include "import/importer.h"
#include "program/options.h"

namespace kiln::generate {

/// A decoder as one optimised graph that reads one token of one sequence. Its sizes are those of
/// sizes.h, and its mask and positions have become expressions in those.
struct Decoder {
  /// Refuses a model in which no KV cache is recognised.
  Decoder(const onnx::Model& model, const CompileOptions& options);

  /// An input that stays the same in every step.
  struct Other {
    Value input;
    bool is_per_row;  ///< Whether its first axis was the batch.
  };

  Graph graph;
  Value token = nullptr;   ///< An int64 scalar input.
  Value logits = nullptr;  ///< [V]
  Values caches;           ///< Each appends the new keys or values to a KV cache input.
  std::vector<Other> others;
  std::vector<Check> checks;     ///< What the model and generation need of the sizes.
  bool checks_overflow = false;  ///< Whether it was narrowed to float16, and must be checked.
};

/// The model with its If on this input, if it has one, replaced by one of the branches.
std::optional<onnx::Model> with_branch(const onnx::Model& model, const std::string& condition,
                                       bool is_true);

}  // namespace kiln::generate
