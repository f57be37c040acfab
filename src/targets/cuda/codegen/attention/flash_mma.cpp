// Attention on kernels/attention/flash_mma.cuh, which takes any type and head size. It makes three
// families: one for any number of queries, one that splits the keys of a few, and one for many
// short sequences.

#include "support/algorithm.h"
#include "targets/cuda/codegen/attention/problem.h"
#include "targets/cuda/kernels/attention/flash_mma_layout.h"

namespace kiln::cuda {
namespace {

constexpr int kFlashMmaWarps = 4;

struct FlashMmaTiling {
  int strips, block_n, value_slice;

  int block_m() const { return 16 * strips * kFlashMmaWarps; }
  int shared_bytes(const AttentionSizes& sizes) const {
    const int size = size_of(sizes.dtype);
    return shared_layout::FlashMma{block_m(), block_n, static_cast<int>(sizes.key_size) * size,
                                   value_slice * size}
        .bytes;
  }
};

/// Which of the families a variant is for.
enum class FlashMmaUse : uint8_t { General, SplitKv, Short };

/// The largest tiles that fit. Values wider than the registers can hold are done in slices, each of
/// which computes the scores again.
FlashMmaTiling flash_mma_tiling(const AttentionSizes& sizes, FlashMmaUse use,
                                const std::optional<FragmentTerms>& fragment, const Gpu& gpu) {
  constexpr int kSlice = 128, kRegistersBesideWideSlice = 8;
  constexpr int kSharedBytes = 99 << 10;  // With no more, two CTAs fit an SM of an H100.
  const bool has_spare_registers =
      use == FlashMmaUse::General && !fragment && sizes.largest_head() <= 64;
  const bool takes_wide_slice =
      is_narrow_float(sizes.dtype) &&
      (!fragment || fragment->wanted_registers <= kRegistersBesideWideSlice);
  const int64_t slice = std::min<int64_t>(sizes.value_size, takes_wide_slice ? 2 * kSlice : kSlice);
  // Three passes over two strips leave room for only half the scores.
  FlashMmaTiling tiling{has_spare_registers ? 2 : 1,
                        has_spare_registers && needs_3xtf32(sizes.dtype, gpu) ? 32 : 64,
                        static_cast<int>(slice)};
  while (tiling.shared_bytes(sizes) > std::min(kSharedBytes, gpu.features.shared_bytes))
    tiling.block_n /= 2;
  return tiling;
}

/// As many as leave each thread the registers for its results and its terms' loads.
int short_blocks_per_sm(const AttentionSizes& sizes, const std::optional<FragmentTerms>& fragment) {
  constexpr int kThreads = 32 * kFlashMmaWarps, kRegistersOfSm = 1 << 16;
  constexpr int kOtherRegisters = 80, kKeyTermRegisters = 32;
  const int64_t registers = kOtherRegisters + sizes.value_size / 2 +
                            (fragment ? fragment->wanted_registers : kKeyTermRegisters);
  return static_cast<int>(std::clamp<int64_t>(kRegistersOfSm / kThreads / registers, 2, 4));
}

/// Without split-KV, a CTA takes all the keys of its queries.
Variant flash_mma_variant(StepBuilder& b, const FusedOp& op, FlashMmaUse use,
                          const Dim& splits = 1) {
  constexpr int kThreads = 32 * kFlashMmaWarps;
  constexpr int kTimePer64Keys = 600;  // For one strip of each warp. Roughly, from the peak rate.
  const Gpu& gpu = b.gpu();
  const bool splits_kv = use == FlashMmaUse::SplitKv;
  auto fragment = unroll_terms(op, 64);
  const FlashMmaTiling tiling =
      flash_mma_tiling(AttentionSizes(op.anchor->node), use, fragment, gpu);
  if (tiling.block_n != 64) fragment = unroll_terms(op, tiling.block_n);
  const AttentionProblem problem(b, op, fragment);
  const int blocks_per_sm = use == FlashMmaUse::Short ? short_blocks_per_sm(problem, fragment) : 2;
  KernelConfig config = problem.config.for_kernel("attention/flash_mma");
  config.set_int("WARPS", kFlashMmaWarps)
      .set_int("STRIPS", tiling.strips)
      .set_int("BLOCK_N", tiling.block_n)
      .set_int("VALUE_SLICE", tiling.value_slice)
      .set_bool("IS_ALIGNED", problem.has_whole_chunks())
      .set_bool("IS_SHORT", use == FlashMmaUse::Short)
      .set_bool("SPLITS_KV", splits_kv)
      .set_bool("HEADS_FIRST", problem.puts_heads_first());

  Parameters parameters = problem.parameters;
  const std::string matrices = problem.connect_matrices(parameters);
  const Dim blocks = problem.batch * problem.heads * ceil_div(problem.queries, tiling.block_m()) *
                     ceil_div(Dim(problem.value_size), tiling.value_slice) * splits;
  std::vector<Entry> entries = {
      {"flash_mma_kernel",
       fmt::format("  Kernel::run({}, {}, {});\n", matrices,
                   splits_kv ? "partials, splits" : "out, 1", problem.arguments),
       blocks, kThreads, tiling.shared_bytes(problem), blocks_per_sm}};
  const Dim block_time = problem.scaled(ceil_div(problem.keys, 64 * splits) * kTimePer64Keys);
  const Dim waves = ceil_div(blocks, blocks_per_sm * gpu.sms);
  std::string name = "mma";
  Dim time = waves * tiling.strips * block_time;
  if (splits_kv) {
    const Dim rows = problem.batch * problem.queries * problem.heads;
    const Dim bytes = rows * splits * (2 + problem.value_size) * size_of(DType::F32);
    parameters.add("void*", "partials", b.temporary(bytes));
    parameters.add("i64", "splits", splits);
    entries.push_back({"split_kv_combine_kernel", "  Kernel::combine(partials, out, splits);\n",
                       rows, kThreads, 0, 0});
    name = "split_kv";
    time = gpu.costs.launch + block_time;  // The splits are as many as fill one wave.
  } else if (use == FlashMmaUse::Short) {
    name = "short";
    time = waves * (gpu.costs.dram_latency + ceil_div(blocks_per_sm * block_time, 2));
  }
  return problem.complete({name,
                           {},
                           problem.least_time() + time,
                           b.launch_all(config.source(kThreads), parameters, entries)});
}

struct FlashMma final : AttentionFamily {
  Role role(Value, const Gpu&) const override { return Role::Fallback; }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    return {flash_mma_variant(b, op, FlashMmaUse::General)};
  }
};

/// A few queries on a long context would leave most SMs idle, unless they share its keys.
struct FlashSplitKv final : AttentionFamily {
  Role role(Value, const Gpu&) const override { return Role::Specialist; }

