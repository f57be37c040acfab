#include "tools/verify.h"

#include "cli/loading.h"
#include "support/log.h"

namespace kiln::cli {

ExitStatus verify(const Arguments& arguments) {
  const Loaded loaded = load(arguments);
  const CompileOptions& compiled = loaded.program->options();
  if (compiled.target == Target::Ref && compiled.precision <= Precision::Tf32 &&
      !arguments.ref_uses_double) {
    log(LogLevel::Warning,
        "the target is the reference itself; --ref-use-double compares it with a wider one");
  }
  const VerifyOptions options{arguments.rtol, arguments.atol, arguments.rms_tolerance,
                              arguments.ref_uses_double};
  bool passed = true;
  for (const Verdict& verdict : verify_program(*loaded.program, loaded.inputs, options)) {
    passed &= verdict.passed;
    if (!verdict.mismatch.empty()) {
      fmt::print("{}: FAILED, {}\n", verdict.output, verdict.mismatch);
      continue;
    }
    const Comparison& comparison = verdict.comparison;
    fmt::print("{}: {}, relative L2 error {:.3g}", verdict.output,
               verdict.passed ? "passed" : "FAILED", comparison.relative_error);
    fmt::print("{}\n", verdict.rms_tolerance
                           ? fmt::format(" (at most {:.3g})", *verdict.rms_tolerance)
                           : "");
    if (comparison.outside > 0) fmt::print("  {}\n", comparison.describe_outliers());
    if (comparison.stray_non_finite > 0)
      fmt::print("  {} differ by NaN or infinity\n", comparison.stray_non_finite);
  }
  fmt::print("Verification {}\n", passed ? "passed" : "FAILED");
  return passed ? kSuccess : kComparisonFailed;
}

}  // namespace kiln::cli
