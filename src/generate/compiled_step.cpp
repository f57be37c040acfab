#include "generate/compiled_step.h"

#include "support/error.h"

namespace kiln::generate {

StepCompiler::StepCompiler(std::shared_ptr<const onnx::Model> decoder,
                           const CompileOptions& options, Backend& backend)
    : decoder_(std::move(decoder)),
      backend_(backend),
      wide_nodes_(decoder_->source, options.wide_nodes),
      options_(options),
      latest_(compile(options, false)) {}

std::shared_ptr<const CompiledStep> StepCompiler::compile(const CompileOptions& options,
                                                          bool measures) const {
  const Decoder decoder(*decoder_, options);
  const DecoderStep step(decoder, options);
  const auto compiled = std::make_shared<CompiledStep>(CompiledStep{step});
  const Graph& graph = step.graph;
  compiled->checks_overflow = decoder.checks_overflow;
  if (measures) {
    compiled->probe.emplace(graph, options.wide_nodes, backend_);
  } else {
    compiled->executable =
        decoder.checks_overflow ? backend_.compile_checked(graph) : backend_.compile(graph);
  }
  // Where attention has no kernel, its keys and values are gathered too.
  compiled->step.gathers_cache |=
      options.target == Target::Ref || (!measures && !compiled->executable->unfused().empty());
  return compiled;
}

std::shared_ptr<const CompiledStep> StepCompiler::latest() const {
  const std::scoped_lock lock(mutex_);
  CompileOptions wider = options_;
  wider.wide_nodes = wide_nodes_.names();
  if (wider.wide_nodes == options_.wide_nodes) return latest_;
  measuring_.reset();
  latest_ = within(decoder_->source, [&] {
    return with_original_weights(*decoder_, [&] { return compile(wider, false); });
  });
  options_ = std::move(wider);
  return latest_;
}

std::shared_ptr<const CompiledStep> StepCompiler::measuring() const {
  const std::scoped_lock lock(mutex_);
  CompileOptions as_written = options_;
  as_written.precision = Precision::AsWritten;
  if (!measuring_)
    measuring_ = with_original_weights(*decoder_, [&] { return compile(as_written, true); });
  return measuring_;
}

}  // namespace kiln::generate
