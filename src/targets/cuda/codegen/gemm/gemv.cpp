// A matmul with few rows, which takes as long as its weights take to read. The kernel template
// kernels/gemm/gemv.cuh makes two families: the GEMV keeps its rows in shared memory, and can
// compute a norm into it, while the skinny GEMM reads more rows from L2. The multistage GEMM takes
// still more.

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cuda/codegen/gemm/multistage.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/generated.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/kernels/gemm/gemv_layout.h"

namespace kiln::cuda {
namespace {

using GemvLayout = shared_layout::Gemv;

struct GemvTiling {
  int block_m;
  bool keeps_a_in_shared;
  int most_rows = block_m;
};

/// How many of a column's scales a K tile may need. Unless tiles and groups line up, a tile starts
/// within a group, and its box at an earlier one. The spare words also put neighbouring columns in
/// different banks.
int scale_words_of(const WeightColumns& weights) {
  if (!weights.is_packed()) return 4;
  const int64_t block_k = GemvLayout::COLUMN_BYTES * 8 / weights.bits;
  const int64_t spare = block_k % (4 * weights.group_size) == 0 ? 4 : 5;
  return static_cast<int>(round_up(block_k / weights.group_size + spare, 4));
}

/// With as many stages as fit.
GemvLayout gemv_layout(const WeightColumns& weights, const GemvTiling& tiling, const Gpu& gpu) {
  // More than half of an SM's, or some SMs would get two CTAs while others had none. The rest lets
  // an attention start beside them.
  constexpr int kSharedBytes = 150 << 10;
  const auto k = static_cast<int>(weights.call.k.offset());
  const auto with = [&](int stages) {
    return GemvLayout{stages, scale_words_of(weights),
                      tiling.keeps_a_in_shared ? 2 * tiling.block_m * k : 0,
                      tiling.keeps_a_in_shared && !weights.is_packed() ? 8 : 16, tiling.block_m};
  };
  int stages = 1;
  while (with(stages + 1).bytes <= std::min(kSharedBytes, gpu.features.shared_bytes)) ++stages;
  return with(stages);
}

/// A matrix of words: `bytes` of each column, from `offset` on.
TensorMap column_map(const WeightColumns& weights, int64_t offset, int64_t bytes, int box_words) {
  return {.address = {weights.call.b.address.buffer, weights.call.b.address.offset + offset},
          .dtype = DType::F32,
          .extents = {bytes / 4, weights.call.n, 1, 1},
          .strides = {weights.pitch, 16, 16},
          .box = {box_words, GemvLayout::BLOCK_N / 2},
          .is_swizzled = false};
}

/// Adds the parameter `name` for such a matrix, and returns what the kernel's load_box() takes.
std::string connect_columns(const std::string& name, const TensorMap& map, const Gpu& gpu,
                            Parameters& parameters) {
  if (gpu.features.tma) return parameters.add(name, map);
  return fmt::format("{{{}, {}, {}, {}}}", parameters.add("const u32*", name, map.address),
                     map.extents[0], map.extents[1], map.strides[0].offset() / 4);
}

struct FewRows : KernelFamily {
  /// The fastest first, and only those that the node may have few enough rows for.
  std::vector<GemvTiling> tilings_for(Value node, const Gpu& gpu) const {
    // An image of open size has more than a few pixels, unless the user says otherwise.
    const bool is_image = node->rank() > 3 && !(node->dim(-2) * node->dim(-3)).is_constant();
    const bool is_wanted =
        gpu.forced == Forced::Gemv ||
        (!is_image && (gpu.forced == Forced::Nothing || gpu.forced == Forced::Ours));
    std::vector<GemvTiling> tilings =
        is_wanted ? all_tilings_for(node, gpu) : std::vector<GemvTiling>();
    // An empty batch has few rows too, but needs no kernel.
    const int64_t fewest = rows_of(node).with_every_symbol_at(1);
    std::erase_if(tilings, [&](const GemvTiling& x) { return fewest > x.most_rows; });
    return tilings;
  }

  virtual std::vector<GemvTiling> all_tilings_for(Value node, const Gpu& gpu) const = 0;

  virtual Refusal why_no_kernel(Value, const Gpu& gpu) const {
    return gpu.features.mma_sync ? Refusal() : "the device has no mbarriers";
  }

  static Guards guards_of(Value node, const GemvTiling& tiling) {
    return {{rows_of(node), tiling.most_rows, "the number of rows"}};
  }

