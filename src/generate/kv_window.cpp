#include "generate/kv_window.h"

#include <cmath>

#include "generate/sizes.h"
#include "ir/evaluate.h"
#include "kernel/indexing.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::generate {
namespace {

bool varies(const Dim& dim) { return dim.mentions(symbol(kCachedTokens)); }

bool varies(const Shape& shape) {
  return std::ranges::any_of(shape, [](const Dim& dim) { return varies(dim); });
}

Dim at_full_window(const Dim& dim) {
  return dim.substitute(symbol(kCachedTokens), symbol(kCacheWindow));
}

/// Whether it is certain not to shrink as the KV cache grows.
bool never_shrinks(const Dim& dim) {
  return is_nonnegative(
      dim.substitute(symbol(kCachedTokens), symbol(kCachedTokens) + symbol(kCacheWindow)) - dim);
}

Value neutral_of(Builder& b, Reducer reducer, DType dtype) {
  if (reducer == Reducer::Mean) reject("a mean over the KV cache is not supported");
  if (reducer == Reducer::Min || reducer == Reducer::Max)
    return b.constant(extreme_of(dtype, reducer == Reducer::Min));
  return b.scalar(dtype, reducer == Reducer::Product ? 1 : 0);
}

}  // namespace

Shape KvWindow::padded(const Shape& old) { return mapped(old, at_full_window); }

Formula KvWindow::computed(const Dim& dim, const Shape& shape) {
  if (!varies(dim) && !mentions_variable(dim)) return {b_, b_.size(dim)};
  const auto of_atom = [&](const AtomPtr& atom) -> Formula {
    if (atom->kind == Atom::Index) return {b_, b_.line(shape, atom->id)};
    if (atom->kind == Atom::Size)
      return {b_, atom->id == kCachedTokens ? cache_length_ : b_.size(Dim(atom))};
    const Formula left = computed(atom->left, shape), right = computed(atom->right, shape);
    if (atom->kind == Atom::Quotient) return (left - left % right) / right;
    return atom->kind == Atom::Remainder ? left % right
           : atom->kind == Atom::Min     ? left.min(right)
                                         : left.max(right);
  };
  Formula sum(b_, b_.size(dim.offset()));
  for (const Dim::Term& term : dim.terms()) {
    Formula product(b_, b_.size(term.coefficient));
    for (const AtomPtr& atom : term.factors) product = of_atom(atom) * product;
    sum = product + sum;
  }
  return sum;
}

Value KvWindow::masked(Value x, Value old, const Axes& axes, Value filler) {
  for (const int axis : axes) {
    if (!varies(old->dim(axis))) continue;
    const Formula place(b_, b_.line(padded(old->shape()), axis));
    x = (place < computed(old->dim(axis))).choose(x, filler);
  }
  return x;
}

// The indices in the padding are garbage, so they are clamped into the table.
Value KvWindow::looked_up(Value table, const Axes& sources, Values indices, const Shape& shape) {
  auto index = indices.begin();
  for (int axis = 0; axis < table->rank(); ++axis) {
    if (sources[axis] != op::Gather::kIndexed) continue;
    *index = Formula(b_, *index).clamp(0, table->dim(axis) - 1);
    ++index;
  }
  return b_.gather(table, sources, indices, shape);
}

Value KvWindow::copy_sizes(Value old) {
  const Values elements = mapped(old->as<op::Sizes>()->values, [&](const Dim& dim) -> Value {
    return computed(dim).reshape({1});
  });
  return b_.cast(b_.reshape(b_.concat(elements, 0), old->shape()), old->dtype());
}

bool KvWindow::moves_elements(Value view) {
  if (const auto* slice = view->as<op::Slice>())
    return varies(slice->starts) || varies(slice->steps);
  // A reshape keeps its padding in place if it leaves those axes whole.
  const auto varying_axes = [&](const Shape& shape) {
    Shape found;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (varies(shape[axis]))
        found = joined(found, {product(sublist(shape, 0, axis)), shape[axis]});
    }
    return found;
  };
  return view->is<op::Reshape>() &&
         varying_axes(view->shape()) != varying_axes(view->inputs[0]->shape());
}

Value KvWindow::copy_view(Value old, Value operand) {
  const Coordinates source = through_view(old, variables_over(old->shape()));
  const Shape shape = padded(old->shape());
  Axes sources;
  Values indices;
  for (const Dim& coordinate : source) {
    const bool is_plain = extent_of(coordinate).has_value();
    sources.push_back(is_plain ? coordinate.atom()->id : op::Gather::kIndexed);
    if (!is_plain) indices.push_back(computed(coordinate, shape));
  }
  return looked_up(operand, sources, indices, shape);
}

