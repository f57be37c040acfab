// The C interface, in terms of the C++ one. No exception leaves it.

#include <array>
#include <cmath>
#include <cstdio>

#include "graphkiln/graphkiln.h"
#include "graphkiln/graphkiln.hpp"
#include "support/error.h"

// NOLINTBEGIN(readability-identifier-naming)
struct graphkiln_tensor : graphkiln::Tensor {};
struct graphkiln_options : graphkiln::Options {};
struct graphkiln_program : graphkiln::Program {};
struct graphkiln_generator : graphkiln::Generator {};
struct graphkiln_generation : graphkiln::Generation {};
// NOLINTEND(readability-identifier-naming)

namespace {

using graphkiln::TensorInfo;

// Of a fixed size, so that reporting an error can never be another.
thread_local std::array<char, 4096> last_error;

template <class Body>
graphkiln_status guarded(const Body& body) {
  const auto report = [](graphkiln_status status, const char* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s", message);
    return status;
  };
  try {
    body();
    return GRAPHKILN_OK;
  } catch (const graphkiln::InputError& error) {
    return report(GRAPHKILN_INPUT_ERROR, error.what());
  } catch (const graphkiln::Cancelled& error) {
    return report(GRAPHKILN_CANCELLED, error.what());
  } catch (const std::exception& error) {
    return report(GRAPHKILN_SYSTEM_ERROR, error.what());
  } catch (...) {
    return report(GRAPHKILN_SYSTEM_ERROR, "a callback threw what is no std::exception");
  }
}

template <class T>
T* present(T* pointer, const char* name) {
  if (!pointer) kiln::reject("the argument '{}' is NULL", name);
  return pointer;
}

template <class Number>
graphkiln_status set_number(graphkiln_options* options, const char* name, Number value) {
  return guarded([&] { present(options, "options")->set(name, fmt::format("{}", value)); });
}

template <class Make>
graphkiln_status make_program(const graphkiln_options* options, graphkiln_program** program,
                              const Make& make) {
  return guarded([&] {
    *present(program, "program") = nullptr;
    *program =
        new graphkiln_program{make(options ? graphkiln::Options(*options) : graphkiln::Options())};
  });
}

const graphkiln_info* handle_of(const std::vector<TensorInfo>& infos, size_t index) {
  return index < infos.size() ? reinterpret_cast<const graphkiln_info*>(&infos[index]) : nullptr;
}

// What only reads a handle answers NULL as it would an empty one.
const TensorInfo& info_of(const graphkiln_info* handle) {
  static const TensorInfo kEmpty;
  return handle ? *reinterpret_cast<const TensorInfo*>(handle) : kEmpty;
}

const TensorInfo::Dimension* dimension_of(const graphkiln_info* handle, size_t axis) {
  const auto& shape = info_of(handle).shape;
  return shape && axis < shape->size() ? &(*shape)[axis] : nullptr;
}

void run(const graphkiln::Program& program, graphkiln_tensor* const* inputs, size_t input_count,
         graphkiln_tensor** outputs, size_t output_count, graphkiln::RunOptions options) {
  const size_t required = program.inputs().size();
  const bool has_each_input =
      input_count == required || input_count == required + program.overridable_inputs().size();
  if (!has_each_input || output_count != program.outputs().size()) {
    kiln::reject("the program has {} inputs and {} outputs, found {} and {}",
                 program.inputs().size(), program.outputs().size(), input_count, output_count);
  }
  graphkiln::Tensors given;
  for (size_t i = 0; i < input_count; ++i) {
    const graphkiln::TensorInfo& input =
        i < required ? program.inputs()[i] : program.overridable_inputs()[i - required];
    if (present(inputs, "inputs")[i]) given[input.name] = *inputs[i];
  }
  for (size_t i = 0; i < output_count; ++i) {
    if (present(outputs, "outputs")[i]) options.outputs[program.outputs()[i].name] = *outputs[i];
  }
  const graphkiln::Tensors results = program.run(given, options);
  std::vector<std::unique_ptr<graphkiln_tensor>> made(output_count);
  for (size_t i = 0; i < output_count; ++i) {
    const auto result = results.find(program.outputs()[i].name);
    if (!outputs[i] && result != results.end())
      made[i] = std::make_unique<graphkiln_tensor>(result->second);
  }
  for (size_t i = 0; i < output_count; ++i) {
    if (made[i]) outputs[i] = made[i].release();
  }
}

}  // namespace

const char* graphkiln_last_error() { return last_error.data(); }
const char* graphkiln_version() { return graphkiln::version(); }

graphkiln_status graphkiln_set_log_callback(graphkiln_log_callback callback, void* context) {
  return guarded([&] {
    if (!callback) return graphkiln::set_log_callback({});
    graphkiln::set_log_callback([=](graphkiln::LogLevel level, std::string_view message) {
      callback(static_cast<int>(level), std::string(message).c_str(), context);
    });
  });
}

