// A matmul with a K of zero, or an attention with no keys, is all zeros. The other
// families guard against that case.

#include "targets/cuda/codegen/family.h"

namespace kiln::cuda {
namespace {

struct EmptySum final : KernelFamily {
  static Guards guards_of(Value node) {
    const Dim terms = node->is_matmul() ? node->inputs[0]->dim(-1) : node->inputs[1]->dim(2);
    return {{terms, 0, "the number of terms"}};
  }

  Role role(Value, const Gpu&) const override { return Role::Specialist; }
  bool serves(Value node) const override {
    return node->is<op::MatMul, op::Attention>() && !node->is_packed_attention() &&
           may_hold(guards_of(node));
  }
  bool can_read(Value, int, const StridedView&) const override { return true; }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const ClearCall clear{b.write(op.anchor->destination).buffer};
    return {{"clear", guards_of(op.anchor->node), 0, {clear}}};
  }
};

}  // namespace

const KernelFamily& empty_sum_family() { return instance_of<EmptySum>(); }

}  // namespace kiln::cuda
