#include "program/program.h"

#include "program/signature.h"
#include "passes/precision.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/stopwatch.h"
#include "support/text.h"
#include "targets/cuda/runtime/executor.h"
#include "targets/ref/interpreter.h"

namespace kiln {
namespace {

/// Each holds its own copy of the weights.
constexpr size_t kMostSpecialCases = 8;

/// The sizes to fix so that a graph can be built without this broken assumption, if the model
/// allows one.
Shape dims_to_fix(const Check& check, SizeValues sizes) {
  if (check.kind == Check::LikelyAtMost) return {check.left, check.right};
  Shape dims;
  for (const Dim& side : {check.left, check.right}) {
    if (check.kind == Check::Broadcast && side.evaluate(sizes) == 1) dims.push_back(side);
  }
  return dims;
}

std::string describe_shapes(const Signature& signature, const std::vector<Tensor>& inputs) {
  return join(mapped(sequence(0, static_cast<int>(inputs.size())), [&](int i) {
    return fmt::format("{} {}", signature.inputs[i].name, bracketed(inputs[i].shape()));
  }));
}

}  // namespace

Graph prepare_graph(const Graph& imported, const CompileOptions& options) {
  if (options.precision == Precision::Double) return widen_floats(imported);
  std::optional<DType> narrow;
  if (options.precision == Precision::Fp16) narrow = DType::F16;
  if (options.precision == Precision::Bf16) narrow = DType::BF16;
  if (options.target != Target::Ref) return optimise(imported, options.passes, narrow);
  return narrow ? narrow_floats(imported, *narrow, {})
                : Rewriter::rebuild(imported, {}, &Rewriter::copy);
}

Program::Program(std::shared_ptr<const onnx::Model> model, CompileOptions options)
    : model_(std::move(model)), options_(std::move(options)), special_(kMostSpecialCases) {
  within(model_->source, [&] {
    signature_ = signature_of(*model_, options_.fixed_dims);
    general_ = compile(signature_);
  });
}

std::shared_ptr<const Program::Case> Program::compile(const Signature& signature) const {
  const Stopwatch stopwatch;
  auto result = std::make_shared<Case>(Case{import_model(*model_, signature), nullptr});
  const Graph* imported = std::get_if<Graph>(&result->imported);
  if (!imported) return result;
  const Graph graph = prepare_graph(*imported, options_);
  result->executable =
      options_.target == Target::Ref
          ? ref::compile(graph)
          : cuda::compile(graph, cuda::open_device(),
                          {options_.passes, options_.precision == Precision::Tf32});
  kernels_compiled_ += result->executable->kernels_compiled();
  log(LogLevel::Debug, "built a program for {} in {:.3f} s, compiling {} kernels",
      name_of(options_.target), stopwatch.seconds(), result->executable->kernels_compiled());
  return result;
}

std::shared_ptr<const Program::Case> Program::special_case(const Signature& signature) const {
  const std::scoped_lock lock(mutex_);
  return special_.get(key_of(signature), [&] { return compile(signature); });
}

Program::Staged Program::stage_arranged(std::vector<Tensor> inputs) const {
  Signature signature = signature_;
  for (std::shared_ptr<const Case> current = general_;; current = special_case(signature)) {
    if (const auto* unknowns = std::get_if<Unknowns>(&current->imported)) {
      const Signature narrower = fix_unknowns(signature, *unknowns, inputs);
      if (key_of(narrower) == key_of(signature))
        reject("a shape or axis that is computed from data is not supported");
      signature = narrower;
      continue;
    }
    const Symbols& symbols = *std::get<Graph>(current->imported).symbols;
    const Extents sizes = sizes_of(signature, symbols, inputs);
    const Check* broken = symbols.first_broken(sizes);
    if (!broken)
      return {current->executable, std::move(inputs), current->executable->prepare(sizes)};
    const Shape dims = dims_to_fix(*broken, sizes);
    if (dims.empty())
      reject("{} (the inputs are {})", broken->explain(sizes), describe_shapes(signature, inputs));
    signature = fix_symbols(signature, symbols, dims, inputs);
  }
}

Program::Staged Program::stage(const NamedTensors& inputs) const {
  Staged staged =
      within(model_->source, [&] { return stage_arranged(arrange_inputs(signature_, inputs)); });
  staged.run->upload(staged.inputs);
  return staged;
}

std::vector<Tensor> Program::run(const NamedTensors& inputs) const {
  const Staged staged = stage(inputs);
  within(model_->source, [&] { staged.run->execute(); });
  return staged.run->download();
}

}  // namespace kiln
