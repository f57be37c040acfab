// Finds weights of the form (quantised - zero) * scale, in any spelling, and packs them into words.

#include <cmath>
#include <numeric>

#include "ir/evaluate.h"
#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// A matrix as (quantised - zero) * scale. The three are float32 of its shape.
struct BlockedWeights {
  std::array<Value, 3> terms;
  int bits;       ///< The values are unsigned, and need no more.
  int64_t block;  ///< Of terms of a sum, which share a zero and a scale. Zero for all.
  bool zeros_fit = true;
  Value words = nullptr;  ///< The values, if the model has them in words along the depth already.
  std::optional<double> zero = {};  ///< If all blocks have the same.
};

/// A few zeros have been converted already.
std::optional<std::pair<double, double>> range_of_whole_numbers(const Tensor& tensor) {
  if (tensor.count() == 0 || tensor.count() > 256) return std::nullopt;
  const std::vector<double> values = tensor.values<double>();
  const auto is_small_integer = [](double x) { return x == std::floor(x) && std::fabs(x) < 256; };
  const auto [least, most] = std::ranges::minmax(values);
  if (!std::ranges::all_of(values, is_small_integer) || most - least > 255) return std::nullopt;
  return std::pair(least, most);
}

/// The least and the greatest of integers that came of 8 bits or fewer.
std::optional<std::pair<double, double>> quantised_range(Value x) {
  for (;; x = x->inputs[0]) {
    if (is_integer(x->dtype()) && bits_of(x->dtype()) <= 8)
      return std::pair(least_of(x->dtype()), greatest_of(x->dtype()));
    if (const auto mask = match_with_number(x, BitAnd); mask && mask->number >= 0)
      return mask->number < 256 ? std::optional(std::pair(0.0, mask->number)) : std::nullopt;
    if (const auto* folded = x->as<op::Constant>()) return range_of_whole_numbers(folded->value);
    if (!x->is_view() && !x->is<op::Gather>() &&
        !(x->applies(Cast) && is_signed(x->dtype()) && !is_tiny(x->dtype())))
      return std::nullopt;
  }
}

/// Along `axis`, `x` changes only at the multiples of this. Zero if it never does.
int64_t run_length(Value x, int axis) {
  if (x->dim(axis) == 1) return 0;
  if (x->is<op::Broadcast>()) return run_length(x->inputs[0], axis);
  if (const auto* transpose = x->as<op::Transpose>())
    return run_length(x->inputs[0], transpose->order[axis]);
  const Value line = without<op::Reshape>(x);
  const bool is_counted =
      line->applies(Div) && is_integer(line->dtype()) && splat_value(line->inputs[1]) > 0;
  int64_t length = 0;
  if (x->type.count() == x->dim(axis) && (line->is<op::Constant>() || is_counted)) {
    std::map<Value, Tensor> known;
    const std::vector<double> values = evaluate_from_sizes(line, {}, known).values<double>();
    for (int64_t i = 1; i < std::ssize(values); ++i)
      length = values[i] == values[i - 1] ? length : std::gcd(length, i);
    return length;
  }
  const auto* gather = x->as<op::Gather>();
  if (gather ? contains(gather->sources, axis) : !x->is<op::Elementwise>()) return 1;
  for (size_t i = gather ? 1 : 0; i < x->inputs.size(); ++i)
    length = std::gcd(length, run_length(x->inputs[i], axis));
  return length;
}

/// The constant bytes beneath a matrix whose rows are their fields, the lowest bits first.
Value bytes_beneath(Value x, int bits) {
  if (x->applies(Cast)) x = x->inputs[0];
  const auto masked = match_with_number(without<op::Reshape>(x), BitAnd);
  if (!masked || masked->number != (1 << bits) - 1) return nullptr;
  Value bytes = masked->value;
  if (bits == 8 && bytes->applies(ShiftRight) && splat_value(bytes->inputs[1]) == 0)
    bytes = bytes->inputs[0];
  if (bits == 4) {
    if (!bytes->applies(ShiftRight) || bytes->dim(-1) != 2) return nullptr;
    const Value places = without<op::Broadcast>(bytes->inputs[1]), both = bytes->inputs[0];
    const auto* shifts = places->as<op::Constant>();
    if (!shifts || places->dim(-1) != 2 || shifts->value.values<int64_t>() != Extents{0, 4} ||
        !both->is<op::Broadcast>() || both->inputs[0]->dim(-1) != 1)
      return nullptr;
    bytes = both->inputs[0];
  }
  while (bytes->is<op::Reshape>() || (bytes->applies(Cast) && bytes->dtype() == DType::I32))
    bytes = bytes->inputs[0];
  const bool is_all = bytes->type.count() * (8 / bits) == x->type.count();
  return is_all && bytes->is<op::Constant>() && bytes->dtype() == DType::U8 ? bytes : nullptr;
}

