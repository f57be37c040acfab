#pragma once

#include "kernel/epilogue_map.h"

/// Fusion: which nodes of a graph run together, as one step of a plan.
namespace kiln::kernel {

/// A pointwise kernel that runs on an anchor's result before that reaches memory.
struct FusedEpilogue {
  const Kernel* kernel;
  std::optional<EpilogueMap> map;  ///< Nothing, if it does not read the result as a matrix.
};

/// Either an anchor with what is fused around it, or generated kernels that share a launch.
struct FusedOp {
  const Anchor* anchor = nullptr;
  /// Of an attention or a block mask: what computes the terms of its score_mod.
  const Kernel* terms = nullptr;
  /// What makes the anchor's first operand, which nothing else reads. It has one of these at most.
  const Kernel* prologue = nullptr;
  std::shared_ptr<const FusedOp> producer;
  std::vector<FusedEpilogue> epilogues;
  bool stores_anchor = true;  ///< False where nothing but the epilogues reads its result.

  /// Where there is no anchor. None of them reads another.
  std::vector<const Kernel*> kernels;

  std::string name;
  Values members;

  /// The one value that it stores, if it has an anchor and stores no more.
  Value only_result() const;
};

/// What fusion asks of a target.
class FusionRules : public GroupingRules {
 public:
  /// Whether pointwise kernels that come one after another share a launch.
  bool shares_launches = false;
  /// Whether generated kernels look for float16 overflow.
  bool checks_overflow = false;

  virtual bool takes_epilogue(const Anchor&, const FusedEpilogue&, bool is_only_reader) const = 0;
  virtual bool takes_prologue(const Anchor&, const Kernel&) const { return false; }
  /// Whether a kernel that reduces may share a launch with a neighbour that does so too.
  virtual bool is_light_reduction(const Kernel&) const { return false; }
  /// Whether one kernel can run both, where `consumer` alone reads the result of `producer`.
  virtual bool can_pair(const FusedOp& /*producer*/, const FusedOp& /*consumer*/) const {
    return false;
  }
};

/// A graph, cut into the steps of its plan. The graph must outlive it.
class FusedGraph {
 public:
  FusedGraph(const Graph& graph, const FusionRules& rules);
  FusedGraph(const FusedGraph&) = delete;
  FusedGraph& operator=(const FusedGraph&) = delete;
  ~FusedGraph() = default;

  /// In an order in which they can run.
  const std::vector<FusedOp>& ops() const { return ops_; }
  /// For each node, whether it has a buffer.
  const std::vector<bool>& is_stored() const { return partition_.is_stored; }

 private:
  Partition partition_;
  std::vector<Kernel> kernels_;  // One for each group.
  std::vector<FusedOp> ops_;
};

}  // namespace kiln::kernel
