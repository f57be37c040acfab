// The order of each row's keys, on kernels/ops/sort.cuh.

#include "support/arithmetic.h"
#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

struct SortFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Sort>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kMostCounted = 512;
    const Value keys = op.anchor->node->inputs[0];
    const bool is_short = is_fixed(keys->dim(1), kMostCounted) && keys->dim(1) != 0;
    return {is_short && keys->dim(2) == 1 ? by_counting(b, *op.anchor) : by_merging(b, *op.anchor)};
  }

 private:
  static constexpr int kRun = 2048;

  static ProblemLauncher launcher_for(StepBuilder& b, const Anchor& anchor, int threads,
                                      const Dim& runs_per_block) {
    constexpr int kItemBytes = 16;
    const Value keys = anchor.node->inputs[0];
    const Dim rows = keys->dim(0), length = keys->dim(1);
    ProblemLauncher launcher(b, "ops/sort", threads, keys->dtype());
    launcher.config.set_int("RUN", kRun)
        .set_bool("DESCENDING", anchor.node->as<op::Sort>()->descending)
        .set_bool("IS_WIDE", keys->dim(2) != 1);
    launcher.add_tensors(anchor);
    launcher.add_temporary(indicate_less(kRun, length) * 2 * rows * length * kItemBytes);
    launcher.add_numbers({rows, length, keys->dim(2), runs_per_block, Round{}});
    return launcher;
  }

  static Variant by_counting(StepBuilder& b, const Anchor& anchor) {
    constexpr int64_t kFewestKeys = 128;  // Of a CTA.
    const Value keys = anchor.node->inputs[0];
    const int64_t length = keys->dim(1).offset(), lanes = length > 32 && length <= 256 ? 4 : 2,
                  slots = std::max(round_up(length, 32), kFewestKeys);
    ProblemLauncher launcher = launcher_for(b, anchor, static_cast<int>(slots * lanes), 1);
    launcher.config.set_int("LENGTH", length).set_int("LANES", lanes);
    return launcher.variant({{"sort_by_counting", ceil_div(keys->dim(0), slots / length)}});
  }

  static Variant by_merging(StepBuilder& b, const Anchor& anchor) {
    constexpr int kThreads = 512;
    const Value keys = anchor.node->inputs[0];
    const Dim rows = keys->dim(0), length = keys->dim(1);
    // A short row is padded to a power of two, which is less than twice its length. Few rows each
    // get an SM, as a CTA also sorts the runs that it lacks.
    const Dim runs_per_block =
        maximum(minimum(floor_div(kRun / 2, maximum(length, 1)), ceil_div(rows, b.gpu().sms)), 1);
    Dim merges = 0;
    for (int64_t run = kRun; run <= INT32_MAX; run *= 2) merges += indicate_less(run, length);
    return launcher_for(b, anchor, kThreads, runs_per_block)
        .variant({{"bitonic_sort", ceil_div(rows * ceil_div(length, kRun), runs_per_block)},
                  {"merge_runs", ceil_div(rows * length, kThreads), merges}});
  }
};

}  // namespace

const KernelFamily& sort_family() { return instance_of<SortFamily>(); }

}  // namespace kiln::cuda
