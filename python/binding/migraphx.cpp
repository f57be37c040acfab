// What only graphkiln.migraphx needs: programs that are described and saved before they are
// compiled, with the sizes that their user has declared.

#include "binding/migraphx.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/descriptions.h"
#include "model/editor.h"
#include "model/onnx_reader.h"
#include "model/onnx_writer.h"
#include "program/compile.h"
#include "program/host_operators.h"
#include "program/saved_file.h"
#include "support/algorithm.h"
#include "targets/cuda/libraries/driver_api.h"
#include "targets/cuda/runtime/device.h"

namespace kiln::python {
namespace {

/// The outputs for inputs of these shapes, with nothing compiled.
nb::list outputs_at(const Source& source, const std::map<std::string, Extents>& shapes) {
  Signature signature{source.model->inputs};
  for (onnx::ValueInfo& input : signature.inputs) {
    if (shapes.contains(input.name))
      input.shape = mapped(shapes.at(input.name), [](int64_t size) { return onnx::Axis{size}; });
  }
  const auto first = interruptibly([&] { return import_model(*source.model, signature); });
  return describe_values(describe_outputs(*source.model, signature, std::get_if<Segment>(&first)));
}

Source with_input_ranges(Source source, const InputRanges& ranges) {
  source.model = with_open_axes(*source.model, ranges);
  source.input_ranges = ranges;
  return source;
}

/// A file that names no target is one that was never compiled.
void save_uncompiled(const Source& source, const Request& request, const Path& path) {
  write_saved(source, options_for(source, request), std::nullopt, path);
}

Source with_weights_in(const nb::bytes& proto, const Path& folder) {
  // Only the folder of this path is used.
  const onnx::WeightSource weights = onnx::files_beside(folder / "model.onnx");
  onnx::Model model =
      onnx::parse_model(Bytes::of(std::string(proto.c_str(), proto.size())), weights, "the model");
  model.originals = model.files();
  return {std::make_shared<onnx::Model>(std::move(model))};
}

/// Nodes of any other type stay in float32. The types are in lower case.
Source narrowing_only(Source source, const std::vector<std::string>& op_types) {
  for (const onnx::ModelNode* node : onnx::all_nodes(*source.model)) {
    std::string type = node->op_type;
    for (char& letter : type) letter = static_cast<char>(std::tolower(uint8_t(letter)));
    if (!contains(op_types, type)) source.wide_nodes.insert(node->describe());
  }
  return source;
}

/// Casts at the edges of the graph make its FP8 inputs and outputs float32.
Source with_fp8_as_float(Source source) {
  const onnx::Model& model = *source.model;
  onnx::Editor editor(model);
  std::map<std::string, std::string> narrow_names;
  const auto widen = [&](onnx::ValueInfo& value) {
    if (value.kind != onnx::ValueInfo::Tensor || !is_float(value.dtype) ||
        bits_of(value.dtype) != 8)
      return false;
    value.dtype = DType::F32;
    return narrow_names.try_emplace(value.name, editor.fresh_name(value.name)).second;
  };
  for (onnx::ValueInfo& input : editor.graph.inputs) {
    const DType narrow = input.dtype;
    if (!widen(input)) continue;
    editor.add_node("Cast", {input.name}, {narrow_names[input.name]},
                    {{"to", int64_t{onnx_code(narrow)}}});
  }
  onnx::Names widened_outputs;
  for (onnx::ValueInfo& output : editor.graph.outputs) {
    if (widen(output)) widened_outputs.push_back(output.name);
  }
  if (narrow_names.empty()) return source;
  const auto narrow_name = [&](const std::string& name) {
    return narrow_names.contains(name) ? narrow_names.at(name) : name;
  };
  for (onnx::ModelNode node : model.nodes) {
    if (mapped(node.captures, narrow_name) != node.captures)
      reject("{}: its subgraph reads an FP8 input or output, which cannot be cast",
             node.describe());
    node.inputs = mapped(node.inputs, narrow_name);
    node.outputs = mapped(node.outputs, narrow_name);
    editor.graph.nodes.push_back(std::move(node));
  }
  for (const std::string& name : widened_outputs)
    editor.add_node("Cast", {narrow_names[name]}, {name}, {{"to", int64_t{onnx_code(DType::F32)}}});
  onnx::Model result = onnx::as_stored(*editor.finish(), model.source, model.proto.view);
  result.originals = model.originals;
  source.model = std::make_shared<onnx::Model>(std::move(result));
  return source;
}

bool is_gpu_memory(uintptr_t address) {
  namespace driver = cuda::driver;
  int attribute = driver::kPointerMemoryType, type = 0;  // Stays zero for ordinary memory.
  void* answer = &type;
  cuda::open_device()->create_stream({})->with_device([&] {
    driver::check(driver::api().cuPointerGetAttributes(1, &attribute, &answer, address),
                  "inspect a pointer");
  });
  return type == driver::kMemoryTypeDevice;
}

}  // namespace

void bind_migraphx(nb::module_& module) {
  module.def("outputs_at", outputs_at);
  module.def("with_input_ranges", with_input_ranges);
  module.def("is_gpu_memory", is_gpu_memory);
  module.def("offload_copy", [](const Source& source) { return source.offload_copy; });
  module.def("with_weights_in", with_weights_in);
  module.def("narrowing_only", narrowing_only);
  module.def("with_fp8_as_float", with_fp8_as_float);
  module.def("operator_names", [] {
    return mapped(supported_operators(), [](const OperatorInfo& x) { return x.name; });
  });
  module.def("input_ranges", [](const Source& source) { return source.input_ranges; });
  module.def("save_uncompiled", save_uncompiled, nb::call_guard<nb::gil_scoped_release>());
  module.def("was_compiled",
             [](const Source& source) { return source.saved && source.saved->target(); });
}

}  // namespace kiln::python
