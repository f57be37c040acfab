#include <nlohmann/json.hpp>

#include "cli/loading.h"
#include "support/algorithm.h"
#include "support/stopwatch.h"
#include "support/text.h"
#include "support/version.h"
#include "tools/profile.h"

namespace kiln::cli {
namespace {

struct Report {
  std::string_view target;
  int64_t batch;
  double startup_seconds, compile_seconds, first_run_seconds;
  int kernels_compiled;
  Timings timings;
  std::optional<double> replay_ms;
  std::vector<StepTime> steps;
  int64_t peak_bytes;
  std::vector<std::string> unfused;
};

int64_t batch_of(const Loaded& loaded) {
  const std::vector<onnx::ValueInfo>& declared = loaded.program->model().inputs;
  const auto first = declared.empty() ? loaded.inputs.end() : loaded.inputs.find(declared[0].name);
  const auto* tensor = first == loaded.inputs.end() ? nullptr : std::get_if<Tensor>(&first->second);
  return tensor && tensor->rank() > 0 ? tensor->shape()[0] : 1;
}

Report measure(const Arguments& arguments) {
  constexpr int kMostProfiledRuns = 20;
  const Loaded loaded = load(arguments);
  const Program& program = *loaded.program;
  const Stopwatch first_run;
  Rehearsal rehearsal(program, loaded.inputs);
  const double first_run_seconds = first_run.seconds();
  const Timings timings = rehearsal.time_runs({arguments.iterations, arguments.includes_copies});
  return {name_of(program.options().target),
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

std::string throughput(const StepTime& step) {
  const bool computes = step.flops > 0;
  const double rate = static_cast<double>(computes ? step.flops : step.bytes) /
                      std::max(step.milliseconds, 1e-6) * 1e3;
  const double unit = computes ? 1e12 : 1e9;
  const std::string text = fmt::format("{:.4g} {}", rate / unit, computes ? "TFLOP/s" : "GB/s");
  return step.ceiling == 0 ? text
                           : fmt::format("{}, {:.0f}% of {:.0f}", text, 100 * rate / step.ceiling,
                                         step.ceiling / unit);
}

void print_text(const Report& report, const Arguments& arguments) {
  const Timings& t = report.timings;
  const std::vector<StepTime> kernels = group_by_name(report.steps);
  double kernels_ms = 0;
  for (const StepTime& kernel : kernels) kernels_ms += kernel.milliseconds;
  if (arguments.detailed) {
    for (const StepTime& step : report.steps)
      fmt::print("{}: {:.4f}ms, {}; {}\n", step.name, step.milliseconds, throughput(step),
                 join(step.origins));
    fmt::print("\n");
  }
  fmt::print("Summary:\n");
  for (const StepTime& kernel : kernels) {
    fmt::print("{}: {:.4f}ms / {} = {:.4f}ms, {:.0f}%\n", kernel.name, kernel.milliseconds,
               kernel.launches, kernel.milliseconds / std::max(kernel.launches, 1),
               100 * kernel.milliseconds / std::max(kernels_ms, 1e-9));
  }
  // Runs queued back to back hide the host's share of the time.
  const double total = t.typical(),
               host_ms = std::max(total - report.replay_ms.value_or(kernels_ms), 0.0);
  fmt::print("\nBatch size: {}\nRate: {:.6g} inferences/sec\n", report.batch,
             1e3 * static_cast<double>(report.batch) / total);
  fmt::print(
      "Total time: {:.4f}ms (Min: {:.4f}ms, Max: {:.4f}ms, Mean: {:.4f}ms, Median: {:.4f}ms)\n",
      total, t.percentile(0), t.percentile(1), t.mean(), t.percentile(0.5));
  fmt::print("Percentiles (90%, 95%, 99%): ({:.4f}ms, {:.4f}ms, {:.4f}ms)\n", t.percentile(0.9),
             t.percentile(0.95), t.percentile(0.99));
  fmt::print("Total instructions time: {:.4f}ms\n", kernels_ms);
  fmt::print("Overhead time: {:.4f}ms, {:.4f}ms\n", host_ms, total - kernels_ms);
  fmt::print("Overhead: {:.0f}%, {:.0f}%\n\n", 100 * host_ms / total,
             100 * (total - kernels_ms) / total);

  fmt::print("Target: {}\nCompile time: {:.3f}s, {} kernels compiled\n", report.target,
             report.compile_seconds, report.kernels_compiled);
  fmt::print("Peak memory: {:.1f} MiB\nThroughput:\n",
             static_cast<double>(report.peak_bytes) / (1 << 20));
  for (const StepTime& kernel : kernels)
    fmt::print("  {} at {}\n", kernel.name, throughput(kernel));
  for (const std::string& line : report.unfused) fmt::print("Attention not fused: {}\n", line);
  fmt::print("{}: {}\n", describe_version(), arguments.line);
}

void print_json(const Report& report, const Arguments& arguments) {
  using Json = nlohmann::ordered_json;
  const auto describe = [](const StepTime& step) {
    return Json{{"name", step.name},
                {"count", step.launches},
                {"ms", step.milliseconds},
                {"flops", step.flops},
                {"bytes", step.bytes}};
  };
  Json json = {{"target", report.target},
               {"batch", report.batch},
               {"iterations", report.timings.count()},
               {"total_ms", report.timings.typical()},
               {"median_ms", report.timings.percentile(0.5)},
               {"startup_s", report.startup_seconds},
               {"compile_s", report.compile_seconds},
               {"first_run_s", report.first_run_seconds},
               {"kernels_compiled", report.kernels_compiled},
               {"peak_bytes", report.peak_bytes},
               {"kernels", mapped(group_by_name(report.steps), describe)},
               {"unfused", report.unfused},
               {"version", describe_version()},
               {"command", arguments.line}};
  if (report.replay_ms) json["replay_ms"] = *report.replay_ms;
  if (arguments.detailed) {
    json["steps"] = mapped(report.steps, [&](const StepTime& step) {
      Json entry = describe(step);
      entry["nodes"] = step.origins;
      return entry;
    });
  }
  fmt::print("{}\n", json.dump(1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

ExitStatus perf(const Arguments& arguments) {
  (arguments.json ? print_json : print_text)(measure(arguments), arguments);
  return kSuccess;
}

}  // namespace kiln::cli
