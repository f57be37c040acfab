#include "targets/cuda/codegen/attention/fragment_code.h"

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using VectorLoad = FragmentTerms::VectorLoad;

constexpr std::string_view kFragmentMembers = R"(
  struct TileLoads {{ {}}};
  struct BlockLoads {{ {}}};

  DEVICE void load_for_tile(const ScoreFragment& at, TileLoads& tile) const {{
{}  }}

  DEVICE void load_for_block(const ScoreFragment& at, const TileLoads& tile, BlockLoads& block) const {{
{}  }}

  template <class Visit>
  DEVICE void for_each_score(const ScoreFragment& at, const TileLoads& tile, const BlockLoads& block, const Visit& visit) const {{
{}  }}
)";

/// Writes the body of one of those functions.
class FragmentWriter {
 public:
  FragmentWriter(const FragmentTerms& fragment, Parameters& captures)
      : fragment_(fragment),
        out_(fragment.kernel, captures, FragmentTerms::variable_names()),
        is_defined_(fragment.places.size()),
        is_loaded_(mapped(fragment.loads, std::mem_fn(&VectorLoad::is_prefetched))) {}

  /// Adds the members that it loads to `members`.
  std::string prefetch(bool varies_by_block, std::string& members) && {
    for (int number = 0; number < std::ssize(fragment_.loads); ++number) {
      const VectorLoad& vector = fragment_.loads[number];
      if (!vector.is_prefetched || vector.varies_by_block != varies_by_block) continue;
      members += fmt::format("{} load{}; ", type_of(number), number);
      load(number);
    }
    return out_.code();
  }

  std::string visit_scores() && {
    for (size_t score = 0; score < fragment_.scores.size(); ++score) {
      const std::vector<int>& terms = fragment_.scores[score];
      compute(terms);
      out_.line(fmt::format("visit({}, ScoreTerms<TERMS>{{{}}});", score,
                            join(mapped(terms, [&](int term) { return out_.element(term); }))));
    }
    return out_.code();
  }

 private:
  std::string type_of(int number) const {
    const VectorLoad& vector = fragment_.loads[number];
    return fmt::format("Packed<{}, {}>",
                       storage_type(fragment_.kernel.inputs[vector.input]->dtype()), vector.width);
  }

  std::string name_of(int number) const {
    const VectorLoad& vector = fragment_.loads[number];
    const char* holder = vector.varies_by_block ? "block." : "tile.";
    return fmt::format("{}load{}", vector.is_prefetched ? holder : "", number);
  }

  void load(int number) {
    const VectorLoad& vector = fragment_.loads[number];
    const bool is_guarded = vector.guard != kernel::kNoGuard;
    compute({vector.base, vector.offset, is_guarded ? vector.guard : vector.offset});
    if (!vector.is_prefetched) out_.line(fmt::format("{} {};", type_of(number), name_of(number)));
    out_.line(fmt::format("{}.fetch(in{} + {}, {}, {});", name_of(number), vector.input,
                          out_.element(vector.base), out_.element(vector.offset),
                          is_guarded ? out_.element(vector.guard) : "true"));
    is_loaded_[number] = true;
  }

  /// Literals are spelled here, as the emitter would look for some of them among the parameters.
  void compute(const std::vector<int>& values) {
    for (const int value : fragment_.kernel.needed_by(values, true)) {
      const kernel::Instruction& instruction = fragment_.kernel.instructions[value];
      const auto* literal = instruction.as<kernel::Literal>();
      if (!literal || is_defined_[value]) continue;
      is_defined_[value] = true;
      if (const auto& place = fragment_.places[value]) {
        if (!is_loaded_[place->load]) load(place->load);
        out_.define(value, fmt::format("{}({}[{}])", register_type(instruction.dtype),
                                       name_of(place->load), place->element));
      } else {
        out_.define(value, spell_number(instruction.dtype, literal->value));
      }
    }
    out_.compute(values);
  }

  const FragmentTerms& fragment_;
  Emitter out_;
  std::vector<bool> is_defined_, is_loaded_;
};

}  // namespace

std::string spell_fragment_terms(const FragmentTerms& fragment, Parameters& captures) {
  const auto writer = [&] { return FragmentWriter(fragment, captures); };
  std::string tile_members, block_members;
  const std::string for_tile = writer().prefetch(false, tile_members);
  const std::string for_block = writer().prefetch(true, block_members);
  return fmt::format(kFragmentMembers, tile_members, block_members, for_tile, for_block,
                     writer().visit_scores());
}

}  // namespace kiln::cuda
