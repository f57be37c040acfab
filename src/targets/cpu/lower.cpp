#include "targets/cpu/lower.h"

#include "ir/decompose.h"
#include "ir/products.h"
#include "kernel/fusion.h"
#include "passes/match.h"
#include "passes/overflow.h"
#include "passes/rewriter.h"
#include "passes/rules.h"
#include "support/algorithm.h"
#include "support/progress.h"
#include "targets/cpu/windows.h"

namespace kiln::cpu {
namespace {

bool has_vectors(Value node) {
  return node->dtype() == DType::F32 || is_narrow_float(node->dtype());
}

/// The same sums in float32, with the operands from `first_wide` on cast to that.
Value summed_wide(Builder& b, Value node, int first_wide) {
  Values operands = node->inputs;
  for (size_t i = first_wide; i < operands.size(); ++i)
    operands[i] = b.cast(operands[i], DType::F32);
  return b.cast(b.add(node->op, operands, {DType::F32, node->shape()}), node->dtype());
}

Value with_wide_image(Builder& b, Value node) {
  Values operands = node->inputs;
  operands[0] = b.cast(operands[0], DType::F32);
  return b.cast(b.add(node->op, operands, {DType::F32, node->shape()}), node->dtype());
}

bool is_pointwise_conv(Value node) {
  const op::Conv* conv = node->conv();
  const size_t count = node->rank() - 2;
  return conv && *conv == op::Conv{{Shape(count, 0), Axes(count, 1), Axes(count, 1)}, 1} &&
         sublist(node->inputs[1]->shape(), 0, count) == Shape(count, 1) &&
         sublist(node->shape(), 0, count + 1) == sublist(node->inputs[0]->shape(), 0, count + 1);
}

/// With few channels or filters, the transforms would cost what the products save.
bool suits_winograd(Value node) {
  constexpr int kLeastChannels = 32, kLeastFilters = 16;
  const auto* conv = node->as<op::Conv>();
  return conv && node->inputs[0]->dtype() == DType::F32 &&
         *conv == op::Conv{{conv->sliding.before, {1, 1}, {1, 1}}, conv->groups} &&
         sublist(node->inputs[1]->shape(), 0, 2) == Shape{3, 3} &&
         is_nonnegative(node->inputs[1]->dim(2) - kLeastChannels) &&
         is_nonnegative(floor_div(node->dim(3), conv->groups) - kLeastFilters);
}

/// The weights of a mixed product, in float32 again. They are not rounded, if that can be undone.
Value wide_weights(Builder& b, Value node) {
  const Value weights = node->inputs[1];
  const bool was_wide =
      weights->applies(ScalarOp::Cast) && weights->inputs[0]->dtype() == DType::F32;
  return was_wide ? weights->inputs[0] : b.cast(weights, DType::F32);
}

Value as_winograd(Builder& b, Value node) {
  const bool has_pairs = is_in_pairs(node->inputs[1]->dtype(), node->inputs[1]->dim(2).offset());
  Values operands = node->inputs;
  if (!has_pairs) operands[1] = wide_weights(b, node);
  return b.add(op::WinogradConv{*node->conv()}, operands, node->type);
}

Value legal_quantised(Builder& b, Value node) {
  if (is_pointwise_conv(node)) {
    ProductOperands operands = ProductOperands::of(node);
    operands.weights = b.reshape(operands.weights, {operands.weights->dim(-2), node->dim(-1)});
    operands.padding = nullptr;
    node = b.add(op::QuantisedMatMul{}, operands.list(), node->type);
  }
  return is_float(node->dtype()) ? summed_wide(b, node, 2) : node;
}

bool has_quantised_kernel(Value node) {
  if (!is_integer(node->inputs[0]->dtype())) return false;
  if (node->is_matmul()) return true;
  const bool is_depthwise = node->inputs[1]->dim(-2) == 1 && node->dim(-1) == node->conv()->groups;
  return node->rank() - 2 <= kMostImageAxes && !is_depthwise;
}

/// A few filters for each channel would be GEMMs of a few columns. They are faster as a depthwise
/// convolution of an image whose channels are repeated.
Value without_multiplier(Builder& b, Value node) {
  constexpr int kMostFilters = 8;
  const auto* conv = node->as<op::Conv>();
  if (!conv || conv->groups == 1 || node->inputs[1]->dim(-2) != 1) return node;
  const Dim filters = floor_div(node->dim(-1), conv->groups);
  if (!filters.is_constant() || filters.offset() < 2 || filters.offset() > kMostFilters)
    return node;
  Values operands = node->inputs;
  const Value image = operands[0];
  const Value repeated =
      b.broadcast(b.unsqueeze(image, {image->rank()}), joined(image->shape(), {filters}));
  operands[0] =
      b.reshape(repeated, joined(sublist(image->shape(), 0, image->rank() - 1), {node->dim(-1)}));
  op::Conv depthwise = *conv;
  depthwise.groups *= static_cast<int>(filters.offset());
  return b.add(depthwise, operands, node->type);
}

/// A large window is pooled along its last axis first, and then along the others.
Value separated(Builder& b, Value node) {
  constexpr int kFewTaps = 4;
  const auto* pool = node->as<op::Pool>();
  if (!pool || node->rank() < 4 || node->inputs[0]->dtype() != DType::F32) return node;
  const size_t last = pool->taps.size() - 1;
  if (!is_less(kFewTaps, minimum(pool->taps[last], pool->taps[last - 1]))) return node;
  op::Pool along = *pool, across = *pool;
  for (size_t axis = 0; axis <= last; ++axis) {
    op::Pool& idle = axis == last ? across : along;
    idle.taps[axis] = 1;
    idle.sliding.before[axis] = 0;
    idle.sliding.strides[axis] = idle.sliding.dilations[axis] = 1;
  }
  Shape shape = node->inputs[0]->shape();
  shape[1 + last] = node->dim(-2);
  return b.add(across, {b.add(along, node->inputs, {DType::F32, shape})}, node->type);
}

Value legal_windows(Builder& b, Value node, bool may_transform) {
  if (node->is<op::Pool>() && is_byte(node->dtype())) {
    const Value image = b.cast(node->inputs[0], DType::F32);
    return b.saturate(
        legal_windows(b, b.add(node->op, {image}, {DType::F32, node->shape()}), false),
        node->dtype());
  }
  const bool has_kernel = has_vectors(node) && node->rank() - 2 <= kMostImageAxes;
  if (!has_kernel && node->conv() && node->inputs[0]->dtype() == DType::F32) {
    Values operands = node->inputs;
    operands[1] = wide_weights(b, node);
    node = b.add(node->op, operands, node->type);
  }
  if (!has_kernel || is_pointwise_conv(node)) return decompose_windows(b, node);
  if (may_transform && suits_winograd(node)) return as_winograd(b, node);
  node = separated(b, without_multiplier(b, node));
  return summed_wide(b, node, is_direct(node) ? 0 : 2);
}

Graph legalise_composites(const Graph& graph, const PassSet& passes,
                          std::vector<std::string>& unfused) {
  const bool may_transform = passes.has(Pass::UseWinograd) && passes.has(Pass::PrecomputeWeights);
  const std::vector<bool> is_static = find_static_nodes(graph);
  return Rewriter::rebuild(graph, passes.builder_options(), [&](Rewriter& b, Value old) {
    const Value node = b.copy(old);
    if (node->is_quantised()) return legal_quantised(b, node);
    if (node->is<op::RoiAlign>() && is_narrow_float(node->dtype())) return with_wide_image(b, node);
    if (node->has_windows())
      return legal_windows(b, node, may_transform && old->conv() && is_static[old->inputs[1]->id]);
    if (!node->attention() || (has_vectors(node) && passes.has(Pass::FuseAttention))) return node;
    unfused.push_back(
        fmt::format("{}: {}", graph.origin_of(old),
                    has_vectors(node) ? "the pass fuse_attention is off" : "its type is float64"));
    return decompose_any_attention(b, node);
  });
}

Graph legalise_matmuls(const Graph& graph, const PassSet& passes) {
  return Rewriter::rebuild(graph, passes.builder_options(), [&](Rewriter& b, Value old) {
    Value node = b.copy(old);
    if (!node->is<op::MatMul>()) return node;
    if (!passes.has(Pass::QuantiseInputs)) node = b.add(op::MatMul{}, node->inputs, node->type);
    if (is_double_gemm(node)) return node;
    return has_vectors(node) ? summed_wide(b, node, 2) : decompose_matmul(b, node->inputs);
  });
}

class CpuFusionRules final : public kernel::FusionRules {
 public:
  CpuFusionRules(const PassSet& passes, bool checks)
      : fuses_epilogues_(passes.has(Pass::FuseKernels) && passes.has(Pass::FuseEpilogues)) {
    fuses_kernels = passes.has(Pass::FuseKernels);
    checks_overflow = checks;
  }

