// The module graphkiln._core. The package's Python files make an interface of it.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding/calls.h"
#include "binding/descriptions.h"
#include "binding/editing.h"
#include "binding/generation.h"
#include "binding/migraphx.h"
#include "binding/options.h"
#include "binding/tensors.h"
#include "cli/arguments.h"
#include "cli/tokenizer.h"
#include "model/external_data.h"
#include "program/compile.h"
#include "program/custom_operators.h"
#include "program/saved_file.h"
#include "program/target_choice.h"
#include "quantise/quantise.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/version.h"
#include "targets/cuda/libraries/search.h"
#include "tools/inputs.h"

namespace kiln::python {
namespace {

using namespace nb::literals;

/// Each question waits for the GIL.
std::function<bool()> now_and_then(std::function<bool()> ask) {
  constexpr double kInterval = 0.01;
  if (!ask) return {};
  return [ask = std::move(ask), since_last = std::optional<Stopwatch>()]() mutable {
    if (since_last && since_last->seconds() < kInterval) return false;
    since_last.emplace();
    return ask();
  };
}

nb::list run(const Program& program, const nb::dict& inputs, NamedTensors buffers,
             std::optional<uintptr_t> stream, nb::handle allocate, std::optional<double> timeout,
             std::function<bool()> is_cancelled) {
  NamedData data;
  for (const auto [name, value] : inputs) {
    Datum& datum = data[nb::cast<std::string>(name)];
    if (nb::isinstance<Tensor>(value)) {
      datum = nb::cast<Tensor>(value);
    } else if (!value.is_none()) {
      datum = nb::cast<Sequence>(value);
    }
  }
  RunSettings options{.outputs = std::move(buffers),
                      .stays_on_device = true,
                      .deadline = {timeout, now_and_then(std::move(is_cancelled))}};
  if (!allocate.is_none()) {
    options.allocate = [&](const std::string&, DType dtype, const Extents& shape) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<Tensor>(allocate(name_of(dtype), shape));
    };
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto handle = stream ? std::optional(reinterpret_cast<void*>(*stream)) : std::nullopt;
  nb::list outputs;
  for (const Datum& output :
       interruptibly([&] { return program.run(std::move(data), options, handle); })) {
    outputs.append(std::visit(
        Overloaded{[](Nothing) -> nb::object { return nb::none(); },
                   [](const Tensor& x) { return to_python(x); },
                   [](const SharedSequence& x) { return nb::cast(mapped(x.items(), to_python)); }},
        output));
  }
  return outputs;
}

nb::dict make_up_inputs(const Program& program, int64_t batch,
                        const std::map<std::string, int64_t>& sizes, uint64_t seed) {
  const InputRequest request{.batch = batch, .labels = sizes, .seed = seed};
  nb::dict inputs;
  for (const auto& [name, datum] :
       interruptibly([&] { return complete_inputs(program, request); })) {
    if (const Tensor* tensor = std::get_if<Tensor>(&datum)) inputs[to_text(name)] = *tensor;
  }
  return inputs;
}

/// Any program that `function` runs on this thread ends once `is_cancelled` says so.
nb::object call_cancellably(nb::handle function, std::function<bool()> is_cancelled) {
  const Deadline deadline{.is_cancelled = now_and_then(std::move(is_cancelled))};
  const Watchdog watchdog(deadline);
  return function();
}

nb::dict to_dict(const onnx::Attributes& attributes) {
  nb::dict all;
  for (const auto& [name, attribute] : attributes) {
    const auto convert = [&key = name]<class T>(const T& value) -> nb::object {
      if constexpr (std::is_same_v<T, onnx::Opaque> || std::is_same_v<T, onnx::Subgraph> ||
                    std::is_same_v<T, onnx::AttributeReference>) {
        reject("the attribute '{}' is of a kind that a custom operator cannot take", key);
      } else {
        return nb::cast(value);
      }
    };
    all[to_text(name)] = std::visit(convert, attribute);
  }
  return all;
}

using NamedTypes = std::vector<std::pair<std::string, Extents>>;
using Shapes = std::function<NamedTypes(const NamedTypes&, nb::dict)>;
using Kernel = std::function<void(Sequence, Sequence, nb::dict, uintptr_t)>;

RegisteredOperator::Kernel with_gil(const std::optional<Kernel>& kernel) {
  if (!kernel) return {};
  return [call = *kernel](const Sequence& inputs, const Sequence& outputs,
                          const onnx::Attributes& attributes, void* stream) {
    const nb::gil_scoped_acquire gil;
    call(inputs, outputs, to_dict(attributes), reinterpret_cast<uintptr_t>(stream));
  };
}

void register_operator(const std::string& domain, const std::string& name, const Shapes& shapes,
                       const std::optional<Kernel>& host, const std::optional<Kernel>& device) {
  const auto output_types = [shapes](const std::vector<ConcreteType>& inputs,
                                     const onnx::Attributes& attributes) {
    const NamedTypes given = mapped(inputs, [](const ConcreteType& x) {
      return std::pair(std::string(name_of(x.dtype)), x.shape);
    });
    const nb::gil_scoped_acquire gil;
    return mapped(shapes(given, to_dict(attributes)),
                  [](const auto& x) { return ConcreteType{dtype_from_name(x.first), x.second}; });
  };
  register_custom_operator(domain, name, {output_types, with_gil(host), with_gil(device)});
}

template <class Error>
void bind_error(nb::module_& module, const char* name, PyObject* base, const char* help) {
  const nb::object type = nb::steal(
      PyErr_NewExceptionWithDoc(fmt::format("graphkiln.{}", name).c_str(), help, base, nullptr));
  module.attr(name) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), to_text(error.what()).ptr());
        }
      },
      type.ptr());
}

