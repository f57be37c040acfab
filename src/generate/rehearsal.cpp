#include "generate/rehearsal.h"

namespace kiln::generate {

DecodingRehearsal::DecodingRehearsal(const Generator& generator, int64_t rows, int64_t context)
    : allowance_(*generator.backend_,
                 generator.target() == Target::Gpu ? generator.options_.device : kHost),
      runner_(generator.steps_->latest(), *generator.backend_, allowance_,
              generator.steps_->wide_nodes()) {
  const StepInterface& step = generator.step_;
  if (!step.others.empty())
    reject("a step can be timed only if it takes no other input, and this one takes '{}'",
           step.others[0].first);
  if (rows < 1 || rows > kMostSampled)
    reject("a step has from 1 to {} rows, found {}", kMostSampled, rows);
  const auto job = std::make_shared<Job>(step, *generator.backend_, Job::Inputs{{Extents(context)}},
                                         Configuration(), Settings(), nullptr);
  const int64_t own_pages = ceil_div(context, kPageTokens), pages = 1 + rows * own_pages;
  const int64_t slots = step.states.empty() ? 0 : 1 + rows;
  for (const auto& [unit, count] :
       {std::pair{CacheUnit::StateSlot, slots}, {CacheUnit::Page, pages}}) {
    if (count > 0) runner_.cache().grow_to(unit, count, session());
    if (runner_.cache().count(unit) < count)
      reject("{} rows of {} tokens need a KV cache of {} bytes, and there is room for {}", rows,
             context,
             pages * KvCache::bytes_of(CacheUnit::Page, step) +
                 slots * KvCache::bytes_of(CacheUnit::StateSlot, step),
             allowance_.held());
  }
  for (int64_t row = 0; row < rows; ++row) {
    const auto sequence = std::make_shared<TokenSequence>(TokenSequence{job, 0, Extents(context)});
    // Each row reads another token, so that it reads another embedding.
    sequence->tokens.back() = row % step.vocabulary;
    for (int64_t page = 0; page < own_pages; ++page)
      sequence->pages.push_back(static_cast<int32_t>(1 + row * own_pages + page));
    sequence->state_slot = static_cast<int32_t>(1 + row);
    batch_.entries.push_back({sequence, context - 1, context, {}, 1, row, sequence->state_slot});
  }
  batch_.tokens = batch_.sampled = rows;
  enqueue();
  session().wait();
}

}  // namespace kiln::generate
