// Grouped matmuls, on grouped_gemv.cuh, grouped_gemm.cuh and grouped_wgmma.cuh in kernels/gemm.

#include <numeric>

#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/family.h"
#include "targets/cuda/codegen/generated.h"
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
    config.set_type("Element", dtype)
        .set_int("GROUPS", groups)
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
    const bool has_tiles =
        !grouped_gemm_family().why_not(node, gpu) || !grouped_wgmma_family().why_not(node, gpu);
    if (gpu.forced == Forced::Tiling && has_tiles) return "tiles were asked for";
    return std::nullopt;
  }

  /// Pointwise work, such as the activation between two projections. Without a launch of its own
  /// between them, the second one's weights follow the first one's with no pause.
  bool takes_prologue(const Anchor& anchor, const kernel::Kernel& prologue,
                      const Gpu&) const override {
    constexpr int kLongestRow = 4096;
    const Value input = anchor.node->inputs[0];
    return is_fixed(input->dim(2), kLongestRow) && storage_of(input) == prologue.stores[0].output &&
           input->type.count() == prologue.stores[0].output->type.count() &&
           prologue.faults.empty() && is_made_in_runs(prologue, input->dim(2).offset());
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kWarps = 8, kThreads = 32 * kWarps, kColumnsToAWarp = 2, kThreadsAcross = 8;
    const Anchor& anchor = *op.anchor;
    const GroupedProblem p(anchor.node);
    const int64_t most = GroupedProblem::kVectorBytes / size_of(p.weights->dtype()),
                  vector = std::gcd(p.grouped.bits ? p.columns : p.depth, most),
                  block_n = p.grouped.bits ? kThreadsAcross * vector : kWarps * kColumnsToAWarp;
    KernelConfig config("gemm/grouped_gemv");
    p.describe(config);
    describe_choices(config, anchor);
    config.set_int("THREADS", kThreads)
        .set_type("Number", widened(p.dtype))
        .set_int("V", vector)
        .set_int("BLOCK_N", block_n)
        .set_bool("HAS_PROLOGUE", op.prologue != nullptr)
        .set_bool("PREFETCHES", b.gpu().features.dependent_launch && weights_of(anchor) &&
                                    !b.is_newly_written(anchor.operands[kGroups].base));
    Parameters parameters;
    const auto read = [&](int operand) { return b.read(anchor.operands[operand].base); };
    const std::string input =
        op.prologue ? "nullptr" : parameters.add(pointer_to_const(p.dtype), "input", read(0));
    parameters.add(pointer_to_const(p.weights->dtype()), "weights", read(1));
    parameters.add("const i64*", "groups", read(kGroups));
    parameters.add(pointer_to(p.dtype), "result", b.write(anchor.node));
    parameters.add("i64", "experts_per_row", p.experts_per_row);
    std::string prologue = "{}";
    if (op.prologue) {
      const std::string code = code_for_run(*op.prologue, p.depth, kThreads, parameters);
      prologue = parameters.adopt(b.inputs_of(*op.prologue), code);
    }
    const Entry entry{
        .name = "grouped_gemv_kernel",
        .body = fmt::format("  Kernel::run({{{}, weights, groups, result, experts_per_row}}, "
                            "[&]({} out0, u32 row) {});\n",
                            input, pointer_to(p.dtype), prologue),
        .blocks = p.rows * ceil_div(p.columns, block_n),
        .threads = kThreads,
        .blocks_per_sm = !p.grouped.bits && is_narrow_float(p.dtype) ? 4 : 1};
    b.step.flops = p.flops();
    // Rows of one group lie far apart in the grid, so L2 seldom spares the second its reading.
    return {{.name = "grouped_gemv",
             .nanoseconds = b.gpu().costs.launch + p.time_to_read(p.rows, b.gpu().costs.dram_bytes),
             .calls = {b.launch(config, parameters, entry)}}};
  }
};

/// The rows, sorted by their groups into tiles, and the launch that sorts them.
struct SortedRows {
  SortedRows(StepBuilder& b, const GroupedProblem& p, const Anchor& anchor, int block_m)
      : most_tiles(floor_div(p.rows, block_m) + p.groups),
        order(b.temporary(p.rows * sizeof(int32_t))),
        tiles(b.temporary(most_tiles * kTileBytes)) {
    KernelConfig config("gemm/grouped_tiles");
    config.set_int("THREADS", kThreads).set_int("GROUPS", p.groups).set_int("BLOCK_M", block_m);
    GroupedFamily::describe_choices(config, anchor);
    Parameters parameters;
    parameters.add("const i64*", "groups", b.read(anchor.operands[GroupedFamily::kGroups].base));
    parameters.add("int*", "order", order);
    parameters.add("void*", "tiles", tiles);
    parameters.add("i64", "rows", p.rows);
    launch = b.launch(
        config, parameters,
        {"grouped_gemm_tiles", "  Kernel::run(groups, order, tiles, rows);\n", p.groups, kThreads});
  }

  static constexpr int kThreads = 1024, kTileBytes = 16;
  static constexpr int kMostGroups = 8192;  ///< Each has a count in shared memory.

  Dim most_tiles;
  Address order, tiles;
  Call launch;
};

