#include "cli/loading.h"
#include "cli/verify_report.h"
#include "program/option_table.h"
#include "support/error.h"
#include "support/log.h"
#include "tools/test_cases.h"

namespace kiln::cli {
namespace {

/// The flag that gives `option` this setting, after a space. A default may have none.
std::string flag_for(const OptionSpec& option, const std::string& setting) {
  for (const OptionFlag& flag : option.flags) {
    if (!flag.placeholder.empty()) return fmt::format(" {} {}", flag.name, setting);
    if (flag.value == setting) return fmt::format(" {}", flag.name);
  }
  return "";
}

std::string test_command(const std::string& folder, CompileOptions options) {
  options.fixed_dims.clear();  // A part of the model may lack those labels.
  std::string line = "graphkiln test " + folder;
  const CompileOptions defaults;
  for (const OptionSpec& option : option_table()) {
    // The default target is whichever is usable, so the target is always named.
    if (!option.print ||
        (option.name != "target" && option.print(options) == option.print(defaults)))
      continue;
    for (const std::string& setting : option.print(options)) line += flag_for(option, setting);
  }
  return line;
}

/// The smallest part that has been seen to fail.
std::optional<Judge> failing_part(const VerifyReport& report, const Judge& whole) {
  if (report.bisection && report.bisection->finding && report.bisection->finding->failing)
    return report.bisection->finding->failing;
  if (report.nodes && report.nodes->failing) return report.nodes->failing;
  if (report.prefixes && report.prefixes->failing) return report.prefixes->failing;
  return first_failure(report.outputs) ? std::optional(whole) : std::nullopt;
}

VerifyReport examine(const Loaded& loaded, const Arguments& arguments) {
  const ProgressMeter meter(arguments);
  const Program& program = *loaded.program;
  Judge whole(Excerpt::all_of(program, loaded.inputs),
              Standard::of(program, {arguments.rtol, arguments.atol, arguments.rms_tolerance,
                                     arguments.ref_uses_double}));
  VerifyReport report{whole.judge(program.run(loaded.inputs), loaded.unquantised)};
  if (arguments.tries_nodes) report.nodes = try_each_node(whole);
  if (arguments.tries_prefixes) report.prefixes = try_prefixes(whole);
  const bool saves = !arguments.reproducer.empty(),
             failed = first_failure(report.outputs).has_value(),
             needs_place = saves && failed && !report.nodes && !report.prefixes;
  if (arguments.bisects || (needs_place && program.options().target != Target::Ref))
    report.bisection = bisect(program, whole, failed);
  if (!saves) return report;
  if (auto failing = failing_part(report, whole)) {
    report.reproducer = {arguments.reproducer,
                         test_command(arguments.reproducer, program.options()),
                         save_reproducer(std::move(*failing), arguments.reproducer)};
  } else {
    log(LogLevel::Info, "nothing fails, so no reproducer is written");
  }
  return report;
}

}  // namespace

ExitStatus verify(const Arguments& arguments) {
  if (!arguments.reproducer.empty()) require_vacant(arguments.reproducer);
  const Loaded loaded = load(arguments);
  const CompileOptions& compiled = loaded.program->options();
  if (compiled.target == Target::Ref && arguments.bisects)
    reject("--bisect looks at kernels, and ref has none; use --cpu or --gpu, or else -i or -r");
  if (compiled.target == Target::Ref && compiled.precision <= Precision::Tf32 &&
      !arguments.ref_uses_double) {
    log(LogLevel::Warning,
        "the target is the reference itself; --ref-use-double compares it with a wider one");
  }
  const VerifyReport report =
      while_unchanged(loaded.program->model().files(), [&] { return examine(loaded, arguments); });
  fmt::print("{}", arguments.json ? report.as_json() : report.as_text());
  return report.passed() ? kSuccess : kComparisonFailed;
}

}  // namespace kiln::cli
