// The order of each row's keys, on kernels/ops/sort.cuh.

#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

struct SortFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Sort>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreads = 512, kRun = 2048, kItemBytes = 16;
    const Value node = op.anchor->node, keys = node->inputs[0];
    const Dim rows = keys->dim(0), length = keys->dim(1);
    // A short row is padded to a power of two, which is less than twice its length. Few rows, such
    // as a router's while decoding, each get an SM, as a CTA also sorts the runs that it lacks.
    const Dim runs_per_block =
        maximum(minimum(floor_div(kRun / 2, maximum(length, 1)), ceil_div(rows, b.gpu().sms)), 1);
    Dim merges = 0;
    for (int64_t run = kRun; run <= INT32_MAX; run *= 2) merges += indicate_less(run, length);
    ProblemLauncher launcher(b, "ops/sort", kThreads, keys->dtype());
    launcher.config.set_int("RUN", kRun)
        .set_bool("DESCENDING", node->as<op::Sort>()->descending)
        .set_bool("IS_WIDE", keys->dim(2) != 1);
    launcher.add_tensors(*op.anchor);
    launcher.add_temporary(indicate_less(kRun, length) * 2 * rows * length * kItemBytes);
    launcher.add_numbers({rows, length, keys->dim(2), runs_per_block, Round{}});
    return {
        launcher.variant({{"bitonic_sort", ceil_div(rows * ceil_div(length, kRun), runs_per_block)},
                          {"merge_runs", ceil_div(rows * length, kThreads), merges}})};
  }
};

}  // namespace

const KernelFamily& sort_family() { return instance_of<SortFamily>(); }

}  // namespace kiln::cuda