// The padded parts are joined, and the gaps between them are then skipped.
Value KvWindow::copy_concat(Value old, const Values& parts) {
  const int axis = old->as<op::Concat>()->axis;
  const Value whole = b_.concat(parts, axis);
  const Formula place(b_, b_.line(whole->shape(), axis));
  Formula index = place;
  Dim end = 0;
  for (size_t i = 0; i + 1 < parts.size(); ++i) {
    const Dim extent = old->inputs[i]->dim(axis);
    end += extent;
    if (varies(extent))
      index =
          (place < computed(end)).choose(index, index + computed(at_full_window(extent) - extent));
  }
  if (Value{index} == Value{place}) return whole;
  Axes sources = sequence(0, old->rank());
  sources[axis] = op::Gather::kIndexed;
  return looked_up(whole, sources, {index}, whole->shape());
}

Value KvWindow::copy_gather(Value old, const Values& operands) {
  const Axes& sources = old->as<op::Gather>()->sources;
  Values indices;
  for (size_t axis = 0; axis < sources.size(); ++axis) {
    if (sources[axis] != op::Gather::kIndexed) continue;
    const Formula index(b_, operands[indices.size() + 1]);
    indices.push_back(
        (index < 0).choose(index + computed(old->inputs[0]->dim(static_cast<int>(axis))), index));
  }
  return looked_up(operands[0], sources, indices, padded(old->shape()));
}

// The updates in the padding are sent to a spare row, which is then cut off.
Value KvWindow::copy_scatter(Value old, const Values& operands) {
  const op::Scatter& scatter = *old->as<op::Scatter>();
  const Dim rows = operands[0]->dim(0);
  const Value positions = masked(operands[2], old->inputs[2], {0}, b_.size(rows));
  const Value all = b_.scatter(b_.pad(operands[0], 0, rows + 1, 0), positions, operands[1],
                               scatter.replaces ? std::nullopt : std::optional(scatter.reducer));
  return b_.slice(all, 0, 0, rows);
}

bool KvWindow::ignores(Value old, size_t operand) {
  return old->is<op::Scatter>() && operand == 3 && varies(old->inputs[3]->shape());
}

Value KvWindow::copy(Value old, Values operands) {
  for (const Dim& dim : old->shape()) {
    if (!never_shrinks(dim) && std::ranges::count(checks, dim, &Check::left) == 0)
      checks.push_back(
          {Check::AtMost, dim, at_full_window(dim), "no size may shrink as the KV cache grows"});
  }
  const Values& in = old->inputs;
  const bool reads_padding = std::ranges::any_of(in, [&](Value x) { return varies(x->shape()); });
  if (old->is<op::Sizes>() && varies(old->as<op::Sizes>()->values)) return copy_sizes(old);
  if (old->is_view() && moves_elements(old)) return copy_view(old, operands[0]);
  if (reads_padding && old->is<op::Concat>()) return copy_concat(old, operands);
  if (reads_padding && old->is<op::Gather>()) return copy_gather(old, operands);
  if (ignores(old, 3)) return copy_scatter(old, operands);

  Op op = old->op;
  if (const auto* reduce = old->as<op::Reduce>();
      reduce && varies(select(in[0]->shape(), reduce->axes))) {
    operands[0] =
        masked(operands[0], in[0], reduce->axes, neutral_of(b_, reduce->reducer, old->dtype()));
  } else if (const auto* softmax = old->as<op::Softmax>(); softmax && reads_padding) {
    operands[0] = masked(operands[0], in[0], softmax->axes, b_.scalar(old->dtype(), -HUGE_VAL));
  } else if (old->is<op::MatMul>() && reads_padding) {
    for (const int i : {0, 1})
      operands[i] =
          masked(operands[i], in[i], {in[i]->rank() - 1 - i}, b_.scalar(in[i]->dtype(), 0));
  } else if (auto* attention = std::get_if<op::Attention>(&op);
             attention && varies(in[1]->dim(2))) {
    const DType wide = widened(old->dtype());
    const Shape scores = joined(sublist(operands[0]->shape(), 0, 3), {operands[1]->dim(2)});
    const Formula key(b_, b_.line(scores, 3));
    const Formula is_used = key < computed(in[1]->dim(2));
    // A lone added term keeps the kernels on their fastest path, so the mask joins it if it can.
    if (is_additive(attention->score_mod)) {
      const Value bias = operands.size() > 3 ? operands[3] : b_.scalar(wide, 0);
      attention->score_mod = {{ScoreStep::Add}};
      operands.resize(4);
      operands[3] = is_used.choose(bias, -HUGE_VAL).broadcast(scores);
    } else {
      attention->score_mod.push_back({ScoreStep::Fill, -HUGE_VAL});
      operands.push_back(is_used.map(ScalarOp::Not).as(wide).broadcast(scores));
    }
  } else if (reads_padding && !old->is_view() &&
             !old->is<op::Elementwise, op::Reduce, op::Scan, op::Scatter, op::Attention>() &&
             !(old->is<op::Norm>() && !varies(select(old->shape(), old->as<op::Norm>()->axes)))) {
    reject("a {} over the KV cache is not supported", old->name());
  }
  for_each_field(op, [&]<class Field>(std::string_view, Field& field) {
    if constexpr (std::is_same_v<Field, Shape>) field = padded(field);
  });
  return b_.add(op, operands, {old->dtype(), padded(old->shape())});
}

}  // namespace kiln::generate