std::pair<Source, nb::object> quantised(const Source& source, const Request& request,
                                        const quantise::Samples& samples,
                                        const quantise::QuantiseOptions& options,
                                        nb::handle meter) {
  const quantise::Result result =
      interruptibly([&] { return quantise::quantise(source, request, samples, options); }, meter);
  if (!result.model) reject("{}", result.report);
  return {Source{result.model}, to_text(result.report)};
}

/// Writes the result, and returns the report. `samples` may be the path from which to read them.
nb::object quantise_to(const Source& source, const Path& path, const Request& request,
                       std::variant<quantise::Samples, Path> samples,
                       const quantise::QuantiseOptions& options, nb::handle meter) {
  const FileGuard guard;
  for (const Bytes& file : source.model->originals) protect_mapped_file(file);
  if (const Path* folder = std::get_if<Path>(&samples))
    samples = quantise::read_samples(*source.model, *folder);
  quantise::check_destination(path);
  const auto [result, report] =
      quantised(source, request, std::get<quantise::Samples>(samples), options, meter);
  const onnx::Model& model = *result.model;
  {
    const nb::gil_scoped_release released;
    quantise::write_result(path, model);
  }
  return report;
}

void bind_quantising(nb::module_& module) {
  using quantise::QuantiseOptions, quantise::Sample;
  using Bound = std::optional<double>;
  nb::class_<Sample>(module, "Sample")
      .def("__init__", [](Sample* x, const std::string& source, const NamedTensors& inputs) {
        new (x) Sample{source, {inputs.begin(), inputs.end()}};
      });
  nb::class_<QuantiseOptions>(module, "Quantising")
      .def(
          "__init__",
          [](QuantiseOptions* x, const std::optional<std::string>& format, bool float16,
             std::string_view ranges, const std::tuple<Bound, Bound, Bound>& bounds) {
            new (x)
                QuantiseOptions{format ? quantise::format_named(*format) : quantise::Format::Wide,
                                float16,
                                quantise::ranges_named(ranges),
                                {std::get<0>(bounds), std::get<1>(bounds), std::get<2>(bounds)}};
          },
          "format"_a.none(), "float16"_a, "ranges"_a, "bounds"_a);
}

