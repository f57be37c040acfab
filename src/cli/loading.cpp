#include "cli/loading.h"

#include <unistd.h>

#include "model/editor.h"
#include "model/npy.h"
#include "model/onnx_writer.h"
#include "model/overriding.h"
#include "model/tensor_proto.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"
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

/// Without its last nodes. The values that they read are then outputs.
onnx::Model trimmed(const onnx::Model& model, int count, const CompileOptions& options) {
  if (count >= std::ssize(model.nodes))
    reject("--trim {} would leave none of its {} nodes", count, model.nodes.size());
  const onnx::GraphIndex index(model);
  const onnx::Nodes nodes = sublist(index.nodes(), 0, model.nodes.size() - count);
  onnx::Model part = onnx::extract(model, nodes, index.last_values(nodes));
  part.inputs = model.inputs;
  const Signature signature = signature_of(part, options);
  const auto first = import_model(part, signature);
  part.outputs = describe_outputs(part, signature, std::get_if<Segment>(&first));
  return onnx::as_stored(part, model.source, model.proto.view);
}

bool asks_for_fp16(const Arguments& arguments) {
  return arguments.request.options().precision == Precision::Fp16;
}

bool rewrites_model(const Arguments& arguments) {
  return !arguments.quantisation.empty() || !arguments.calibration.empty();
}

/// Made-up inputs do for timing, and for nothing else.
quantise::Samples samples_for(const Arguments& arguments, const Source& source,
                              quantise::Format format) {
  if (!arguments.calibration.empty())
    return quantise::read_samples(*source.model, arguments.calibration);
  if (!quantises_activations(format)) return {};
  if (arguments.command != perf && arguments.command != time)
    reject("--{} needs --calibration DIR; only perf and time can do without",
           arguments.quantisation);
  log(LogLevel::Warning,
      "there is no --calibration, so the ranges suit only the inputs that are timed");
  const Program program(source.model, {});
  return {{"the inputs", complete_inputs(program, input_request(arguments, *source.model))}};
}

}  // namespace

ProgressMeter::ProgressMeter(const Arguments& arguments)
    : listener_([this, is_wanted = arguments.log_level == "info" && isatty(STDERR_FILENO)](
                    std::string_view stage, int64_t done, int64_t total) {
        if (!is_wanted || stopwatch_.seconds() < next_) return;
        constexpr double kRedrawSeconds = 0.1;
        next_ = stopwatch_.seconds() + kRedrawSeconds;
        has_drawn_ = true;
        fmt::print(stderr, "\r{}{}\x1b[K", stage,
                   total > 0 ? fmt::format(": {} of {}", done, total) : "");
      }) {}

ProgressMeter::~ProgressMeter() {
  if (has_drawn_) std::fputs("\r\x1b[K", stderr);
}

std::vector<std::pair<std::string, Path>> named_files(const Arguments& arguments) {
  return mapped(arguments.input_files, [](const std::string& word) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) reject("--input takes NAME=FILE, found '{}'", word);
    return std::pair(without_at(word.substr(0, equals)), Path(word.substr(equals + 1)));
  });
}

Datum read_input(const Path& path, const onnx::ValueInfo& declared) {
  return path.extension() == ".npy" ? read_npy(path) : onnx::read_datum(path, declared);
}

InputRequest input_request(const Arguments& arguments, const onnx::Model& model) {
  InputRequest request{.batch = arguments.batch,
                       .labels = named_size("--dim-param", arguments.dim_params),
                       .shapes = named_sizes("--input-dim", arguments.input_dims),
                       .seed = arguments.request.options().seed.value_or(0)};
  for (const std::string& name : arguments.zeros) request.fills[without_at(name)] = 0;
  for (const std::string& name : arguments.ones) request.fills[without_at(name)] = 1;
  if (!arguments.input_folder.empty()) request.given = read_inputs(model, arguments.input_folder);
  for (const auto& [name, path] : named_files(arguments)) {
    const onnx::ValueInfo* overridable = find_overridable(model, name);
    request.given[name] =
        read_input(path, overridable ? *overridable : input_named(model.inputs, name));
  }
  // A file that is missing from a folder is a mistake, not a wish for random data.
  for (size_t i = 0; i < model.inputs.size() && !arguments.input_folder.empty(); ++i) {
    const std::string& name = model.inputs[i].name;
    if (request.given.contains(name) || request.fills.contains(name)) continue;
    reject("{}: there is no input_{}.pb for the input '{}'", arguments.input_folder, i, name);
  }
  return request;
}

