#include "ir/builder.h"

#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/progress.h"
#include "support/text.h"

namespace kiln {
namespace {

template <class T>
uint64_t hash_of(const T& value) {
  return std::hash<T>()(value);
}
uint64_t hash_of(const Dim& dim) { return dim.hash(); }
uint64_t hash_of(const ScoreStep& step) { return mix(step.kind, hash_of(step.number)); }
uint64_t hash_of(const Tensor& tensor) { return hash_of(tensor.bytes().substr(0, 256)); }

template <class T>
uint64_t hash_of(const std::vector<T>& items) {
  uint64_t hash = 0;
  for (const T& item : items) hash = mix(hash, hash_of(item));
  return hash;
}

uint64_t hash_of(Node& node) {
  uint64_t hash = mix(mix(hash_of(node.name()), hash_of(node.inputs)), hash_of(node.shape()));
  for_each_field(node.op,
                 [&](std::string_view, const auto& field) { hash = mix(hash, hash_of(field)); });
  return hash;
}

void require_same_dtype(Value a, Value b) {
  if (a->dtype() != b->dtype()) {
    reject("the operands must have one type, found {} and {}", a->dtype(), b->dtype());
  }
}

void require_arithmetic(Value x, bool takes_bool = false) {
  if (is_tiny(x->dtype()) || (x->dtype() == DType::Bool && !takes_bool))
    reject("this is not defined for {}", x->dtype());
}

void require_float(Value x) {
  require_arithmetic(x, true);
  if (!is_float(x->dtype())) reject("expected floating-point data, found {}", x->dtype());
}

Shape padded_to_rank(const Shape& shape, size_t rank) {
  return joined(Shape(rank - std::min(rank, shape.size()), 1), shape);
}

}  // namespace

Value Builder::add(Op op, Values inputs, Type type) {
  check_deadline_if_due();
  Node node{std::move(op), std::move(inputs), {type.dtype, resolve(type.shape), type.layout}};
  for_each_field(node.op, [&]<class Field>(std::string_view, Field& field) {
    if constexpr (std::is_same_v<Field, Shape>) field = resolve(field);
  });
  if (auto folded = options_.fold_constants ? fold(node) : std::nullopt) {
    node.op = std::move(*folded);
    node.inputs.clear();
  }
  const uint64_t hash = options_.merge_duplicates ? hash_of(node) : 0;
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    const Value twin = entry->second;
    if (twin->inputs == node.inputs && twin->type == node.type && twin->op == node.op) return twin;
  }
  const Value value =
      graph_.append(std::move(node.op), std::move(node.inputs), std::move(node.type), origins);
  if (options_.merge_duplicates) by_hash_.emplace(hash, value);
  return value;
}

Value Builder::constant(const Tensor& tensor) {
  return add(op::Constant{tensor}, {}, {tensor.dtype(), to_shape(tensor.shape())});
}

Value Builder::scalar(DType dtype, double value) {
  return constant(Tensor::of<double>(dtype, {}, {value}));
}

Value Builder::splat(const Type& type, double value) {
  return broadcast(scalar(type.dtype, value), type.shape);
}

Value Builder::sizes(const std::vector<Dim>& values, const Shape& shape) {
  return add(op::Sizes{values}, {}, {DType::I64, shape});
}

Value Builder::iota(const Shape& shape, int axis) { return broadcast(line(shape, axis), shape); }

Value Builder::line(const Shape& shape, int axis) {
  Shape narrow(shape.size(), 1);
  narrow[axis] = shape[axis];
  return add(op::Iota{axis}, {}, {DType::I64, narrow});
}

Value Builder::apply(ScalarOp function, const std::vector<Operand>& operands) {
  const ScalarTraits& traits = traits_of(function);
  const size_t first = function == ScalarOp::Select ? 1 : 0;
  Value typed = nullptr;
  Shape shape;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].value) continue;
    shape = broadcast_shape(shape, operands[i].value->shape());
    if (i >= first && typed) require_same_dtype(typed, operands[i].value);
    if (i >= first) typed = operands[i].value;
  }
  ensure(typed && std::ssize(operands) == traits.arity, "wrong operands for a scalar function");
  if (!traits.accepts(typed->dtype()))
    reject("{} is not defined for {}", traits.name, typed->dtype());
  if (first == 1 && operands[0].value->dtype() != DType::Bool) {
    reject("the condition must be bool, found {}", operands[0].value->dtype());
  }
  const Values inputs = mapped(operands, [&](const Operand& operand) {
    return broadcast(operand.value ? operand.value : scalar(typed->dtype(), operand.number), shape);
  });
  return add(op::Elementwise{function}, inputs,
             {traits.is_predicate ? DType::Bool : typed->dtype(), shape});
}

