#include "targets/cuda/codegen/attention/score_mod.h"

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/attention/fragment_code.h"
#include "targets/cuda/codegen/attention/term_axes.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// The wgmma kernel stages terms that depend on the key alone in shared memory, which has room for
/// this many. Any more are computed for each score.
constexpr size_t kMostStagedTerms = 2;

constexpr std::string_view kScoreModDefinition = R"(struct ScoreMod {{
  static constexpr int TERMS = {};
  static constexpr bool VARIES_BY_QUERY = {};
  {}

  DEVICE ScoreTerms<TERMS> terms(i64 batch, i64 head, i64 query, i64 key) const {{
{}  }}

  DEVICE static float apply(float score, const ScoreTerms<TERMS>& terms) {{
{}  return score;
  }}
{}  }};)";

std::string spell_terms(const kernel::Kernel& terms, Parameters& captures) {
  const std::vector<int> values =
      mapped(terms.stores, [](const kernel::Store& store) { return store.value; });
  if (values.empty()) return "  return {};\n";
  Emitter out(terms, captures, {"batch", "head", "query", "key"});
  out.compute(values);
  out.line(fmt::format("return {{{}}};",
                       join(mapped(values, [&](int value) { return out.element(value); }))));
  return out.code();
}

std::string spell_step(const ScoreStep& step, int term) {
  const std::string number = spell_number(DType::F32, step.number);
  switch (step.kind) {
    case ScoreStep::Add: return fmt::format("score + terms.at[{}]", term);
    case ScoreStep::Fill: return fmt::format("terms.at[{}] != 0 ? {} : score", term, number);
    case ScoreStep::Multiply: return fmt::format("score * {}", number);
    case ScoreStep::Max: return fmt::format("op::max(score, {})", number);
    default: return fmt::format("op::min(score, {})", number);
  }
}

std::string spell_steps(const ScoreMod& mod) {
  std::string code;
  int term = 0;
  for (const ScoreStep& step : mod) {
    code += fmt::format("  score = {};\n", spell_step(step, term));
    term += step.takes_term();
  }
  return code;
}

}  // namespace

bool varies_by_query(const kernel::Kernel& terms, const Dim& queries) {
  return terms.varies_with(Dim::index(kQueryAxis, queries)) ||
         terms.stores.size() > kMostStagedTerms;
}

ScoreModCode::ScoreModCode(StepBuilder& b, const ScoreMod& mod, const kernel::Kernel& terms,
                           const Dim& queries, const std::optional<FragmentTerms>& fragment)
    : captures(b.inputs_of(terms)) {
  const std::string body = spell_terms(terms, captures);
  const std::string unrolled = fragment ? spell_fragment_terms(*fragment, captures)
                                        : "  struct TileLoads {};\n  struct BlockLoads {};\n";
  const auto members =
      mapped(captures.declarations, [](const std::string& member) { return member + ";"; });
  // Without any, one term of zero stands in, as an array cannot be empty.
  definition = fmt::format(kScoreModDefinition, std::max(count_terms(mod), 1),
                           varies_by_query(terms, queries), join(members, " "), body,
                           spell_steps(mod), unrolled);
  instance = fmt::format("Config::ScoreMod{{{}}}", join(captures.names));
}

}  // namespace kiln::cuda
