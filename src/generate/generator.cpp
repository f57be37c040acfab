#include "generate/generator.h"

#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::generate {
namespace {

/// Optimum's merged decoders hold a graph with a KV cache and one without, under an If on this
/// input.
const std::string kUsesCache = "use_cache_branch";

CompileOptions options_with_target(const Source& source, const Request& request) {
  CompileOptions options = options_for(source, request);
  options.target = announce_target(source, request);
  return options;
}

}  // namespace

Generator::Generator(Exported files, const Source& decoder, const Request& request)
    : files_(std::move(files)),
      options_(options_with_target(decoder, request)),
      kernels_(decoder.kernels),
      backend_(backend_for(options_, kernels_)) {
  const Deadline deadline{options_.timeout};
  const Watchdog watchdog(deadline);
  const onnx::Model& model = *decoder.model;
  const auto compile_step = [&] {
    const std::optional<onnx::Model> with_cache = with_branch(model, kUsesCache, true);
    return std::make_unique<StepCompiler>(
        with_cache ? std::make_shared<onnx::Model>(*with_cache) : decoder.model, options_,
        *backend_);
  };
  steps_ = within(model.source, [&] { return while_unchanged(model.files(), compile_step); });
  step_ = steps_->latest()->step;
  engine_ = std::make_unique<Engine>(*steps_, *backend_,
                                     options_.target == Target::Gpu ? options_.device : kHost);
  if (files_.encoder.empty()) return;

  const auto read_part = [&](const Path& path) { return read_source(path, options_).model; };
  std::optional<onnx::Model> first = with_branch(model, kUsesCache, false);
  if (!first && !files_.first_decoder.empty()) first = *read_part(files_.first_decoder);
  CompileOptions own = options_;
  own.shared_budget = backend_->budget;
  own.fixed_dims.clear();
  own.wide_nodes.clear();
  encoder_.emplace(read_part(files_.encoder), first ? &*first : nullptr,
                   mapped(step_.others, [](const auto& input) { return input.first; }), own);
}

int Generator::kernels_compiled() const {
  return backend_->kernels_compiled() + (encoder_ ? encoder_->kernels_compiled() : 0);
}

int64_t Generator::peak_bytes() const { return backend_->peak_bytes(); }

}  // namespace kiln::generate
