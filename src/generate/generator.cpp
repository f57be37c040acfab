#include "generate/generator.h"

#include "generate/model_edits.h"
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

/// Refuses a decoder that takes embeddings and no tokens, if no file makes them.
bool needs_embeddings(const onnx::Model& decoder, const Exported& files) {
  const onnx::Names inputs = names_of(decoder.inputs);
  if (!contains(inputs, "inputs_embeds")) return false;
  if (files.embeddings.empty() && !contains(inputs, "input_ids"))
    reject("it takes 'inputs_embeds', which embed_tokens.onnx must make, and its folder holds {}",
           files_in(std::filesystem::absolute(files.decoder).parent_path()));
  return !files.embeddings.empty();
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
  const auto read_part = [&](const Path& path) { return read_source(path, options_).model; };
  steps_ = within(model.source, [&] {
    const auto whole =
        std::make_shared<onnx::Model>(with_branch(model, kUsesCache, true).value_or(model));
    if (needs_embeddings(model, files_))
      *whole = with_embeddings(*whole, *read_part(files_.embeddings));
    return while_unchanged(
        whole->files(), [&] { return std::make_unique<StepCompiler>(whole, options_, *backend_); });
  });
  step_ = steps_->latest()->step;
  if (!step_.stepwise_state.empty())
    log(LogLevel::Warning,
        "prompts are read a token at a time, as the state '{}' is neither a convolution's nor a "
        "linear attention's",
        step_.stepwise_state);
  engine_ = std::make_unique<Engine>(*steps_, *backend_,
                                     options_.target == Target::Gpu ? options_.device : kHost);
  if (files_.encoder.empty()) return;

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
