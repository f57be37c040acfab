#pragma once

#include "import/importer.h"
#include "program/options.h"

namespace kiln::generate {

/// A decoder as one optimised graph that reads one token of one sequence. Its sizes are those of
/// sizes.h, and its mask and positions have become expressions in those.
struct Decoder {
  /// Refuses a model in which neither a KV cache nor a state is recognised.
  Decoder(const onnx::Model& model, const CompileOptions& options);

  /// An input that stays the same in every step.
  struct Other {
    Value input;
    bool is_per_row;  ///< Whether its first axis was the batch.
  };

  /// An input of a fixed size, which starts as zeros, and which each token replaces.
  struct State {
    Value input, next;
  };

  Graph graph;             ///< Its outputs are the logits, the caches and the next states.
  Value token = nullptr;   ///< An int64 scalar input.
  Value logits = nullptr;  ///< [V]
  Values caches;           ///< Each appends the new keys or values to a KV cache input.
  std::vector<State> states;
  std::vector<Other> others;
  /// The input of a TableSwitch, or null, and what the model would make it for a whole sequence.
  Value table_switch = nullptr;
  Dim table_condition;
  std::vector<Check> checks;     ///< What the model and generation need of the sizes.
  bool checks_overflow = false;  ///< Whether it was narrowed to float16, and must be checked.
};

}  // namespace kiln::generate
