#include "cli/generate.h"
#include "cli/loading.h"
#include "cli/perf_report.h"
#include "generate/rehearsal.h"
#include "support/error.h"

namespace kiln::cli {
namespace {

constexpr int kMostProfiledRuns = 20;

int64_t batch_of(const Loaded& loaded) {
  const std::vector<onnx::ValueInfo>& declared = loaded.program->model().inputs;
  const auto first = declared.empty() ? loaded.inputs.end() : loaded.inputs.find(declared[0].name);
  const auto* tensor = first == loaded.inputs.end() ? nullptr : std::get_if<Tensor>(&first->second);
  return tensor && tensor->rank() > 0 ? tensor->shape()[0] : 1;
}

/// A run that is too small to gain keeps its padding, and so has no step that packs.
std::vector<std::string> describe_padding(const Program& program,
                                          const std::vector<StepTime>& steps) {
  const bool has_packed = std::ranges::count(steps, op::SegmentIds::kName, &StepTime::name) > 0;
  std::vector<std::string> lines = program.padding();
  for (std::string& line : lines) {
    if (line == CompiledGraph::kRemoved && !has_packed)
      line = "removed in larger runs; this one is too small to gain";
  }
  return lines;
}

void check_outputs(const Arguments& arguments, Target target) {
  FileGuard::check(arguments.page);
  FileGuard::check(arguments.trace);
  if (!arguments.kernel_folder.empty() && target != Target::Gpu)
    reject("--dump-kernels needs --gpu, since no other target generates source");
}

PerfReport measure_run(const Arguments& arguments) {
  const Loaded loaded = load(arguments);
  const Program& program = *loaded.program;
  check_outputs(arguments, program.options().target);
  const Stopwatch first_run;
  Rehearsal rehearsal(program, loaded.inputs);
  const double first_run_seconds = first_run.seconds();
  const Timings timings = rehearsal.time_runs({arguments.iterations, arguments.includes_copies});
  PerfReport report{arguments.model_name,
                    arguments.line,
                    name_of(program.options().target),
                    batch_of(loaded),
                    loaded.startup_seconds,
                    loaded.compile_seconds,
                    first_run_seconds,
                    program.backend().kernels_compiled(),
                    timings,
                    rehearsal.time_replays(),
                    rehearsal.time_steps(std::min(timings.count(), kMostProfiledRuns)),
                    program.backend().peak_bytes(),
                    program.unfused()};
  report.padding = describe_padding(program, report.steps);
  report.sources = program.sources();
  return report;
}

PerfReport measure_decoding(const Arguments& arguments) {
  const Stopwatch compiling;
  const auto generator = load_generator(arguments, kiln::generate::Exported(arguments.model));
  const double compile_seconds = compiling.seconds();
  check_outputs(arguments, generator->target());
  const Stopwatch first_run;
  const int64_t rows = arguments.batch.value_or(1);
  kiln::generate::DecodingRehearsal step(*generator, rows, arguments.decoded_context.value());
  const double first_run_seconds = first_run.seconds();
  const auto execute = [&] {
    step.enqueue();
    step.session().finish();
  };
  const Timings timings = time_calls(arguments.iterations, execute);
  return {arguments.model,
          arguments.line,
          name_of(generator->target()),
          rows,
          0,
          compile_seconds,
          first_run_seconds,
          generator->kernels_compiled(),
          timings,
          time_queued(step.session(), [&] { step.enqueue(); }),
          profile_steps(step.session(), std::min(timings.count(), kMostProfiledRuns), execute),
          generator->peak_bytes(),
          step.executable().unfused(),
          {},
          step.executable().sources()};
}

void dump_kernels(const std::vector<std::string>& sources, const Path& folder) {
  create_folder(folder);
  int number = 0;
  for (const std::string& source : sources)
    write_file(folder / fmt::format("kernel_{}.cu", number++), {source});
}

}  // namespace

ExitStatus perf(const Arguments& arguments) {
  const PerfReport report =
      arguments.decoded_context ? measure_decoding(arguments) : measure_run(arguments);
  arguments.json ? fmt::print("{}", report.as_json(arguments.detailed))
                 : report.print(arguments.detailed);
  if (!arguments.page.empty()) write_file(arguments.page, {report.as_page()});
  if (!arguments.trace.empty()) write_file(arguments.trace, {report.as_trace()});
  if (!arguments.kernel_folder.empty()) dump_kernels(report.sources, arguments.kernel_folder);
  return kSuccess;
}

}  // namespace kiln::cli
