#include "targets/cuda/codegen/bias_functor.h"

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/emitter.h"

namespace kiln::cuda {
namespace {

constexpr std::string_view kDefinition = R"(constexpr bool BIAS_VARIES_BY_QUERY = {};

struct Bias {{
{}
DEVICE float operator()(i64 batch, i64 head, i64 query, i64 key) const {{
{}}}
}};
)";

std::string body_of(const kernel::Kernel& bias) {
  if (bias.stores.empty()) return "  return 0;\n";
  Emitter out(bias, {"batch", "head", "query", "key"});
  out.compute({bias.stores[0].value});
  out.line(fmt::format("return {};", out.element(bias.stores[0].value)));
  return out.code();
}

}  // namespace

BiasFunctor::BiasFunctor(StepBuilder& b, const kernel::Kernel& bias, const Dim& queries)
    : varies_by_query(bias.varies_with(Dim::index(2, queries))),
      reads_memory(!bias.inputs.empty()),
      captures(b.inputs_of(bias)) {
  const std::string body = body_of(bias);
  captures.add_sizes(body);
  const auto members =
      mapped(captures.declarations, [](const std::string& member) { return member + ";"; });
  definition = fmt::format(kDefinition, varies_by_query, join(members, " "), body);
  instance = fmt::format("Bias{{{}}}", join(captures.names));
}

}  // namespace kiln::cuda
