#include "cli/loading.h"
#include "cli/outline.h"
#include "cli/python_script.h"
#include "ir/text_form.h"
#include "program/host_operators.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "tools/estimate.h"
#include "tools/input_sizes.h"

namespace kiln::cli {
namespace {

/// A name with a line break must not end the comment.
std::string comment(const std::string& text) {
  return "# " + join(split(text, '\n'), "\n# ") + "\n";
}

std::string describe_cost(const Graph& prepared, const Signature& signature,
                          const CompileOptions& options, const InputRequest& request) {
  for (const auto& [label, size] : request.labels) require_label(signature.inputs, label);
  for (const auto& [name, shape] : request.shapes) input_named(signature.inputs, name);
  const Extents sizes = choose_sizes(signature, &prepared, request);
  if (const Check* broken = prepared.symbols->first_broken(sizes))
    return comment(
        fmt::format("This graph does not serve these sizes: {}.", broken->explain(sizes)));
  const auto shapes = mapped(prepared.inputs, [&](Value input) {
    return fmt::format("{} {}", input->as<op::Input>()->name,
                       bracketed(evaluate(input->shape(), sizes)));
  });
  const Estimate cost = estimate(prepared, options, sizes);
  const auto mib = [](int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  return comment(fmt::format(
      "On {}, with {}:\n{} launches, and {:.2f} MiB of weights, {:.2f} MiB of activations, and "
      "{:.2f} MiB of inputs and outputs.",
      options.target == Target::Cpu ? "the cpu" : "an H100",
      shapes.empty() ? "no inputs" : join(shapes), cost.launches, mib(cost.weight_bytes),
      mib(cost.activation_bytes), mib(cost.tensor_bytes)));
}

std::string why_unknown(const Unknowns& unknowns) {
  if (unknowns.assumed)
    return fmt::format("is not known until it is run, as it holds only where an open size is 1: {}",
                       unknowns.refusal);
  return fmt::format(
      "is not known until it is run: it depends on the shapes of {} and the values of {}",
      bracketed(unknowns.shapes), bracketed(unknowns.values));
}

/// Each graph that is known before a run, and what the host does between them.
std::string describe_graphs(const onnx::Model& model, const CompileOptions& options,
                            const Arguments& arguments) {
  const Translator translator(model, is_host_operator);
  const Signature signature = signature_of(model, options);
  std::string text, cost;
  auto next = translator.translate(work_of(model), signature);
  while (const auto* segment = std::get_if<Segment>(&next)) {
    const Graph graph = prepare_graph(segment->graph, options);
    if (arguments.format != "text") {
      if (!segment->is_whole())
        reject("it runs as several graphs, which -O shows with --text alone");
      return arguments.format == "json" ? Outline::of(graph).as_json()
                                        : Outline::of(graph).as_graphviz();
    }
    if (arguments.optimised && text.empty()) {
      cost = (segment->is_whole() ? "" : comment("The first graph alone:")) +
             describe_cost(graph, signature, options, input_request(arguments, model));
    }
    text += to_text(graph);
    if (!segment->is_whole())
      text += comment(fmt::format("These are {}.", bracketed(segment->results)));
    for (const Truncation& cut : segment->truncations)
      text += comment(fmt::format("The host cuts '{}' to its length.", cut.name));
    for (const onnx::ModelNode* node : segment->host_nodes)
      text += comment(fmt::format("The host runs {}.", node->describe()));
    if (segment->rest.nodes.empty()) return text + cost;
    next = translator.translate(segment->rest, segment->rest_signature);
  }
  const std::string cause = why_unknown(std::get<Unknowns>(next));
  if (text.empty()) reject("the graph {}", cause);
  return text + comment(fmt::format("The rest {}.", cause)) + cost;
}

std::string describe(const onnx::Model& model, const CompileOptions& options,
                     const Arguments& arguments) {
  if (arguments.optimised || arguments.format == "text")
    return describe_graphs(model, options, arguments);
  if (arguments.format == "python") return python_script(model);
  return arguments.format == "json" ? Outline::of(model).as_json()
                                    : Outline::of(model).as_graphviz();
}

}  // namespace

ExitStatus read(const Arguments& arguments) {
  if (arguments.optimised && arguments.format == "python")
    reject("--python rebuilds the ONNX model, and the graph of -O is no longer one");
  const Source source = source_of(arguments);
  CompileOptions options = options_for(source, request_of(arguments));
  options.target = !arguments.optimised                        ? Target::Ref
                   : arguments.request.target() == Target::Cpu ? Target::Cpu
                                                               : Target::Gpu;
  const onnx::Model& model = *source.model;
  const std::string text = within(model.source, [&] {
    return while_unchanged(model.files(), [&] { return describe(model, options, arguments); });
  });
  arguments.outputs.empty() ? fmt::print("{}", text) : write_file(arguments.outputs, {text});
  return kSuccess;
}

}  // namespace kiln::cli
