#include "program/option_table.h"

#include <charconv>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/parallel.h"
#include "support/text.h"
#include "targets/cuda/codegen/lower.h"

namespace kiln {
namespace {

using Texts = std::vector<std::string>;

bool parse_switch(std::string_view text, std::string_view name) {
  if (text == "true" || text == "True" || text == "1") return true;
  if (text == "false" || text == "False" || text == "0") return false;
  reject("{} must be true or false, found '{}'", name, text);
}

Texts print_switch(bool is_on) { return {is_on ? "true" : "false"}; }

int64_t parse_in_range(std::string_view text, int64_t least, int64_t most,
                       std::string_view requirement) {
  const std::optional<int64_t> value = parse_integer(text);
  if (!value || *value < least || *value > most) reject("{}, found '{}'", requirement, text);
  return *value;
}

Texts comma_separated(std::string_view text) { return text.empty() ? Texts() : split(text, ','); }

void parse_threads(CompileOptions& options, std::string_view text) {
  const std::string requirement = fmt::format(
      "the number of threads must be from 1 to {}, or 0 for all cores", Team::kMostThreads);
  options.threads = static_cast<int>(parse_in_range(text, 0, Team::kMostThreads, requirement));
}

void parse_timeout(CompileOptions& options, std::string_view text) {
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc() || end != text.end() || !(seconds >= 0))
    reject("the timeout must be a number of seconds, at least zero, found '{}'", text);
  options.timeout = seconds;
}

/// Any whole number will do, as in Python. It is taken modulo 2^64.
void parse_seed(CompileOptions& options, std::string_view text) {
  const bool is_negative = text.starts_with('-');
  const std::string_view digits = text.substr(is_negative ? 1 : 0);
  if (digits.empty() || digits.find_first_not_of("0123456789") != std::string_view::npos)
    reject("the seed must be a whole number, found '{}'", text);
  uint64_t seed = 0;
  for (const char digit : digits) seed = seed * 10 + (digit - '0');
  options.seed = is_negative ? -seed : seed;
}

/// Takes "batch=1,sequence=128". Exporters write labels such as "Max(1, n)", so a comma separates
/// two entries only where it follows a size.
void parse_fixed_dims(CompileOptions& options, std::string_view text) {
  std::string entry;
  for (const std::string& piece : comma_separated(text)) {
    entry += entry.empty() ? piece : "," + piece;
    const size_t equals = entry.rfind('=');
    const auto size =
        equals == std::string::npos ? std::nullopt : parse_integer(entry.substr(equals + 1));
    if (!size) continue;
    const std::string label = entry.substr(0, equals);
    if (*size < 0) reject("the size of '{}' must be at least zero, found {}", label, *size);
    options.fixed_dims[label] = *size;
    entry.clear();
  }
  if (!entry.empty())
    reject("a dimension is fixed as NAME=N, with N a whole number, found '{}'", text);
}

Texts print_fixed_dims(const CompileOptions& options) {
  return mapped(options.fixed_dims,
                [](const auto& entry) { return fmt::format("{}={}", entry.first, entry.second); });
}

/// Takes "matmul=library,attention=ours".
void parse_use(CompileOptions& options, std::string_view text) {
  for (const std::string& choice : comma_separated(text)) {
    const size_t equals = choice.find('=');
    const std::string operation = choice.substr(0, equals);
    const std::string kernel = equals == std::string::npos ? "" : choice.substr(equals + 1);
    if (operation != "matmul" && operation != "attention")
      reject("a kernel is chosen as matmul=NAME or attention=NAME, found '{}'", choice);
    const Texts known = operation == "matmul" ? cuda::matmul_choices() : Texts{"library", "ours"};
    if (!contains(known, kernel))
      reject("the kernel for {} must be one of {}, found '{}'", operation, bracketed(known),
             kernel);
    if (operation == "matmul") options.matmul = kernel;
    // Unfused attention is two GEMMs and a softmax. It is saved as this disabled pass.
    if (choice == "attention=library") options.passes.disable("fuse_attention");
  }
}

Texts print_use(const CompileOptions& options) {
  return options.matmul.empty() ? Texts() : Texts{"matmul=" + options.matmul};
}

std::vector<OptionSpec> declare_options() {
  using enum OptionSpec::ValueType;
  using enum OptionSpec::Persistence;
  return {
      {.name = "target",
       .type = Scalar,
       .parse = [](CompileOptions& options,
                   std::string_view text) { options.target = target_named(text); },
       .print =
           [](const CompileOptions& options) {
             return Texts{std::string(name_of(options.target))};
           },
       .persistence = Overridable,
       .flags = {{"--gpu", "An NVIDIA GPU; the default where one is usable", {}, "gpu"},
                 {"--cpu", "The CPU; the default elsewhere", {}, "cpu"},
                 {"--ref", "The slow reference interpreter", {}, "ref"}}},

      {.name = "precision",
       .type = Scalar,
       .parse = [](CompileOptions& options,
                   std::string_view text) { options.precision = precision_named(text); },
       .print =
           [](const CompileOptions& options) {
             return Texts{std::string(name_of(options.precision))};
           },
       .persistence = Fixed,
       .flags = {{"--tf32", "Round the operands of float32 GEMMs to TF32", {}, "tf32"},
                 {"--fp16", "Store float32 weights and activations as float16", {}, "fp16"},
                 {"--bf16", "Store float32 weights and activations as bfloat16", {}, "bf16"}}},

      {.name = "check_overflow",
       .type = Switch,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             options.check_overflow = parse_switch(text, "check_overflow");
           },
       .print = [](const CompileOptions& options) { return print_switch(options.check_overflow); },
       .flags = {{"--no-overflow-check", "With --fp16, do not check for overflow", {}, "false"}}},

      {.name = "fixed_dims",
       .type = Sizes,
       .parse = parse_fixed_dims,
       .print = print_fixed_dims,
       .persistence = Fixed,
       .flags = {{"--fix-dim", "Compile for this size of a named dimension only", "NAME=N"}}},

      {.name = "use",
       .type = List,
       .parse = parse_use,
       .print = print_use,
       .persistence = Hint,
       .flags = {{"--use", "Force a kind of kernel", "matmul=NAME,attention=NAME"}}},

      {.name = "disable_passes",
       .type = List,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             for (const std::string& name : comma_separated(text)) options.passes.disable(name);
           },
       .print = [](const CompileOptions& options) { return options.passes.disabled(); },
       .persistence = Hint,
       .saved_key = "disabled_passes",
       .flags = {{"--disable-pass", "Switch off one optimisation", "NAME"}}},

