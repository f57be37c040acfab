#include "quantise/quantise.h"

#include "model/onnx_reader.h"
#include "model/onnx_writer.h"
#include "program/signature.h"
#include "quantise/draft.h"
#include "support/error.h"
#include "support/log.h"

namespace kiln::quantise {
namespace {

Result quantise_all(const SharedModel& plain, const Samples& samples, const Options& options,
                    const CompileOptions& compiling) {
  const bool has_format = options.format != Format::Wide;
  Draft draft(plain, samples, std::vector<Format>(has_format, options.format), options, compiling);
  const std::vector<Format> formats(draft.layers().size(), options.format);
  if (has_format && formats.empty())
    log(LogLevel::Warning, "{}: no layer can be quantised to {}", plain->source,
        name_of(options.format));
  return {draft.build(formats), draft.describe(formats)};
}

}  // namespace

Result quantise(const Source& source, const Request& request, const Samples& samples,
                const Options& options) {
  onnx::Model model = *source.model;
  model.inputs = signature_of(model, {.input_ranges = request.input_ranges}).inputs;
  if (source.saved)
    reject("{}: a saved program keeps its precision; quantise its ONNX model", model.source);
  options.bounds.check();
  if (options.format == Format::Wide && !options.float16 && !options.bounds.any())
    reject("name a precision, or a bound on the accuracy");
  if (samples.empty() && (quantises_activations(options.format) || options.bounds.any()))
    reject("{} needs calibration data", options.bounds.any() ? "a bound" : name_of(options.format));
  // What follows counts on well-formed nodes.
  within(model.source, [&] { import_model(model, {model.inputs}); });
  check_samples(model, samples);

  CompileOptions compiling{.device = request.device, .threads = request.threads};
  if (!samples.empty()) compiling.target = choose_target(request.target, request.device).target;
  const SharedModel plain = with_plain_weights(model);
  Result result =
      (options.bounds.any() ? keep_bounds : quantise_all)(plain, samples, options, compiling);
  if (!result.model) return result;
  const Bytes bytes =
      within(model.source, [&] { return onnx::model_bytes(*result.model, model.proto.view); });
  result.model = std::make_shared<onnx::Model>(onnx::parse_model(bytes, {}, model.source));
  return result;
}

}  // namespace kiln::quantise
