// The spare channels may hold anything, even NaN: a zero filter gives that for an infinite pixel,
// and so may a function of zero. No operator on their way mixes channels, and they are cleared
// before a convolution that does.

#include "targets/cuda/codegen/conv/channel_padding.h"

#include "ir/products.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {
namespace {

constexpr int kChannelsPerVector = 8;

bool has_ragged_channels(Value x) {
  constexpr int kMostChannels = 1 << 20;
  return x->rank() > 0 && is_fixed(x->dim(-1), kMostChannels) &&
         x->dim(-1).offset() % kChannelsPerVector != 0;
}

/// Pixels of many channels get whole 32-byte sectors, which then cost little more.
int64_t padded_channels(Value x) {
  constexpr int kManyChannels = 64;
  const int64_t channels = x->dim(-1).offset();
  return round_up(channels, (channels > kManyChannels ? 2 : 1) * kChannelsPerVector);
}

Shape padded_shape(Value x) {
  Shape shape = x->shape();
  shape.back() = padded_channels(x);
  return shape;
}

bool is_dense_conv(Value node) {
  return node->is<op::Conv>() && node->conv()->groups == 1 && is_gemm(node) &&
         is_float(node->dtype());
}

/// Whether each channel of the result depends only on that channel of the operands.
bool keeps_channels_apart(Value node) {
  // An integer's division by a spare zero would be a fault.
  if (!has_ragged_channels(node) || (!is_float(node->dtype()) && node->dtype() != DType::Bool))
    return false;
  if (const auto* reduce = node->as<op::Reduce>()) return !contains(reduce->axes, node->rank() - 1);
  if (node->is<op::Reshape, op::Broadcast>())
    return node->inputs[0]->rank() > 0 && node->inputs[0]->dim(-1) == node->dim(-1);
  return node->is<op::Elementwise, op::Pool>() || (node->is<op::Conv>() && !is_gemm(node));
}

/// The operands that have the channels of the image.
Values images_of(Value node) {
  return node->has_windows() ? Values{node->inputs[0]} : node->inputs;
}

class ChannelPadding {
 public:
  explicit ChannelPadding(const Graph& graph)
      : is_wanted_(graph.size()), is_mixed_(graph.size()), padded_(graph.size()) {
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node)
      note_reads(*node);
  }

  bool starts_at(Value node) const { return is_dense_conv(node) && is_wanted_[node->id]; }

  Value translate(Rewriter& b, Value old) {
    const bool reads_padding =
        std::ranges::any_of(images_of(old), [&](Value x) { return padded_[x->id] != nullptr; });
    Value padded = nullptr;
    if (is_dense_conv(old) && (reads_padding || is_wanted_[old->id])) {
      padded = pad_dense_conv(b, old);
      if (!is_wanted_[old->id]) return padded;
    } else if (reads_padding && keeps_channels_apart(old) &&
               (is_wanted_[old->id] || old->has_windows())) {
      padded = carry_padding(b, old);
    } else {
      return b.copy(old);
    }
    const int last = old->rank() - 1;
    if (is_mixed_[old->id]) {
      const Value is_real =
          b.apply(ScalarOp::Less, {b.line(padded->shape(), last), b.size(old->dim(last))});
      padded = b.apply(ScalarOp::Select, {is_real, padded, 0.0});
    }
    padded_[old->id] = padded;
    return b.slice(padded, last, 0, old->dim(last));
  }

 private:
  void note_reads(Value node) {
    const bool is_dense = is_dense_conv(node);
    const bool passes_on =
        keeps_channels_apart(node) && (is_wanted_[node->id] || node->has_windows());
    for (const Value x : images_of(node)) {
      if (!has_ragged_channels(x)) continue;
      // A transpose is a copy in any case, and the kernel before it can then store vectors.
      const bool is_copied = node->is<op::Transpose>() && x->dim(-1).offset() > kChannelsPerVector;
      if (is_dense || passes_on || is_copied) is_wanted_[x->id] = true;
      if (is_dense) is_mixed_[x->id] = true;
    }
  }

  /// An operand with spare channels, whether or not it has been made with them.
  Value with_padding(Rewriter& b, Value old) const {
    if (padded_[old->id]) return padded_[old->id];
    if (!old->is<op::Broadcast>()) return b.pad(b[old], old->rank() - 1, padded_channels(old), 0);
    const Value core = old->inputs[0];
    return b.broadcast(core->dim(-1) == 1 ? b[core] : with_padding(b, core), padded_shape(old));
  }

  Value pad_dense_conv(Rewriter& b, Value old) const {
    const Type type{old->dtype(), is_wanted_[old->id] ? padded_shape(old) : old->shape()};
    const Dim& filters = type.shape.back();
    const ProductOperands operands = ProductOperands::of(old);
    const Value padded_image = padded_[operands.input->id];
    const Value image = padded_image ? padded_image : b[operands.input];
    const Value weights = b.pad(b[operands.weights], old->rank() - 2, image->dim(-1), 0);
    const ProductOperands padded{
        .input = image,
        .weights = b.pad(weights, old->rank() - 1, filters, 0),
        .bias = operands.bias ? b.pad(b[operands.bias], 0, filters, 0) : nullptr};
    return b.add(old->op, padded.list(), type);
  }

  /// A depthwise convolution's weights and bias have their channels last too.
  Value carry_padding(Rewriter& b, Value old) const {
    Op op = old->op;
    if (auto* conv = std::get_if<op::Conv>(&op))
      conv->groups = static_cast<int>(padded_channels(old));
    return b.add(op, mapped(old->inputs, [&](Value x) { return with_padding(b, x); }),
                 {old->dtype(), padded_shape(old)});
  }

  std::vector<bool> is_wanted_;  // Whether a reader gains from spare channels.
  std::vector<bool> is_mixed_;   // Whether a reader sums over them.
  Values padded_;                // The new value with them, where there is one.
};

}  // namespace

std::optional<Graph> pad_channels(const Graph& graph, Builder::Options options) {
  ChannelPadding padding(graph);
  if (std::ranges::none_of(graph.nodes(), [&](Value node) { return padding.starts_at(node); }))
    return std::nullopt;
  return Rewriter::rebuild(graph, options,
                           [&](Rewriter& b, Value old) { return padding.translate(b, old); });
}

}  // namespace kiln::cuda
