#include "targets/cuda/codegen/families.h"

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/generated.h"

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

bool is_candidate(const KernelFamily& family, Value node, const Gpu& gpu) {
  return family.serves(node) && !family.is_superseded(node, gpu);
}

bool runs_at_any_size(const KernelFamily& family, Value node, const Gpu& gpu) {
  return family.role(node, gpu) != KernelFamily::Role::Specialist;
}

/// Whether operands may be laid out for this family alone. A library picks its kernel by the sizes.
bool may_lead(const KernelFamily& family, Value node, const Gpu& gpu) {
  return runs_at_any_size(family, node, gpu) &&
         !(gpu.options.batch_invariant && family.is_library());
}

}  // namespace

Families families_for(Value node, const Gpu& gpu) {
  Families found;
  for (const KernelFamily* family : all_families()) {
    if (is_candidate(*family, node, gpu) && !family->why_not(node, gpu)) found.push_back(family);
  }
  return found;
}

Families families_for(const Anchor& anchor, const Gpu& gpu) {
  const Value node = anchor.node;
  // The operands of a score_mod are computed in the kernel, so only those before them have views.
  int views = node->is<op::BlockMask>() ? 0 : static_cast<int>(anchor.operands.size());
  if (node->attention()) views = 3;
  const auto can_run = [&](const KernelFamily* family) {
    return family->is_laid_out(node) && std::ranges::all_of(sequence(0, views), [&](int i) {
             return node->inputs[i]->is<op::Unpack>() ||
                    family->can_read(node, i, anchor.operands[i]);
           });
  };
  Families found = families_for(node, gpu);
  std::erase_if(found, std::not_fn(can_run));
  if (has_device_size(node) && !node->has_extern_kernel()) {
    // A library computes all the rows up to the bound, which is harmless but saves nothing.
    const bool can_skip = std::ranges::any_of(found, &KernelFamily::takes_device_sizes);
    std::erase_if(found, [&](const KernelFamily* family) {
      return !(can_skip ? family->takes_device_sizes() : family->is_library());
    });
  }
  if (!gpu.options.batch_invariant) return found;
  // Each family sums in an order of its own, so one must serve every size.
  const auto first = std::ranges::find_if(
      found, [&](const KernelFamily* family) { return may_lead(*family, node, gpu); });
  return first == found.end() ? Families() : Families{*first};
}

Value lay_out(Builder& b, Value node, const Gpu& gpu) {
  for (const KernelFamily* family : families_for(node, gpu)) {
    if (!may_lead(*family, node, gpu)) continue;
    if (const Value laid_out = family->lay_out(b, node)) return laid_out;
  }
  return nullptr;
}

std::string why_no_family(Value node, const Gpu& gpu) {
  std::string reason;
  for (const KernelFamily* family : all_families()) {
    if (is_candidate(*family, node, gpu)) reason = family->why_not(node, gpu).value_or("");
  }
  return reason;
}

Refusal why_no_fast_family(Value node, const Families& able, const Gpu& gpu) {
  const auto is_fast = [&](const KernelFamily* family) {
    return is_candidate(*family, node, gpu) && !family->is_library() &&
           runs_at_any_size(*family, node, gpu);
  };
  if (std::ranges::any_of(able, is_fast)) return std::nullopt;
  const char* badly = gpu.uses_wgmma_gemm() ? "its operands lie badly for TMA"
                                            : "its operands lie badly for copies of 16 bytes";
  std::vector<std::string> reasons;
  for (const KernelFamily* family : all_families()) {
    if (is_fast(family)) find_or_append(reasons, family->why_not(node, gpu).value_or(badly));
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
    return may_lead(*family, anchor, gpu_) && family->is_laid_out(anchor) &&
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
  // A prologue sees whole tiles, whose rows beyond a device size hold anything.
  const auto looks_up = [](const kernel::Instruction& x) { return x.as<kernel::Lookup>(); };
  if (has_device_size(anchor.node) &&
      (prologue.checks_overflow() || std::ranges::any_of(prologue.instructions, looks_up)))
    return false;
  return fuses(Pass::FusePrologues) &&
         std::ranges::any_of(families_for(anchor, gpu_), [&](const KernelFamily* family) {
           return family->takes_prologue(anchor, prologue, gpu_);
         });
}

bool GpuFusionRules::is_light_reduction(const kernel::Kernel& kernel) const {
  return holds_its_rows_in_warps(kernel, gpu_);
}

bool GpuFusionRules::can_pair(const FusedOp& producer, const FusedOp& consumer) const {
  return fuses(Pass::FuseEpilogues) && gpu_.has(Pass::PairConvolutions) &&
         !gpu_.options.batch_invariant && family_for_pair(producer, consumer, gpu_);
}

}  // namespace kiln::cuda
