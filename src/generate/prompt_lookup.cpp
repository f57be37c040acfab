#include "generate/prompt_lookup.h"

#include <algorithm>

namespace kiln::generate {

Extents PromptLookup::draft(const Extents& tokens, int64_t most) const {
  const auto length = std::ssize(tokens);
  int64_t longest = 0, sequel = 0;
  for (int64_t end = length - 1; end > 0 && longest < kLongestMatch; --end) {
    int64_t match = 0;
    while (match < std::min(end, kLongestMatch) &&
           tokens[end - 1 - match] == tokens[length - 1 - match])
      ++match;
    if (match <= longest) continue;
    longest = match;
    sequel = end;
  }
  Extents found;
  // A sequel that reaches the end of the text goes on with the draft itself, as a loop would.
  for (int64_t i = 0; longest >= least_match_ && i < std::min(longest, most); ++i)
    found.push_back(sequel + i < length ? tokens[sequel + i] : found[sequel + i - length]);
  return found;
}

void PromptLookup::learn(int64_t drafted, int64_t accepted) {
  const int64_t change = accepted == 0 ? 2 : 2 * accepted >= drafted ? -1 : 0;
  least_match_ = std::clamp(least_match_ + change, kShortestMatch, kLongestMatch);
}

}  // namespace kiln::generate
