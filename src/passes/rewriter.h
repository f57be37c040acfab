#pragma once

#include <span>

#include "ir/builder.h"

namespace kiln {

/// Builds a new graph from an old one, node by node.
class Rewriter : public Builder {
 public:
  /// Gives the new value of an old node, all of whose operands have theirs.
  using Translate = std::function<Value(Rewriter&, Value old)>;

  /// May change the list of outputs, once every node has been translated.
  using Finish = std::function<void(Rewriter&, Values& outputs)>;

  static Graph rebuild(const Graph& graph, Options options, const Translate& translate,
                       const Finish& finish = {});

  /// The new value of an old one, which is translated now if it has not been.
  Value operator[](Value old);
  /// The same operation as `old`, on the new values of its operands.
  Value copy(Value old);

  /// Whether a new value has one reader, so that replacing that reader makes it dead.
  bool is_used_once(Value value) const { return value->id < uses_.size() && uses_[value->id] == 1; }

  /// `view` of another operand with the same shape.
  Value same_view(Value view, Value x) { return add(view->op, {x}, {x->dtype(), view->shape()}); }

 private:
  Rewriter(const Graph& old, Graph& fresh, Options options, const Translate& translate);

  const Translate& translate_;
  std::vector<int> old_uses_, uses_;
  Values translated_;
};

/// Offers a replacement of the same type for `node`, or null. Its operands are already rewritten.
using Rule = Value (*)(Rewriter&, Value node);
using Rules = std::vector<Rule>;

/// Applies the rules until none has anything to offer, and drops what is left dead.
Graph rewrite(const Graph& graph, const Rules& rules, Builder::Options options);

}  // namespace kiln
