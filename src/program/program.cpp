#include "program/program.h"

#include "model/overriding.h"
#include "program/host_operators.h"
#include "support/algorithm.h"
#include "support/machine.h"
#include "support/text.h"
#include "targets/cpu/backend.h"
#include "targets/cuda/runtime/backend.h"
#include "targets/ref/interpreter.h"

namespace kiln {

std::unique_ptr<Backend> backend_for(const CompileOptions& options, BlobStore& kernels) {
  // The system would promise more memory than it has, and kill the process later.
  const int64_t available = options.target == Target::Gpu ? INT64_MAX : usable_bytes();
  const Budget budget = options.shared_budget.value_or(
      Budget(std::min(options.memory_limit.value_or(INT64_MAX), available)));
  if (options.target == Target::Ref) return ref::make_backend(budget);
  if (options.target == Target::Cpu)
    return cpu::make_backend(options.passes, options.threads, budget,
                             options.precision == Precision::Bf16);
  return cuda::make_backend(cuda::open_device(options.device),
                            {.passes = options.passes,
                             .allows_tf32 = options.precision == Precision::Tf32,
                             .matmul = options.matmul,
                             .tunes = options.exhaustive_tune,
                             .batch_invariant = options.batch_invariant},
                            budget, kernels);
}

namespace {

bool overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.bytes().data()); };
  return a.device() == b.device() &&
         std::max(start(a), start(b)) <
             std::min(start(a) + a.bytes().size(), start(b) + b.bytes().size());
}

/// Finds each output its place, once. Those that are made for the run count until it ends, when
/// they become the caller's.
class Delivery {
 public:
  Delivery(const onnx::Model& model, const RunSettings& options, const RunValues& inputs,
           Backend& backend)
      : model_(model),
        options_(options),
        session_(inputs.session),
        backend_(backend),
        placed_(model.outputs.size()) {
    for (const auto& [name, buffer] : options.outputs) {
      if (position_of(name) == placed_.size())
        reject("there is no output '{}'; the outputs are {}", name,
               bracketed(names_of(model.outputs)));
      if (!buffer.is_on_host() && buffer.device() != session_.device())
        reject("the buffer for the output '{}' is on GPU {}, where the program does not run", name,
               buffer.device());
      for (const auto& [other, datum] : inputs.data) require_apart(name, other, tensors_in(datum));
      for (const auto& [other, tensor] : options.outputs) {
        if (other != name) require_apart(name, other, {&tensor, 1});
      }
    }
  }

  std::optional<Tensor> place(const std::string& name, DType dtype, const Extents& shape) {
    const size_t position = position_of(name);
    if (position == placed_.size()) return std::nullopt;
    PlacedOutput& placed = placed_[position];
    if (const auto given = options_.outputs.find(name); given == options_.outputs.end()) {
      placed.tensor = &placed.made.emplace(allocate(name, dtype, shape));
    } else if (given->second.dtype() == dtype && given->second.shape() == shape) {
      placed.tensor = &given->second;
    } else {
      reject("the buffer for the output '{}' must be {} {}, found {}", name, dtype,
             bracketed(shape), given->second.describe());
    }
    return *placed.tensor;
  }

  /// Copies an output that no graph has put in its place.
  void deliver(const std::string& name, Datum& datum) {
    if (const Tensor* placed = placed_[position_of(name)].tensor) {
      // A Loop that read it may have left its own copy on the device.
      if (std::get<Tensor>(datum).device() != placed->device()) datum = *placed;
    } else if (auto* tensor = std::get_if<Tensor>(&datum)) {
      *tensor = session_.filled(place(name, tensor->dtype(), tensor->shape()).value(), *tensor);
    } else if (options_.outputs.contains(name)) {
      reject("the output '{}' is {}, and cannot go into a buffer", name, describe(datum));
    } else if (std::holds_alternative<SharedSequence>(datum)) {
      datum = mapped(tensors_in(datum), [&](const Tensor& item) {
        return session_.filled(allocate(name, item.dtype(), item.shape(), true), item);
      });
    }
  }

 private:
  struct PlacedOutput {
    const Tensor* tensor = nullptr;  ///< The caller's buffer, or the next one.
    std::optional<Tensor> made;
  };

  /// The number of outputs, for a name that is none of them.
  size_t position_of(const std::string& name) const {
    return std::ranges::find(model_.outputs, name, &onnx::ValueInfo::name) - model_.outputs.begin();
  }

  Tensor allocate(const std::string& name, DType dtype, const Extents& shape,
                  bool is_item = false) {
    if (!options_.allocate && options_.stays_on_device && session_.device() != kHost)
      return backend_.allocate(dtype, shape);
    const int64_t bytes = checked_multiply(count_of(shape), size_of(dtype));
    session_.budget.require_room(bytes);
    Tensor tensor =
        options_.allocate ? options_.allocate(name, dtype, shape) : Tensor(dtype, shape);
    // A tensor that a GPU sends to the host is counted already, where it lies on the device. A
    // sequence may list one of those many times.
    if (is_item || tensor.device() == session_.device()) session_.budget.add_to(outputs_, bytes);
    return tensor;
  }

