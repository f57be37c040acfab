#include "tools/verify.h"

#include <algorithm>

namespace kiln {
namespace {

constexpr double kElementTolerance = 1e-4, kNarrowTolerance = 1e-2;

/// The tensors in the outputs, and a name for each.
struct Results {
  Results(const Program& program, const NamedData& inputs) {
    const std::vector<Datum> outputs = program.run(inputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string& name = program.model().outputs[i].name;
      const std::span<const Tensor> items = tensors_in(outputs[i]);
      for (size_t k = 0; k < items.size(); ++k) {
        names.push_back(
            std::holds_alternative<Tensor>(outputs[i]) ? name : fmt::format("{}[{}]", name, k));
        tensors.push_back(items[k]);
      }
    }
  }

  std::vector<std::string> names;
  std::vector<Tensor> tensors;
};

bool stores_narrow_floats(const Program& program, const std::vector<Tensor>& outputs) {
  const Graph* graph = program.graph();
  return std::ranges::any_of(outputs, is_narrow_float, &Tensor::dtype) ||
         (graph && std::ranges::any_of(graph->nodes(), is_narrow_float, &Node::dtype));
}

/// The outputs of `ref` in each precision, computed when they are first needed.
class References {
 public:
  References(const Program& program, const NamedData& inputs)
      : program_(program), inputs_(inputs) {}

  const Tensor& output(size_t index, Precision precision) {
    if (!outputs_.contains(precision)) {
      const Program reference(program_.shared_model(),
                              {.precision = precision,
                               .fixed_dims = program_.options().fixed_dims,
                               .input_ranges = program_.options().input_ranges});
      outputs_[precision] = Results(reference, inputs_).tensors;
    }
    static const Tensor kMissing;
    return index < outputs_[precision].size() ? outputs_[precision][index] : kMissing;
  }

  /// What narrow storage costs, however right each operator is.
  double rounding_error(size_t index, bool model_is_narrow) {
    const Tensor& wide = output(index, model_is_narrow ? Precision::Double : Precision::AsWritten);
    const Tensor& narrow = output(index, program_.options().precision);
    if (narrow.shape() != wide.shape()) return 0;
    const Comparison comparison = compare(narrow, wide, {});
    return comparison.stray_non_finite > 0 ? 0 : comparison.relative_error;
  }

 private:
  const Program& program_;
  const NamedData& inputs_;
  std::map<Precision, std::vector<Tensor>> outputs_;
};

}  // namespace

std::vector<Verdict> verify_program(const Program& program, const NamedData& inputs,
                                    const VerifyOptions& options) {
  const auto [names, outputs] = Results(program, inputs);
  const bool model_is_narrow = stores_narrow_floats(program, outputs);
  const bool is_narrow = model_is_narrow || program.options().precision != Precision::AsWritten;
  References references(program, inputs);
  std::vector<Verdict> verdicts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& want =
        references.output(i, options.uses_double ? Precision::Double : Precision::AsWritten);
    if (outputs[i].shape() != want.shape()) {  // Where it depends on data.
      verdicts.push_back({.output = names[i],
                          .mismatch = fmt::format("expected {}, found {}", want.describe(),
                                                  outputs[i].describe())});
      continue;
    }
    const Tolerance tolerance{options.rtol.value_or(kElementTolerance),
                              options.atol.value_or(kElementTolerance) * root_mean_square(want)};
    const Comparison comparison = compare(outputs[i], want, tolerance);

    std::optional<double> limit = options.rms_tolerance;
    if (is_narrow && !limit) {
      limit = kNarrowTolerance;
      if (comparison.relative_error > *limit)
        limit = std::max(*limit, 2 * references.rounding_error(i, model_is_narrow));
    }
    const bool judges_elements = !is_narrow || options.rtol || options.atol;
    const bool passed = comparison.stray_non_finite == 0 &&
                        (!judges_elements || comparison.outside == 0) &&
                        (!limit || comparison.relative_error <= *limit);
    verdicts.push_back({names[i], comparison, limit, passed});
  }
  return verdicts;
}

}  // namespace kiln