  static Dim splits_of(const AttentionSizes& sizes, const Gpu& gpu) {
    constexpr int kFewestKeys = 256, kMostSplits = 64;
    const Dim wanted = floor_div(std::max(2 * gpu.sms, 16), maximum(sizes.batch * sizes.heads, 1));
    return minimum(minimum(ceil_div(sizes.keys, kFewestKeys), wanted), kMostSplits);
  }

  static Guards guards_of(const AttentionSizes& sizes, const Gpu& gpu) {
    constexpr int kFewestSplits = 4, kMostQueries = 64;
    return {{kFewestSplits, splits_of(sizes, gpu), "the least number of splits"},
            {sizes.queries, kMostQueries, "the number of queries"}};
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (Refusal reason = AttentionFamily::why_not(node, gpu)) return reason;
    const AttentionSizes sizes(node);
    if (sizes.queries == sizes.keys || !may_hold(guards_of(sizes, gpu)))
      return "it never has few queries and many keys";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const AttentionSizes sizes(op.anchor->node);
    Variant variant = flash_mma_variant(b, op, FlashMmaUse::SplitKv, splits_of(sizes, b.gpu()));
    variant.guards = joined(guards_of(sizes, b.gpu()), variant.guards);
    return {variant};
  }
};

/// Short sequences, such as the windows of an image, would leave most of a larger tile empty. They
/// wait mainly for memory, so several small CTAs share an SM.
struct FlashShort final : AttentionFamily {
  Role role(Value, const Gpu&) const override { return Role::Specialist; }

  static Guards guards_of(const AttentionSizes& sizes, const Gpu& gpu) {
    constexpr int kMostQueries = 16 * kFlashMmaWarps, kMostKeys = 128;
    return {{sizes.queries, kMostQueries, "the number of queries"},
            {sizes.keys, kMostKeys, "the number of keys"},
            {gpu.sms + 1, sizes.batch * sizes.heads, "the least number of heads"}};
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    constexpr int kLargestHead = 64;  // Larger ones need too many registers.
    if (Refusal reason = why_not_16_bit_heads(node, gpu, kLargestHead)) return reason;
    const AttentionSizes sizes(node);
    // A decoder's keys soon outgrow it, so it is not worth compiling there.
    if ((sizes.queries != sizes.keys && !sizes.keys.is_constant()) ||
        !may_hold(guards_of(sizes, gpu)))
      return "it never has many short sequences";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    Variant variant = flash_mma_variant(b, op, FlashMmaUse::Short);
    variant.guards = joined(guards_of(AttentionSizes(op.anchor->node), b.gpu()), variant.guards);
    return {variant};
  }
};

}  // namespace

const KernelFamily& flash_mma_family() { return instance_of<FlashMma>(); }
const KernelFamily& flash_short_family() { return instance_of<FlashShort>(); }
const KernelFamily& flash_split_kv_family() { return instance_of<FlashSplitKv>(); }

}  // namespace kiln::cuda
