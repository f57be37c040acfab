#include "targets/cuda/runtime/tuner.h"

#include "support/algorithm.h"
#include "support/disk_cache.h"
#include "support/hash.h"
#include "support/log.h"
#include "support/progress.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

/// Steps that do the same work with the same kernels, as those of a model's layers do.
struct Family {
  const plan::Step* example;
  std::vector<int> steps, candidates;
  int choice;

  const std::string& name_of(int variant) const { return example->variants[variant].name; }
};

std::string signature_of(const plan::Step& step, SizeValues sizes) {
  std::string signature = fmt::format("{} {}", step.name, step.flops.evaluate(sizes));
  for (const plan::Variant& variant : step.variants) {
    const auto* kernel = std::get_if<plan::KernelCall>(variant.calls.data());
    signature += fmt::format(" {}:{}", kernel ? kernel->module : -1, variant.cost.evaluate(sizes));
  }
  return signature;
}

std::vector<Family> find_families(const plan::Plan& plan, SizeValues sizes) {
  // No estimate is wrong by this factor.
  constexpr int kHopeless = 3;
  const plan::Binding binding = plan::bind(plan, sizes);
  std::vector<std::string> signatures;
  std::vector<Family> families;
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    const plan::Step& step = plan.steps[i];
    const plan::Variant* cheapest = binding.variants[i];
    if (!cheapest || cheapest->name.empty()) continue;
    std::vector<int> candidates = sequence(0, static_cast<int>(step.variants.size()));
    std::erase_if(candidates, [&](int number) {
      const plan::Variant& variant = step.variants[number];
      return variant.name.empty() ||
             variant.cost.evaluate(sizes) > kHopeless * cheapest->cost.evaluate(sizes);
    });
    if (candidates.size() < 2) continue;
    const int number = find_or_append(signatures, signature_of(step, sizes));
    if (number == std::ssize(families))
      families.push_back(
          {&step, {}, candidates, static_cast<int>(cheapest - step.variants.data())});
    families[number].steps.push_back(i);
  }
  return families;
}

plan::Choices choices_of(const std::vector<Family>& families) {
  plan::Choices choices;
  for (const Family& family : families) {
    for (const int step : family.steps) choices[step] = family.choice;
  }
  return choices;
}

// An entry names the winner of each family, one to a line.
std::string write_entry(const std::vector<Family>& families) {
  return join(mapped(families, [](const Family& x) { return x.name_of(x.choice); }), "\n");
}

std::optional<plan::Choices> read_entry(std::string_view entry, std::vector<Family> families) {
  const std::vector<std::string> names = split(entry, '\n');
  bool is_whole = names.size() == families.size();
  for (size_t i = 0; is_whole && i < names.size(); ++i) {
    Family& family = families[i];
    const auto found = std::ranges::find(family.candidates, names[i],
                                         [&](int variant) { return family.name_of(variant); });
    is_whole = found != family.candidates.end();
    if (is_whole) family.choice = *found;
  }
  if (is_whole) return choices_of(families);
  log(LogLevel::Warning, "a stored tuning entry is damaged, and is dropped");
  return std::nullopt;
}

void race(std::vector<Family>& families, const Tuner::Trial& trial) {
  int64_t done = 0, total = 0;
  for (const Family& family : families) total += std::ssize(family.candidates);
  for (Family& family : families) {
    const auto time = [&](int variant) {
      family.choice = variant;
      return trial(choices_of(families));
    };
    const int usual = family.choice;
    const std::vector<double> times = mapped(family.candidates, [&](int variant) {
      report_progress("Tuning", done++, total);
      const double milliseconds = time(variant);
      log(LogLevel::Debug, "{} x {} from step {} as {}: a run takes {:.5f} ms", family.steps.size(),
          family.example->name, family.steps[0], family.name_of(variant), milliseconds);
      return milliseconds;
    });
    // The card's clock drifts, so a challenger has to win again.
    const int winner = family.candidates[std::ranges::min_element(times) - times.begin()];
    const bool wins_again = winner != usual && time(winner) < time(usual);
    family.choice = wins_again ? winner : usual;
  }
}

}  // namespace

Tuner::Tuner(std::string_view card, const plan::Modules& sources, BlobStore& store)
    : identity_(content_hash(fmt::format("{}\n{}", card, join(sources, "")))), store_(store) {}

plan::Choices Tuner::choose(const plan::Plan& plan, SizeValues sizes, const Trial& trial) const {
  std::vector<Family> families = find_families(plan, sizes);
  if (families.empty()) return {};
  const auto signatures =
      mapped(families, [&](const Family& x) { return signature_of(*x.example, sizes); });
  const std::string name = "tuning-" + content_hash(identity_ + join(signatures, "\n"));

  const std::scoped_lock lock(mutex_);
  const auto saved = store_.find(name);
  if (const auto choices = saved ? read_entry(saved->view, families) : std::nullopt)
    return *choices;
  const DiskCache cache("tuning");
  std::optional<std::string> entry = cache.find(name);
  auto choices = entry ? read_entry(*entry, families) : std::nullopt;
  if (!choices) {
    race(families, trial);
    entry = write_entry(families), choices = choices_of(families);
    cache.store(name, *entry), cache.shrink_to_limit();
  }
  store_.add(name, Bytes::of(entry.value_or("")));
  return *choices;
}

}  // namespace kiln::cuda
