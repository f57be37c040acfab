#pragma once

#include "kernel/kernel.h"

namespace kiln::kernel {

/// Groups that run as one step.
struct Bundle {
  const Group* head = nullptr;   ///< A handwritten one, or null.
  const Kernel* bias = nullptr;  ///< The head's own kernel.
  /// What makes the head's first operand, which is then never stored, or null.
  const Kernel* prologue = nullptr;
  /// The same, where that has a head too. Nothing else reads its result.
  std::shared_ptr<const Bundle> leader;
  /// Generated ones, of which none reads another. They are the head's tails if there is a head.
  std::vector<const Kernel*> kernels;
  bool stores_head = true;  ///< False where the tails are all that read it.

  std::string name;
  Values members;

  /// The one value that it stores, if it has a head and stores no more.
  Value only_result() const;
};

struct BundlingOptions {
  /// Whether the kernel of `head` can run `tail` on its results, before they reach memory.
  std::function<bool(const Group& head, const Kernel& tail, bool is_only_reader)> can_finish;
  /// Whether pointwise kernels that come one after another share a launch.
  bool joins_neighbours = false;
  /// Whether the kernel of `head` can run `prologue` on its way to its first operand.
  std::function<bool(const Group& head, const Kernel& prologue)> can_begin;
  /// Whether one kernel can run both, where `second` alone reads the result of `first`.
  std::function<bool(const Bundle& first, const Bundle& second)> can_pair;
};

/// In an order in which they can run. `kernels` are those of `groups`.
std::vector<Bundle> find_bundles(const Graph& graph, const std::vector<Group>& groups,
                                 const std::vector<Kernel>& kernels,
                                 const BundlingOptions& options);

}  // namespace kiln::kernel
