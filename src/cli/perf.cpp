#include "cli/loading.h"
#include "cli/perf_report.h"
#include "support/error.h"

namespace kiln::cli {
namespace {

int64_t batch_of(const Loaded& loaded) {
  const std::vector<onnx::ValueInfo>& declared = loaded.program->model().inputs;
  const auto first = declared.empty() ? loaded.inputs.end() : loaded.inputs.find(declared[0].name);
  const auto* tensor = first == loaded.inputs.end() ? nullptr : std::get_if<Tensor>(&first->second);
  return tensor && tensor->rank() > 0 ? tensor->shape()[0] : 1;
}

PerfReport measure(const Loaded& loaded, const Arguments& arguments) {
  constexpr int kMostProfiledRuns = 20;
  const Program& program = *loaded.program;
  const Stopwatch first_run;
  Rehearsal rehearsal(program, loaded.inputs);
  const double first_run_seconds = first_run.seconds();
  const Timings timings = rehearsal.time_runs({arguments.iterations, arguments.includes_copies});
  return {arguments.model_name,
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
}

void dump_kernels(const Program& program, const Path& folder) {
  create_folder(folder);
  int number = 0;
  for (const std::string& source : program.sources())
    write_file(folder / fmt::format("kernel_{}.cu", number++), {source});
}

}  // namespace

ExitStatus perf(const Arguments& arguments) {
  const Loaded loaded = load(arguments);
  FileGuard::check(arguments.page);
  FileGuard::check(arguments.trace);
  if (!arguments.kernel_folder.empty() && loaded.program->options().target != Target::Gpu)
    reject("--dump-kernels needs --gpu, since no other target generates source");
  const PerfReport report = measure(loaded, arguments);
  arguments.json ? fmt::print("{}", report.as_json(arguments.detailed))
                 : report.print(arguments.detailed);
  if (!arguments.page.empty()) write_file(arguments.page, {report.as_page()});
  if (!arguments.trace.empty()) write_file(arguments.trace, {report.as_trace()});
  if (!arguments.kernel_folder.empty()) dump_kernels(*loaded.program, arguments.kernel_folder);
  return kSuccess;
}

}  // namespace kiln::cli