  bool can_read(Value anchor, int operand, const StridedView&) const override {
    if (anchor->is<op::PagedAttention>()) return true;
    return (anchor->is<op::Attention>() && operand < 3) ||
           (anchor->is_matmul() && operand < 2 && !is_double_gemm(anchor));
  }

  bool takes_epilogue(const Anchor& anchor, const kernel::FusedEpilogue& epilogue,
                      bool is_only_reader) const override {
    const Value node = anchor.node;
    return fuses_epilogues_ && is_only_reader && (node->is_matmul() || node->has_windows()) &&
           !is_double_gemm(node) && can_follow(*epilogue.kernel, node);
  }

 private:
  bool fuses_epilogues_;
};

Task lower_op(TaskBuilder& b, const kernel::FusedOp& op, const PassSet& passes) {
  if (!op.anchor) return lower_generated(b, *op.kernels[0]);
  const Anchor& anchor = *op.anchor;
  if (anchor.node->has_extern_kernel()) return lower_extern(b, anchor);
  if (anchor.node->is<op::PagedAttention>()) return lower_paged_attention(b, anchor, *op.terms);
  if (is_double_gemm(anchor.node)) return lower_double_gemm(b, anchor);
  if (anchor.node->is<op::Attention>())
    return lower_attention(b, anchor, *op.terms, passes.has(Pass::SkipHiddenKeys));
  const PlannedEpilogue epilogue =
      lower_epilogue(b, anchor, op.epilogues.empty() ? nullptr : op.epilogues[0].kernel);
  return (anchor.node->is_matmul() ? lower_matmul : lower_windows)(b, anchor, epilogue);
}

}  // namespace

Pipeline cpu_pipeline(const PassSet& passes, bool checks_overflow,
                      std::vector<std::string>& unfused) {
  using enum Pass;
  const Builder::Options building = passes.builder_options();
  const auto pack = [=](const Graph& graph) {
    return pack_quantised_weights(graph, building, WordOrder::ByBlocks, [](Value) { return true; });
  };
  Pipeline pipeline = {
      {"quantise_products",
       {KeepQuantised},
       [=](const Graph& graph) {
         return quantise_products(graph, building, has_quantised_kernel);
       }},
      {"upsample_last",
       {UpsampleLast},
       [=](const Graph& graph) { return upsample_last(graph, building); }},
      {"legalise_composites",
       {},
       [&](const Graph& graph) { return legalise_composites(graph, passes, unfused); }},
      {"legalise_matmuls", {}, [&](const Graph& graph) { return legalise_matmuls(graph, passes); }},
      {"simplify", {}, [&](const Graph& graph) { return simplify(graph, passes); }},
      {"pack_weights", {KeepQuantised, PrecomputeWeights}, pack},
  };
  if (checks_overflow) pipeline.push_back({"expose_overflows", {}, expose_overflows});
  return pipeline;
}

TaskPlan lower(const Graph& graph, const PassSet& passes, int first_weight, Arithmetic arithmetic) {
  const kernel::FusedGraph fused(graph, CpuFusionRules(passes, arithmetic.checks_overflow));
  TaskBuilder b(graph, fused.is_stored(), passes.has(Pass::ReuseBuffers), first_weight, arithmetic);
  std::vector<Task> tasks;
  std::map<size_t, TaskPlan::DeviceSize> device_sizes;
  for (const kernel::FusedOp& op : fused.ops()) {
    report_progress("Planning");
    b.begin_step(op.name, op.members);
    if (const Value node = op.anchor ? op.anchor->node : nullptr;
        node && node->is<op::SegmentIds>())
      device_sizes[tasks.size()] = {node->dim(0), b.read_device_size(node)};
    tasks.push_back(lower_op(b, op, passes));
    b.end_step();
  }
  auto packings = std::move(b.packings);
  return {std::move(b).finish(), std::move(tasks), std::move(packings), std::move(device_sizes)};
}

}  // namespace kiln::cpu
