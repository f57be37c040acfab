// Attention over a paged KV cache. It has two families: Flash-Decoding takes each token by itself,
// and kernels/attention/paged_flash.cuh takes the tokens of a run together.

#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/attention/flash_decoding.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/kernels/attention/flash_mma_layout.h"

namespace kiln::cuda {
namespace {

using Paged = op::PagedAttention;

/// An op::PagedAttention as kernels/attention/pages.cuh takes it.
struct PagedProblem : AttentionSizes {
  PagedProblem(StepBuilder& b, const FusedOp& op)
      : AttentionSizes(op.anchor->node),
        score_mod(b, op.anchor->node->attention()->score_mod, *op.terms, queries),
        config(logits_config(op.anchor->node, score_mod, b.gpu())),
        parameters(score_mod.captures),
        runs(op.anchor->node->inputs.back()->dim(0)),
        window(keys * op.anchor->node->inputs.back()->dim(1)),
        group(static_cast<int>(floor_div(heads, kv_heads).offset())) {
    const Value node = op.anchor->node;
    const std::vector<StridedView>& views = op.anchor->operands;
    const auto connect = [&](int operand, const std::string& name, int strides) {
      const StridedView& view = views[operand];
      std::string members = parameters.add(pointer_to_const(view.base->dtype()), name,
                                           b.read(view.base, view.offset));
      for (int axis = 0; axis < strides; ++axis)
        members += ", " + parameters.spell(view.strides[axis]);
      return "{" + members + "}";
    };
    const auto matrices = mapped(sequence(0, 3), [&](int i) { return connect(i, {"qkv"[i]}, 3); });
    const auto tables = mapped(sequence(0, Paged::kTableCount),
                               [&](int i) { return connect(3 + i, fmt::format("table{}", i), 1); });
    parameters.add(pointer_to(dtype), "out", b.write(node));
    matrix_arguments = join(matrices);
    last_arguments = fmt::format("{{{}, {}}}, {}", join(tables), parameters.spell_ints({keys}),
                                 score_mod.instance);
    const Value first = node->inputs[node->inputs.size() - Paged::kTableCount + Paged::kFirst];
    const bool skips_keys = splat_value(first) != 0;
    const auto is_ready = [&](int table) {
      return views[3 + table].base->is<op::Input>() || (table == Paged::kFirst && !skips_keys);
    };
    config.set_int("ALL_HEADS", heads)
        .set_int("GROUP", group)
        .set_bool("HAS_TERMS", !terms_of(node).empty())
        .set_bool("SKIPS_FIRST_KEYS", skips_keys)
        .set_bool("TABLES_ARE_INPUTS",
                  std::ranges::all_of(sequence(0, Paged::kTableCount), is_ready));
    b.step.flops = 2 * batch * heads * window * (key_size + value_size);
    b.step.flop_cost = is_narrow_float(dtype) ? 1 : needs_3xtf32(dtype, b.gpu()) ? 6 : 2;
  }

  /// Both kernels wait mainly for memory: a CTA for each of its `rounds` in turn, and the CTAs that
  /// do not fit the SMs for those before them. What no variant can save is left out.
  static Dim time_of(const Dim& blocks, int blocks_per_sm, const Dim& rounds, const Gpu& gpu) {
    return gpu.costs.launch +
           ceil_div(blocks, blocks_per_sm * gpu.sms) * rounds * gpu.costs.dram_latency;
  }

  ScoreModCode score_mod;
  KernelConfig config;
  Parameters parameters;
  std::string matrix_arguments, last_arguments;  ///< Those before the result, and those after it.
  Dim runs, window;
  int group;  ///< The heads that share one of K and V.
};

struct PagedFamily : AttentionFamily {
  bool serves(Value node) const override { return node->is<Paged>(); }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    if (operand < 3) return AttentionFamily::can_read(node, operand, view);
    return view.strides.size() == 1 || view.strides[1] == 1 || node->inputs[operand]->dim(1) == 1;
  }
};

struct PagedDecoding final : PagedFamily {
  Role role(Value, const Gpu&) const override { return Role::Specialist; }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (gpu.options.batch_invariant) return "it adds in another order than the general kernel";
    return why_not_16_bit_heads(node, gpu, DecodingLaunch::kLargestHead);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const PagedProblem problem(b, op);
    constexpr int kWarps = DecodingLaunch::kWarps;
    const bool has_clusters = b.gpu().features.clusters;
    // For the architectures before clusters, ptxas spills a large head if three CTAs share an SM.
    const auto unsplit = [&](int warps) {
      return DecodingLaunch(problem, 1, warps, !has_clusters);
    };
    // Without clusters, only more warps can share a head's keys.
    std::vector launches = has_clusters
                               ? std::vector{DecodingLaunch(problem), DecodingLaunch(problem, 2)}
                               : std::vector{unsplit(2 * kWarps)};
    launches.push_back(unsplit(kWarps));
    // A last wave of few CTAs leaves DRAM idle. More CTAs of fewer warps may spare it.
    const DecodingLaunch smaller = unsplit(kWarps - 1);
    if (smaller.blocks_per_sm > launches.back().blocks_per_sm) launches.push_back(smaller);
    return mapped(launches, [&](const DecodingLaunch& launch) -> Variant {
      // Starting and ending a CTA take about as long as a round of keys, and so do the two barriers
      // of a cluster.
      const Dim rounds =
          ceil_div(problem.window, 16 * launch.warps * launch.splits) + (launch.splits > 1 ? 2 : 1);
      const Entry entry = launch.entry(
          "paged_decoding_kernel", fmt::format("  Kernel::run_paged({}, out, {});\n",
                                               problem.matrix_arguments, problem.last_arguments));
      return {fmt::format("decoding{}/{}", launch.warps, launch.splits),
              {},
              PagedProblem::time_of(entry.blocks, launch.blocks_per_sm, rounds, b.gpu()),
              {b.launch(launch.configured(problem.config, false), problem.parameters, entry)}};
    });
  }
};

