#pragma once

#include "program/input_ranges.h"
#include "program/routine.h"
#include "support/blob_store.h"
#include "support/progress.h"

namespace kiln {

struct RunSettings {
  /// Where these outputs must go. They must have the right types and shapes.
  NamedTensors outputs;
  /// Makes the tensors for the others. By default they are on the host.
  std::function<Tensor(const std::string& name, DType, const Extents&)> allocate;
  /// Where there is no such function, whether they are on the program's device instead.
  bool stays_on_device = false;
  Deadline deadline;
};

/// A model that is compiled for every size of its inputs. Threads may share it.
class Program {
 public:
  /// `kernels` are those of a saved program. `input_ranges` are only kept, to be saved again.
  Program(std::shared_ptr<const onnx::Model> model, CompileOptions options,
          const BlobStore::Blobs& kernels = {}, InputRanges input_ranges = {});

  /// The outputs, in the model's order. With a `stream` on a GPU, the work is queued there, and
  /// outputs on the device may not be ready yet.
  std::vector<Datum> run(NamedData inputs, const RunSettings& options = {},
                         std::optional<void*> stream = {}) const;
  /// A session for the next function.
  std::unique_ptr<Session> open(std::optional<void*> stream = {}) const;
  /// The same in an open session, which the caller must finish.
  std::vector<Datum> run(Session& session, NamedData inputs, const RunSettings& options) const;

  const onnx::Model& model() const { return *model_; }
  const std::shared_ptr<const onnx::Model>& shared_model() const { return model_; }
  const CompileOptions& options() const { return options_; }
  Backend& backend() const { return *backend_; }
  const BlobStore& kernels() const { return kernels_; }
  const InputRanges& input_ranges() const { return input_ranges_; }
  std::vector<std::string> unfused() const { return toolchain_.unfused(); }
  std::vector<std::string> padding() const { return toolchain_.padding(); }
  std::vector<std::string> sources() const { return toolchain_.sources(); }
  /// Those of its options, and those that have overflowed float16 since.
  NodeNames wide_nodes() const { return wide_nodes_.names(); }

  const Signature& signature() const { return routine_->signature(); }
  /// The same, followed by the inputs with defaults that `inputs` override.
  Signature signature_for(const NamedData& inputs) const;
  /// With their shapes in terms of the inputs', where those decide them.
  std::vector<onnx::ValueInfo> outputs() const {
    return describe_outputs(*model_, signature(), routine_->segment());
  }
  /// The first graph of the general case as it was imported, or null if every case is special.
  const Graph* graph() const { return routine_->segment() ? &routine_->segment()->graph : nullptr; }
  bool is_one_graph() const { return routine_->segment() && routine_->segment()->is_whole(); }

 private:
  /// The model, compiled with some of its defaults as inputs.
  struct Variant;

  /// Null if `inputs` override no default.
  std::shared_ptr<const Variant> variant_for(const NamedData& inputs) const;

  std::shared_ptr<const onnx::Model> model_;
  CompileOptions options_;
  BlobStore kernels_;
  InputRanges input_ranges_;
  std::unique_ptr<Backend> backend_;
  Budget::Charge dense_forms_;  ///< Of the model's sparse tensors.
  mutable WideNodes wide_nodes_{model_->source, options_.wide_nodes};
  mutable Toolchain toolchain_;
  std::unique_ptr<Routine> routine_;
  mutable std::mutex variants_mutex_;
  /// By the names of the defaults that they override. Each holds its own copy of the weights.
  mutable LruCache<std::vector<std::string>, std::shared_ptr<const Variant>> variants_{4};
};

/// `kernels` must outlive it.
std::unique_ptr<Backend> backend_for(const CompileOptions& options, BlobStore& kernels);

/// For tests alone: the first watcher of every session, which may spoil what steps write.
extern void (*planted_fault)(Session&, const plan::FinishedStep&);

/// The first graph of a model, with nothing compiled.
std::variant<Segment, Unknowns> import_model(const onnx::Model& model, const Signature& signature);

}  // namespace kiln