  Role role(Value, const Gpu&) const override { return Role::Specialist; }
  bool serves(Value node) const override { return node->is<op::MatMul>(); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const Value weights = node->inputs[1];
    if (Refusal reason = why_no_kernel(node, gpu)) return reason;
    if (!gpu.has(Pass::StreamWeights)) return "the pass stream_weights is off";
    if (!is_narrow_float(weights->dtype()) || weights->rank() != 2)
      return "B is not one matrix of 16-bit floats";
    if (!exact_div(weights->dim(0), 8)) return "K is no multiple of 8";
    return why_no_own_gemm(node, gpu);
  }

  bool prefers_k_major_weights() const override { return true; }
  bool reads_packed_weights() const override { return true; }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    if (operand >= 2) return is_plain_row(node, operand, view);
    const auto matrices = as_tma_matrices(node, operand, view);
    if (!matrices) return false;
    return operand == 0 ? !matrices->is_column_major
                        : matrices->is_column_major && matrices->leading_stride.is_constant();
  }

  bool takes_epilogue(const Anchor& anchor, const FusedEpilogue& epilogue, bool is_only_reader,
                      const Gpu& gpu) const override {
    const auto& map = epilogue.map;
    return map && map->pair_distance.value_or(1) % 8 == 0 && (is_only_reader || map->parts == 1) &&
           !tilings_for(anchor.node, gpu).empty();
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const std::vector<GemvTiling> tilings = tilings_for(op.anchor->node, b.gpu());
    if (tilings.empty()) return {};
    const GemmCall call = connect_gemm(b, *op.anchor);
    const Epilogue epilogue(b, op);
    if (!epilogue.pair_distance()) return {};
    return mapped(tilings, [&](const GemvTiling& tiling) {
      return variant_for(b, op, WeightColumns(*op.anchor, call), epilogue, tiling);
    });
  }

  /// The arguments of Kernel::run() that are A, and its prologue.
  static std::pair<std::string, std::string> connect_a(StepBuilder& b, const FusedOp& op,
                                                       const GemmCall& call, int threads,
                                                       Parameters& parameters) {
    if (op.prologue) {
      const std::string code = code_for_row(*op.prologue, threads, b.gpu(), parameters);
      return {"nullptr, 0", fmt::format("[&]({} out0, u32 row) {}", pointer_to(call.operand_type),
                                        parameters.adopt(b.inputs_of(*op.prologue), code))};
    }
    parameters.add(pointer_to_const(call.operand_type), "a", call.a.address);
    const std::string a = "a, " + parameters.spell(call.a.leading_stride);
    return {a, fmt::format("Kernel::CopyRow{{{}}}", a)};
  }

  virtual Variant variant_for(StepBuilder& b, const FusedOp& op, const WeightColumns& weights,
                              const Epilogue& epilogue, const GemvTiling& tiling) const {
    const Gpu& gpu = b.gpu();
    const GemmCall& call = weights.call;
    const GemvLayout layout = gemv_layout(weights, tiling, gpu);
    const int threads = 32 * (layout.warps + 2);
    KernelConfig config = few_rows_config("gemm/gemv", *op.anchor, weights, epilogue);
    config.set_int("BLOCK_M", tiling.block_m)
        .set_bool("HAS_TMA", gpu.features.tma)
        .set_int("WARPS", layout.warps)
        .set_int("STAGES", layout.stages)
        .set_int("SCALE_WORDS", layout.scale_words)
        .set_bool("A_IS_IN_SHARED", tiling.keeps_a_in_shared);

    Parameters parameters;
    const std::string finish = epilogue.lambda(parameters, 1);
    const int64_t value_bytes = weights.value_bytes();
    const TensorMap values = column_map(weights, 0, value_bytes, GemvLayout::COLUMN_BYTES / 4);
    const TensorMap scales =
        weights.is_packed()
            ? column_map(weights, value_bytes, 4 * weights.groups, layout.scale_words)
            : values;
    std::string columns = connect_columns("values", values, gpu, parameters);
    columns += ", " + connect_columns("scales", scales, gpu, parameters);
    const std::string bias =
        parameters.add_optional(pointer_to_const(call.result_type), "bias", call.bias);
    parameters.add("i64", "rows", call.m);
    const std::string next = connect_next_weights(b, *op.anchor, kMostPrefetchedBytes, parameters);
    const auto [a, prologue] = connect_a(b, op, call, threads, parameters);

    const std::string name = fmt::format("gemv{}", tiling.block_m);
    const Entry entry{
        fmt::format("{}_{}", b.step.name, name),
        fmt::format("  Kernel::run({}, {{{}, {}}}, {}, rows, {}, {});\n", a, columns, next, bias,
                    prologue, finish),
        std::min<int64_t>(paired_tiles_of(weights, epilogue), gpu.sms) * minimum(call.m, 1),
        threads, layout.bytes};
    // As for the other GEMMs, the weights count at the rate of L2: DRAM slows them all alike.
    const Dim time =
        gpu.costs.launch + (tiling.keeps_a_in_shared ? 0 : gpu.costs.dram_latency) +
        ceil_div(call.m, tiling.block_m) * ceil_div(call.n * weights.pitch, gpu.costs.l2_bytes);
    return {name, guards_of(op.anchor->node, tiling), time, {b.launch(config, parameters, entry)}};
  }
};

struct Gemv final : FewRows {
  std::vector<GemvTiling> all_tilings_for(Value node, const Gpu&) const override {
    constexpr int kUsualBytes = 16 << 10, kMostBytes = 64 << 10, kMostRows = 4;
    constexpr int kMostInt4Rows = 2;  // Of gemv_mma.cuh's Int4Consumer.
    const int64_t row_bytes = 2 * node->inputs[0]->dim(-1).offset();
    const auto rows = static_cast<int>(std::clamp<int64_t>(kUsualBytes / row_bytes, 1, kMostRows));
    const auto* packed = node->inputs[1]->as<op::Unpack>();
    std::vector<GemvTiling> tilings;
    if (packed && packed->bits == 4 && rows > kMostInt4Rows)
      tilings.push_back({kMostInt4Rows, true});
    if (row_bytes <= kMostBytes) tilings.push_back({rows, true});
    return tilings;
  }