graphkiln_status graphkiln_tensor_view(int dtype, const int64_t* shape, size_t rank,
                                       const void* data, int device, graphkiln_tensor** tensor) {
  return guarded([&] {
    *present(tensor, "tensor") = nullptr;
    if (rank > 0) present(shape, "shape");
    if (dtype != static_cast<uint8_t>(dtype)) kiln::reject("{} is not an ONNX element type", dtype);
    *tensor = new graphkiln_tensor{
        {static_cast<graphkiln::DType>(dtype), {shape, shape + rank}, data, device}};
  });
}

void graphkiln_tensor_destroy(graphkiln_tensor* tensor) { delete tensor; }

int graphkiln_tensor_dtype(const graphkiln_tensor* tensor) {
  return tensor ? static_cast<int>(tensor->dtype()) : 0;
}
size_t graphkiln_tensor_rank(const graphkiln_tensor* tensor) {
  return tensor ? tensor->shape().size() : 0;
}
const int64_t* graphkiln_tensor_shape(const graphkiln_tensor* tensor) {
  return tensor ? tensor->shape().data() : nullptr;
}
int graphkiln_tensor_device(const graphkiln_tensor* tensor) {
  return tensor ? tensor->device() : GRAPHKILN_HOST;
}
void* graphkiln_tensor_data(const graphkiln_tensor* tensor) {
  return tensor ? tensor->data() : nullptr;
}

graphkiln_status graphkiln_options_create(graphkiln_options** options) {
  return guarded([&] {
    present(options, "options");
    *options = new graphkiln_options;
  });
}

void graphkiln_options_destroy(graphkiln_options* options) { delete options; }

graphkiln_status graphkiln_options_set(graphkiln_options* options, const char* name,
                                       const char* value) {
  return guarded(
      [&] { present(options, "options")->set(present(name, "name"), present(value, "value")); });
}

graphkiln_status graphkiln_options_set_target(graphkiln_options* options, const char* target) {
  return graphkiln_options_set(options, "target", target);
}

graphkiln_status graphkiln_options_set_precision(graphkiln_options* options,
                                                 const char* precision) {
  return graphkiln_options_set(options, "precision", precision);
}

graphkiln_status graphkiln_options_set_device(graphkiln_options* options, int device) {
  return set_number(options, "device", device);
}

graphkiln_status graphkiln_options_set_threads(graphkiln_options* options, int threads) {
  return set_number(options, "threads", threads);
}

graphkiln_status graphkiln_options_set_memory_limit(graphkiln_options* options, int64_t bytes) {
  return set_number(options, "memory_limit", bytes);
}

graphkiln_status graphkiln_options_set_timeout(graphkiln_options* options, double seconds) {
  return set_number(options, "timeout", seconds);
}

graphkiln_status graphkiln_options_set_check_overflow(graphkiln_options* options, int checks) {
  return graphkiln_options_set(options, "check_overflow", checks ? "true" : "false");
}

graphkiln_status graphkiln_options_fix_dim(graphkiln_options* options, const char* label,
                                           int64_t size) {
  return guarded([&] {
    const std::string entry = fmt::format("{}={}", present(label, "label"), size);
    present(options, "options")->set("fixed_dims", entry);
  });
}

graphkiln_status graphkiln_options_add_external_data_folder(graphkiln_options* options,
                                                            const char* folder) {
  return graphkiln_options_set(options, "external_data_folders", folder);
}

graphkiln_status graphkiln_compile(const char* path, const graphkiln_options* options,
                                   graphkiln_program** program) {
  return make_program(options, program, [&](const auto& own) {
    return graphkiln::compile(present(path, "path"), own);
  });
}

graphkiln_status graphkiln_compile_bytes(const void* model, size_t size,
                                         const graphkiln_options* options,
                                         graphkiln_program** program) {
  return make_program(options, program, [&](const auto& own) {
    return graphkiln::compile_bytes({static_cast<const char*>(present(model, "model")), size}, own);
  });
}

graphkiln_status graphkiln_load(const char* path, const graphkiln_options* options,
                                graphkiln_program** program) {
  return make_program(options, program,
                      [&](const auto& own) { return graphkiln::load(present(path, "path"), own); });
}

graphkiln_status graphkiln_save(const graphkiln_program* program, const char* path) {
  return guarded([&] { present(program, "program")->save(present(path, "path")); });
}

void graphkiln_program_destroy(graphkiln_program* program) { delete program; }

graphkiln_status graphkiln_run(const graphkiln_program* program, graphkiln_tensor* const* inputs,
                               size_t input_count, graphkiln_tensor** outputs, size_t output_count,
                               void* stream) {
  return graphkiln_run_until(program, inputs, input_count, outputs, output_count, stream, nullptr,
                             nullptr);
}

graphkiln_status graphkiln_run_until(const graphkiln_program* program,
                                     graphkiln_tensor* const* inputs, size_t input_count,
                                     graphkiln_tensor** outputs, size_t output_count, void* stream,
                                     int (*is_cancelled)(void* context), void* context) {
  return guarded([&] {
    graphkiln::RunOptions options{.stream = stream};
    if (is_cancelled) options.is_cancelled = [=] { return is_cancelled(context) != 0; };
    run(*present(program, "program"), inputs, input_count, outputs, output_count, options);
  });
}

