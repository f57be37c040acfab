// The C++ interface, in terms of the engine's own types.

#include "graphkiln/graphkiln.hpp"

#include <deque>

#include "generate/generation.h"
#include "model/metadata.h"
#include "program/compile.h"
#include "program/custom_operators.h"
#include "program/saved_file.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/progress.h"
#include "support/text.h"
#include "support/version.h"
#include "tools/inputs.h"

namespace graphkiln {
namespace {

using kiln::mapped, kiln::reject;

kiln::DType inward(DType dtype) { return kiln::dtype_from_onnx(static_cast<int>(dtype)); }
DType outward(kiln::DType dtype) { return static_cast<DType>(kiln::onnx_code(dtype)); }

kiln::Tensor inward(const Tensor& tensor) {
  return kiln::Tensor::at(tensor.data(), tensor.device(), inward(tensor.dtype()), tensor.shape(),
                          std::make_shared<Tensor>(tensor));
}

Tensor outward(const kiln::Tensor& tensor) {
  return {outward(tensor.dtype()), tensor.shape(), tensor.bytes().data(), tensor.device(),
          tensor.owner()};
}

TensorInfo outward(const kiln::onnx::ValueInfo& value) {
  TensorInfo info{value.name};
  if (value.kind != kiln::onnx::ValueInfo::Tensor) return info;
  info.dtype = outward(value.dtype);
  if (value.shape)
    info.shape = mapped(*value.shape, [](const kiln::onnx::Axis& axis) {
      return TensorInfo::Dimension{axis.size.value_or(-1), axis.size ? "" : axis.label};
    });
  return info;
}

Attributes outward(const kiln::onnx::Attributes& attributes) {
  Attributes result;
  for (const auto& [name, attribute] : attributes) {
    const auto convert = [&, &key = name]<class T>(const T& value) -> Attribute {
      if constexpr (std::is_same_v<T, kiln::Tensor>) {
        return outward(value.cloned());
      } else if constexpr (std::is_constructible_v<Attribute, T>) {
        return value;
      } else {
        reject("the attribute '{}' is of a kind that a custom operator cannot take", key);
      }
    };
    result[name] = std::visit(convert, attribute);
  }
  return result;
}

template <class Range>
auto all_outward(const Range& items) {
  return mapped(items, [](const auto& item) { return outward(item); });
}

kiln::RegisteredOperator::Kernel inward(const std::function<void(const OperatorCall&)>& kernel) {
  if (!kernel) return {};
  return [kernel](const kiln::Sequence& inputs, const kiln::Sequence& outputs,
                  const kiln::onnx::Attributes& attributes, void* stream) {
    kernel({all_outward(inputs), all_outward(outputs), outward(attributes), stream});
  };
}

/// A member that still has its default is left out, so that a saved program can supply it.
kiln::Request inward(const Options& options) {
  kiln::Request request;
  const auto set = [&](std::string_view name, const auto& value) {
    request.set(name, fmt::format("{}", value));
  };
  const auto set_entries = [&](std::string_view name, const auto& entries) {
    for (const auto& [key, value] : entries) set(name, fmt::format("{}={}", key, value));
  };
  if (!options.target.empty()) set("target", options.target);
  if (!options.precision.empty()) set("precision", options.precision);
  set_entries("fixed_dims", options.fixed_dims);
  if (options.device != 0) set("device", options.device);
  if (options.threads != 0) set("threads", options.threads);
  if (options.memory_limit) set("memory_limit", *options.memory_limit);
  for (const auto& folder : options.external_data_folders) set("external_data_folders", folder);
  if (options.timeout) set("timeout", *options.timeout);
  if (!options.check_overflow) set("check_overflow", false);
  for (const auto& pass : options.disable_passes) set("disable_passes", pass);
  set_entries("use", options.use);
  if (options.exhaustive_tune) set("exhaustive_tune", true);
  if (options.seed) set("seed", *options.seed);
  if (!options.padded_outputs.empty()) set("padded_outputs", options.padded_outputs);
  if (options.batch_invariant) set("batch_invariant", true);
  for (const auto& [name, value] : options.by_name) request.set(name, value);
  return request;
}

kiln::generate::Settings inward(const GenerationOptions& options) {
  kiln::generate::Settings settings{.max_new_tokens = options.max_new_tokens,
                                    .temperature = options.temperature,
                                    .top_p = options.top_p,
                                    .top_k = options.top_k,
                                    .seed = options.seed,
                                    .logprobs = options.logprobs};
  for (const auto& [name, value] : options.settings) settings.set(name, value);
  return settings;
}

}  // namespace

void Options::set(const std::string& name, const std::string& value) {
  kiln::Request().set(name, value);  // So that a mistake shows here, and not when compiling.
  by_name.emplace_back(name, value);
}

Tensor::Tensor(DType dtype, Shape shape)
    : Tensor(outward(kiln::Tensor(inward(dtype), std::move(shape)))) {}

Tensor::Tensor(DType dtype, Shape shape, const void* data, int device,
               const std::shared_ptr<const void>& owner)
    : dtype_(outward(inward(dtype))),
      shape_(std::move(shape)),
      device_(device),
      data_(owner, data) {
  if (size() > 0 && !data)
    reject("a tensor of the shape {} needs data, found null", kiln::bracketed(shape_));
  if (device < kHost) reject("{} is not a device", device);
}

std::size_t Tensor::size() const { return kiln::count_of(shape_); }

void Tensor::require(DType dtype, std::size_t count) const {
  if (dtype != dtype_) reject("the elements are {}, not {}", inward(dtype_), inward(dtype));
  if (count != size())
    reject("the shape {} needs {} elements, found {}", kiln::bracketed(shape_), size(), count);
}

struct Program::State {
  std::unique_ptr<const kiln::Program> program;
  std::vector<TensorInfo> inputs = all_outward(program->signature().inputs),
                          outputs = all_outward(program->outputs());
  std::vector<TensorInfo> overridable_inputs = all_outward(program->model().overridable);
  Metadata metadata = kiln::onnx::metadata_of(program->model());
};

struct ProgramFactory {
  __attribute__((visibility("hidden"))) static Program make(
      const std::function<kiln::Source(const kiln::CompileOptions&)>& read,
      const Options& options) {
    const kiln::Request request = inward(options);
    const kiln::ProgressListener listener(options.progress);
    const kiln::Source source = read(request.options());
    return Program(std::make_shared<Program::State>(kiln::compile(source, request)));
  }
};

Tensors Program::run(const Tensors& inputs, const RunOptions& options) const {
  const kiln::Program& program = *state_->program;
  kiln::NamedData data;
  kiln::RunSettings placing{.deadline = {options.timeout, options.is_cancelled}};
  std::optional<void*> stream;
  for (const auto& [name, tensor] : inputs) {
    data[name] = inward(tensor);
    if (tensor.device() == kHost) continue;
    stream = options.stream;
    placing.stays_on_device = true;
  }
  for (const auto& [name, tensor] : options.outputs) {
    placing.outputs[name] = inward(tensor);
    if (tensor.device() != kHost) stream = options.stream;
  }
  if (options.allocate) {
    placing.allocate = [&](const std::string& name, kiln::DType dtype, const Shape& shape) {
      const Tensor made = options.allocate(name, {outward(dtype), shape});
      if (made.dtype() != outward(dtype) || made.shape() != shape)
        reject("the buffer for the output '{}' must be {} {}, found {}", name, dtype,
               kiln::bracketed(shape), inward(made).describe());
      return inward(made);
    };
  }
  const std::vector<kiln::Datum> results = program.run(std::move(data), placing, stream);
  Tensors outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = state_->outputs[i].name;
    if (std::holds_alternative<kiln::SharedSequence>(results[i]))
      reject("the output '{}' is a sequence, which only Python and the driver can return", name);
    if (const auto* tensor = std::get_if<kiln::Tensor>(&results[i]))
      outputs[name] = outward(*tensor);
  }
  return outputs;
}

