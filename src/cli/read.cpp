#include "cli/loading.h"
#include "ir/text_form.h"
#include "program/host_operators.h"
#include "support/text.h"

namespace kiln::cli {
namespace {

/// Each graph that is known before a run, and what the host does between them.
std::string describe_graphs(const onnx::Model& model, const CompileOptions& options) {
  const Translator translator(model, is_host_operator);
  std::string text;
  auto next = translator.translate(work_of(model), signature_of(model, options));
  while (const auto* segment = std::get_if<Segment>(&next)) {
    text += to_text(prepare_graph(segment->graph, options));
    if (!segment->is_whole()) text += fmt::format("# These are {}.\n", bracketed(segment->results));
    for (const Truncation& cut : segment->truncations)
      text += fmt::format("# The host cuts '{}' to its length.\n", cut.name);
    for (const onnx::Node* node : segment->host_nodes)
      text += fmt::format("# The host runs {}.\n", node->describe());
    if (segment->rest.nodes.empty()) return text;
    next = translator.translate(segment->rest, segment->rest_signature);
  }
  const auto& [shapes, values] = std::get<Unknowns>(next);
  const std::string cause = fmt::format(
      "is not known until it is run: it depends on the shapes of {} and the values of {}",
      bracketed(shapes), bracketed(values));
  if (text.empty()) reject("the graph {}", cause);
  return fmt::format("{}# The rest {}.\n", text, cause);
}

}  // namespace

ExitStatus read(const Arguments& arguments) {
  const Source source = read_source(arguments.model);
  CompileOptions options = options_for(source, request_of(arguments));
  options.target = arguments.optimised ? Target::Gpu : Target::Ref;
  const std::string text =
      within(source.model->source, [&] { return describe_graphs(*source.model, options); });
  arguments.outputs.empty() ? fmt::print("{}", text) : write_file(arguments.outputs, {text});
  return kSuccess;
}

}  // namespace kiln::cli
