#pragma once

#include "ir/alias.h"

/// What every target's compiled graph has in common: buffers, and the steps that touch them. It is
/// plain data, and valid at every input size. Each target keeps beside it what a step does.
namespace kiln::plan {

struct Buffer {
  enum Kind : uint8_t { Input, Output, Temporary };

  Kind kind = Temporary;
  Dim bytes;
  int position = 0;  ///< Among the graph's inputs, or its outputs.
  /// Temporaries whose place this one may take, if the step that writes it is their last.
  std::vector<int> overwrites;
  std::optional<Type> type;  ///< For tools: that of the node that it holds, if any.
};

struct Address {
  int buffer = 0;
  Dim offset;  ///< In bytes.
};

struct Step {
  std::string name;
  std::vector<std::string> origins;  ///< The ONNX nodes that it computes.
  /// Buffers. A step that writes nothing is skipped. Several may each write a part of one.
  std::vector<int> reads, writes;
  std::vector<int> scratch;
  bool is_copy = false;       ///< Whether it only copies what it reads to an output.
  bool finds_faults = false;  ///< Whether it can be the first step to meet a bad index.
  Dim flops;                  ///< Of matrix products alone.
  double flop_cost = 1;       ///< How much longer than one of 16 bits each takes, at best.
  Dim visits;  ///< Of a generated reduction: the elements that it folds, which may never be stored.
  Dim bytes;   ///< The least that it must read and write.
  /// For tools: for each of `writes`, the model's values that the step leaves in it.
  std::vector<Aliases> aliases;
  std::string remark;  ///< For profiles: why it has no fast kernel, if it has none.
};

/// A place where an index can be out of range.
struct FaultSite {
  std::string origin, rule;
  Dim extent;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;  ///< Each runs after the one before. The copies come last.
  std::vector<Type> outputs;
  std::vector<FaultSite> faults;
  /// Bytes at the start of the arena that no buffer takes, as an address may lie before its buffer.
  Dim arena_margin;
  bool checks_overflow = false;  ///< Whether any kernel looks for float16 overflow.
  bool reuses_buffers = true;
  bool may_branch = false;  ///< Whether independent steps may run side by side instead.
};

/// What a step needs beyond its own buffers, in the way in which a target has chosen to run it.
struct Needs {
  std::vector<int> scratch;
  /// Whether it uses something that there is only one of, such as a library's workspace.
  bool is_exclusive = false;
};

}  // namespace kiln::plan
