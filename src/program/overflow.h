#pragma once

#include <mutex>

#include "model/model.h"
#include "program/compiled_graph.h"
#include "support/algorithm.h"
#include "targets/backend.h"

/// What a program does when a value that it narrowed to float16 overflows. See docs/precision.md.
namespace kiln {

/// Whether `options` narrow float32 work of `imported`, giving `prepared`, and want that checked.
bool needs_overflow_check(const Graph& imported, const Graph& prepared,
                          const CompileOptions& options);

/// Whether the session meets an overflow in `work`, which must wait for what it queues. An error is
/// then dropped, as an index that comes of an overflow may be bad through no fault of the caller's.
bool overflows_in(Session& session, const std::function<void()>& work);

/// Calls `compile`, long after the model's files were opened, and makes sure that it has read the
/// weights that they had then.
template <class Compile>
auto with_original_weights(const onnx::Model& model, const Compile& compile) {
  auto compiled = while_unchanged(model.files(), compile);
  require_unchanged(mapped(model.files(), [](const Bytes& file) { return file.view; }));
  return compiled;
}

/// The greatest finite magnitude that a value had, and the ONNX node that answers for it.
struct NodePeak {
  std::string node;
  double magnitude;
};

/// The nodes that a program keeps in float32. They only ever grow. Threads may share it.
class WideNodes {
 public:
  WideNodes(std::string source, NodeNames names)
      : source_(std::move(source)), names_(std::move(names)) {}

  NodeNames names() const;
  /// Adds the nodes that come near the end of float16's range.
  void add_large(const std::vector<NodePeak>& peaks);
  /// The same, with a warning, but only if one that is not yet wide has really overflowed.
  void add_if_overflowing(const std::vector<NodePeak>& peaks);

 private:
  void insert_large(const std::vector<NodePeak>& peaks);

  std::string source_;
  mutable std::mutex mutex_;
  NodeNames names_;
};

/// A float32 graph that also measures each value that narrowing it would round.
class Probe {
 public:
  Probe(const Graph& wide, const NodeNames& wide_nodes, Backend& backend);

  /// Fills `outputs` as the graph itself would. The peaks are in the graph's order.
  std::vector<NodePeak> run(Session& session, SizeValues sizes, const std::vector<Tensor>& inputs,
                            std::vector<Tensor> outputs) const;

 private:
  std::shared_ptr<const Executable> executable_;
  std::vector<std::pair<std::string, int>> measured_;  ///< Nodes, with the numbers of their peaks.
  int peaks_ = 0;
};

/// A graph that runs in float16 as far as its values allow. Threads may share it.
///
/// Its kernels raise a flag on any overflow. The run is then repeated in float32, which shows every
/// value that is too large at once, and the graph is compiled again with those kept wide. That
/// would change the bits of later runs, so under batch_invariant an overflow is an error instead.
class GuardedGraph {
 public:
  /// Compiles a prepared graph with checks.
  using Compile = std::function<std::shared_ptr<const CompiledGraph>(const Graph&)>;

  /// `prepared` is what `options` make of `imported`.
  GuardedGraph(Graph imported, const Graph& prepared, const CompileOptions& options,
               const onnx::Model& model, Backend& backend, WideNodes& wide_nodes, Compile compile);

  /// As Session::run, but it waits for the work.
  void run(Session& session, SizeValues sizes, const std::vector<Tensor>& inputs,
           const std::vector<Tensor>& outputs) const;

 private:
  std::shared_ptr<const CompiledGraph> executable() const;
  std::shared_ptr<const Probe> probe() const;
  /// Whether there is a wider executable than `tried`, once all the wide nodes are heeded.
  bool widen(const CompiledGraph& tried) const;

  Graph imported_;
  const onnx::Model& model_;
  Backend& backend_;
  WideNodes& wide_nodes_;
  Compile compile_;
  const bool calibrates_, batch_invariant_;
  mutable std::mutex mutex_;
  mutable CompileOptions options_;  ///< With the wide nodes of the executable.
  mutable std::shared_ptr<const CompiledGraph> executable_;
  mutable std::shared_ptr<const Probe> probe_;
};

}  // namespace kiln
