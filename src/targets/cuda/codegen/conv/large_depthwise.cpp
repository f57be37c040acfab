// A depthwise convolution with large windows or three axes, or a pooling of three axes, on
// kernels/conv/large_depthwise.cuh.

#include "ir/products.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/conv/direct_family.h"
#include "targets/cuda/codegen/epilogue.h"

namespace kiln::cuda {
namespace {

/// How the threads share a line of the result. The terms are those of the kernel.
class LineSplit {
 public:
  LineSplit(Value node, int vector_width) : width_(node->dim(-2)), vector_width_(vector_width) {
    // What leaves registers for the sums, and what is worth unrolling.
    constexpr int kMostTaps = 7, kMostWindows = 14, kMostPixels = 32;
    constexpr int kWindowsOfOpenWidth = 8;
    const op::Sliding& sliding = sliding_of(node);
    const int common = std::gcd(sliding.strides.back(), sliding.dilations.back());
    spacing = sliding.dilations.back() / common;
    step = sliding.strides.back() / common;
    const int64_t filter = taps_of(node).back().offset();
    taps = static_cast<int>(ceil_div(filter, ceil_div(filter, kMostTaps)));
    const int most = std::clamp(kMostPixels / step, 1, kMostWindows);
    const auto cost = [&](int count) { return bands_of(count).offset() * instructions(count); };
    windows = width_.is_constant() ? std::ranges::min(sequence(1, most + 1), {}, cost)
                                   : std::min(most, kWindowsOfOpenWidth);
  }

  /// The threads that share one line of one vector of channels.
  Dim bands() const { return bands_of(windows); }

  int spacing, step, taps, windows = 1;

 private:
  Dim bands_of(int count) const { return ceil_div(width_, int64_t{count} * spacing) * spacing; }

  /// Of a thread with `count` windows, for one run of taps.
  int64_t instructions(int count) const {
    constexpr int kPerGuardedLoad = 3;
    const int loads = (count - 1) * std::min(step, taps) + 2 * taps;
    return loads * (kPerGuardedLoad + vector_width_) + count * taps * vector_width_;
  }

  Dim width_;
  int vector_width_;
};

struct LargeDepthwise final : DirectFamily {
  Refusal why_not(Value node, const Gpu& gpu) const override {
    // A larger pooling has few results, so a generated reduction keeps more threads busy.
    constexpr int kMostPooledPixels = 128;
    if (Refusal reason = DirectFamily::why_not(node, gpu)) return reason;
    if (has_small_windows(node)) return "its windows are small";
    if (!node->conv() && product(taps_of(node)).offset() > kMostPooledPixels)
      return "its windows are too large";
    return std::nullopt;
  }

  /// A thread's windows lie side by side, so a lone axis is the width.
  Value lay_out(Builder& b, Value node) const override { return lay_out_with(b, node, 0); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kWidestVector = 4;
    const Value node = op.anchor->node, image = node->inputs[0];
    const Epilogue epilogue(b, op);
    const int width = std::min(epilogue.vector_width(), kWidestVector);
    const int64_t vectors = node->dim(-1).offset() / width;
    const LineSplit split(node, width);
    int items = std::min(split.windows, epilogue.most_items());
    while (split.windows % items != 0) --items;
    KernelConfig config("conv/large_depthwise");
    configure(config, *op.anchor);
    config.set_int("ITEMS", items)
        .set_int("V", width)
        .set_int("N", node->dim(-1))
        .set_int("LANES", lanes_per_slice(node, width))
        .set_int("WINDOWS", split.windows)
        .set_int("SPACING", split.spacing)
        .set_int("STEP", split.step)
        .set_int("TAPS", split.taps);

    Parameters parameters;
    const std::string finish = epilogue.lambda(parameters, width);
    const std::string problem = connect_problem(b, *op.anchor, 3, parameters);
    const Dim lines = product(sublist(node->shape(), 0, node->rank() - 2));
    const Dim threads = lines * split.bands() * vectors;
    // Wider pixels, a stride or a second run of taps keep more loads in flight. They would spill
    // from the 128 registers that four CTAs leave each thread.
    const bool is_lean =
        size_of(image->dtype()) <= 2 && split.step == 1 && taps_of(node).back() == split.taps;
    const Entry entry{.name = b.step.name + "_large_depthwise",
                      .body = fmt::format("  Kernel::run({{{}}}, {});\n", problem, finish),
                      .blocks = ceil_div(threads, kThreads),
                      .threads = kThreads,
                      .blocks_per_sm = is_lean && !b.gpu().features.spills_sooner ? 4 : 3};
    return {{"large_depthwise",
             {{threads, INT32_MAX, "the number of threads"}},
             b.gpu().time_to_move(image->type.bytes() + node->type.bytes()),
             {b.launch(config, parameters, entry)}}};
  }
};

}  // namespace

const KernelFamily& large_depthwise_family() { return instance_of<LargeDepthwise>(); }

}  // namespace kiln::cuda