  /// A reduction over each row of A, such as a norm, which every CTA then computes for itself.
  bool takes_prologue(const Anchor& anchor, const kernel::Kernel& prologue,
                      const Gpu& gpu) const override {
    const Value a = anchor.node->inputs[0];
    const kernel::Store& store = prologue.stores[0];
    return prologue.reduces && prologue.faults.empty() && !store.once_per_row &&
           storage_of(a) == store.output &&
           store.offset == position_of(joined(prologue.rows, prologue.columns)) &&
           product(extents_of(prologue.columns)) == a->dim(-1) && holds_its_rows(prologue, gpu) &&
           !tilings_for(anchor.node, gpu).empty();
  }
};

struct SkinnyGemm final : FewRows {
  std::vector<GemvTiling> all_tilings_for(Value node, const Gpu&) const override {
    constexpr int kBlockM = 16;
    if (node->inputs[1]->is<op::Unpack>()) return {};
    return {{kBlockM, false}};
  }
};

struct MultistageGemm final : FewRows {
  Refusal why_no_kernel(Value node, const Gpu& gpu) const override {
    return why_no_tensor_cores(node, gpu);
  }

  /// A tiling's `block_m` is the number of rows at which its CTAs fill the device.
  std::vector<GemvTiling> all_tilings_for(Value node, const Gpu& gpu) const override {
    // From there on, writing packed weights out for the wgmma GEMM is as fast.
    constexpr int kMostPackedRows = 192;
    // Smaller weights are read in about the time of a launch, whatever the kernel.
    constexpr int64_t kLeastBytes = 8 << 20;
    const Value weights = node->inputs[1];
    if (weights->is<op::Unpack>()) return {{16, false}, {32, false}, {64, false, kMostPackedRows}};
    // The mma.sync GEMM does not split a long K, and on sm_75 there is no GEMV.
    constexpr int kLongK = 2048;
    const bool has_no_rival =
        !gpu.features.mma_sync || (!gpu.features.wgmma && is_less(kLongK, weights->dim(0)));
    if (!has_no_rival && !is_nonnegative(weights->type.bytes() - kLeastBytes)) return {};
    return {{16, false}, {32, false}};
  }

  Variant variant_for(StepBuilder& b, const FusedOp& op, const WeightColumns& weights,
                      const Epilogue& epilogue, const GemvTiling& tiling) const override {
    // Up to there, the skinny GEMM reads at most half as many activations as weights.
    constexpr int kMostSkinnyRows = 8;
    Variant variant = multistage_variant(b, *op.anchor, weights, epilogue, tiling.block_m);
    variant.guards = guards_of(op.anchor->node, tiling);
    if (!weights.is_packed() && b.gpu().features.mma_sync)
      variant.guards.push_back({kMostSkinnyRows + 1, weights.call.m, "the least number of rows"});
    return variant;
  }
};

}  // namespace

const KernelFamily& gemv_family() { return instance_of<Gemv>(); }
const KernelFamily& multistage_gemm_family() { return instance_of<MultistageGemm>(); }
const KernelFamily& skinny_gemm_family() { return instance_of<SkinnyGemm>(); }

}  // namespace kiln::cuda
