#pragma once

#include <atomic>
#include <mutex>

#include "program/options.h"
#include "program/overflow.h"
#include "program/signature.h"
#include "support/lru_cache.h"

namespace kiln {

class Routine;

/// The graph that `options` would have a target run.
Graph prepare_graph(const Graph& imported, const CompileOptions& options);

/// What the routines of one program share.
class Toolchain {
 public:
  Toolchain(const onnx::Model& model, const CompileOptions& options, Backend& backend,
            WideNodes& wide_nodes);
  ~Toolchain();

  /// Runs a subgraph of `owner`. `outer` holds what it captures.
  std::vector<Datum> call(const onnx::ModelNode& owner, const onnx::ModelGraph& body,
                          std::vector<Datum> arguments, const RunValues& outer);

  /// What that call would return, as far as that shows without running anything.
  std::vector<onnx::ValueInfo> describe_call(const onnx::ModelNode& owner,
                                             const onnx::ModelGraph& body,
                                             std::vector<Datum> arguments,
                                             const RunValues& outer) const;

  /// Of all the graphs compiled so far: see Executable.
  std::vector<std::string> unfused() const;
  std::vector<std::string> sources() const;
  /// The same for CompiledGraph::remarks().
  std::vector<std::string> padding() const;

 private:
  friend class Routine;

  std::shared_ptr<const CompiledGraph> compile(const Graph& prepared, bool checks_overflow);
  std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow);
  /// The next value of kDrawInput: a uint64 for the nodes with a seed, and one for the others.
  Tensor next_draw();
  RunValues inputs_of(const onnx::ModelNode& owner, const onnx::ModelGraph& body,
                      std::vector<Datum> arguments, const RunValues& outer) const;
  const Routine& routine_of(const onnx::ModelNode& owner, const onnx::ModelGraph& body);

  const onnx::Model& model_;
  const CompileOptions& options_;
  Backend& backend_;
  WideNodes& wide_nodes_;
  Translator translator_;
  std::atomic<uint64_t> draws_ = 0;
  mutable std::mutex mutex_;
  std::vector<std::string> unfused_, padding_;
  std::vector<std::weak_ptr<const Executable>> executables_;
  std::map<const onnx::ModelGraph*, std::unique_ptr<Routine>> subgraphs_;
};

/// Gives the tensor into which the value with this name must go, if it is the caller's.
using Destinations =
    std::function<std::optional<Tensor>(const std::string& name, DType, const Extents&)>;

/// Some nodes, compiled for every size of their inputs. Threads may share it.
///
/// They run as a graph on the target. Where the host must step in, to branch or to read a size, it
/// does so after that graph, and another routine does the rest.
///
/// One graph serves almost every routine. A special case is compiled when it is first met, where a
/// rank or an axis depends on an input, or two open sizes differ because one is broadcast.
class Routine {
 public:
  Routine(Toolchain& toolchain, Work work, Signature signature);
  ~Routine();

  /// Adds the outputs to `values`.
  void run(RunValues& values, const Destinations& destinations = {}) const;

  const Signature& signature() const { return signature_; }
  /// The general case, or null if every case is special.
  const Segment* segment() const { return std::get_if<Segment>(general_.get()); }
  /// What follows the general case, if anything does.
  const Routine* rest() const;

 private:
  using Import = std::variant<Segment, Unknowns>;
  struct Compiled;

  std::shared_ptr<const Compiled> compile(const std::shared_ptr<const Import>& import) const;
  /// The same during a run, when the model's file may have changed.
  std::shared_ptr<const Compiled> compile_special(
      const std::shared_ptr<const Import>& import) const;
  /// The case that fits these values, and its sizes.
  std::pair<std::shared_ptr<const Compiled>, Extents> choose(const RunValues& values) const;
  void run_graph(const Compiled& compiled, const Extents& sizes, RunValues& values,
                 const Destinations& destinations) const;

  Toolchain& toolchain_;
  Work work_;
  Signature signature_;
  std::shared_ptr<const Import> general_;
  std::shared_ptr<const Compiled> compiled_;
  mutable std::mutex mutex_;
  mutable LruCache<std::string, std::shared_ptr<const Import>> special_imports_;
  mutable LruCache<std::string, std::shared_ptr<const Compiled>> special_cases_;
};

}  // namespace kiln
