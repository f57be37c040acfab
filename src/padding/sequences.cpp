#include "padding/sequences.h"

#include <utility>

#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

using enum ScalarOp;

/// Joins the answers to one question by `function`. Layers that share a mask give the same value.
template <class Question>
Value ask_each(Rewriter& b, const std::vector<KeyMask>& masks, ScalarOp function, Question ask) {
  Values answers;
  for (const KeyMask& mask : masks) find_or_append(answers, std::invoke(ask, mask, b));
  Value all = answers[0];
  for (size_t i = 1; i < answers.size(); ++i) all = b.apply(function, {all, answers[i]});
  return all;
}

/// [batch, length], with a 1 for either that `axes` lack: whether any feature of a token is true.
Value any_feature(Builder& b, Value x, const TokenAxes& axes) {
  const Value front = TokenLayout(x->shape(), axes).to_front(b, x);
  const Shape tokens = sublist(front->shape(), 0, 2);
  const bool is_alone = product(tokens) == front->type.count();
  return b.reshape(is_alone ? front : b.reduce(front, Reducer::Max, sequence(2, front->rank())),
                   tokens);
}

/// Booleans that broadcast to [batch, length], and are true somewhere in each row of which `read`
/// sees any padding.
Value find_padding_in(Rewriter& b, const PartialRead& read, Value is_padding) {
  const Value reader = read.reader;
  if (read.kind == PartialRead::Position) {
    const Dim& position = reader->as<op::Slice>()->starts[read.axes.length.value().axis];
    const Value is_read = b.apply(Equal, {b.line(is_padding->shape(), 1), b.size(position)});
    return b.apply(And, {is_read, is_padding});
  }
  if (read.kind == PartialRead::Gate) {
    Value is_open = b.cast(b[read.gate], DType::Bool);
    if (read.reads_where_zero) is_open = b.apply(Not, {is_open});
    return b.apply(And, {any_feature(b, is_open, read.axes), is_padding});
  }
  if (read.kind == PartialRead::Keys) {
    const KeyMask mask = KeyMask::of(reader).value();
    return b.apply(
        Or, {b.apply(And, {mask.is_live(b), is_padding}), b.apply(Not, {mask.sees_a_key(b)})});
  }
  // The same gather, of the padding. Where it indexes the rows too, it counts against them all.
  Values operands = {TokenLayout(reader->inputs[0]->shape(), read.axes).spread(b, is_padding)};
  for (size_t i = 1; i < reader->inputs.size(); ++i) operands.push_back(b[reader->inputs[i]]);
  const Origins outer = std::exchange(b.origins, reader->origins);
  const Value picked = b.add(reader->op, operands, {DType::Bool, reader->shape()});
  b.origins = outer;
  return any_feature(b, picked, axes_in_result(reader, 0, {read.axes.batch}).value_or(TokenAxes()));
}

/// [batch, 1]: the rows whose answer needs some of their padding, if they have any live token.
Value find_rows_with_needed_padding(Rewriter& b, const Region& region, Value is_live) {
  const Value is_padding = b.apply(Not, {is_live});
  const Value sees_itself = ask_each(b, region.masks, And, &KeyMask::sees_itself);
  Values causes;
  for (const PartialRead& read : region.reads)
    find_or_append(causes, find_padding_in(b, read, is_padding));
  Value any = b.apply(And, {is_live, b.apply(Not, {sees_itself})});
  for (const Value cause : causes) any = b.apply(Or, {any, cause});
  return b.reduce(any, Reducer::Max, {1});
}

int first_unused_symbol(const Graph& graph) {
  int unused = graph.symbols->open_axes + static_cast<int>(graph.symbols->counts.size());
  const auto note = [&](const Atom& atom) {
    if (atom.kind == Atom::Size) unused = std::max(unused, atom.id + 1);
    return false;
  };
  for (const Value node : graph.nodes()) {
    if (node->is<op::Input, op::SegmentIds>()) node->type.count().mentions(note);
  }
  return unused;
}

}  // namespace

Value find_live_tokens(Rewriter& b, const std::vector<KeyMask>& masks) {
  return ask_each(b, masks, Or, &KeyMask::is_live);
}

