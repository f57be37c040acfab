#include "generate/packing.h"

#include "generate/sizes.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::generate {
namespace {

Shape packed_shape(const Shape& single, Level level) {
  const Size count = level == Level::Row ? kRows : level == Level::Token ? kTokens : kSampled;
  return joined({symbol(count)}, single);
}

Axes moved_on(Axes axes) {
  for (int& axis : axes) axis += axis == op::Gather::kIndexed ? 0 : 1;
  return axes;
}

/// The same operator for operands with one more axis. Nothing, unless that is so simple.
std::optional<Op> beside_first_axis(Op op) {
  if (auto* reduce = std::get_if<op::Reduce>(&op)) {
    reduce->axes = moved_on(reduce->axes);
  } else if (auto* softmax = std::get_if<op::Softmax>(&op)) {
    softmax->axes = moved_on(softmax->axes);
  } else if (auto* norm = std::get_if<op::Norm>(&op)) {
    norm->axes = moved_on(norm->axes);
  } else if (auto* transpose = std::get_if<op::Transpose>(&op)) {
    transpose->order = joined({0}, moved_on(transpose->order));
  } else if (auto* slice = std::get_if<op::Slice>(&op)) {
    *slice = {joined({0}, slice->starts), joined({1}, slice->steps)};
  } else if (auto* concat = std::get_if<op::Concat>(&op)) {
    ++concat->axis;
  } else if (!Node{op}.is<op::Elementwise, op::Reshape, op::Broadcast>()) {
    return std::nullopt;
  }
  return op;
}

}  // namespace

void Packer::pack(Value single, Level least) {
  if (packed_.contains(single)) return;
  Level level = Level::Shared;
  for (const Value operand : single->inputs) {
    pack(operand, least);
    level = std::max(level, level_of(operand));
  }
  b_.origins = single->origins;
  if (level != Level::Shared) {
    level = std::max(level, least);
    return bind(single, with_first_axis(single, level), level);
  }
  const Values operands = mapped(single->inputs, [&](Value x) { return at(x, level); });
  bind(single, b_.add(single->op, operands, single->type), level);
}

Value Packer::at(Value single, Level level) {
  const auto [value, own] = packed_.at(single);
  if (own == level) return value;
  if (own == Level::Shared) return b_.broadcast(value, packed_shape(single->shape(), level));
  // A broadcast is looked up before it is stretched.
  if (single->is<op::Broadcast>())
    return b_.broadcast(at(single->inputs[0], level), packed_shape(single->shape(), level));
  const Value places = own == Level::Token     ? sampled_
                       : level == Level::Token ? rows_
                                               : b_.take(rows_, 0, sampled_);
  return b_.take(value, 0, places);
}

Value Packer::with_first_axis(Value single, Level level) {
  if (const auto op = beside_first_axis(single->op)) {
    const Values operands = mapped(single->inputs, [&](Value x) { return at(x, level); });
    return b_.add(*op, operands, {single->dtype(), packed_shape(single->shape(), level)});
  }
  if (single->is<op::Gather>()) return pack_gather(single, level);
  if (single->is<op::MatMul>()) return pack_matmul(single, level);
  if (single->is<op::Scatter>()) return pack_scatter(single, level);
  return pack_as_batch(single, level);
}

Value Packer::pack_gather(Value single, Level level) {
  op::Gather gather = *single->as<op::Gather>();
  const bool shares_table = level_of(single->inputs[0]) == Level::Shared;
  gather.sources = joined(shares_table ? Axes() : Axes{0}, moved_on(gather.sources));
  Values operands = {at(single->inputs[0], shares_table ? Level::Shared : level)};
  for (size_t i = 1; i < single->inputs.size(); ++i)
    operands.push_back(at(single->inputs[i], level));
  return b_.add(gather, operands, {single->dtype(), packed_shape(single->shape(), level)});
}

Value Packer::pack_matmul(Value single, Level level) {
  const Values& in = single->inputs;
  const Type type{single->dtype(), packed_shape(single->shape(), level)};
  const bool has_weights = in[1]->rank() == 2 && level_of(in[1]) == Level::Shared;
  Values operands = {at(in[0], level), at(in[1], has_weights ? Level::Shared : level)};
  if (!has_weights && in[1]->rank() == 2) {
    operands[1] = b_.broadcast(b_.unsqueeze(operands[1], sequence(1, single->rank() - 1)),
                               joined(sublist(type.shape, 0, single->rank() - 1), in[1]->shape()));
  }
  if (in.size() == 2) return b_.add(single->op, operands, type);
  if (level_of(in[2]) == Level::Shared)
    return b_.add(single->op, joined(operands, {at(in[2], Level::Shared)}), type);
  return Formula(b_, b_.add(single->op, operands, type)) +
         b_.unsqueeze(at(in[2], level), sequence(1, single->rank()));
}

Value Packer::pack_scatter(Value single, Level level) {
  const op::Scatter& scatter = *single->as<op::Scatter>();
  const Values& in = single->inputs;
  const Formula positions(b_, at(in[2], level)), item(b_, b_.line(positions->shape(), 0));
  const Value data = at(in[0], level);
  const Value rows = b_.reshape(data, {data->dim(0) * data->dim(1), data->dim(2)});
  const auto reducer = scatter.replaces ? std::nullopt : std::optional(scatter.reducer);
  return b_.reshape(b_.scatter(rows, item * single->dim(0) + positions, at(in[1], level), reducer),
                    data->shape());
}

// These operators have a batch as their first axis already.
Value Packer::pack_as_batch(Value single, Level level) {
  const auto merged = [&](Shape shape) {
    shape[0] *= packed_shape({}, level)[0];
    return shape;
  };
  Values operands;
  for (const Value operand : single->inputs) {
    const bool is_weight = single->is<op::GroupedMatMul>()
                               ? operands.size() == 1
                               : single->has_windows() && !operands.empty();
    if (is_weight ? level_of(operand) != Level::Shared
                  : !single->is<op::Scan, op::Sort, op::Fft, op::Attention, op::Conv, op::Pool,
                                op::GroupedMatMul>())
      reject("a {} that depends on the tokens is not supported", single->name());
    operands.push_back(is_weight ? at(operand, Level::Shared)
                                 : b_.reshape(at(operand, level), merged(operand->shape())));
  }
  return b_.reshape(b_.add(single->op, operands, {single->dtype(), merged(single->shape())}),
                    packed_shape(single->shape(), level));
}

}  // namespace kiln::generate
