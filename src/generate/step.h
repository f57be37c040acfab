#pragma once

#include "generate/decoder.h"

namespace kiln::generate {

/// The parts of the int32 input that describes a step, in their order. One copy sends it.
enum class Field : uint8_t {
  SampledRows,  ///< A SampledRow for each sampled token.
  Sampled,      ///< The number of each among the step's tokens.
  RingStart,    ///< Where in the ring the first one's result goes.
  /// For each token. One that the host has not seen yet is the complement of its place in the ring.
  Ids,
  Lengths,  ///< For each token, its position plus one.
  Slots,    ///< For each token, where in the pool its keys and values go.
  RunOf,    ///< For each token, as in op::PagedAttention.
  RowOf,    ///< For each token, its row of the other inputs.
  /// For each token, what its sequence makes of the StepInterface's table_condition.
  TableConditions,
  SequenceOf,  ///< This and the next three are the PackedSequences.
  Offsets,
  OldSlots,
  NewSlots,
  Runs,  ///< For each run, its first token and their number.
  RowOfRun,
  Pages,  ///< For each run, its sequence's page table.
  Edits,  ///< The LogitEdits of all the sampled tokens, as many as they are.
};

/// In words.
Dim start_of(Field field);
/// The length of a page table.
Dim pages_in_window();

/// All that the engine must know of a step's graph.
///
/// Its inputs are the description, the ring, the caches, the states and the others. Its outputs are
/// the logits [kSampled, V], the ring, the caches and the states. The ring holds the tokens that
/// the last two steps have sampled, as int32 [2 * kMostSampled, 1].
struct StepInterface {
  /// A pool of pages or of states, as [slots, width].
  struct Cache {
    DType dtype;
    int64_t width;
  };

  std::vector<Cache> caches, states;
  /// The name of a state that allows a step only one token of each sequence. Empty if none does.
  std::string stepwise_state;
  /// Which of two rotary tables the model uses, for a sequence whose last token has kCachedTokens
  /// before it. When that changes, all its keys do.
  Dim table_condition;
  std::vector<std::pair<std::string, Type>> others;  ///< Inputs that stay the same in every step.
  int64_t vocabulary = 0;
  DType logits_type = DType::F32;
  int longest_run = 1;
  /// Whether anything but a paged attention reads the KV cache, which takes a copy for each token.
  bool gathers_cache = false;
  std::vector<Check> checks;         ///< What the model needs of the sizes, kCachedTokens too.
  std::vector<Check> window_checks;  ///< What it needs of kCacheWindow.
};

/// One graph for any mix of prefill and decode. It runs the decoder on packed tokens, each as if it
/// were the one new token of its sequence, writes their keys and values to the pages of the KV
/// cache, and samples a token after those that ask for one.
struct DecoderStep : StepInterface {
  DecoderStep(const Decoder& decoder, const CompileOptions& options);

  Graph graph;
};

}  // namespace kiln::generate
