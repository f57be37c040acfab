#include "generate/logits_processor.h"

#include <cmath>

#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::generate {
namespace {

constexpr float kBanned = -HUGE_VALF, kForced = HUGE_VALF;

/// SplitMix64's finaliser, as in ir/random_bits.h.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

/// Gathers one edit for each token. Tokens outside the vocabulary are passed over.
class EditList {
 public:
  EditList(Choice& choice, int64_t vocabulary) : choice_(choice), vocabulary_(vocabulary) {}

  /// A finite bias is added, and an infinite one replaces what came before.
  void add_bias(int64_t token, float bias) {
    if (LogitEdit* edit = find(token)) edit->bias = std::isinf(bias) ? bias : edit->bias + bias;
  }

  void ban(const Extents& tokens) {
    for (const int64_t token : tokens) add_bias(token, kBanned);
  }

  void penalise(std::span<const int64_t> tokens) {
    for (const int64_t token : tokens) {
      if (LogitEdit* edit = find(token)) edit->is_penalised = 1;
    }
  }

  /// Bans all the others, and lifts any earlier ban on these.
  void keep_only(const Extents& tokens, float bias) {
    choice_.edits.clear();
    choice_.row.bans_unedited = 1;
    for (const int64_t token : tokens) add_bias(token, bias);
  }

 private:
  LogitEdit* find(int64_t token) {
    // An entry counts only if the edit there names its token, so the table is never cleared.
    thread_local std::vector<uint32_t> places;
    if (token < 0 || token >= vocabulary_) return nullptr;
    if (std::ssize(places) < vocabulary_) places.resize(vocabulary_);
    std::vector<LogitEdit>& edits = choice_.edits;
    uint32_t& place = places[token];
    if (place >= edits.size() || edits[place].token != token) {
      place = edits.size();
      edits.push_back({static_cast<int32_t>(token)});
    }
    return &edits[place];
  }

  Choice& choice_;
  int64_t vocabulary_;
};

/// Whether `history` ends with all of `sequence` but its last token.
bool leads_up_to(std::span<const int64_t> history, std::span<const int64_t> sequence) {
  const size_t length = sequence.size() - 1;
  return length <= history.size() &&
         std::ranges::equal(history.last(length), sequence.first(length));
}

/// Bans each token that would end `history` with an n-gram of `source`.
void ban_ngrams(std::span<const int64_t> history, std::span<const int64_t> source, int64_t n,
                EditList& edits) {
  for (int64_t start = 0; n > 0 && start + n <= std::ssize(source); ++start) {
    const auto ngram = source.subspan(start, n);
    if (leads_up_to(history, ngram)) edits.add_bias(ngram.back(), kBanned);
  }
}

SampledRow sampling_of(const Configuration& c) {
  SampledRow row{.penalty = static_cast<float>(c.repetition_penalty.value_or(1))};
  if (!c.samples) return row;
  row.temperature = static_cast<float>(c.temperature.value_or(1));
  row.top_p = static_cast<float>(c.top_p.value_or(1));
  if (c.top_k > 0) row.top_k = static_cast<int32_t>(std::min<int64_t>(*c.top_k, INT32_MAX));
  if (c.min_p > 0) row.widest_gap = -row.temperature * static_cast<float>(std::log(*c.min_p));
  return row;
}

}  // namespace

uint64_t seed_of_row(uint64_t seed, int64_t row) { return scramble(scramble(seed) + row); }

double uniform_of(uint64_t seed, uint64_t draw) {
  return (static_cast<double>(scramble(seed + draw) >> 12) + 0.5) * 0x1p-52;
}

LogitsProcessor::LogitsProcessor(const Configuration& configuration, int64_t vocabulary)
    : configuration_(configuration),
      vocabulary_(vocabulary),
      sequences_(configuration.sequence_biases) {
  const Configuration& c = configuration_;
  for (const int64_t token : joined(c.forced_eos_tokens, {c.forced_bos_token.value_or(0)})) {
    if (token < 0 || token >= vocabulary)
      reject("the forced token {} is outside the vocabulary, which goes from 0 to {}", token,
             vocabulary - 1);
  }
  const auto is_suppressed = [&](int64_t token) { return contains(c.suppressed, token); };
  if ((c.forced_bos_token && is_suppressed(*c.forced_bos_token)) ||
      (!c.forced_eos_tokens.empty() && std::ranges::all_of(c.forced_eos_tokens, is_suppressed)))
    reject("a forced token is also in suppress_tokens, so no token could be chosen");
  for (const Extents& word : c.bad_words) {
    // A stop token is never a bad word by itself.
    if (word.size() != 1 || !contains(c.stop_tokens, word[0]))
      sequences_.push_back({word, kBanned});
  }
  std::erase_if(sequences_, [](const SequenceBias& x) { return x.tokens.empty(); });

  reads_tokens_ =
      c.no_repeat_ngram_size > 0 || c.encoder_no_repeat_ngram_size > 0 ||
      std::ranges::any_of(sequences_, [](const SequenceBias& x) { return x.tokens.size() > 1; });
}

// The order is that of transformers, which matters where one processor forces what another bans.
Choice LogitsProcessor::choice_after(const Row& row, std::span<const int64_t> history,
                                     bool has_unseen) const {
  const Configuration& c = configuration_;
  const int64_t length = std::ssize(history) + has_unseen;
  const int64_t generated = length - std::ssize(row.prompt);
  Choice choice{sampling_of(c)};
  choice.row.uniform = static_cast<float>(uniform_of(row.seed, length));
  EditList edits(choice, vocabulary_);
  for (const auto& [tokens, value] : sequences_) {
    // transformers passes over a sequence that is longer than the history, even by its last token.
    if (std::ssize(tokens) <= length && leads_up_to(history, tokens))
      edits.add_bias(tokens.back(), value);
  }
  if (choice.row.penalty != 1) edits.penalise(history);
  ban_ngrams(history, history, c.no_repeat_ngram_size.value_or(0), edits);
  ban_ngrams(history, row.source, c.encoder_no_repeat_ngram_size.value_or(0), edits);
  if (c.min_new_tokens ? generated < *c.min_new_tokens : length < c.min_length.value_or(0))
    edits.ban(c.stop_tokens);

  if (!c.only_tokens.empty()) edits.keep_only(c.only_tokens, 0);
  const bool has_forced_bos = c.forced_bos_token && row.prompt.size() == 1;
  if (has_forced_bos && generated == 0) edits.keep_only({*c.forced_bos_token}, kForced);
  if (!c.forced_eos_tokens.empty() && generated == row.max_new_tokens - 1)
    edits.keep_only(c.forced_eos_tokens, kForced);
  edits.ban(c.suppressed);
  if (generated == (has_forced_bos ? 1 : 0)) edits.ban(c.suppressed_at_first);
  return choice;
}

}  // namespace kiln::generate
