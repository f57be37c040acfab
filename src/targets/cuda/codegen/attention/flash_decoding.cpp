// Attention for the one query of a decoding step, on kernels/attention/flash_decoding.cuh.

#include "targets/cuda/codegen/attention/flash_decoding.h"

#include "targets/cuda/kernels/attention/flash_decoding_layout.h"

namespace kiln::cuda {
namespace {

constexpr int kFlashDecodingCtasPerSm = 3;

struct FlashDecoding final : AttentionFamily {
  Role role(Value, const Gpu&) const override { return Role::Specialist; }

  /// Once the groups of heads fill the device, splitting their keys only adds merges.
  static Guards guards_of(const AttentionSizes& sizes, int splits, const Gpu& gpu) {
    const int enough = kFlashDecodingCtasPerSm * gpu.sms;
    const Dim clusters = DecodingLaunch(sizes).clusters;
    return {{sizes.queries, 1, "the number of queries"},
            splits > 1 ? Guard{clusters, enough, "the number of clusters"}
                       : Guard{enough + 1, clusters, "the least number of CTAs"}};
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (Refusal reason = why_not_16_bit_heads(node, gpu, DecodingLaunch::kLargestHead))
      return reason;
    const AttentionSizes sizes(node);
    if (sizes.queries == sizes.keys || is_less(1, sizes.queries)) return "it is no decoding step";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    Variants variants;
    for (const int splits : {DecodingLaunch::kMostSplits, 1}) {
      if (splits > 1 && !b.gpu().features.clusters) continue;
      if (may_hold(guards_of(AttentionSizes(op.anchor->node), splits, b.gpu())))
        variants.push_back(variant_for(b, op, splits));
    }
    return variants;
  }

  static Variant variant_for(StepBuilder& b, const FusedOp& op, int splits) {
    const AttentionProblem problem(b, op);
    const DecodingLaunch launch(problem, splits);
    const KernelConfig config = launch.configured(problem.config, problem.puts_heads_first());
    Parameters parameters = problem.parameters;
    const std::string matrices = problem.connect_matrices(parameters);
    const Entry entry =
        launch.entry("flash_decoding_kernel",
                     fmt::format("  Kernel::run({}, out, {});\n", matrices, problem.arguments));
    return problem.complete({splits > 1 ? "decoding" : "decoding_unsplit",
                             guards_of(problem, splits, b.gpu()),
                             problem.least_time() + b.gpu().costs.dram_latency,
                             {b.launch(config, parameters, entry)}});
  }
};

}  // namespace

DecodingLaunch::DecodingLaunch(const AttentionSizes& sizes, int split_count, int warp_count,
                               bool needs_more_registers)
    : splits(split_count), warps(warp_count), value_size(static_cast<int>(sizes.value_size)) {
  const int64_t group = floor_div(sizes.heads, sizes.kv_heads).constant().value_or(1);
  while (group % heads != 0) --heads;
  const bool is_heavy = sizes.largest_head() > 64 && (heads > 1 || needs_more_registers);
  const int full_ctas = is_heavy ? 2 : kFlashDecodingCtasPerSm;
  blocks_per_sm = full_ctas * kWarps / warps;
  clusters = sizes.batch * sizes.queries * floor_div(sizes.heads, heads);
}

KernelConfig DecodingLaunch::configured(const KernelConfig& of_attention,
                                        bool puts_heads_first) const {
  return of_attention.for_kernel("attention/flash_decoding")
      .set_int("HEADS", heads)
      .set_int("WARPS", warps)
      .set_int("SPLITS", splits)
      .set_bool("HEADS_FIRST", puts_heads_first);
}

Entry DecodingLaunch::entry(const std::string& name, const std::string& body) const {
  return {.name = name,
          .body = body,
          .blocks = clusters * splits,
          .threads = 32 * warps,
          .shared_bytes = shared_layout::FlashDecoding{heads, warps, splits, value_size}.bytes,
          .blocks_per_sm = blocks_per_sm,
          .cluster = splits};
}

const KernelFamily& flash_decoding_family() { return instance_of<FlashDecoding>(); }

}  // namespace kiln::cuda
