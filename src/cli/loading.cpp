#include "cli/loading.h"

#include "model/npy.h"
#include "model/onnx_reader.h"
#include "model/tensor_proto.h"
#include "support/error.h"
#include "support/log.h"
#include "support/stopwatch.h"
#include "support/text.h"
#include "tools/inputs.h"
#include "tools/test_cases.h"

namespace kiln::cli {
namespace {

std::string without_at(const std::string& name) {
  return name.starts_with('@') ? name.substr(1) : name;
}

/// Each NAME=N,N... of a flag.
std::map<std::string, Extents> named_sizes(std::string_view flag, const Arguments::Words& words) {
  std::map<std::string, Extents> result;
  for (const std::string& word : words) {
    const size_t equals = word.rfind('=');
    if (equals == std::string::npos)
      reject("{} takes NAME=SIZE or @NAME SIZE, found '{}'", flag, word);
    Extents& sizes = result[without_at(word.substr(0, equals))] = {};
    if (equals + 1 == word.size()) continue;
    for (const std::string& digits : split(word.substr(equals + 1), ',')) {
      sizes.push_back(parse_integer(digits).value_or(-1));
      if (sizes.back() < 0) reject("{} takes sizes of zero or more, found '{}'", flag, digits);
    }
  }
  return result;
}

std::map<std::string, int64_t> named_size(std::string_view flag, const Arguments::Words& words) {
  std::map<std::string, int64_t> result;
  for (const auto& [name, sizes] : named_sizes(flag, words)) {
    if (sizes.size() != 1) reject("{} takes one size for '{}', found {}", flag, name, sizes.size());
    result[name] = sizes[0];
  }
  return result;
}

InputRequest input_request(const Arguments& arguments, const onnx::Model& model) {
  InputRequest request{.batch = arguments.batch,
                       .labels = named_size("--dim-param", arguments.dim_params),
                       .shapes = named_sizes("--input-dim", arguments.input_dims),
                       .seed = arguments.seed};
  for (const std::string& name : arguments.zeros) request.fills[without_at(name)] = 0;
  for (const std::string& name : arguments.ones) request.fills[without_at(name)] = 1;
  if (!arguments.input_folder.empty()) request.given = read_inputs(model, arguments.input_folder);
  for (const std::string& word : arguments.input_files) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) reject("--input takes NAME=FILE, found '{}'", word);
    const Path path = word.substr(equals + 1);
    request.given[without_at(word.substr(0, equals))] =
        path.extension() == ".npy" ? read_npy(path) : onnx::read_tensor_proto(path);
  }
  // A file that is missing from a folder is a mistake, not a wish for random data.
  for (size_t i = 0; i < model.inputs.size() && !arguments.input_folder.empty(); ++i) {
    const std::string& name = model.inputs[i].name;
    if (request.given.contains(name) || request.fills.contains(name)) continue;
    reject("{}: there is no input_{}.pb for the input '{}'", arguments.input_folder, i, name);
  }
  return request;
}

}  // namespace

CompileOptions compile_options(const Arguments& arguments) {
  CompileOptions options{.fixed_dims = named_size("--fix-dim", arguments.fixed_dims)};
  if (arguments.tf32) options.precision = Precision::Tf32;
  if (arguments.fp16) options.precision = Precision::Fp16;
  if (arguments.bf16) options.precision = Precision::Bf16;
  for (const std::string& name : arguments.disabled_passes) options.passes.disable(name);
  return options;
}

Target announce_target(const Arguments& arguments) {
  if (arguments.cpu) reject("this release has no cpu target; --ref runs on the CPU, slowly");
  std::optional<Target> wanted;
  if (arguments.gpu || arguments.ref) wanted = arguments.gpu ? Target::Gpu : Target::Ref;
  const TargetChoice choice = choose_target(wanted);
  log(LogLevel::Info, "Target: {} ({})", name_of(choice.target), choice.reason);
  return choice.target;
}

Loaded load(const Arguments& arguments) {
  CompileOptions options = compile_options(arguments);
  const Stopwatch starting;
  options.target = announce_target(arguments);
  Loaded loaded{.startup_seconds = starting.seconds()};

  const Stopwatch compiling;
  loaded.program = std::make_unique<Program>(
      std::make_shared<onnx::Model>(onnx::read_model(arguments.model)), options);
  loaded.compile_seconds = compiling.seconds();
  loaded.inputs =
      complete_inputs(*loaded.program, input_request(arguments, loaded.program->model()));
  return loaded;
}

}  // namespace kiln::cli
