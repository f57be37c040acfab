#include "cli/loading.h"
#include "support/error.h"

namespace kiln::cli {

ExitStatus quantize(const Arguments& arguments) {
  std::error_code ignored;
  if (std::filesystem::equivalent(arguments.model, arguments.outputs, ignored))
    reject("{}: the result would replace its own model", arguments.outputs);
  const Source source = read_source(arguments.model);
  const quantise::Result result = [&] {
    const ProgressMeter meter(arguments);
    return quantise_as_asked(arguments, source);
  }();
  if (result.model) write_file(arguments.outputs, {result.model->proto.view});
  fmt::print("{}", result.report);
  return result.model ? kSuccess : kComparisonFailed;
}

}  // namespace kiln::cli