graphkiln_status graphkiln_warm_up(const graphkiln_program* program, const char* const* labels,
                                   const int64_t* sizes, size_t count) {
  return guarded([&] {
    std::map<std::string, int64_t> by_label;
    for (size_t i = 0; i < count; ++i)
      by_label[present(present(labels, "labels")[i], "labels")] = present(sizes, "sizes")[i];
    present(program, "program")->warm_up(by_label);
  });
}

graphkiln_status graphkiln_trim(const graphkiln_program* program) {
  return guarded([&] { present(program, "program")->trim(); });
}

graphkiln_status graphkiln_generator_create(const char* path, const graphkiln_options* options,
                                            graphkiln_generator** generator) {
  return guarded([&] {
    *present(generator, "generator") = nullptr;
    *generator = new graphkiln_generator{graphkiln::Generator(
        present(path, "path"), options ? graphkiln::Options(*options) : graphkiln::Options())};
  });
}

void graphkiln_generator_destroy(graphkiln_generator* generator) { delete generator; }

graphkiln_status graphkiln_generate(const graphkiln_generator* generator, const int64_t* prompt,
                                    size_t length, const char* const* settings,
                                    const char* const* input_names, graphkiln_tensor* const* inputs,
                                    size_t input_count, graphkiln_generation** generation) {
  return guarded([&] {
    *present(generation, "generation") = nullptr;
    std::vector<std::vector<int64_t>> prompts;
    if (length > 0) prompts.emplace_back(present(prompt, "prompt"), prompt + length);
    graphkiln::GenerationOptions options;
    for (; settings && settings[0]; settings += 2) {
      if (!settings[1]) kiln::reject("the setting '{}' has no value", settings[0]);
      options.settings[settings[0]] = settings[1];
    }
    for (size_t i = 0; i < input_count; ++i) {
      options.inputs[present(present(input_names, "input_names")[i], "input_names")] =
          *present(present(inputs, "inputs")[i], "inputs");
    }
    *generation =
        new graphkiln_generation{present(generator, "generator")->generate(prompts, options)};
  });
}

graphkiln_status graphkiln_generation_next(graphkiln_generation* generation,
                                           graphkiln_token* token) {
  return guarded([&] {
    *present(token, "token") = {-1, 0, GRAPHKILN_GOES_ON, NAN, NAN, NAN};
    const auto next = present(generation, "generation")->next();
    if (!next) return;
    const auto [start, end] = next->segment.value_or(std::pair(NAN, NAN));
    *token = {next->id, next->row, static_cast<int>(next->ending), next->logprob.value_or(NAN),
              start,    end};
  });
}

void graphkiln_generation_cancel(const graphkiln_generation* generation) {
  if (generation) generation->cancel();
}

void graphkiln_generation_destroy(graphkiln_generation* generation) { delete generation; }

size_t graphkiln_input_count(const graphkiln_program* program) {
  return program ? program->inputs().size() : 0;
}
size_t graphkiln_output_count(const graphkiln_program* program) {
  return program ? program->outputs().size() : 0;
}

const graphkiln_info* graphkiln_input(const graphkiln_program* program, size_t index) {
  return program ? handle_of(program->inputs(), index) : nullptr;
}

const graphkiln_info* graphkiln_output(const graphkiln_program* program, size_t index) {
  return program ? handle_of(program->outputs(), index) : nullptr;
}

size_t graphkiln_overridable_input_count(const graphkiln_program* program) {
  return program ? program->overridable_inputs().size() : 0;
}

const graphkiln_info* graphkiln_overridable_input(const graphkiln_program* program, size_t index) {
  return program ? handle_of(program->overridable_inputs(), index) : nullptr;
}

size_t graphkiln_property_count(const graphkiln_program* program) {
  return program ? program->metadata().properties.size() : 0;
}

const char* graphkiln_property_name(const graphkiln_program* program, size_t index) {
  if (index >= graphkiln_property_count(program)) return nullptr;
  return std::next(program->metadata().properties.begin(), static_cast<ptrdiff_t>(index))
      ->first.c_str();
}

const char* graphkiln_property(const graphkiln_program* program, const char* name) {
  if (!program || !name) return nullptr;
  for (const auto& [key, value] : program->metadata().properties) {
    if (key == name) return value.c_str();
  }
  return nullptr;
}

const char* graphkiln_info_name(const graphkiln_info* info) { return info_of(info).name.c_str(); }

int graphkiln_info_dtype(const graphkiln_info* info) {
  const auto& dtype = info_of(info).dtype;
  return dtype ? static_cast<int>(*dtype) : 0;
}

int graphkiln_info_rank(const graphkiln_info* info) {
  const auto& shape = info_of(info).shape;
  return shape ? static_cast<int>(shape->size()) : -1;
}

int64_t graphkiln_info_size(const graphkiln_info* info, size_t axis) {
  const auto* dimension = dimension_of(info, axis);
  return dimension ? dimension->size : -1;
}

const char* graphkiln_info_label(const graphkiln_info* info, size_t axis) {
  const auto* dimension = dimension_of(info, axis);
  return dimension ? dimension->label.c_str() : "";
}