const std::vector<TensorInfo>& Program::inputs() const { return state_->inputs; }
const std::vector<TensorInfo>& Program::overridable_inputs() const {
  return state_->overridable_inputs;
}
const std::vector<TensorInfo>& Program::outputs() const { return state_->outputs; }
const Metadata& Program::metadata() const { return state_->metadata; }
std::string Program::target() const {
  return std::string(name_of(state_->program->options().target));
}

void Program::warm_up(const std::map<std::string, std::int64_t>& sizes) const {
  kiln::warm_up(*state_->program, sizes, {});
}
void Program::trim() const { state_->program->backend().trim(); }
void Program::save(const std::string& path) const { kiln::save(*state_->program, path); }

Program compile(const std::string& path, const Options& options) {
  return ProgramFactory::make([&](const auto& own) { return kiln::read_source(path, own); },
                              options);
}

Program compile_bytes(std::string_view model, const Options& options) {
  return ProgramFactory::make([&](const auto& own) { return kiln::source_from_bytes(model, own); },
                              options);
}

Program load(const std::string& path, const Options& options) {
  return ProgramFactory::make([&](const auto& own) { return kiln::read_saved(path, own); },
                              options);
}

struct Generator::State {
  std::shared_ptr<const kiln::generate::Generator> generator;
};

