#include "binding/editing.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/tensors.h"
#include "model/editor.h"
#include "program/source.h"
#include "support/algorithm.h"

namespace kiln::python {
namespace {

/// Appends operators to a model, and gives it a new output. The weights are shared, not copied.
class SourceEditor {
 public:
  /// The new operators are those of `opset`. The model's own keep theirs.
  SourceEditor(Source source, int64_t opset) : source_(std::move(source)), editor_(*source_.model) {
    editor_.graph.nodes = source_.model->nodes;
    editor_.opset = opset;
  }

  std::string input(const std::string& stem, std::string_view dtype,
                    const std::vector<std::optional<int64_t>>& sizes) {
    editor_.graph.inputs.push_back(
        {.name = editor_.fresh_name(stem),
         .kind = onnx::ValueInfo::Tensor,
         .dtype = dtype_from_name(dtype),
         .shape = mapped(sizes, [](std::optional<int64_t> size) { return onnx::Axis{size}; })});
    return editor_.graph.inputs.back().name;
  }

  std::string constant(const Tensor& tensor) {
    return editor_.constant("constant", tensor.cloned());
  }

  std::string add(const std::string& op_type, const onnx::Names& inputs,
                  const std::map<std::string, int64_t>& attributes) {
    return editor_.add(op_type, inputs, op_type, {attributes.begin(), attributes.end()});
  }

  /// The result can be compiled but not saved, as its bytes are still those of the original.
  Source finish(const std::string& output) {
    editor_.graph.outputs = {{.name = output}};
    auto model = std::make_shared<onnx::Model>(*source_.model);
    static_cast<onnx::ModelGraph&>(*model) =
        static_cast<const onnx::ModelGraph&>(*editor_.finish());
    Source edited = source_;
    edited.model = std::move(model);
    return edited;
  }

 private:
  Source source_;
  onnx::Editor editor_;
};

}  // namespace

void bind_editing(nb::module_& module) {
  nb::class_<SourceEditor>(module, "Editor")
      .def(nb::init<Source, int64_t>())
      .def("input", &SourceEditor::input)
      .def("constant", &SourceEditor::constant)
      .def("add", &SourceEditor::add)
      .def("finish", &SourceEditor::finish);
}

}  // namespace kiln::python