Sequences::Sequences(const Graph& graph, Rewriter& b, const Region& region, bool keeps_padding)
    : tokens(Dim::device_size(first_unused_symbol(graph), region.batch * region.length)),
      b_(b),
      length_(region.length) {
  const Dim& batch = region.batch;
  const Value is_live = find_live_tokens(b, region.masks);
  const Value numbers = b.line({batch, length_}, 1), whole = b.size(length_);
  const Value first = b.reduce(b.apply(Select, {is_live, numbers, whole}), Reducer::Min, {1});
  Value keeps_all = b.apply(LessEqual, {whole, first});
  Value lengths = b.broadcast(whole, {batch, 1});
  if (!keeps_padding) {
    keeps_all = b.apply(Or, {keeps_all, find_rows_with_needed_padding(b, region, is_live)});
    const Value last = b.reduce(b.apply(Select, {is_live, numbers, 0.0}), Reducer::Max, {1});
    lengths = b.apply(Select, {keeps_all, whole, b.apply(Sub, {b.apply(Add, {last, 1.0}), first})});
  }
  const Value starts = b.apply(Select, {keeps_all, 0.0, first});
  // The copy keeps lengths that are all known from being taken for weights.
  const Value counts = b.surround(b.reshape(lengths, {batch}), 0, 1, 0, b.scalar(DType::I64, 0));
  offsets = b.scan(stored_copy(b, counts), Reducer::Sum, 0);
  positions = wrapped(b.apply(Add, {starts, numbers}));

  const Value own_offsets = b.slice(offsets, 0, 0, batch);
  const Value shifts = b.apply(Sub, {b.reshape(starts, {batch}), own_offsets});
  row_of_token_ = b.add(op::SegmentIds{}, {offsets}, {DType::I64, {tokens}});
  position_of_token_ =
      wrapped(b.apply(Add, {b.line({tokens}, 0), b.take_rows(shifts, row_of_token_)}));

  const Value number_in_row = wrapped(b.apply(Sub, {b.apply(Add, {numbers, whole}), starts}));
  const Value last_tokens = b.apply(Sub, {b.slice(offsets, 0, 1, batch), 1.0});
  token_at_ = b.apply(Min, {b.apply(Add, {b.unsqueeze(own_offsets, {1}), number_in_row}),
                            b.unsqueeze(last_tokens, {1})});
}

/// For a position below twice the length.
Value Sequences::wrapped(Value position) const {
  const Value whole = b_.size(length_);
  return b_.apply(Select,
                  {b_.apply(Less, {position, whole}), position, b_.apply(Sub, {position, whole})});
}

Value Sequences::pack(Value padded, const TokenAxes& axes) const {
  const TokenLayout layout(padded->shape(), axes);
  const Shape shape = joined({tokens}, layout.features());
  const Axes feature_axes = sequence(1, static_cast<int>(shape.size()));
  Values indices;
  Shape table;
  for (const auto& [part, index] :
       {std::pair(axes.batch, row_of_token_), {axes.length, position_of_token_}}) {
    if (!part) continue;
    indices.push_back(b_.unsqueeze(index, feature_axes));
    table.push_back(part->extent);
  }
  return b_.gather_in_range(
      b_.reshape(layout.to_front(b_, padded), joined(table, layout.features())),
      joined(Axes(indices.size(), op::Gather::kIndexed), feature_axes), indices, shape);
}

// Without the copy, fusion would repeat the last steps of the region at every padded position.
Value Sequences::unpack(Value packed, const Shape& shape, const TokenAxes& axes) const {
  return TokenLayout(shape, axes).from_front(b_, b_.take_rows(stored_copy(b_, packed), token_at_));
}

Value Sequences::unpack_at(Value packed, Shape shape, TokenAxes axes, const Dim& position) const {
  shape[axes.length.value().axis] = 1;
  axes.length.reset();
  const Value rows = b_.take_rows(stored_copy(b_, packed), b_.slice(token_at_, 1, position, 1));
  return TokenLayout(shape, axes).from_front(b_, rows);
}

}  // namespace kiln::padding
