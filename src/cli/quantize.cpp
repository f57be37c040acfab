#include "cli/loading.h"

namespace kiln::cli {

ExitStatus quantize(const Arguments& arguments) {
  require_distinct(arguments.outputs, arguments.model);
  const Source source = source_as_written(arguments);
  const quantise::Result result = [&] {
    const ProgressMeter meter(arguments);
    return quantise_as_asked(arguments, source);
  }();
  if (result.model) quantise::write_result(arguments.outputs, *result.model, *source.model);
  fmt::print("{}", result.report);
  return result.model ? kSuccess : kComparisonFailed;
}

}  // namespace kiln::cli