/// Those bytes as words, or null. To take them apart and join them again would take seconds.
Value stored_words(Builder& b, Value quantised, int bits) {
  const Value bytes = bytes_beneath(quantised, bits);
  const int64_t depth = quantised->dim(1).offset(), fields = 32 / bits;
  if (!bytes || depth % fields != 0) return nullptr;
  const Tensor& stored = bytes->as<op::Constant>()->value;
  return b.constant(Tensor::at(stored.bytes().data(), kHost, DType::U32,
                               {quantised->dim(0).offset(), depth / fields}, stored.owner()));
}

std::optional<BlockedWeights> match_scaled(Builder& b, Value scaled, Value scale, int depth_axis) {
  while (scaled->applies(Cast) && is_float(scaled->dtype()) && !is_tiny(scaled->dtype()))
    scaled = scaled->inputs[0];
  const bool has_zero =
      scaled->applies(Sub) && is_signed(scaled->dtype()) && size_of(scaled->dtype()) > 1;
  const Value quantised = has_zero ? scaled->inputs[0] : scaled,
              zero = has_zero ? scaled->inputs[1] : b.splat(scale->type, 0);
  const auto range = quantised_range(quantised), zeros = quantised_range(zero);
  if (!range) return std::nullopt;
  const auto raised = [&](Value x) { return b.apply(Sub, {b.cast(x, DType::F32), range->first}); };
  BlockedWeights found{{raised(quantised), raised(zero), b.cast(scale, DType::F32)},
                       range->second - range->first < 16 ? 4 : 8,
                       std::gcd(run_length(scale, depth_axis), run_length(zero, depth_axis)),
                       zeros && zeros->first >= range->first && zeros->second <= range->second};
  if (depth_axis == 1) found.words = stored_words(b, quantised, found.bits);
  if (zeros && zeros->first == zeros->second) found.zero = zeros->first - range->first;
  return found;
}

std::optional<BlockedWeights> match_blocked(Builder& b, Value x, int depth_axis) {
  x = without_float_casts(x);
  if (x->applies(Mul)) {
    const auto found = match_scaled(b, x->inputs[0], x->inputs[1], depth_axis);
    return found ? found : match_scaled(b, x->inputs[1], x->inputs[0], depth_axis);
  }
  if (const auto* transpose = x->as<op::Transpose>()) {
    auto found = match_blocked(b, x->inputs[0], transpose->order[depth_axis]);
    for (size_t i = 0; found && i < found->terms.size(); ++i)
      found->terms[i] = b.transpose(found->terms[i], transpose->order);
    if (found && found->words) found->words = b.transpose(found->words, transpose->order);
    return found;
  }
  // Merged projections lie side by side.
  if (!x->is<op::Concat>() || x->as<op::Concat>()->axis == depth_axis) return std::nullopt;
  std::array<Values, 3> parts;
  Values words;
  BlockedWeights whole{};
  for (const Value part : x->inputs) {
    const auto found = match_blocked(b, part, depth_axis);
    if (!found) return std::nullopt;
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(found->terms[i]);
    whole.zero = words.empty() || found->zero == whole.zero ? found->zero : std::nullopt;
    words.push_back(words.empty() || found->bits == whole.bits ? found->words : nullptr);
    whole.bits = std::max(whole.bits, found->bits);
    whole.block = std::gcd(whole.block, found->block);
    whole.zeros_fit &= found->zeros_fit;
  }
  for (size_t i = 0; i < parts.size(); ++i) whole.terms[i] = b.concat(parts[i], 1 - depth_axis);
  if (!contains(words, nullptr)) whole.words = b.concat(words, 1 - depth_axis);
  return whole;
}