struct PagedFlash final : PagedFamily {
  static constexpr int kWarps = 4, kThreads = 32 * kWarps, kBlockM = 16 * kWarps;

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const PagedProblem problem(b, op);
    Variants found = {variant(b, op, problem, std::nullopt)};
    if (b.gpu().options.batch_invariant) return found;
    // Split-KV: a few runs on a long context would leave most SMs idle, unless they share its keys.
    constexpr int kFewestKeys = 128, kMostSplits = 64;
    const Dim wanted = floor_div(2 * b.gpu().sms, maximum(problem.runs * problem.kv_heads, 1));
    const Dim splits = minimum(minimum(ceil_div(problem.window, kFewestKeys), wanted), kMostSplits);
    const Guards guards = {{2, splits, "the least number of splits"}};
    if (!may_hold(guards)) return found;
    found.push_back(variant(b, op, problem, maximum(splits, 1)));
    found.back().guards = guards;
    return found;
  }

  static Variant variant(StepBuilder& b, const FusedOp& op, const PagedProblem& problem,
                         const std::optional<Dim>& splits) {
    constexpr int kSharedBytes = 99 << 10;  // With no more, two CTAs fit an SM of an H100.
    constexpr int kSlice = 128;
    const Gpu& gpu = b.gpu();
    const int size = size_of(problem.dtype);
    const bool is_light = size == 2 && terms_of(op.anchor->node).empty();
    const auto slice =
        static_cast<int>(std::min<int64_t>(problem.value_size, is_light ? 2 * kSlice : kSlice));
    const auto shared_bytes = [&](int keys) {
      return shared_layout::FlashMma{kBlockM, keys, static_cast<int>(problem.key_size) * size,
                                     slice * size}
          .bytes;
    };
    int block_n = Paged::kPageUnit;
    while (shared_bytes(block_n) > std::min(kSharedBytes, gpu.features.shared_bytes)) block_n /= 2;
    const int blocks_per_sm = is_light && problem.largest_head() <= kSlice ? 3 : 2;
    const int64_t tiles =
        ceil_div(int64_t{op.anchor->node->as<Paged>()->longest_run} * problem.group, kBlockM);

    KernelConfig config = problem.config.for_kernel("attention/paged_flash");
    config.set_int("WARPS", kWarps)
        .set_int("STRIPS", 1)
        .set_int("BLOCK_N", block_n)
        .set_int("VALUE_SLICE", slice)
        .set_int("TILES", tiles)
        .set_bool("IS_ALIGNED", problem.has_whole_chunks())
        .set_bool("SPLITS_KV", splits.has_value());
    Parameters parameters = problem.parameters;
    const Dim blocks = problem.runs * problem.kv_heads * tiles *
                       ceil_div(problem.value_size, slice) * splits.value_or(1);
    std::vector<Entry> entries = {
        {"paged_flash_kernel",
         fmt::format("  Kernel::run({}, {}, {});\n", problem.matrix_arguments,
                     splits ? "partials, splits" : "out, 1", problem.last_arguments),
         blocks, kThreads, shared_bytes(block_n), blocks_per_sm}};
    // A block's keys and its values are waited for in turn.
    const Dim rounds = 2 * ceil_div(problem.window, block_n * splits.value_or(1)) + 2;
    Dim time = PagedProblem::time_of(blocks, blocks_per_sm, rounds, gpu);
    if (splits) {
      const Dim rows = problem.batch * problem.heads;
      const Dim bytes = rows * *splits * (2 + problem.value_size) * size_of(DType::F32);
      parameters.add("void*", "partials", b.temporary(bytes));
      parameters.add("i64", "splits", *splits);
      entries.push_back({"split_kv_combine_kernel", "  Kernel::combine(partials, out, splits);\n",
                         rows, kThreads, 0, 0});
      time += gpu.time_to_move(2 * bytes) + PagedProblem::time_of(rows, 16, 2, gpu);
    }
    return {splits ? "paged_split_kv" : "paged",
            {},
            time,
            b.launch_all(config.source(kThreads), parameters, entries)};
  }
};

}  // namespace

const KernelFamily& paged_decoding_family() { return instance_of<PagedDecoding>(); }
const KernelFamily& paged_flash_family() { return instance_of<PagedFlash>(); }

}  // namespace kiln::cuda
