#pragma once

#include "kernel/fusion.h"
#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

using kernel::FusedEpilogue, kernel::FusedOp;

/// Why something cannot be done, or nothing if it can.
using Refusal = std::optional<std::string>;

/// One way to run a kind of anchor: a kernel template, or a library. It answers every question
/// about itself, and nothing else knows what it can do. families.def lists them all.
///
/// The questions come in this order, and each is put only to families that have passed the ones
/// before.
class KernelFamily {
 public:
  enum class Role : uint8_t {
    Specialist,  ///< Its guards hold only at some sizes.
    General,     ///< It runs at any size.
    Fallback,    ///< So does this, but it is compiled only where no general family is.
  };

  virtual ~KernelFamily() = default;
  virtual Role role(Value /*node*/, const Gpu&) const { return Role::General; }
  virtual bool is_library() const { return false; }
  /// Whether its kernels read a device size, and do no work beyond it.
  virtual bool takes_device_sizes() const { return false; }

  // About a node's operator, types and sizes.

  virtual bool serves(Value node) const = 0;
  /// Whether the device has a better family for any such node. This one is then not asked why.
  virtual bool is_superseded(Value /*node*/, const Gpu&) const { return false; }
  virtual Refusal why_not(Value /*node*/, const Gpu&) const { return std::nullopt; }

  // About its operands.

  /// A value equal to `node`, made by an anchor whose operands lie as this family needs them. Null,
  /// if there is no such form.
  virtual Value lay_out(Builder&, Value node) const { return node; }
  /// Whether a node has that form, whichever family has laid it out.
  virtual bool is_laid_out(Value /*node*/) const { return true; }
  /// Whether a matmul's weights should be stored K-major, and whether they can stay quantised.
  virtual bool prefers_k_major_weights() const { return false; }
  virtual bool reads_packed_weights() const { return false; }
  virtual bool can_read(Value node, int operand, const StridedView& view) const {
    return view == dense_view(node->inputs[operand]);
  }

  // About fusion. What one family takes, the others run as launches of their own.

  virtual bool takes_residual(Value /*node*/) const { return false; }
  virtual bool takes_epilogue(const Anchor&, const FusedEpilogue&, bool /*is_only_reader*/,
                              const Gpu&) const {
    return false;
  }
  /// Whether the epilogues that it has taken are so slow that a launch of their own may be faster.
  virtual bool may_gain_without_epilogues(StepBuilder&, const FusedOp&) const { return false; }
  virtual bool takes_prologue(const Anchor&, const kernel::Kernel&, const Gpu&) const {
    return false;
  }
  /// Whether its kernel for `producer` can go on to run `consumer`.
  virtual bool can_pair(const FusedOp& /*producer*/, const FusedOp& /*consumer*/,
                        const Gpu&) const {
    return false;
  }
  /// Whether that kernel is the better choice at every size.
  virtual bool always_pairs(const Gpu&) const { return true; }

  // About launches.

  /// `op` has only what this family has taken. There may be no variant.
  virtual Variants variants(StepBuilder& b, const FusedOp& op) const = 0;
  /// For an op whose producer is this family's.
  virtual Variants pair_variants(StepBuilder&, const FusedOp& /*op*/) const { return {}; }
};

#define KERNEL_FAMILY(name) const KernelFamily& name##_family();
#include "targets/cuda/codegen/families.def"
#undef KERNEL_FAMILY

/// The one object of a family's class.
template <class Family>
const KernelFamily& instance_of() {
  static const Family family;
  return family;
}

}  // namespace kiln::cuda
