// Grouped matmuls, on kernels/gemm/grouped_gemv.cuh and kernels/gemm/grouped_gemm.cuh.

#include <numeric>

#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/ops/problem_launcher.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

struct GroupedProblem {
  static constexpr int64_t kVectorBytes = 16;

  explicit GroupedProblem(Value node)
      : grouped(*node->as<op::GroupedMatMul>()),
        dtype(node->dtype()),
        weights(node->inputs[1]),
        rows(node->dim(0) * node->dim(1)),
        experts_per_row(node->inputs[0]->dim(1) == 1 ? node->dim(1) : 1),
        groups(weights->dim(0).offset()),
        columns(node->dim(2).offset()),
        depth(node->inputs[0]->dim(2).offset()) {}

  void describe(KernelConfig& config) const {
    constexpr int64_t kLongestRun = 4;
    const int64_t words = grouped.bits ? weights->dim(2).offset() - grouped.head() : 1;
    config.set_int("GROUPS", groups)
        .set_int("N", columns)
        .set_int("K", depth)
        .set_int("BITS", grouped.bits.value_or(0))
        .set_int("HEAD", grouped.head())
        .set_int("ZERO_POINT", grouped.zero_point.value_or(0))
        .set_int("WORDS", words)
        .set_int("RUN", std::gcd(words, kLongestRun));
  }

  /// The nanoseconds in which so many groups' weights move at this rate.
  Dim time_to_read(const Dim& count, int bytes_per_nanosecond) const {
    return ceil_div(count * (weights->type.bytes().offset() / groups), bytes_per_nanosecond);
  }
  /// Each group that may be in use comes from DRAM once.
  Dim dram_time(const Costs& costs) const {
    return time_to_read(minimum(rows, groups), costs.dram_bytes);
  }
  Dim flops() const { return 2 * rows * columns * depth; }

  op::GroupedMatMul grouped;
  DType dtype;
  Value weights;
  Dim rows, experts_per_row;
  int64_t groups, columns, depth;
};

struct GroupedFamily : KernelFamily {
  static constexpr int kGroups = 2;  ///< The operand.

  bool serves(Value node) const override { return node->is<op::GroupedMatMul>(); }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    return KernelFamily::can_read(node, operand, view) ||
           (operand == kGroups && view.offset == 0 && is_fixed(node->dim(1), INT32_MAX) &&
            is_fixed(view.strides[0], INT32_MAX) && (node->dim(1) == 1 || view.strides[1] == 1));
  }

  /// Says how the groups of the rows lie.
  static void describe_choices(KernelConfig& config, const Anchor& anchor) {
    const StridedView& view = anchor.operands[kGroups];
    const bool is_dense = view == dense_view(anchor.node->inputs[kGroups]);
    config.set_int("CHOICES", is_dense ? 1 : anchor.node->dim(1))
        .set_int("CHOICES_PITCH", is_dense ? 1 : view.strides[0]);
  }
};

struct GroupedGemvFamily final : GroupedFamily {
  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (gpu.forced == Forced::Tiling && !grouped_gemm_family().why_not(node, gpu))
      return "tiles were asked for";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kWarps = 8, kColumnsToAWarp = 2, kThreadsAcross = 8;
    const GroupedProblem p(op.anchor->node);
    const int64_t most = GroupedProblem::kVectorBytes / size_of(p.weights->dtype()),
                  vector = std::gcd(p.grouped.bits ? p.columns : p.depth, most),
                  block_n = p.grouped.bits ? kThreadsAcross * vector : kWarps * kColumnsToAWarp;
    ProblemLauncher launcher(b, "gemm/grouped_gemv", 32 * kWarps, p.dtype);
    p.describe(launcher.config);
    describe_choices(launcher.config, *op.anchor);
    launcher.config.set_int("V", vector)
        .set_int("BLOCK_N", block_n)
        .set_bool("PREFETCHES", b.gpu().features.dependent_launch &&
                                    !b.is_newly_written(op.anchor->operands[kGroups].base));
    launcher.add_tensors(*op.anchor);
    launcher.add_numbers({p.experts_per_row});
    Variant variant = launcher.variant({{"multiply", p.rows * ceil_div(p.columns, block_n)}});
    // Rows of one group lie far apart in the grid, so L2 seldom spares the second its reading.
    variant.nanoseconds = b.gpu().costs.launch + p.time_to_read(p.rows, b.gpu().costs.dram_bytes);
    b.step.flops = p.flops();
    return {variant};
  }
};

