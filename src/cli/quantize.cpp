#include "cli/loading.h"

namespace kiln::cli {

ExitStatus quantize(const Arguments& arguments) {
  require_distinct(arguments.outputs, arguments.model);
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
