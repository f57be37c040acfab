#pragma once

#include <atomic>
#include <mutex>

#include "program/options.h"
#include "import/importer.h"
#include "support/lru_cache.h"
#include "targets/executable.h"

namespace kiln {

/// The graph that `options` would have a target run.
Graph prepare_graph(const Graph& imported, const CompileOptions& options);

/// A model that is compiled for every size of its inputs. Threads may share it.
///
/// One graph serves almost every model. A special case is compiled when it is first met, where an
/// input's value decides a rank or an axis, or two open sizes differ because one is broadcast.
class Program {
 public:
  Program(std::shared_ptr<const onnx::Model> model, CompileOptions options);

  /// A run whose inputs are on the device.
  struct Staged {
    std::shared_ptr<const Executable> executable;
    std::vector<Tensor> inputs;
    std::unique_ptr<Run> run;
  };

  /// The outputs, in the model's order.
  std::vector<Tensor> run(const NamedTensors& inputs) const;
  Staged stage(const NamedTensors& inputs) const;

  const onnx::Model& model() const { return *model_; }
  const std::shared_ptr<const onnx::Model>& shared_model() const { return model_; }
  const CompileOptions& options() const { return options_; }
  const Signature& signature() const { return signature_; }
  /// The general case as it was imported, or null if every case is special.
  const Graph* graph() const { return std::get_if<Graph>(&general_->imported); }
  int kernels_compiled() const { return kernels_compiled_; }

 private:
  struct Case {
    std::variant<Graph, Unknowns> imported;
    std::shared_ptr<const Executable> executable;
  };

  std::shared_ptr<const Case> compile(const Signature& signature) const;
  std::shared_ptr<const Case> special_case(const Signature& signature) const;
  Staged stage_arranged(std::vector<Tensor> inputs) const;

  std::shared_ptr<const onnx::Model> model_;
  CompileOptions options_;
  Signature signature_;
  mutable std::atomic<int> kernels_compiled_ = 0;
  std::shared_ptr<const Case> general_;
  mutable std::mutex mutex_;
  mutable LruCache<std::string, std::shared_ptr<const Case>> special_;
};

}  // namespace kiln
