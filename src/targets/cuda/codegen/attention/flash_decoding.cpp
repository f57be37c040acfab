// Attention for the one query of a decoding step, on kernels/attention/flash_decoding.cuh.

#include "targets/cuda/codegen/attention/problem.h"
#include "targets/cuda/kernels/attention/flash_decoding_layout.h"

namespace kiln::cuda {
namespace {

constexpr int kFlashDecodingCtasPerSm = 3;

struct FlashDecoding final : AttentionFamily {
  Role role(Value, const Gpu&) const override { return Role::Specialist; }

  /// The most that divide a GQA group.
  static int heads_per_cluster(const AttentionSizes& sizes) {
    const int64_t group = floor_div(sizes.heads, sizes.kv_heads).constant().value_or(1);
    int heads = 8;
    while (group % heads != 0) --heads;
    return heads;
  }

  static Dim clusters_of(const AttentionSizes& sizes) {
    return sizes.batch * sizes.queries * floor_div(sizes.heads, heads_per_cluster(sizes));
  }

  /// Once the groups of heads fill the device, splitting their keys only adds merges.
  static Guards guards_of(const AttentionSizes& sizes, int splits, const Gpu& gpu) {
    const int enough = kFlashDecodingCtasPerSm * gpu.sms;
    return {{sizes.queries, 1, "the number of queries"},
            splits > 1 ? Guard{clusters_of(sizes), enough, "the number of clusters"}
                       : Guard{enough + 1, clusters_of(sizes), "the least number of CTAs"}};
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (!gpu.features.clusters) return "the device has no clusters";
    if (Refusal reason = why_not_16_bit_heads(node, gpu, 128)) return reason;
    const AttentionSizes sizes(node);
    if (sizes.queries == sizes.keys || is_less(1, sizes.queries)) return "it is no decoding step";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    Variants variants;
    for (const int splits : {8, 1}) {
      if (may_hold(guards_of(AttentionSizes(op.anchor->node), splits, b.gpu())))
        variants.push_back(variant_for(b, op, splits));
    }
    return variants;
  }

  static Variant variant_for(StepBuilder& b, const FusedOp& op, int splits) {
    constexpr int kWarps = 4;
    const AttentionProblem problem(b, op);
    const int heads = heads_per_cluster(problem);
    KernelConfig config = problem.config.for_kernel("attention/flash_decoding");
    config.set_int("HEADS", heads)
        .set_int("WARPS", kWarps)
        .set_int("SPLITS", splits)
        .set_bool("HEADS_FIRST", problem.puts_heads_first());
    Parameters parameters = problem.parameters;
    const std::string matrices = problem.connect_matrices(parameters);
    const shared_layout::FlashDecoding layout{heads, kWarps, splits,
                                              static_cast<int>(problem.value_size)};
    const Entry entry{
        .name = "flash_decoding_kernel",
        .body = fmt::format("  Kernel::run({}, out, {});\n", matrices, problem.arguments),
        .blocks = clusters_of(problem) * splits,
        .threads = 32 * kWarps,
        .shared_bytes = layout.bytes,
        .blocks_per_sm = heads > 1 && problem.largest_head() > 64 ? 2 : kFlashDecodingCtasPerSm,
        .cluster = splits};
    return problem.complete({splits > 1 ? "decoding" : "decoding_unsplit",
                             guards_of(problem, splits, b.gpu()),
                             problem.least_time() + b.gpu().costs.dram_latency,
                             {b.launch(config, parameters, entry)}});
  }
};

}  // namespace

const KernelFamily& flash_decoding_family() { return instance_of<FlashDecoding>(); }

}  // namespace kiln::cuda