  void require_apart(const std::string& name, const std::string& other,
                     std::span<const Tensor> tensors) const {
    for (const Tensor& tensor : tensors) {
      if (overlap(options_.outputs.at(name), tensor))
        reject("the buffer for the output '{}' overlaps '{}'", name, other);
    }
  }

  const onnx::Model& model_;
  const RunSettings& options_;
  Session& session_;
  Backend& backend_;
  std::vector<PlacedOutput> placed_;  ///< For each output.
  Budget::Charge outputs_;
};

}  // namespace

void (*planted_fault)(Session&, const plan::FinishedStep&) = nullptr;

Program::Program(std::shared_ptr<const onnx::Model> model, CompileOptions options,
                 const BlobStore::Blobs& kernels, InputRanges input_ranges)
    : model_(std::move(model)),
      options_(std::move(options)),
      kernels_(kernels),
      input_ranges_(std::move(input_ranges)),
      backend_(backend_for(options_, kernels_)),
      dense_forms_(backend_->budget.charge(model_->expanded_bytes)),
      toolchain_(within(model_->source,
                        [&] { return Toolchain(*model_, options_, *backend_, wide_nodes_); })),
      routine_(within(model_->source, [&] {
        return while_unchanged(model_->files(), [&] {
          return std::make_unique<Routine>(toolchain_, work_of(*model_),
                                           signature_of(*model_, options_));
        });
      })) {}

struct Program::Variant {
  Variant(std::shared_ptr<const onnx::Model> own, const CompileOptions& options, Backend& backend,
          WideNodes& wide_nodes)
      : model(std::move(own)),
        toolchain(*model, options, backend, wide_nodes),
        routine(toolchain, work_of(*model), signature_of(*model, options)) {}

  std::shared_ptr<const onnx::Model> model;
  Toolchain toolchain;
  Routine routine;
};

std::shared_ptr<const Program::Variant> Program::variant_for(const NamedData& inputs) const {
  const std::vector<std::string> names = overridden_by(*model_, inputs);
  if (names.empty()) return nullptr;
  wait_interruptibly([&] { return variants_mutex_.try_lock(); });
  const std::scoped_lock lock(std::adopt_lock, variants_mutex_);
  return variants_.get(names, [&] {
    auto variant = while_unchanged(model_->files(), [&] {
      return std::make_shared<Variant>(without_defaults(model_, names), options_, *backend_,
                                       wide_nodes_);
    });
    // The model's file may have been rewritten since it was opened.
    require_unchanged(mapped(variant->model->initializers,
                             [](const auto& weight) { return weight.second.bytes(); }));
    return variant;
  });
}

Signature Program::signature_for(const NamedData& inputs) const {
  return signature_of(*without_defaults(model_, overridden_by(*model_, inputs)), options_);
}

std::vector<Datum> Program::run(NamedData inputs, const RunSettings& options,
                                std::optional<void*> stream) const {
  try {
    const std::unique_ptr<Session> session = open(stream);
    std::vector<Datum> outputs = run(*session, std::move(inputs), options);
    within(model_->source, [&] { session->finish(); });
    return outputs;
  } catch (const OverBudget&) {
    backend_->trim();  // What this run has left for reuse would crowd out the next.
    throw;
  }
}

std::unique_ptr<Session> Program::open(std::optional<void*> stream) const {
  std::unique_ptr<Session> session = backend_->open(stream);
  if (planted_fault) session->watchers.emplace_back(planted_fault);
  return session;
}

std::vector<Datum> Program::run(Session& session, NamedData inputs,
                                const RunSettings& options) const {
  const Watchdog watchdog(options.deadline);
  return within(model_->source, [&] {
    std::erase_if(inputs, [&](const auto& input) {
      return std::holds_alternative<Nothing>(input.second) &&
             find_overridable(*model_, input.first);
    });
    const std::shared_ptr<const Variant> variant = variant_for(inputs);
    const Routine& routine = variant ? variant->routine : *routine_;
    RunValues values{std::move(inputs), session};
    admit_inputs(routine.signature(), values);
    Delivery delivery(*model_, options, values, *backend_);
    routine.run(values, [&](const auto&... request) { return delivery.place(request...); });
    return mapped(model_->outputs, [&](const onnx::ValueInfo& output) {
      Datum& datum = values.data.at(output.name);
      delivery.deliver(output.name, datum);
      return datum;
    });
  });
}

std::variant<Segment, Unknowns> import_model(const onnx::Model& model, const Signature& signature) {
  return while_unchanged(model.files(), [&] {
    return Translator(model, is_host_operator).translate(work_of(model), signature);
  });
}

}  // namespace kiln