struct Generation::State {
  std::unique_ptr<kiln::generate::Generation> generation;
  std::deque<kiln::generate::Token> ready;
  std::atomic<bool> is_cancelled = false;
};

Generator::Generator(const std::string& path, const Options& options) {
  const kiln::Request request = inward(options);
  const kiln::ProgressListener listener(options.progress);
  const kiln::generate::Exported files(path);
  state_ = std::make_shared<State>(std::make_shared<kiln::generate::Generator>(
      files, kiln::read_source(files.decoder, request.options()), request));
}

Generation Generator::generate(const std::vector<std::vector<std::int64_t>>& prompts,
                               const GenerationOptions& options) const {
  kiln::NamedTensors inputs;
  for (const auto& [name, tensor] : options.inputs) {
    if (tensor.device() != kHost) reject("the input '{}' must be on the host", name);
    inputs[name] = inward(tensor);
  }
  auto generation = std::make_unique<kiln::generate::Generation>(state_->generator, prompts, inputs,
                                                                 inward(options));
  for (const std::string& text : generation->warnings())
    kiln::log_text(kiln::LogLevel::Warning, text);
  return Generation(std::make_shared<Generation::State>(std::move(generation)));
}

std::optional<Token> Generation::next() {
  auto& ready = state_->ready;
  if (ready.empty()) std::ranges::move(state_->generation->next(), std::back_inserter(ready));
  if (ready.empty() || state_->is_cancelled) return std::nullopt;
  const kiln::generate::Token own = std::move(ready.front());
  ready.pop_front();
  return Token{own.row,     own.id,        static_cast<Ending>(own.ending),
               own.logprob, own.likeliest, own.segment};
}

void Generation::cancel() const {
  state_->is_cancelled = true;
  state_->generation->cancel();
}

void register_operator(const std::string& domain, const std::string& name,
                       const CustomOperator& definition) {
  kiln::RegisteredOperator own{{}, inward(definition.host), inward(definition.device)};
  if (definition.shapes) {
    own.output_types = [shapes = definition.shapes](const std::vector<kiln::ConcreteType>& inputs,
                                                    const kiln::onnx::Attributes& attributes) {
      const auto given = mapped(inputs, [](const kiln::ConcreteType& x) {
        return TensorType{outward(x.dtype), x.shape};
      });
      return mapped(shapes(given, outward(attributes)), [](const TensorType& x) {
        return kiln::ConcreteType{inward(x.dtype), x.shape};
      });
    };
  }
  kiln::register_custom_operator(domain, name, std::move(own));
}

void set_log_callback(const std::function<void(LogLevel, std::string_view)>& callback) {
  if (!callback) return kiln::set_log_sink({});
  kiln::set_log_sink([callback](kiln::LogLevel level, std::string_view message) {
    callback(static_cast<LogLevel>(level), message);
  });
}

const char* version() { return kiln::version(); }

}  // namespace graphkiln