struct GroupedGemmFamily final : GroupedFamily {
  static constexpr int kThreads = 128, kBlock = 128, kLineBytes = 128, kStages = 3;
  static constexpr int kSharedBytes = kStages * 2 * kBlock * kLineBytes;

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const GroupedProblem p(node);
    if (!gpu.features.mma_sync || gpu.features.shared_bytes < kSharedBytes)
      return "this GPU has no cp.async";
    if (gpu.forced == Forced::Gemv) return "the GEMV was asked for";
    if (p.dtype == DType::F64) return "its type is float64";
    if (p.columns % 8 != 0 || p.depth * size_of(p.dtype) % GroupedProblem::kVectorBytes != 0)
      return "its rows are no whole vectors";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const GroupedProblem p(op.anchor->node);
    constexpr int kTileBytes = 16;
    const Dim slots = floor_div(p.rows, kBlock) + p.groups;
    const Address order = b.temporary(p.rows * sizeof(int32_t)),
                  tiles = b.temporary(slots * kTileBytes);
    const auto read = [&](int operand) { return b.read(op.anchor->operands[operand].base); };

    KernelConfig config("gemm/grouped_gemm");
    config.set_type("Element", p.dtype).set_int("STAGES", kStages);
    p.describe(config);
    Parameters parameters;
    parameters.add(pointer_to_const(p.dtype), "input", read(0));
    parameters.add(pointer_to_const(p.weights->dtype()), "weights", read(1));
    parameters.add("const int*", "order", order);
    parameters.add("const void*", "tiles", tiles);
    parameters.add(pointer_to(p.dtype), "result", b.write(op.anchor->node));
    parameters.add("i64", "experts_per_row", p.experts_per_row);
    const Entry entry{.name = "grouped_gemm_multiply",
                      .body = fmt::format("  Kernel::run({{{}}});\n", join(parameters.names)),
                      .blocks = slots * ceil_div(p.columns, kBlock),
                      .threads = kThreads,
                      .shared_bytes = kSharedBytes,
                      .blocks_per_sm = 2};
    b.step.flops = p.flops();
    return {{.name = "grouped_gemm",
             .guards = {{p.rows, INT32_MAX - kBlock, "the number of rows"}},
             .nanoseconds = estimate(p, b.gpu()),
             .calls = {make_tiles(b, p, *op.anchor, order, tiles),
                       b.launch(config, parameters, entry)}}};
  }

 private:
  static Call make_tiles(StepBuilder& b, const GroupedProblem& p, const Anchor& anchor,
                         const Address& order, const Address& tiles) {
    constexpr int kSortingThreads = 512;
    KernelConfig config("gemm/grouped_tiles");
    config.set_int("THREADS", kSortingThreads)
        .set_int("GROUPS", p.groups)
        .set_int("BLOCK_M", kBlock);
    describe_choices(config, anchor);
    Parameters parameters;
    parameters.add("const i64*", "groups", b.read(anchor.operands[kGroups].base));
    parameters.add("int*", "order", order);
    parameters.add("void*", "tiles", tiles);
    parameters.add("i64", "rows", p.rows);
    return b.launch(config, parameters,
                    {"grouped_gemm_tiles", "  Kernel::run(groups, order, tiles, rows);\n", p.groups,
                     kSortingThreads});
  }

  static Dim estimate(const GroupedProblem& p, const Gpu& gpu) {
    // What one SM does in a nanosecond, by mma.sync and by FMAs.
    constexpr int kNarrowFlops = 3000, kFloatFlops = 300;
    const int rate = gpu.sms * (is_narrow_float(p.dtype) ? kNarrowFlops : kFloatFlops);
    const int64_t steps = ceil_div(p.depth * size_of(p.dtype), kLineBytes),
                  latency = steps * gpu.costs.dram_latency / (kStages - 1);
    return 2 * gpu.costs.launch + latency +
           maximum(p.dram_time(gpu.costs), ceil_div(p.flops(), rate));
  }
};

}  // namespace

const KernelFamily& grouped_gemv_family() { return instance_of<GroupedGemvFamily>(); }
const KernelFamily& grouped_gemm_family() { return instance_of<GroupedGemmFamily>(); }

}  // namespace kiln::cuda
