// A small depthwise convolution or a pooling, on kernels/conv/depthwise.cuh. With the 1 x 1
// convolution after it, it is kernels/conv/depthwise_pointwise.cuh.

#include "ir/products.h"
#include "targets/cuda/codegen/conv/direct_family.h"
#include "targets/cuda/codegen/conv/pairs.h"
#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

struct Depthwise final : DirectFamily {
  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (Refusal reason = DirectFamily::why_not(node, gpu)) return reason;
    if (!has_small_windows(node)) return "its windows are too large";
    return std::nullopt;
  }

  /// A thread's windows lie one below the other, so a lone axis is the height.
  Value lay_out(Builder& b, Value node) const override { return lay_out_with(b, node, 1); }

  bool can_pair(const FusedOp& producer, const FusedOp& consumer, const Gpu& gpu) const override {
    // What a warp takes at once, and what fits in registers. With more, two kernels are faster.
    constexpr int kMostChannels = 32, kMostColumns = 64;
    return gpu.features.mma_sync && is_pointwise_pair(producer, consumer, gpu) &&
           producer.anchor->node->dim(-1).offset() <= kMostChannels &&
           consumer.anchor->node->dim(-1).offset() <= kMostColumns;
  }

  Variants pair_variants(StepBuilder& b, const FusedOp& op) const override {
    count_flops(b, {op.producer->anchor->node, op.anchor->node});
    return variants(b, op);
  }

  /// The further arguments of a pair's kernel.
  static std::string connect_pointwise(StepBuilder& b, const FusedOp& op, KernelConfig& config,
                                       Parameters& parameters) {
    const Anchor& anchor = *op.anchor;
    const std::string pointer = pointer_to_const(anchor.node->dtype());
    parameters.add(pointer, "second_weights", b.read(anchor.operands[1].base));
    const auto address = read_row(b, anchor, ProductOperands::of(anchor.node).bias);
    config.set_bool("HAS_SECOND_BIAS", address.has_value());
    const std::string bias = parameters.add_optional(pointer, "second_bias", address);
    return fmt::format("second_weights, {}, {}, ", bias,
                       lambda_between(b, *op.producer, 8, parameters));
  }

  /// Slices pay where windows overlap, and a CTA would otherwise have only a few side by side.
  static int64_t lanes_for(Value node, int width) {
    constexpr int kFewWindows = 4;
    const int64_t vectors = node->dim(-1).offset() / width;
    const bool overlaps = taps_of(node)[1].offset() > sliding_of(node).strides[1];
    return overlaps && kThreads <= kFewWindows * vectors ? lanes_per_slice(node, width) : vectors;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreadsPerPairedWindow = 4;
    const Anchor& anchor = op.producer ? *op.producer->anchor : *op.anchor;
    const Value node = anchor.node, image = node->inputs[0];
    const Epilogue epilogue(b, op);
    const int width = epilogue.vector_width();
    const int items =
        op.producer ? kWindowsPerStrip : std::min(kWindowsPerStrip, epilogue.most_items());
    KernelConfig config(op.producer ? "conv/depthwise_pointwise" : "conv/depthwise");
    configure(config, anchor);
    config.set_int("LANES", lanes_for(node, width))
        .set_int("ITEMS", items)
        .set_int("V", width)
        .set_int("N", op.anchor->node->dim(-1));

    Parameters parameters;
    const std::string finish = epilogue.lambda(parameters, width);
    const std::string pointwise = op.producer ? connect_pointwise(b, op, config, parameters) : "";
    const std::string problem = connect_problem(b, anchor, 2, parameters);
    const Dim threads = node->dim(0) * ceil_div(node->dim(1), items) * node->dim(2) *
                        (op.producer ? kThreadsPerPairedWindow : floor_div(node->dim(3), width));
    const Entry entry{b.step.name + "_depthwise",
                      fmt::format("  Kernel::run({{{}}}, {}{});\n", problem, pointwise, finish),
                      ceil_div(threads, kThreads), kThreads};
    return {{"depthwise",
             {{threads, INT32_MAX, "the number of threads"}},
             b.gpu().time_to_move(image->type.bytes() + op.anchor->node->type.bytes()),
             {b.launch(config, parameters, entry)}}};
  }
};

}  // namespace

const KernelFamily& depthwise_family() { return instance_of<Depthwise>(); }

}  // namespace kiln::cuda
