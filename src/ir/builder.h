#pragma once

#include <memory_resource>
#include <unordered_map>

#include "ir/graph.h"

namespace kiln {

/// An operand of Builder::apply: a value, or a number that takes the type of the others.
struct Operand {
  Operand(Value value) : value(value) {}
  Operand(double number) : number(number) {}

  Value value = nullptr;
  double number = 0;
};

/// Appends well-typed nodes to a graph. Operands that can never fit throw InputError; sizes that
/// merely might not are assumed to, and leave a check in the graph's symbols.
class Builder {
 public:
  struct Options {
    bool fold_constants = true;
    bool merge_duplicates = false;
  };

  explicit Builder(Graph& graph) : graph_(graph) {}
  Builder(Graph& graph, Options options) : graph_(graph), options_(options) {}

  /// The ONNX nodes that new nodes come from.
  Origins origins;

  /// Takes the type on trust.
  Value add(Op op, Values inputs, Type type);

  Value constant(const Tensor& tensor);
  Value scalar(DType dtype, double value);
  Value splat(const Type& type, double value);
  Value sizes(const std::vector<Dim>& values, const Shape& shape);
  Value size(const Dim& value) { return sizes({value}, {}); }
  Value iota(const Shape& shape, int axis);
  /// The same before it is broadcast: the other axes have size 1.
  Value line(const Shape& shape, int axis);

  /// Broadcasts as NumPy does.
  Value apply(ScalarOp function, const std::vector<Operand>& operands);
  Value cast(Value x, DType dtype);
  Value bitcast(Value x, DType dtype);
  Value saturate(Value x, DType dtype);
  Value reduce(Value x, Reducer reducer, Axes axes);

  Value reshape(Value x, const Shape& shape);
  Value unsqueeze(Value x, const Axes& axes);
  Value squeeze(Value x, const Axes& axes);
  Value transpose(Value x, const Axes& order);
  /// Swaps the last two axes.
  Value transpose(Value x);
  Value move_axis(Value x, int from, int to);
  /// The same value, stored with its axes in this order.
  Value lay_out(Value x, const Axes& layout);
  /// Adds leading axes as needed.
  Value broadcast(Value x, const Shape& shape);
  Value slice(Value x, int axis, const Dim& start, const Dim& count, int64_t step = 1);
  Value concat(Values parts, int axis);
  Value gather(Value table, const Axes& sources, const Values& indices, const Shape& shape,
               std::string_view rule = {});
  /// The same, for indices that are known to be in range.
  Value gather_in_range(Value table, const Axes& sources, const Values& indices,
                        const Shape& shape);
  /// ONNX's Gather.
  Value take(Value table, int axis, Value indices, std::string_view rule = {});
  /// The same gather, for indices that were clamped or wrapped to their axes. As it cannot fail,
  /// the host need not wait for a GPU to hear of that.
  Value in_range(Value gather);
  /// Whole rows of `table`, by indices of any shape that are known to be in range.
  Value take_rows(Value table, Value indices);
  /// Integers as int64, which a run refuses by `rule` unless they lie from 0 to `most`.
  Value bounded(Value x, const Dim& most, std::string_view rule);
  /// `x`, with `filler` after it on one axis, up to `length`.
  Value pad(Value x, int axis, const Dim& length, double filler);

  /// `x`, with the scalar `filler` on both sides of it on one axis.
  Value surround(Value x, int axis, const Dim& before, const Dim& after, Value filler);

  /// The running sum or product.
  Value scan(Value x, Reducer reducer, int axis);
  /// The positions of the elements along an axis, in their order.
  Value argsort(Value x, int axis, bool descending = false);
  /// The same for keys [rows, N, W], as in op::Sort.
  Value sort_keys(Value keys, bool descending = false);
  /// The result has the shape of `data`, which is taken for rows as wide as those of `updates`.
  /// They have a position each. Without a reducer, the last update of a row replaces it.
  Value scatter(Value data, Value positions, Value updates, std::optional<Reducer> reducer = {});

  /// NumPy's matmul.
  Value matmul(Value a, Value b, std::optional<DType> result = {});
  Value softmax(Value x, const Axes& axes);
  Value norm(Value x, const op::Norm& norm);
  /// The terms are broadcast. A `score_range` of zero stands for that of the type of `q`.
  Value attention(Value q, Value k, Value v, const Values& terms, op::Attention attention);
  /// The same, with a score_mod that adds `bias`, unless that is null.
  Value biased_attention(Value q, Value k, Value v, Value bias, op::Attention attention);

  Shape broadcast_shape(const Shape& a, const Shape& b);
  /// `x`, which must have this shape by `rule`.
  Value conform(Value x, const Shape& shape, std::string_view rule);
  void require(Check::Kind kind, const Dim& a, const Dim& b, std::string_view rule);
  /// a / b, which must leave no remainder by `rule`.
  Dim divide_evenly(const Dim& a, const Dim& b, std::string_view rule);

  Dim resolve(const Dim& dim) const { return graph_.symbols->resolve(dim); }
  Shape resolve(const Shape& shape) const;

 private:
  Graph& graph_;
  Options options_;
  // Freed one by one, in the order of their hashes, the entries would scatter the next pass's nodes
  // over the heap. That doubles the time to compile a graph that outgrows the processor's caches.
  std::pmr::monotonic_buffer_resource entries_;
  std::pmr::unordered_multimap<uint64_t, Value> by_hash_{&entries_};
};

}  // namespace kiln
