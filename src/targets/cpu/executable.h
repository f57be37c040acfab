#pragma once

#include "plan/binding.h"
#include "targets/backend.h"
#include "targets/cpu/lower.h"
#include "targets/cpu/memory.h"

namespace kiln::cpu {

/// Where the buffers of a run are. It keeps its memory from one run to the next.
class Workspace {
 public:
  explicit Workspace(const Budget& budget) : budget_(budget) {}

  /// Places the temporaries, and the caller's tensors. Those that are not aligned get stand-ins.
  void place(const plan::Plan& plan, const plan::Binding& binding,
             const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);
  /// Runs the steps, and fills the outputs that had stand-ins. A session may time and watch them.
  void run(const TaskPlan& lowered, const plan::Binding& binding,
           const std::vector<Tensor>& outputs, Team& team, Session* session);

  void reserve(int64_t bytes);
  int64_t bytes() const { return bytes_; }

  std::vector<char*> buffers;
  std::atomic<bool> overflowed = false;  ///< Kernels that check for float16 overflow set it.

 private:
  const Budget& budget_;
  std::shared_ptr<char> arena_;
  int64_t bytes_ = 0;
  Extents sizes_;  // Those of a binding, and the device sizes that the run has computed so far.
};

struct CpuExecutable final : Executable {
  CpuExecutable(const Graph& optimised, const PassSet& passes, Arithmetic arithmetic,
                const Budget& budget, WeightStore& store, Team& team);

  std::vector<std::string> unfused() const override { return unfused_attentions; }

  const int64_t serial;  ///< Unlike its address, no later one has it.
  std::vector<std::string> unfused_attentions;
  TaskPlan lowered;
  std::map<int, std::shared_ptr<void>> weights;  ///< By buffer.
  bool has_overflowed_weights = false;
};

}  // namespace kiln::cpu
