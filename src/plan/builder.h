#pragma once

#include "kernel/kernel.h"
#include "plan/plan.h"

namespace kiln::plan {

/// Gives each stored node of a graph a buffer, and collects steps, noting what each one touches.
class PlanBuilder {
 public:
  PlanBuilder(const Graph& graph, const std::vector<bool>& is_stored, bool reuses_buffers);

  /// The one between begin_step() and end_step().
  Step step;

  /// `members` are all the nodes that it computes.
  void begin_step(const std::string& name, const Values& members);
  void end_step();

  /// `offset` counts elements.
  Address read(Value stored, const Dim& offset = 0);
  Address write(Value stored);
  /// Where the value lies of the device size that an op::SegmentIds defines. It is an int64.
  Address read_device_size(Value segment_ids);
  /// For what the step does not count as reading or writing.
  Address address_of(Value stored) const { return {buffer_of_[stored->id], 0}; }
  /// Takes a value out of what the step reads and writes, as no other step sees it. Returns its
  /// buffer.
  int keep_within_step(Value stored);
  Address scratch(const Dim& bytes);
  /// The same, for a way to run the step that lists it in its Needs.
  Address spare(const Dim& bytes);
  /// Lets the results of `kernel` take the places of its inputs, should it be the last to read
  /// them.
  void allow_overwriting(const kernel::Kernel& kernel);

  /// Adds a copy for each output that could not be stored in its own buffer.
  Plan finish() &&;

 protected:
  const Graph& graph_;
  Plan plan_;
  std::vector<int> buffer_of_;

 private:
  Value part_touched(Value member, int buffer) const;

  std::vector<Aliases> aliases_;
  Values members_;
  std::vector<std::pair<int, int>> copies_;  // From a buffer, and to one.
};

}  // namespace kiln::plan
