#pragma once

#include "padding/key_mask.h"
#include "padding/token_layout.h"

/// Which nodes can run on packed tokens, and whether anything reads their padded positions.
namespace kiln::padding {

/// The masked self-attentions of a graph with plain terms. Those whose masks come from the same
/// inputs are together: a model may have several encoders.
std::vector<std::vector<KeyMask>> find_masked_attentions(const Graph& graph);

/// Whether a node computes each token from that token alone, if its result has them at `axes`.
bool is_tokenwise(Value node, const TokenAxes& axes);

/// How a node outside a region reads only some of its positions. Which those are follows from
/// values that are known before the region runs.
struct PartialRead {
  enum Kind : uint8_t {
    Position,  ///< A slice of one position, such as that of [CLS].
    Indices,   ///< A gather, such as of the last token.
    Gate,      ///< A product with, or a choice by, a mask.
    Keys,      ///< The masked keys and values of a cross-attention.
  };

  Kind kind;
  Value reader;
  TokenAxes axes;  ///< Of the gate, if there is one, and else of what is read.
  Value gate = nullptr;
  bool reads_where_zero = false;  ///< Of the gate.
};

/// Some masked attentions, and all that follows from them token by token.
struct Region {
  Region(const Graph& graph, const std::vector<KeyMask>& attentions);

  const KeyMask* mask_of(Value attention) const;

  Dim batch, length;
  std::vector<KeyMask> masks;
  // These three have an entry for each node.
  std::vector<std::optional<TokenAxes>> axes;  ///< For those in the region.
  std::vector<bool> is_late;                   ///< Whether it depends on any of those.
  /// Whether it lies behind a gate, and so can be computed at every position from the live ones.
  std::vector<bool> is_gated;
  std::vector<PartialRead> reads;

  /// The first node that reads padded positions, or else the first output that holds them.
  Value obstacle = nullptr;
  bool obstacle_is_output = false;

 private:
  bool joins(Value node);
  bool is_early(const Values& values) const;
  std::optional<PartialRead> as_gate(Value reader, int operand, const TokenAxes& of_gate) const;
  bool find_gate(Value node, int depth);
  std::optional<PartialRead> partial_read(Value reader, int operand) const;
  bool reads_safely(Value reader, int operand);
};

}  // namespace kiln::padding