/// What the two GEMMs on sorted rows share.
struct GroupedTilesFamily : GroupedFamily {
  static constexpr int kLineBytes = 128;

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const GroupedProblem p(node);
    if (gpu.forced == Forced::Gemv) return "the GEMV was asked for";
    if (p.dtype == DType::F64) return "its type is float64";
    if (p.groups > SortedRows::kMostGroups) return "it has too many groups";
    if (p.columns % 8 != 0 || p.depth * size_of(p.dtype) % GroupedProblem::kVectorBytes != 0)
      return "its rows are no whole vectors";
    return std::nullopt;
  }

  /// `parameters` has those that are the kernel's own, and `entry` lacks its body.
  static Variant variant_of(StepBuilder& b, const Anchor& anchor, const SortedRows& sorted,
                            KernelConfig config, Parameters parameters, Entry entry) {
    const GroupedProblem p(anchor.node);
    p.describe(config);
    parameters.add(pointer_to_const(p.dtype), "input", b.read(anchor.operands[0].base));
    parameters.add("const int*", "order", sorted.order);
    parameters.add("const void*", "tiles", sorted.tiles);
    parameters.add(pointer_to(p.dtype), "result", b.write(anchor.node));
    parameters.add("i64", "experts_per_row", p.experts_per_row);
    entry.body = fmt::format("  Kernel::run({{{}}});\n", join(parameters.names));
    b.step.flops = p.flops();
    return {.name = "grouped_gemm",
            .guards = {{p.rows, INT32_MAX - SortedRows::kThreads, "the number of rows"}},
            .calls = {sorted.launch, b.launch(config, parameters, entry)}};
  }

  /// With `sm_flops` in a nanosecond of one SM.
  static Dim estimate(const GroupedProblem& p, const Gpu& gpu, int stages, int sm_flops) {
    const int64_t steps = ceil_div(p.depth * size_of(p.dtype), kLineBytes),
                  latency = steps * gpu.costs.dram_latency / (stages - 1);
    return 2 * gpu.costs.launch + latency +
           maximum(p.dram_time(gpu.costs), ceil_div(p.flops(), gpu.sms * sm_flops));
  }
};

struct GroupedGemmFamily final : GroupedTilesFamily {
  static constexpr int kThreads = 128, kBlock = 128, kStages = 3;
  static constexpr int kSharedBytes = kStages * 2 * kBlock * kLineBytes;

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (!gpu.features.mma_sync || gpu.features.shared_bytes < kSharedBytes)
      return "this GPU has no cp.async";
    if (!grouped_wgmma_family().why_not(node, gpu)) return "wgmma is faster";
    return GroupedTilesFamily::why_not(node, gpu);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kNarrowFlops = 3000, kFloatFlops = 300;  // By mma.sync, and by FMAs.
    const GroupedProblem p(op.anchor->node);
    const SortedRows sorted(b, p, *op.anchor, kBlock);
    Parameters parameters;
    parameters.add(pointer_to_const(p.weights->dtype()), "weights",
                   b.read(op.anchor->operands[1].base));
    Variant variant =
        variant_of(b, *op.anchor, sorted,
                   KernelConfig("gemm/grouped_gemm").set_int("STAGES", kStages), parameters,
                   {.name = "grouped_gemm_kernel",
                    .blocks = sorted.most_tiles * ceil_div(p.columns, kBlock),
                    .threads = kThreads,
                    .shared_bytes = kSharedBytes,
                    .blocks_per_sm = 2});
    variant.nanoseconds =
        estimate(p, b.gpu(), kStages, is_narrow_float(p.dtype) ? kNarrowFlops : kFloatFlops);
    return {variant};
  }
};

struct GroupedWgmmaFamily final : GroupedTilesFamily {
  static constexpr int kThreads = 512, kBlockM = 192, kBlockN = 256, kStages = 4;
  static constexpr int kBarrierBytes = 1024;

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const GroupedProblem p(node);
    if (!gpu.uses_wgmma_gemm()) return "this GPU has no wgmma";
    if (p.grouped.bits || !is_narrow_float(p.dtype)) return "its weights are no 16-bit floats";
    if (p.groups * p.columns * p.depth == 0) return "it has no weights";
    return GroupedTilesFamily::why_not(node, gpu);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kFlops = 4500, kBox = 64;
    const GroupedProblem p(op.anchor->node);
    const SortedRows sorted(b, p, *op.anchor, kBlockM);
    const int64_t pitch = p.depth * size_of(p.dtype);
    Parameters parameters;
    parameters.add("weights", {.address = b.read(op.anchor->operands[1].base),
                               .dtype = p.dtype,
                               .extents = {p.depth, p.columns, p.groups, 1},
                               .strides = {pitch, p.columns * pitch, GroupedProblem::kVectorBytes},
                               .box = {kBox, kBox}});
    parameters.add("i64", "most_tiles", sorted.most_tiles);
    Variant variant = variant_of(
        b, *op.anchor, sorted, KernelConfig("gemm/grouped_wgmma"), parameters,
        {.name = "grouped_wgmma_kernel",
         .blocks = minimum(sorted.most_tiles * ceil_div(p.columns, kBlockN), b.gpu().sms),
         .threads = kThreads,
         .shared_bytes = kStages * (kBlockM + kBlockN) * kLineBytes + kBarrierBytes});
    variant.nanoseconds = estimate(p, b.gpu(), kStages, kFlops);
    return {variant};
  }
};

}  // namespace

const KernelFamily& grouped_gemv_family() { return instance_of<GroupedGemvFamily>(); }
const KernelFamily& grouped_gemm_family() { return instance_of<GroupedGemmFamily>(); }
const KernelFamily& grouped_wgmma_family() { return instance_of<GroupedWgmmaFamily>(); }

}  // namespace kiln::cuda
