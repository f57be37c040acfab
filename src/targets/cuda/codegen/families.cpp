#include "targets/cuda/codegen/families.h"

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

const Families& all_families() {
  static const Families all = {
#define KERNEL_FAMILY(name) &name##_family(),
#include "targets/cuda/codegen/families.def"
#undef KERNEL_FAMILY
  };
  return all;
}

bool runs_at_any_size(const KernelFamily& family, Value node, const Gpu& gpu) {
  return family.role(node, gpu) != KernelFamily::Role::Specialist;
}

}  // namespace

Families families_for(Value node, const Gpu& gpu) {
  Families found;
  for (const KernelFamily* family : all_families()) {
    if (family->serves(node) && !family->why_not(node, gpu)) found.push_back(family);
  }
  return found;
}

Families families_for(const Anchor& anchor, const Gpu& gpu) {
  const Value node = anchor.node;
  // The operands of a score_mod are computed in the kernel, so only those before them have views.
  const int views = node->attention() ? 3 : static_cast<int>(anchor.operands.size());
  const auto can_run = [&](const KernelFamily* family) {
    return family->is_laid_out(node) && std::ranges::all_of(sequence(0, views), [&](int i) {
             return node->inputs[i]->is<op::Unpack>() ||
                    family->can_read(node, i, anchor.operands[i]);
           });
  };
  Families found = families_for(node, gpu);
  std::erase_if(found, std::not_fn(can_run));
  return found;
}

Value lay_out(Builder& b, Value node, const Gpu& gpu) {
  for (const KernelFamily* family : families_for(node, gpu)) {
    if (!runs_at_any_size(*family, node, gpu)) continue;
    if (const Value laid_out = family->lay_out(b, node)) return laid_out;
  }
  return nullptr;
}

std::string why_no_family(Value node, const Gpu& gpu) {
  std::string reason;
  for (const KernelFamily* family : all_families()) {
    if (family->serves(node)) reason = family->why_not(node, gpu).value_or("");
  }
  return reason;
}

Refusal why_no_fast_family(Value node, const Families& able, const Gpu& gpu) {
  const auto is_fast = [&](const KernelFamily* family) {
    return family->serves(node) && !family->is_library() && runs_at_any_size(*family, node, gpu);
  };
  if (std::ranges::any_of(able, is_fast)) return std::nullopt;
  std::vector<std::string> reasons;
  for (const KernelFamily* family : all_families()) {
    if (is_fast(family))
      find_or_append(reasons,
                     family->why_not(node, gpu).value_or("its operands lie badly for TMA"));
  }
  return join(reasons, "; ");
}

const KernelFamily* family_for_pair(const FusedOp& producer, const FusedOp& consumer,
                                    const Gpu& gpu) {
  for (const KernelFamily* family : families_for(*producer.anchor, gpu)) {
    if (family->can_pair(producer, consumer, gpu)) return family;
  }
  return nullptr;
}

GpuFusionRules::GpuFusionRules(const Gpu& gpu) : gpu_(gpu) {
  fuses_kernels = gpu.has(Pass::FuseKernels);
  generates_updates = true;
  recomputes_freely = true;
  shares_launches = fuses(Pass::ShareLaunches);
  checks_overflow = gpu.options.checks_overflow;
}

bool GpuFusionRules::can_read(Value anchor, int operand, const StridedView& view) const {
  return std::ranges::any_of(families_for(anchor, gpu_), [&](const KernelFamily* family) {
    return runs_at_any_size(*family, anchor, gpu_) && family->is_laid_out(anchor) &&
           family->can_read(anchor, operand, view);
  });
}

bool GpuFusionRules::takes_residual(Value node) const {
  return fuses(Pass::FuseEpilogues) &&
         std::ranges::any_of(families_for(node, gpu_), [&](const KernelFamily* family) {
           return family->is_laid_out(node) && family->takes_residual(node);
         });
}

bool GpuFusionRules::takes_epilogue(const Anchor& anchor, const FusedEpilogue& epilogue,
                                    bool is_only_reader) const {
  return fuses(Pass::FuseEpilogues) &&
         std::ranges::any_of(families_for(anchor, gpu_), [&](const KernelFamily* family) {
           return family->takes_epilogue(anchor, epilogue, is_only_reader, gpu_);
         });
}

bool GpuFusionRules::takes_prologue(const Anchor& anchor, const kernel::Kernel& prologue) const {
  return fuses(Pass::FusePrologues) &&
         std::ranges::any_of(families_for(anchor, gpu_), [&](const KernelFamily* family) {
           return family->takes_prologue(anchor, prologue, gpu_);
         });
}

bool GpuFusionRules::can_pair(const FusedOp& producer, const FusedOp& consumer) const {
  return fuses(Pass::FuseEpilogues) && gpu_.has(Pass::PairConvolutions) &&
         family_for_pair(producer, consumer, gpu_);
}

}  // namespace kiln::cuda