Request request_of(const Arguments& arguments) {
  Request request = arguments.request;
  // These compare with the reference, or with what it once answered, and so must draw as it does.
  if (arguments.command == verify || (arguments.command == test && !request.has("seed")))
    request.set("seed", std::to_string(CompileOptions().seed.value()));
  return request;
}

quantise::Result quantise_as_asked(const Arguments& arguments, const Source& source) {
  // A program narrows the model itself, and so can check for overflow. Only a file needs it done.
  quantise::QuantiseOptions options{
      .float16 = asks_for_fp16(arguments) && arguments.command == quantize,
      .ranges = quantise::ranges_named(arguments.ranges),
      .bounds = {arguments.min_cosine, arguments.max_error, arguments.min_agreement}};
  if (!arguments.quantisation.empty())
    options.format = quantise::format_named(arguments.quantisation);
  const quantise::Samples samples = samples_for(arguments, source, options.format);
  if (arguments.command == quantize) quantise::check_destination(arguments.outputs);
  return quantise::quantise(source, request_of(arguments), samples, options);
}

Source source_as_written(const Arguments& arguments) {
  Source source =
      read_source(arguments.model, arguments.request.options(), {arguments.output_names});
  if (arguments.trim == 0) return source;
  const onnx::Model& whole = *source.model;
  onnx::Model part = within(whole.source, [&] {
    return while_unchanged(whole.files(), [&] {
      return trimmed(whole, arguments.trim, options_for(source, request_of(arguments)));
    });
  });
  source.model = std::make_shared<onnx::Model>(std::move(part));
  return source;
}

Source quantised_source(const Arguments& arguments, const Source& source) {
  if (!rewrites_model(arguments)) return source;
  if (arguments.quantisation.empty() && !asks_for_fp16(arguments))
    reject("--calibration needs --int8, --fp8, --int4-weights or --fp16");
  Source result = source;
  if (!arguments.quantisation.empty()) {
    const quantise::Result quantised = quantise_as_asked(arguments, source);
    log(LogLevel::Debug, "{}", quantised.report);
    result = {quantised.model};
  }
  if (asks_for_fp16(arguments) && !arguments.calibration.empty()) {
    result.wide_nodes =
        quantise::find_wide_nodes(result, request_of(arguments),
                                  quantise::read_samples(*source.model, arguments.calibration));
  }
  return result;
}

Source source_of(const Arguments& arguments) {
  return quantised_source(arguments, source_as_written(arguments));
}

void protect_named_files(const Arguments& arguments) {
  FileGuard::protect(file_id(arguments.model), FileGuard::kModel);
  for (const auto& [name, path] : named_files(arguments))
    FileGuard::protect(file_id(path), FileGuard::kInput);
  std::error_code absent;
  for (const Path& file : std::filesystem::directory_iterator(arguments.input_folder, absent)) {
    if (file.filename().string().starts_with("input_"))
      FileGuard::protect(file_id(file), FileGuard::kInput);
  }
}

Loaded load_program(const Arguments& arguments) {
  const Request request = request_of(arguments);
  const Stopwatch stopwatch;
  const ProgressMeter meter(arguments);
  Loaded loaded;
  const Source source = source_as_written(arguments);
  if (!arguments.quantisation.empty()) loaded.unquantised = source.model;
  loaded.program = compile(quantised_source(arguments, source), request, &loaded.startup_seconds);
  loaded.compile_seconds = stopwatch.seconds() - loaded.startup_seconds;
  return loaded;
}

Loaded load(const Arguments& arguments) {
  Loaded loaded = load_program(arguments);
  const onnx::Model& model = loaded.program->model();
  loaded.inputs = complete_inputs(*loaded.program, input_request(arguments, model));
  if (loaded.program->options().exhaustive_tune) {
    // The first run at a size is the one that tunes.
    const Stopwatch stopwatch;
    const ProgressMeter meter(arguments);
    loaded.program->run(loaded.inputs);
    loaded.compile_seconds += stopwatch.seconds();
  }
  return loaded;
}

}  // namespace kiln::cli
