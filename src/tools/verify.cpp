#include "tools/verify.h"

#include <algorithm>

#include "support/error.h"

namespace kiln {
namespace {

constexpr double kElementTolerance = 1e-4, kNarrowTolerance = 1e-2;

bool stores_narrow_floats(const Program& program, const std::vector<Tensor>& outputs) {
  const Graph* graph = program.graph();
  return std::ranges::any_of(outputs, is_narrow_float, &Tensor::dtype) ||
         (graph && std::ranges::any_of(graph->nodes(), is_narrow_float, &Node::dtype));
}

/// The outputs of `ref` in each precision, computed when they are first needed.
class References {
 public:
  References(const Program& program, const NamedTensors& inputs)
      : program_(program), inputs_(inputs) {}

  const Tensor& output(size_t index, Precision precision) {
    if (!outputs_.contains(precision)) {
      outputs_[precision] =
          Program(program_.shared_model(),
                  {.precision = precision, .fixed_dims = program_.options().fixed_dims})
              .run(inputs_);
    }
    return outputs_[precision][index];
  }

  /// What narrow storage costs, however right each operator is.
  double rounding_error(size_t index, bool model_is_narrow) {
    const Tensor& wide = output(index, model_is_narrow ? Precision::Double : Precision::AsWritten);
    const Comparison comparison = compare(output(index, program_.options().precision), wide, {});
    return comparison.stray_non_finite > 0 ? 0 : comparison.relative_error;
  }

 private:
  const Program& program_;
  const NamedTensors& inputs_;
  std::map<Precision, std::vector<Tensor>> outputs_;
};

}  // namespace

std::vector<Verdict> verify_program(const Program& program, const NamedTensors& inputs,
                                    const VerifyOptions& options) {
  const std::vector<Tensor> outputs = program.run(inputs);
  const bool model_is_narrow = stores_narrow_floats(program, outputs);
  const bool is_narrow = model_is_narrow || program.options().precision != Precision::AsWritten;
  References references(program, inputs);
  std::vector<Verdict> verdicts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& want =
        references.output(i, options.uses_double ? Precision::Double : Precision::AsWritten);
    ensure(outputs[i].shape() == want.shape(), "two targets disagree on a shape");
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
    verdicts.push_back({program.model().outputs[i], comparison, limit, passed});
  }
  return verdicts;
}

}  // namespace kiln
