// Plans one model for a GPU that need not be there, and compiles its kernels, for
// scripts/replay.py.
//
//   graphkiln-replay MODEL PRECISION CAPABILITY FOLDER
//
// For each graph G of the model it writes G.txt, and G-M.cu and G-M.cubin for each of its modules.

#include <iostream>

#include "program/compile.h"
#include "replay/plan_text.h"
#include "support/error.h"
#include "support/text.h"
#include "targets/cuda/codegen/lower.h"
#include "targets/cuda/libraries/nvrtc.h"

namespace kiln {
namespace {

class RecordingBackend final : public Backend {
 public:
  RecordingBackend(cuda::DeviceInfo device, cuda::LoweringOptions options, Path folder)
      : Backend(Budget()),
        device_(std::move(device)),
        options_(std::move(options)),
        folder_(std::move(folder)) {}

  std::unique_ptr<Session> open(std::optional<void*>) override { fail("a replay runs nothing"); }
  PackingRule packing_rule() const override { return cuda::packing_rule(device_, options_); }

 private:
  std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow) override {
    options_.checks_overflow = checks_overflow;
    const cuda::Blueprint blueprint = cuda::lower(graph, device_, options_);
    std::string text = cuda::to_text(blueprint.plan);
    for (const cuda::PlannedWeight& weight : blueprint.weights)
      text += cuda::to_text(weight.recipe);
    write_file(folder_ / fmt::format("{}.txt", graphs_), {text});

    const auto cubins = cuda::compile_modules(blueprint.modules, device_.architecture());
    for (size_t i = 0; i < cubins.size(); ++i) {
      write_file(folder_ / fmt::format("{}-{}.cu", graphs_, i), {blueprint.modules[i]});
      write_file(folder_ / fmt::format("{}-{}.cubin", graphs_, i), {cubins[i].image});
    }
    ++graphs_;
    return std::make_shared<Executable>();
  }

  cuda::DeviceInfo device_;
  cuda::LoweringOptions options_;
  Path folder_;
  int graphs_ = 0;
};

void record(const Path& path, Precision precision, int capability, const Path& folder) {
  const Source source = read_source(path);
  const CompileOptions options{.target = Target::Gpu, .precision = precision};
  create_folder(folder);
  RecordingBackend backend({.capability = capability, .has_cudnn = true},
                           {.allows_tf32 = precision == Precision::Tf32}, folder);
  WideNodes wide_nodes(source.model->source, {});
  Toolchain toolchain(*source.model, options, backend, wide_nodes);
  // A routine compiles its graphs as it is made.
  const Routine routine(toolchain, work_of(*source.model), signature_of(*source.model, options));
}

}  // namespace
}  // namespace kiln

int main(int count, char** words) try {
  if (count != 5) kiln::reject("usage: graphkiln-replay MODEL PRECISION CAPABILITY FOLDER");
  kiln::record(words[1], kiln::precision_named(words[2]), std::stoi(words[3]), words[4]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