void bind_programs(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  bind_quantising(module);
  nb::class_<Source>(module, "Source")
      .def("quantise", quantised, "request"_a, "samples"_a, "options"_a, "meter"_a.none())
      .def("quantise_to", quantise_to, "path"_a, "request"_a, "samples"_a, "options"_a,
           "meter"_a.none())
      .def_static(
          "read",
          [](const Path& path, const Request& request, const std::vector<std::string>& outputs,
             bool has_channels_first) {
            return interruptibly([&] {
              return read_source(path, request.options(), {outputs, has_channels_first});
            });
          },
          "path"_a, "request"_a, "outputs"_a, "has_channels_first"_a = false)
      .def_static("read_saved",
                  [](const Path& path, const Request& request) {
                    return interruptibly([&] { return read_saved(path, request.options()); });
                  })
      .def_static("from_bytes",
                  [](const nb::bytes& model, const Request& request,
                     const std::vector<std::string>& outputs) {
                    return source_from_bytes({model.c_str(), model.size()}, request.options(),
                                             {outputs});
                  })
      .def("inputs",
           [](const Source& x, const Request& request) {
             return describe_values(signature_of(*x.model, options_for(x, request)).inputs);
           })
      .def_prop_ro("stated_outputs",
                   [](const Source& x) { return describe_values(x.model->outputs); })
      .def(
          "compile",
          [](const Source& x, const Request& request, nb::handle meter) {
            return interruptibly([&] { return compile(x, request); }, meter);
          },
          "request"_a, "meter"_a.none());

  nb::class_<Program>(module, "Program")
      .def_prop_ro("target", [](const Program& x) { return name_of(x.options().target); })
      .def_prop_ro("inputs", [](const Program& x) { return describe_values(x.signature().inputs); })
      .def_prop_ro("overridable_inputs",
                   [](const Program& x) { return describe_values(x.model().overridable); })
      .def_prop_ro("outputs", [](const Program& x) { return describe_values(x.outputs()); })
      .def_prop_ro("metadata",
                   [](const Program& x) { return describe_metadata(onnx::metadata_of(x.model())); })
      .def("run", run, "inputs"_a, "buffers"_a, "stream"_a.none(), "allocate"_a.none(),
           "timeout"_a.none(), "is_cancelled"_a.none())
      .def("save", save, "path"_a, "offload_copy"_a = true, without_gil)
      .def(
          "trim", [](const Program& x) { x.backend().trim(); }, without_gil)
      .def("make_up_inputs", make_up_inputs)
      .def("warm_up", [](const Program& x, const std::map<std::string, int64_t>& sizes,
                         const std::map<std::string, Extents>& shapes) {
        interruptibly([&] { warm_up(x, sizes, shapes); });
      });
}

void send_logs_to(const std::function<void(int, nb::object)>& sink) {
  set_log_sink([sink](LogLevel level, std::string_view message) {
    const nb::gil_scoped_acquire gil;
    sink(static_cast<int>(level), to_text(message));
  });
}

nb::list locations_in(const Path& model) {
  const Bytes file = map_file(model, FileGuard::kModel);
  nb::list locations;
  for (const std::string& location :
       while_unchanged({file}, [&] { return onnx::external_data_locations(file.view); }))
    locations.append(to_text(location));
  return locations;
}

int run_driver(const std::vector<nb::bytes>& words, nb::handle fetch) {
  const auto own =
      mapped(words, [](const nb::bytes& word) { return std::string(word.c_str(), word.size()); });
  const auto fetch_model = [fetch](const std::string& name, bool generates) -> std::string {
    const nb::gil_scoped_acquire gil;
    try {
      return nb::cast<Path>(fetch(to_text(name), generates));
    } catch (const nb::python_error& error) {
      // The driver's exit status follows the kind of the error.
      const std::string message = nb::str(error.value()).c_str();
      if (error.matches(PyExc_ValueError)) reject("{}", message);
      fail("{}", message);
    }
  };
  const nb::gil_scoped_release released;
  return cli::run_driver(own, fetch_model);
}

}  // namespace
}  // namespace kiln::python

NB_MODULE(_core, module) {  // NOLINT
  using namespace kiln;
  using namespace kiln::python;
  // Programs and tensors in a daemon thread, or in another library's cache, may outlive the module.
  nb::set_leak_warnings(false);
  bind_error<InputError>(module, "InputError", PyExc_ValueError,
                         "The usage, the model or an input is wrong. The program stays usable.");
  bind_error<SystemError>(module, "SystemFailure", PyExc_RuntimeError,
                          "The device or the system failed.");
  bind_error<Cancelled>(module, "Cancelled", module.attr("SystemFailure").ptr(),
                        "Work was cancelled, or passed its timeout. The program stays usable.");
  bind_error<graphkiln::DeviceLost>(
      module, "DeviceLost", module.attr("SystemFailure").ptr(),
      "A fault has ruined the CUDA context. The process must be restarted.");
  bind_tensors(module);
  bind_options(module);
  bind_programs(module);
  bind_editing(module);
  bind_migraphx(module);
  bind_generation(module);
  module.attr("version") = version();
  module.def("register_operator", register_operator, "domain"_a, "name"_a, "shapes"_a,
             "host"_a.none(), "device"_a.none());
  module.def(
      "default_target", [] { return name_of(choose_target({}).target); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("call_cancellably", call_cancellably);
  module.def("send_logs_to", send_logs_to);
  module.def("forget_callbacks", [] {
    set_log_sink({});
    forget_custom_operators();
    cli::tokenizer() = {};
  });
  module.def("set_wheel_folders", cuda::set_wheel_folders);
  module.def("external_data_locations", locations_in);
  module.def("run_driver", run_driver);
}