Value Builder::cast(Value x, DType dtype) {
  return x->dtype() == dtype ? x : add(op::Elementwise{ScalarOp::Cast}, {x}, {dtype, x->shape()});
}

Value Builder::bitcast(Value x, DType dtype) {
  if (bits_of(x->dtype()) != bits_of(dtype)) reject("{} and {} differ in size", x->dtype(), dtype);
  return x->dtype() == dtype ? x
                             : add(op::Elementwise{ScalarOp::Bitcast}, {x}, {dtype, x->shape()});
}

Value Builder::saturate(Value x, DType dtype) {
  return add(op::Elementwise{ScalarOp::Saturate}, {x}, {dtype, x->shape()});
}

Value Builder::reduce(Value x, Reducer reducer, Axes axes) {
  require_arithmetic(x, reducer == Reducer::Min || reducer == Reducer::Max);
  std::ranges::sort(axes);
  if (axes.empty()) return x;
  return add(op::Reduce{reducer, axes}, {x}, {x->dtype(), collapsed(x->shape(), axes)});
}

Value Builder::reshape(Value x, const Shape& shape) {
  if (x->shape() == shape) return x;
  require(Check::Equal, x->type.count(), product(shape),
          "a reshape must keep the number of elements");
  return add(op::Reshape{}, {x}, {x->dtype(), shape});
}

Value Builder::unsqueeze(Value x, const Axes& axes) {
  Shape shape;
  for (int axis = 0, next = 0; axis < x->rank() + std::ssize(axes); ++axis) {
    shape.push_back(contains(axes, axis) ? 1 : x->dim(next++));
  }
  return reshape(x, shape);
}

Value Builder::squeeze(Value x, const Axes& axes) {
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (contains(axes, axis)) {
      require(Check::Equal, x->dim(axis), 1, "a squeezed axis must have size 1");
    } else {
      shape.push_back(x->dim(axis));
    }
  }
  return reshape(x, shape);
}

Value Builder::transpose(Value x, const Axes& order) {
  if (!std::ranges::is_permutation(order, sequence(0, x->rank()))) {
    reject("{} is not an order of {} axes", bracketed(order), x->rank());
  }
  if (std::ranges::is_sorted(order)) return x;
  return add(op::Transpose{order}, {x}, {x->dtype(), select(x->shape(), order)});
}

Value Builder::transpose(Value x) {
  return transpose(x, joined(sequence(0, x->rank() - 2), {x->rank() - 1, x->rank() - 2}));
}

Value Builder::lay_out(Value x, const Axes& layout) {
  return add(op::LaidOut{}, {transpose(x, layout)}, {x->dtype(), x->shape(), layout});
}