      {.name = "exhaustive_tune",
       .type = Switch,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             options.exhaustive_tune = parse_switch(text, "exhaustive_tune");
           },
       .print = [](const CompileOptions& options) { return print_switch(options.exhaustive_tune); },
       .persistence = Overridable,
       .flags = {{"--exhaustive-tune", "Autotune the GPU's kernels at each size", {}, "true"}}},

      {.name = "padded_outputs",
       .type = Scalar,
       .parse = [](CompileOptions& options,
                   std::string_view text) { options.padded_outputs = padded_outputs_named(text); },
       .print =
           [](const CompileOptions& options) {
             return Texts{std::string(name_of(options.padded_outputs))};
           },
       .persistence = Overridable,
       .flags = {{"--padded-outputs", "What outputs hold at padded positions", "exact|zeros"}}},

      {.name = "batch_invariant",
       .type = Switch,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             options.batch_invariant = parse_switch(text, "batch_invariant");
           },
       .print = [](const CompileOptions& options) { return print_switch(options.batch_invariant); },
       .persistence = Overridable,
       .flags = {{"--batch-invariant", "Give a row the same bits in any batch", {}, "true"}}},

      {.name = "device",
       .type = Scalar,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             options.device = static_cast<int>(parse_in_range(
                 text, 0, INT32_MAX, "the number of a GPU must be a whole number, at least zero"));
           },
       .flags = {{"--device", "Which of the visible GPUs", "N"}}},

      {.name = "threads",
       .type = Scalar,
       .parse = parse_threads,
       .flags = {{"--threads", "For --cpu; by default the usable cores", "N"}}},

      {.name = "memory_limit",
       .type = Scalar,
       .parse =
           [](CompileOptions& options, std::string_view text) {
             options.memory_limit = parse_in_range(
                 text, 1, INT64_MAX, "the memory limit must be a positive whole number of bytes");
           },
       .flags = {{"--memory-limit", "The most that the program may hold", "BYTES"}}},

      {.name = "timeout",
       .type = Scalar,
       .parse = parse_timeout,
       .flags = {{"--timeout", "Give up after so long, compilation included", "SECONDS"}}},

      {.name = "seed",
       .type = Scalar,
       .parse = parse_seed,
       .flags = {{"--seed", "Makes random numbers repeat", "N"}}},

      {.name = "external_data_folders",
       .type = List,
       .parse = [](CompileOptions& options,
                   std::string_view text) { options.external_data_folders.emplace_back(text); },
       .flags = {{"--external-data-folder", "Allow external data in this folder too", "DIR"}}},
  };
}

}  // namespace

std::span<const OptionSpec> option_table() {
  static const std::vector<OptionSpec> table = declare_options();
  return table;
}

const OptionSpec& option_named(std::string_view name) {
  const std::span<const OptionSpec> table = option_table();
  const auto found = std::ranges::find(table, name, &OptionSpec::name);
  if (found != table.end()) return *found;
  reject("there is no option '{}'; the options are {}", name,
         bracketed(mapped(table, [](const OptionSpec& option) { return option.name; })));
}

}  // namespace kiln
