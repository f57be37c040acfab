#pragma once

#include "tools/comparison.h"
#include "tools/excerpt.h"

namespace kiln {

struct VerifyOptions {
  std::optional<double> rtol, atol, rms_tolerance;
  bool uses_double = false;
};

/// How a program was compiled, and what it is held to.
struct Standard {
  static constexpr double kElementTolerance = 1e-4, kNarrowTolerance = 1e-2;

  CompileOptions compiled;
  VerifyOptions options;
  bool model_is_narrow = false;

  static Standard of(const Program& program, const VerifyOptions& options);
  /// Without the options that name the model's inputs.
  Standard for_parts() const;
  /// Of the reference that shows what narrow storage costs.
  Precision wide_precision() const {
    return model_is_narrow ? Precision::Double : Precision::AsWritten;
  }
  bool is_narrow() const { return model_is_narrow || compiled.precision != Precision::AsWritten; }
};

struct Verdict {
  std::string output;
  Comparison comparison;
  std::optional<double> rms_tolerance;  ///< If the relative error was judged.
  bool passed = false;
  std::string mismatch;  ///< Of the shapes, which then leaves nothing to compare.
};

using Verdicts = std::vector<Verdict>;

std::optional<Verdict> first_failure(const Verdicts& verdicts);

/// Compares outputs with those of `ref`, by the rules of docs/driver.md.
class Judge {
 public:
  Judge(Excerpt excerpt, Standard standard)
      : excerpt_(std::move(excerpt)), standard_(std::move(standard)) {}

  const Excerpt& excerpt() const { return excerpt_; }
  const Standard& standard() const { return standard_; }

  /// If the excerpt was quantised from another model, that one gives the true answers.
  Verdicts judge(const std::vector<Datum>& outputs,
                 const std::shared_ptr<const onnx::Model>& unquantised = nullptr);
  /// Compiles the excerpt, without one pass if that is named, and judges what it gives.
  Verdicts run(std::string_view disabled_pass = {});
  /// The outputs of `ref`, computed when they are first needed.
  const std::vector<Datum>& expected(Precision precision = Precision::AsWritten);

 private:
  Verdict judge(const Tensor& got, size_t output, size_t item, Judge& truth);
  const Tensor& expected(Precision precision, size_t output, size_t item);

  Excerpt excerpt_;
  Standard standard_;
  std::map<Precision, std::vector<Datum>> expected_;
};

}  // namespace kiln
