#include "program/signature.h"
#include "cli/loading.h"
#include "ir/text_form.h"
#include "model/onnx_reader.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln::cli {

ExitStatus read(const Arguments& arguments) {
  CompileOptions options = compile_options(arguments);
  options.target = arguments.optimised ? Target::Gpu : Target::Ref;
  const onnx::Model model = onnx::read_model(arguments.model);
  const std::string text = within(model.source, [&] {
    const auto imported = import_model(model, signature_of(model, options.fixed_dims));
    if (const auto* unknowns = std::get_if<Unknowns>(&imported)) {
      reject(
          "the graph is not known until it is run: it depends on the shapes of {} and the values "
          "of {}",
          bracketed(unknowns->shapes), bracketed(unknowns->values));
    }
    return to_text(prepare_graph(std::get<Graph>(imported), options));
  });
  arguments.outputs.empty() ? fmt::print("{}", text) : write_file(arguments.outputs, {text});
  return kSuccess;
}

}  // namespace kiln::cli
