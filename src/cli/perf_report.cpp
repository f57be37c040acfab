#include "cli/perf_report.h"

#include "cli/json.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "support/version.h"

namespace kiln::cli {
namespace {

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

double total_of(const std::vector<StepTime>& kernels) {
  double milliseconds = 0;
  for (const StepTime& kernel : kernels) milliseconds += kernel.milliseconds;
  return milliseconds;
}

/// A kernel that the compiler has added, such as a change of layout, may come from no node.
std::string spell_operators(const std::vector<std::string>& operators) {
  return operators.empty() ? "no ONNX node" : join(operators, " + ");
}

/// The first node of the step's first operator, by which to find it in the model.
std::string leading_node(const StepTime& step) {
  const std::vector<std::string> operators = operators_of(step);
  for (const std::string& origin : step.origins) {
    if (origin.starts_with(operators[0] + " ")) return origin;
  }
  return step.name;
}

void print_operators(const std::vector<StepTime>& steps) {
  const double total = std::max(total_of(steps), 1e-9);
  fmt::print("Time by ONNX operator:\n");
  for (const OperatorTime& group : group_by_operators(steps)) {
    fmt::print("  {:.0f}%, {:.4f}ms: {}; {} {}\n", 100 * group.milliseconds / total,
               group.milliseconds, spell_operators(group.operators),
               group.steps == 1 ? "at" : fmt::format("the slowest of {} is at", group.steps),
               leading_node(*group.slowest));
  }
}

/// The kernels that matter and are far from their roofline.
std::vector<std::string> describe_slow(const std::vector<StepTime>& kernels) {
  constexpr double kLeastShare = 0.05, kMostOfRoofline = 0.25;
  const double total = total_of(kernels);
  std::vector<std::string> lines;
  for (const StepTime& kernel : kernels) {
    const double share = kernel.milliseconds / total;
    const double reached = kernel.roofline_milliseconds / kernel.milliseconds;
    if (share > kLeastShare && reached > 0 && reached < kMostOfRoofline) {
      lines.push_back(fmt::format(
          "{} takes {:.0f}% of the run, at {:.1f}% of its roofline; it computes {}", kernel.name,
          100 * share, 100 * reached, spell_operators(operators_of(kernel))));
    }
  }
  return lines;
}

std::vector<std::string> remarks_of(const std::vector<StepTime>& steps) {
  std::vector<std::string> lines;
  for (const StepTime& step : steps) {
    if (!step.remark.empty()) find_or_append(lines, step.remark);
  }
  return lines;
}

Json step_json(const StepTime& step) {
  return {{"name", step.name},
          {"count", step.launches},
          {"ms", step.milliseconds},
          {"flops", step.flops},
          {"bytes", step.bytes},
          {"roofline_ms", step.roofline_milliseconds},
          {"operators", operators_of(step)}};
}

Json details_of(const StepTime& step) {
  Json json = step_json(step);
  json.update({{"nodes", step.origins},
               {"shapes", step.shapes},
               {"live_bytes", step.live_bytes},
               {"ceiling", step.ceiling}});
  return json;
}

}  // namespace

void PerfReport::print(bool lists_steps) const {
  const Timings& t = timings;
  const std::vector<StepTime> kernels = group_by_name(steps);
  const double kernels_ms = total_of(kernels);
  if (lists_steps) {
    for (const StepTime& step : steps)
      fmt::print("{}: {:.4f}ms, {}; {}; {}\n", step.name, step.milliseconds, throughput(step),
                 step.shapes, join(step.origins));
    fmt::print("\n");
  }
  fmt::print("Summary:\n");
  for (const StepTime& kernel : kernels) {
    fmt::print("{}: {:.4f}ms / {} = {:.4f}ms, {:.0f}%\n", kernel.name, kernel.milliseconds,
               kernel.launches, kernel.milliseconds / std::max(kernel.launches, 1),
               100 * kernel.milliseconds / std::max(kernels_ms, 1e-9));
  }
  // Runs queued back to back hide the host's share of the time.
  const double total = t.typical(), host_ms = std::max(total - replay_ms.value_or(kernels_ms), 0.0);
  fmt::print("\nBatch size: {}\nRate: {:.6g} inferences/sec\n", batch,
             1e3 * static_cast<double>(batch) / total);
  fmt::print(
      "Total time: {:.4f}ms (Min: {:.4f}ms, Max: {:.4f}ms, Mean: {:.4f}ms, Median: {:.4f}ms)\n",
      total, t.percentile(0), t.percentile(1), t.mean(), t.percentile(0.5));
  fmt::print("Percentiles (90%, 95%, 99%): ({:.4f}ms, {:.4f}ms, {:.4f}ms)\n", t.percentile(0.9),
             t.percentile(0.95), t.percentile(0.99));
  fmt::print("Total instructions time: {:.4f}ms\n", kernels_ms);
  fmt::print("Overhead time: {:.4f}ms, {:.4f}ms\n", host_ms, total - kernels_ms);
  fmt::print("Overhead: {:.0f}%, {:.0f}%\n\n", 100 * host_ms / total,
             100 * (total - kernels_ms) / total);

  fmt::print("Target: {}\nCompile time: {:.3f}s, {} kernels compiled\n", target, compile_seconds,
             kernels_compiled);
  fmt::print("Peak memory: {:.1f} MiB\nThroughput:\n", static_cast<double>(peak_bytes) / (1 << 20));
  for (const StepTime& kernel : kernels)
    fmt::print("  {} at {}: {}\n", kernel.name, throughput(kernel),
               spell_operators(operators_of(kernel)));
  print_operators(steps);
  for (const std::string& line : describe_slow(kernels)) fmt::print("Slow kernel: {}\n", line);
  for (const std::string& line : remarks_of(steps)) fmt::print("General kernel: {}\n", line);
  for (const std::string& line : unfused) fmt::print("Attention not fused: {}\n", line);
  for (const std::string& line : padding) fmt::print("Padding: {}\n", line);
  fmt::print("{}: {}\n", describe_version(), command);
}

std::string PerfReport::as_json(bool lists_steps) const {
  const std::vector<StepTime> kernels = group_by_name(steps);
  Json json = {{"model", model},
               {"target", target},
               {"batch", batch},
               {"iterations", timings.count()},
               {"total_ms", timings.typical()},
               {"median_ms", timings.percentile(0.5)},
               {"startup_s", startup_seconds},
               {"compile_s", compile_seconds},
               {"first_run_s", first_run_seconds},
               {"kernels_compiled", kernels_compiled},
               {"peak_bytes", peak_bytes},
               {"kernels", mapped(kernels, step_json)},
               {"slow", describe_slow(kernels)},
               {"general", remarks_of(steps)},
               {"unfused", unfused},
               {"padding", padding},
               {"version", describe_version()},
               {"command", command}};
  if (replay_ms) json["replay_ms"] = *replay_ms;
  if (lists_steps) json["steps"] = mapped(steps, details_of);
  return dump(json) + "\n";
}

std::string PerfReport::as_page() const {
  constexpr std::string_view kPlace = "REPORT_AS_JSON";
  std::string page(perf_page());
  // Without a '<', no name can end the script that holds it.
  return page.replace(page.find(kPlace), kPlace.size(), join(split(as_json(true), '<'), "\\u003c"));
}

std::string PerfReport::as_trace() const {
  Json events = Json::array({{{"ph", "M"},
                              {"pid", 1},
                              {"name", "process_name"},
                              {"args", {{"name", fmt::format("{} on {}", model, target)}}}}});
  int64_t now = 0;  // In nanoseconds, so that no rounding lets two steps overlap.
  const auto microseconds = [](int64_t nanoseconds) {
    return static_cast<double>(nanoseconds) / 1e3;
  };
  for (const StepTime& step : steps) {
    const auto duration = static_cast<int64_t>(step.milliseconds * 1e6);
    events.push_back({{"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"name", step.name},
                      {"ts", microseconds(now)},
                      {"dur", microseconds(duration)},
                      {"args", details_of(step)}});
    events.push_back({{"ph", "C"},
                      {"pid", 1},
                      {"name", "live results"},
                      {"ts", microseconds(now)},
                      {"args", {{"bytes", step.live_bytes}}}});
    now += duration + 1;
  }
  return dump({{"displayTimeUnit", "ns"}, {"traceEvents", events}}, -1) + "\n";
}

}  // namespace kiln::cli
