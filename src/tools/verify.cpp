#include "tools/verify.h"

#include <algorithm>

namespace kiln {

Standard Standard::of(const Program& program, const VerifyOptions& options) {
  const Graph* graph = program.graph();
  // A change in the last bit of a float can move its quantised value by one, as it can a 16-bit
  // float.
  const auto rounds = [](Value node) {
    const auto* matmul = node->as<op::MatMul>();
    return is_narrow_float(node->dtype()) || (matmul && matmul->input_bits) ||
           (is_quantised_type(node->dtype()) && node->applies(ScalarOp::Cast) &&
            node->inputs[0]->applies(ScalarOp::Min));
  };
  return {program.options(), options,
          std::ranges::any_of(program.model().outputs, is_narrow_float, &onnx::ValueInfo::dtype) ||
              (graph && std::ranges::any_of(graph->nodes(), rounds))};
}

Standard Standard::for_parts() const {
  Standard standard = *this;
  standard.compiled.fixed_dims.clear();
  // A part's outputs feed other parts, and its inputs need not have the batch first.
  standard.compiled.padded_outputs = PaddedOutputs::Exact;
  standard.compiled.batch_invariant = false;
  return standard;
}

std::optional<Verdict> first_failure(const Verdicts& verdicts) {
  const auto failure = std::ranges::find(verdicts, false, &Verdict::passed);
  return failure == verdicts.end() ? std::nullopt : std::optional(*failure);
}

const std::vector<Datum>& Judge::expected(Precision precision) {
  if (!expected_.contains(precision)) {
    const Program reference(excerpt_.model, {.precision = precision,
                                             .fixed_dims = standard_.compiled.fixed_dims,
                                             .padded_outputs = standard_.compiled.padded_outputs});
    expected_[precision] = reference.run(excerpt_.inputs);
  }
  return expected_[precision];
}

const Tensor& Judge::expected(Precision precision, size_t output, size_t item) {
  static const Tensor kMissing;
  const std::span<const Tensor> items = tensors_in(expected(precision)[output]);
  return item < items.size() ? items[item] : kMissing;
}

Verdict Judge::judge(const Tensor& got, size_t output, size_t item, Judge& truth) {
  const VerifyOptions& options = standard_.options;
  const Tensor& want =
      truth.expected(options.uses_double ? Precision::Double : Precision::AsWritten, output, item);
  if (got.shape() != want.shape())  // Where it depends on data.
    return {.mismatch = fmt::format("expected {}, found {}", want.describe(), got.describe())};
  const Comparison comparison =
      compare(got, want,
              {options.rtol.value_or(Standard::kElementTolerance),
               options.atol.value_or(Standard::kElementTolerance) * root_mean_square(want)});

  // What narrow storage costs, however right each operator is.
  const auto rounding_error = [&] {
    const Tensor& wide = truth.expected(standard_.wide_precision(), output, item);
    const Tensor& narrow = expected(standard_.compiled.precision, output, item);
    if (narrow.shape() != wide.shape()) return 0.0;
    const Comparison rounding = compare(narrow, wide, {});
    return rounding.stray_non_finite > 0 ? 0 : rounding.relative_error;
  };
  std::optional<double> limit = options.rms_tolerance;
  if (standard_.is_narrow() && !limit) {
    limit = Standard::kNarrowTolerance;
    if (comparison.relative_error > *limit) limit = std::max(*limit, 2 * rounding_error());
  }
  const bool judges_elements = !standard_.is_narrow() || options.rtol || options.atol;
  return {.comparison = comparison,
          .rms_tolerance = limit,
          .passed = comparison.stray_non_finite == 0 &&
                    (!judges_elements || comparison.outside == 0) &&
                    (!limit || comparison.relative_error <= *limit)};
}

Verdicts Judge::judge(const std::vector<Datum>& outputs,
                      const std::shared_ptr<const onnx::Model>& unquantised) {
  standard_.model_is_narrow |= unquantised != nullptr;
  Judge original({unquantised, excerpt_.inputs}, standard_);
  Judge& truth = unquantised ? original : *this;
  Verdicts verdicts;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = excerpt_.model->outputs[i].name;
    const std::span<const Tensor> items = tensors_in(outputs[i]);
    standard_.model_is_narrow |= std::ranges::any_of(items, is_narrow_float, &Tensor::dtype);
    for (size_t k = 0; k < items.size(); ++k) {
      verdicts.emplace_back(judge(items[k], i, k, truth)).output =
          std::holds_alternative<Tensor>(outputs[i]) ? name : fmt::format("{}[{}]", name, k);
    }
    if (std::holds_alternative<Tensor>(outputs[i])) continue;
    const Datum& want =
        expected(standard_.options.uses_double ? Precision::Double : Precision::AsWritten)[i];
    if (items.size() < tensors_in(want).size()) {
      verdicts.push_back(
          {.output = name,
           .mismatch = fmt::format("expected {}, found {}", describe(want), describe(outputs[i]))});
    }
  }
  return verdicts;
}

Verdicts Judge::run(std::string_view disabled_pass) {
  CompileOptions options = standard_.compiled;
  if (!disabled_pass.empty()) options.passes.disable(disabled_pass);
  return judge(Program(excerpt_.model, options).run(excerpt_.inputs));
}

}  // namespace kiln