/// The words [count / fields, columns] of the first `count` rows of values, with zeros after the
/// last.
Value words_of(Builder& b, const BlockedWeights& weights, int64_t count, bool puts_even_first) {
  const Value quantised = weights.terms[0];
  const int fields = 32 / weights.bits;
  if (weights.words && !puts_even_first) return b.pad(weights.words, 0, count / fields, 0);
  const Value apart = b.reshape(b.cast(b.pad(quantised, 0, count, 0), DType::U32),
                                {count / fields, fields, quantised->dim(1)});
  Value words = b.slice(apart, 1, 0, 1);
  for (int i = 1; i < fields; ++i) {
    const int field = puts_even_first ? i / 2 + i % 2 * fields / 2 : i;
    const Value place = b.scalar(DType::U32, field * weights.bits);
    words = b.apply(BitOr, {words, b.apply(ShiftLeft, {b.slice(apart, 1, i, 1), place})});
  }
  return b.squeeze(words, {1});
}

/// An op::Unpack that equals the matrix `weights`, or null.
Value as_unpacked(Builder& b, Value weights, WordOrder order) {
  constexpr int64_t kLeastBlock = 16;
  const auto found = match_blocked(b, weights, 0);
  const bool by_columns = order == WordOrder::ByColumns;
  if (!found || (by_columns && !found->zeros_fit)) return nullptr;
  const int64_t depth = weights->dim(0).offset(), unit = (by_columns ? 128 : 32) / found->bits,
                block = found->block > 0 ? found->block : round_up(depth, unit);
  if (block < kLeastBlock || block % unit != 0 || block > INT32_MAX) return nullptr;

  const int64_t blocks = ceil_div(depth, block);
  const Value zeros = b.slice(found->terms[1], 0, 0, blocks, block),
              scales = b.bitcast(b.slice(found->terms[2], 0, 0, blocks, block), DType::U32),
              words = words_of(b, *found, blocks * block, by_columns && found->bits == 4);
  op::Unpack unpack{found->bits, static_cast<int>(block), by_columns};
  Value packed = nullptr;
  if (by_columns) {
    // The scale is rounded to make room for the zero point in its lowest byte.
    constexpr double kHalfOfAByte = 0x80, kUpperBytes = 0xffffff00;
    const Value rounded = b.apply(BitAnd, {b.apply(Add, {scales, kHalfOfAByte}), kUpperBytes});
    const Value all = b.concat({words, b.apply(BitOr, {rounded, b.cast(zeros, DType::U32)})}, 0);
    // Columns start at multiples of 64 bytes, which is what memory moves at a time.
    packed = b.transpose(b.pad(all, 0, round_up(all->dim(0).offset(), 16), 0));
  } else {
    Values parts = {b.unsqueeze(scales, {1}),
                    b.reshape(words, {blocks, block / unit, weights->dim(1)})};
    if (found->zero) {
      unpack.zero_point = static_cast<int>(*found->zero);
    } else {
      parts.insert(parts.begin(), b.unsqueeze(b.bitcast(zeros, DType::U32), {1}));
    }
    packed = b.concat(parts, 1);
  }
  return b.add(unpack, {packed}, weights->type);
}

}  // namespace

Graph pack_quantised_weights(const Graph& graph, Builder::Options options, WordOrder order,
                             const std::function<bool(Value)>& is_wanted) {
  const std::vector<bool> is_static = find_static_nodes(graph);
  std::map<Value, Value> unpacked;
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value old) {
    const Value node = b.copy(old);
    if (!node->is<op::MatMul>() || is_static[old->id] || !is_static[old->inputs[1]->id])
      return node;
    Values operands = node->inputs;
    if (operands[1]->rank() != 2 || is_tiny(operands[1]->dtype()) ||
        widened(operands[1]->dtype()) != DType::F32 || !is_wanted(node))
      return node;
    const auto [entry, is_new] = unpacked.try_emplace(operands[1]);
    if (is_new) entry->second = as_unpacked(b, operands[1], order);
    operands[1] = entry->second;
    return entry->second ? b.add(node->op, operands, node->type) : node;
  });
}

}  // namespace kiln
