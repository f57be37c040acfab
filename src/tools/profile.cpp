#include "tools/profile.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/stopwatch.h"

namespace kiln {
namespace {

/// How likely an ONNX operator is to account for the time of a kernel that it is fused into.
enum class Prominence : uint8_t { Product, Ordinary, Cheap, ShapeOnly };

Prominence prominence_of(std::string_view type) {
  using Types = std::vector<std::string_view>;
  // These are parts of names, so that they cover such as ConvTranspose and MatMulNBits.
  static const Types products = {"Attention", "Conv", "Einsum", "GRU",
                                 "Gemm",      "LSTM", "MatMul", "RNN"};
  static const Types cheap = {"Add",   "And",   "Cast",   "Concat",  "ConstantOfShape",
                              "Div",   "Equal", "Expand", "Greater", "Less",
                              "Mul",   "Neg",   "Not",    "Pow",     "Range",
                              "Slice", "Split", "Sqrt",   "Sub",     "Transpose",
                              "Where"};
  static const Types shape_only = {"Constant", "Flatten", "Identity", "Reshape",
                                   "Shape",    "Squeeze", "Unsqueeze"};
  if (std::ranges::any_of(products, [&](std::string_view part) {
        return type.find(part) != std::string_view::npos;
      }))
    return Prominence::Product;
  if (contains(cheap, type)) return Prominence::Cheap;
  return contains(shape_only, type) ? Prominence::ShapeOnly : Prominence::Ordinary;
}

}  // namespace

Timings::Timings(std::vector<double> samples) : sorted_(std::move(samples)) {
  std::ranges::sort(sorted_);
}

double Timings::mean() const {
  return std::accumulate(sorted_.begin(), sorted_.end(), 0.0) / count();
}

double Timings::typical() const {
  return Timings({sorted_.begin() + count() / 4, sorted_.end() - count() / 4}).mean();
}

double Timings::percentile(double share) const {
  const double position = share * (count() - 1);
  const int below = static_cast<int>(position), above = std::min(below + 1, count() - 1);
  return sorted_[below] + (position - below) * (sorted_[above] - sorted_[below]);
}

Rehearsal::Rehearsal(const Program& program, const NamedData& inputs)
    : program_(program), on_host_(inputs), session_(program.backend().open({})) {
  RunValues admitted{inputs, *session_};
  within(program.model().source, [&] { admit_inputs(program.signature_for(inputs), admitted); });
  on_device_ = std::move(admitted.data);
  Backend& backend = program.backend();
  for (auto& [name, datum] : on_device_) {
    auto* tensor = std::get_if<Tensor>(&datum);
    // The host reads a small input that is a size, so it would only have to be fetched back.
    const bool is_size = !program.graph() || contains(program.graph()->symbols->counts, name);
    if (!tensor ||
        (is_size && !is_float(tensor->dtype()) && tensor->count() <= kMostFoldedElements))
      continue;
    *tensor = session_->filled(backend.allocate(tensor->dtype(), tensor->shape()), *tensor);
  }
  options_.stays_on_device = true;
  const std::vector<Datum> outputs = program.run(*session_, on_device_, options_);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto* tensor = std::get_if<Tensor>(&outputs[i]);
    if (!tensor) continue;
    session_->on_host(*tensor);
    if (program.is_one_graph()) options_.outputs[program.model().outputs[i].name] = *tensor;
  }
  if (session_->device() != kHost)
    options_.allocate = [this](const std::string&, DType dtype, const Extents& shape) {
      return session_->allocate(dtype, shape);
    };
  finish();
}

void Rehearsal::enqueue() { program_.run(*session_, on_device_, options_); }

void Rehearsal::finish() {
  within(program_.model().source, [&] { session_->finish(); });
}

Timings Rehearsal::time_runs(const TimingOptions& options) {
  return time_calls(options.iterations, [&] {
    if (!options.includes_copies) return execute();
    program_.run(*session_, on_host_, {});
    finish();
  });
}

std::optional<double> Rehearsal::time_replays() {
  return time_queued(*session_, [&] { enqueue(); });
}

std::vector<StepTime> Rehearsal::time_steps(int repeats) {
  return profile_steps(*session_, repeats, [&] { execute(); });
}

Timings time_calls(std::optional<int> iterations, const std::function<void()>& run) {
  constexpr double kMostSeconds = 3, kWarmUpSeconds = 0.05;
  // The second run is the one that builds the graph, and clocks take a moment to rise.
  for (const Stopwatch warming; warming.seconds() < kWarmUpSeconds;) run();
  std::vector<double> samples;
  for (const Stopwatch total; std::ssize(samples) < iterations.value_or(100);) {
    const Stopwatch stopwatch;
    run();
    samples.push_back(stopwatch.milliseconds());
    if (!iterations && total.seconds() > kMostSeconds) break;
  }
  return Timings(samples);
}

std::optional<double> time_queued(Session& session, const std::function<void()>& enqueue) {
  constexpr int kReplays = 10;
  constexpr double kSeconds = 0.5;
  std::vector<double> samples;
  for (const Stopwatch total; samples.empty() || total.seconds() < kSeconds;) {
    const auto sample = session.time([&] {
      for (int i = 0; i < kReplays; ++i) enqueue();
    });
    if (!sample) return std::nullopt;
    samples.push_back(*sample / kReplays);
  }
  return Timings(samples).percentile(0.5);
}

std::vector<StepTime> profile_steps(Session& session, int repeats,
                                    const std::function<void()>& execute) {
  std::vector<StepTime> steps;
  std::map<const void*, size_t> positions;
  const Profile profile{repeats, [&](const void* step, const StepTime& time) {
                          const auto [position, is_new] = positions.try_emplace(step, steps.size());
                          is_new ? steps.push_back(time) : steps[position->second].add(time);
                        }};
  session.profile = &profile;
  execute();
  session.profile = nullptr;
  return steps;
}

std::vector<std::string> operators_of(const StepTime& step) {
  std::set<std::pair<Prominence, std::string>> ranked;
  for (const std::string& origin : step.origins) {
    // ModelNode::describe() starts with the type.
    const std::string type = origin.substr(0, origin.find(' '));
    ranked.emplace(prominence_of(type), type);
  }
  std::vector<std::string> types;
  for (const auto& [prominence, type] : ranked) {
    if (prominence != Prominence::ShapeOnly || types.empty()) types.push_back(type);
  }
  return types;
}

std::vector<OperatorTime> group_by_operators(const std::vector<StepTime>& steps) {
  std::vector<OperatorTime> groups;
  for (const StepTime& step : steps) {
    const std::vector<std::string> operators = operators_of(step);
    const auto found = std::ranges::find(groups, operators, &OperatorTime::operators);
    OperatorTime& group =
        found != groups.end() ? *found : groups.emplace_back(OperatorTime{operators});
    group.milliseconds += step.milliseconds;
    ++group.steps;
    if (!group.slowest || step.milliseconds > group.slowest->milliseconds) group.slowest = &step;
  }
  std::ranges::sort(groups, std::greater(), &OperatorTime::milliseconds);
  return groups;
}

std::vector<StepTime> group_by_name(const std::vector<StepTime>& steps) {
  std::vector<StepTime> groups;
  for (const StepTime& step : steps) {
    const auto group = std::ranges::find(groups, step.name, &StepTime::name);
    if (group == groups.end()) {
      groups.push_back(step);
      continue;
    }
    group->add(step);
    group->origins.insert(group->origins.end(), step.origins.begin(), step.origins.end());
  }
  std::ranges::sort(groups, std::greater(), &StepTime::milliseconds);
  return groups;
}

}  // namespace kiln
