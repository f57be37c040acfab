#pragma once

#include "passes/pipeline.h"

/// The pass remove_padding. docs/padding.md says what it proves, and what a run checks.
namespace kiln::padding {

/// Why some padding has to stay.
struct Obstacle {
  enum Kind : uint8_t {
    Reader,      ///< A node reads padded positions.
    Output,      ///< They are results of the graph.
    LesserMask,  ///< A run might have to be redone, which batch invariance rules out.
    Disabled,
  };

  Kind kind;
  std::string node;
};

struct PackedGraph {
  /// Nothing, if no part of it can be packed.
  std::optional<Graph> graph;
  /// How many boolean scalars follow its own outputs. If one is false, a lesser mask may not have
  /// hidden its keys, and the run must be redone with its padding.
  int checks = 0;
  /// For each group of attentions that share a mask, what keeps its padding in, if anything.
  std::vector<std::optional<Obstacle>> obstacles;
};

/// With `batch_invariant`, sequences are packed even where their padding has to stay, so that each
/// starts at its first live token.
PackedGraph remove_padding(const Graph& optimised, const PassSet& passes, bool batch_invariant);

}  // namespace kiln::padding