Value Builder::move_axis(Value x, int from, int to) {
  Axes order = sequence(0, x->rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value Builder::broadcast(Value x, const Shape& shape) {
  if (x->rank() > std::ssize(shape)) {
    reject("cannot broadcast {} to {}", bracketed(x->shape()), bracketed(shape));
  }
  Shape source = resolve(padded_to_rank(x->shape(), shape.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (source[axis] == 1) continue;
    const bool may_be_one = !source[axis].is_constant() && resolve(shape[axis]) != 1;
    require(may_be_one ? Check::Broadcast : Check::Equal, source[axis], shape[axis],
            "a size that is broadcast must be 1 or match");
    source[axis] = shape[axis];
  }
  if (x->shape() != source) x = add(op::Reshape{}, {x}, {x->dtype(), source});
  return source == shape ? x : add(op::Broadcast{}, {x}, {x->dtype(), shape});
}

Value Builder::slice(Value x, int axis, const Dim& start, const Dim& count, int64_t step) {
  if (start == 0 && step == 1 && count == x->dim(axis)) return x;
  op::Slice slice{Shape(x->rank(), 0), Shape(x->rank(), 1)};
  slice.starts[axis] = start;
  slice.steps[axis] = step;
  Type type = x->type;
  type.shape[axis] = count;
  return add(slice, {x}, type);
}

Value Builder::concat(Values parts, int axis) {
  if (parts.size() == 1) return parts[0];
  Type type = parts[0]->type;
  Shape lengths;
  for (Value& part : parts) {
    require_same_dtype(parts[0], part);
    if (part->rank() > axis) type.shape[axis] = part->dim(axis);
    part = conform(part, type.shape, "joined tensors must agree on their other axes");
    lengths.push_back(part->dim(axis));
  }
  type.shape[axis] = condensed(sum_of(lengths));
  return add(op::Concat{axis}, parts, type);
}

Value Builder::gather(Value table, const Axes& sources, const Values& indices, const Shape& shape,
                      std::string_view rule) {
  Values inputs = {table};
  for (const Value index : indices) {
    if (!is_integer(index->dtype())) reject("indices must be integers, found {}", index->dtype());
    inputs.push_back(broadcast(cast(index, DType::I64), shape));
  }
  return add(op::Gather{sources, std::string(rule)}, inputs, {table->dtype(), shape});
}

Value Builder::gather_in_range(Value table, const Axes& sources, const Values& indices,
                               const Shape& shape) {
  const Values spread = mapped(indices, [&](Value index) { return broadcast(index, shape); });
  return add(op::Gather{.sources = sources, .is_in_range = true}, joined({table}, spread),
             {table->dtype(), shape});
}

Value Builder::take_rows(Value table, Value indices) {
  const Shape shape = joined(indices->shape(), sublist(table->shape(), 1, table->rank()));
  const Axes row = sequence(indices->rank(), static_cast<int>(shape.size()));
  return gather_in_range(table, joined({op::Gather::kIndexed}, row), {unsqueeze(indices, row)},
                         shape);
}

Value Builder::take(Value table, int axis, Value indices, std::string_view rule) {
  const int after = axis + indices->rank(), rank = table->rank() + indices->rank() - 1;
  const Shape shape = joined(joined(sublist(table->shape(), 0, axis), indices->shape()),
                             sublist(table->shape(), axis + 1, table->rank()));
  const Axes sources =
      joined(joined(sequence(0, axis), {op::Gather::kIndexed}), sequence(after, rank));
  return gather(table, sources,
                {unsqueeze(indices, joined(sequence(0, axis), sequence(after, rank)))}, shape,
                rule);
}

Value Builder::in_range(Value gather) {
  if (!gather->is<op::Gather>()) return gather;  // It has been folded.
  op::Gather op = *gather->as<op::Gather>();
  op.is_in_range = true;
  for (int axis = 0; axis < std::ssize(op.sources); ++axis) {
    if (op.sources[axis] != op::Gather::kIndexed) continue;
    require(Check::AtMost, minimum(gather->type.count(), 1), gather->inputs[0]->dim(axis),
            "an empty axis has no elements to take");
  }
  return add(op, gather->inputs, gather->type);
}

Value Builder::bounded(Value x, const Dim& most, std::string_view rule) {
  return take(iota({most + 1}, 0), 0, x, rule);
}

Value Builder::pad(Value x, int axis, const Dim& length, double filler) {
  return surround(x, axis, 0, length - x->dim(axis), scalar(x->dtype(), filler));
}

Value Builder::surround(Value x, int axis, const Dim& before, const Dim& after, Value filler) {
  const auto margin = [&](const Dim& length) {
    Shape shape = x->shape();
    shape[axis] = resolve(length);
    return shape[axis] == 0 ? Values() : Values{broadcast(filler, shape)};
  };
  return concat(joined(joined(margin(before), {x}), margin(after)), axis);
}

Value Builder::scan(Value x, Reducer reducer, int axis) {
  require_arithmetic(x);
  const int last = x->rank() - 1;
  const Value turned = move_axis(x, axis, last);
  const Value rows = reshape(turned, {product(sublist(turned->shape(), 0, last)), x->dim(axis)});
  return move_axis(reshape(add(op::Scan{reducer}, {rows}, rows->type), turned->shape()), last,
                   axis);
}

Value Builder::argsort(Value x, int axis, bool descending) {
  const int last = x->rank() - 1;
  const Value turned = move_axis(x, axis, last);
  const Value keys = reshape(turned, {product(sublist(turned->shape(), 0, last)), x->dim(axis), 1});
  return move_axis(reshape(sort_keys(keys, descending), turned->shape()), last, axis);
}

Value Builder::sort_keys(Value keys, bool descending) {
  require_arithmetic(keys, true);
  require(Check::AtMost, keys->dim(1), INT32_MAX, "there are too many elements to sort");
  return add(op::Sort{descending}, {keys}, {DType::I64, {keys->dim(0), keys->dim(1)}});
}

Value Builder::scatter(Value data, Value positions, Value updates, std::optional<Reducer> reducer) {
  require_same_dtype(data, updates);
  if (reducer) require_arithmetic(data);
  const int trailing = updates->rank() - positions->rank();
  const Dim width = product(sublist(updates->shape(), positions->rank(), updates->rank()));
  const Value rows =
      reshape(data, {product(sublist(data->shape(), 0, data->rank() - trailing)), width});
  const Value list = reshape(positions, {positions->type.count()});
  const Values operands = {rows, reshape(updates, {list->dim(0), width}), list, argsort(list, 0)};
  return reshape(add(op::Scatter{!reducer, reducer.value_or(Reducer::Sum)}, operands, rows->type),
                 data->shape());
}

Value Builder::matmul(Value a, Value b, std::optional<DType> result) {
  require_same_dtype(a, b);
  require_arithmetic(a);
  if (a->rank() == 0 || b->rank() == 0) reject("cannot multiply a matrix by a scalar");
  if (b->rank() == 1) {
    const Value column = matmul(a, unsqueeze(b, {1}), result);
    return squeeze(column, {column->rank() - 1});
  }
  if (a->rank() == 1) return squeeze(matmul(unsqueeze(a, {0}), b, result), {b->rank() - 2});

  const Dim rows = a->dim(-2), depth = b->dim(-2), columns = b->dim(-1);
  require(Check::Equal, a->dim(-1), depth, "the inner sizes of a matrix product must be equal");
  const Shape batch =
      broadcast_shape(sublist(a->shape(), 0, a->rank() - 2), sublist(b->shape(), 0, b->rank() - 2));
  a = broadcast(a, joined(batch, {rows, depth}));
  if (b->rank() > 2) b = broadcast(b, joined(batch, {depth, columns}));
  return add(op::MatMul{}, {a, b}, {result.value_or(a->dtype()), joined(batch, {rows, columns})});
}

Value Builder::softmax(Value x, const Axes& axes) {
  require_float(x);
  return add(op::Softmax{axes}, {x}, x->type);
}

Value Builder::norm(Value x, const op::Norm& norm) {
  require_float(x);
  return add(norm, {x}, x->type);
}

Value Builder::attention(Value q, Value k, Value v, const Values& terms, op::Attention attention) {
  require_float(q);
  require_same_dtype(q, k);
  require_same_dtype(q, v);
  const Dim batch = q->dim(0), heads = q->dim(1), queries = q->dim(2);
  const Dim groups = k->dim(1), keys = k->dim(2);
  divide_evenly(heads, groups, "the key and value heads must divide the query heads");
  Values inputs = {q,
                   conform(k, {batch, groups, keys, q->dim(3)},
                           "keys must match the queries' batch and head size"),
                   conform(v, {batch, groups, keys, v->dim(3)},
                           "values must match the keys' batch, heads and length")};
  for (const Value term : terms)
    inputs.push_back(broadcast(cast(term, widened(q->dtype())), {batch, heads, queries, keys}));
  if (attention.score_range == 0) attention.score_range = score_range_of(q->dtype());
  return add(attention, inputs, {q->dtype(), {batch, queries, heads, v->dim(3)}});
}

Value Builder::biased_attention(Value q, Value k, Value v, Value bias, op::Attention attention) {
  if (bias) attention.score_mod = {{ScoreStep::Add}};
  return this->attention(q, k, v, bias ? Values{bias} : Values(), attention);
}

Shape Builder::broadcast_shape(const Shape& a, const Shape& b) {
  Shape shape = resolve(padded_to_rank(a, b.size()));
  const Shape other = resolve(padded_to_rank(b, a.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) {
      shape[axis] = other[axis];
    } else if (other[axis] != 1) {
      require(Check::Broadcast, shape[axis], other[axis],
              "sizes that are broadcast together must be equal or 1");
    }
  }
  return resolve(shape);
}

Value Builder::conform(Value x, const Shape& shape, std::string_view rule) {
  if (x->shape() == shape) return x;
  if (x->rank() != std::ssize(shape)) {
    reject("{}: expected the shape {}, found {}", rule, bracketed(shape), bracketed(x->shape()));
  }
  for (int axis = 0; axis < x->rank(); ++axis)
    require(Check::Equal, shape[axis], x->dim(axis), rule);
  return add(op::Reshape{}, {x}, {x->dtype(), shape});
}

void Builder::require(Check::Kind kind, const Dim& a, const Dim& b, std::string_view rule) {
  if (a == b) return;
  const std::string who = origins.empty() ? "" : (*graph_.origins)[origins[0]] + ": ";
  if (!graph_.symbols->assume({kind, a, b, who + std::string(rule)})) {
    reject("{}, found {} and {}", rule, resolve(a), resolve(b));
  }
}

Dim Builder::divide_evenly(const Dim& a, const Dim& b, std::string_view rule) {
  const Dim dividend = resolve(a), divisor = resolve(b);
  if (const auto quotient = exact_div(dividend, divisor)) return *quotient;
  require(Check::Divides, divisor, dividend, rule);
  return floor_div(dividend, divisor);
}

Shape Builder::resolve(const Shape& shape) const {
  return mapped(shape, [&](const Dim& dim) { return resolve(dim); });
}

}  // namespace kiln
