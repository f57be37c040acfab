#pragma once

#include <map>

#include "ir/formula.h"

namespace kiln::generate {

/// What a value of a step has a first axis for. Each level follows from the one before by a lookup.
enum class Level : uint8_t {
  Shared,   ///< It has no such axis, as a weight has none.
  Row,      ///< Each row of the other inputs.
  Token,    ///< Each packed token.
  Sampled,  ///< Each token that gets logits.
};

/// Turns a graph for one token into one for many, as JAX's vmap does: each value that differs among
/// the tokens gets a new first axis.
class Packer {
 public:
  /// `rows` has each token's row, and `sampled` each sampled token's number.
  Packer(Builder& builder, Value rows, Value sampled)
      : b_(builder), rows_(rows), sampled_(sampled) {}

  /// Says what a node of the graph for one token has become.
  void bind(Value single, Value packed, Level level) { packed_[single] = {packed, level}; }
  /// Packs a node, after whatever it reads that is not packed yet. Unless they are shared, those
  /// nodes get at least this level.
  void pack(Value single, Level least);

  Level level_of(Value single) const { return packed_.at(single).level; }
  /// A packed node at a level that is not below its own.
  Value at(Value single, Level level);

 private:
  struct Packed {
    Value value;
    Level level;
  };

  Value with_first_axis(Value single, Level level);
  Value pack_gather(Value single, Level level);
  Value pack_matmul(Value single, Level level);
  Value pack_scatter(Value single, Level level);
  Value pack_as_batch(Value single, Level level);

  Builder& b_;
  Value rows_, sampled_;
  std::map<Value, Packed> packed_;
};

}  // namespace kiln::generate
