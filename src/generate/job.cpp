#include "generate/job.h"

#include "generate/sizes.h"
#include "program/signature.h"
#include "support/algorithm.h"
#include "support/entropy.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

constexpr int64_t kLongestSequence = 1 << 24;

int64_t find_model_limit(const std::vector<Check>& checks, Extents sizes) {
  const auto broken_at = [&](int64_t length) {
    sizes[kCachedTokens] = length - 1;
    const auto found =
        std::ranges::find_if(checks, [&](const Check& check) { return !check.holds(sizes); });
    return found == checks.end() ? nullptr : &*found;
  };
  if (const Check* check = broken_at(1)) reject("{}", check->explain(sizes));
  int64_t low = 1, high = kLongestSequence;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (broken_at(middle)) {
      high = middle - 1;
    } else {
      low = middle;
    }
  }
  return low;
}

}  // namespace

void check_prompts(const std::vector<Extents>& prompts, int64_t vocabulary) {
  if (prompts.empty()) reject("there is no prompt");
  for (const Extents& prompt : prompts) {
    if (prompt.empty()) reject("a prompt is empty; it must have at least 1 token");
    for (const int64_t token : prompt) {
      if (token < 0 || token >= vocabulary)
        reject("the token {} is outside the vocabulary, which goes from 0 to {}", token,
               vocabulary - 1);
    }
  }
}

Job::Job(const StepInterface& step, Backend& backend, Inputs inputs, Configuration settled,
         const Settings& settings, std::shared_ptr<Outbox> to)
    : configuration(std::move(settled)),
      processor(configuration, step.vocabulary),
      logprobs(settings.logprobs),
      keeps_logits(settings.keeps_logits),
      outbox(std::move(to)),
      sizes(kFirstOther),
      has_own_length(settings.max_new_tokens || settings.capacity),
      is_dropped(inputs.prompts.size()) {
  check_prompts(inputs.prompts, step.vocabulary);
  const uint64_t seed = settings.seed ? *settings.seed : fresh_seed();
  sizes[kRows] = std::ssize(inputs.prompts);
  inputs.sources.resize(inputs.prompts.size());
  for (int64_t row = 0; row < sizes[kRows]; ++row) {
    const Extents& prompt = inputs.prompts[row];
    rows.push_back({prompt, std::move(inputs.sources[row]), max_new_tokens_for(prompt, settings),
                    seed_of_row(seed, row)});
  }
  admit_others(step, backend, std::move(inputs.others));
  settle_capacity(step, settings);
  if (configuration.stop_tokens.empty() && !settings.stop_tokens && !has_own_length)
    warnings.emplace_back(
        "no file beside the model names an eos_token_id, so no token stops the text");
}

void Job::admit_others(const StepInterface& step, Backend& backend, NamedTensors given) {
  if (step.others.empty() && given.empty()) return;
  Signature signature;
  for (const auto& [name, type] : step.others) {
    signature.inputs.push_back(
        {name, onnx::ValueInfo::Tensor, false, type.dtype, mapped(type.shape, [&](const Dim& dim) {
           return onnx::Axis{dim == symbol(kRows) ? sizes[kRows] : dim.constant()};
         })});
  }
  const std::unique_ptr<Session> session = backend.open({});
  RunValues admitted{{given.begin(), given.end()}, *session};
  admit_inputs(signature, admitted);
  for (const auto& [name, type] : step.others) {
    const Tensor& tensor = admitted.tensor(name);
    const bool is_there = tensor.device() == session->device();
    others.push_back(
        is_there ? tensor
                 : session->filled(backend.allocate(tensor.dtype(), tensor.shape()), tensor));
    for (size_t axis = 0; axis < type.shape.size(); ++axis) {
      const Atom* size = type.shape[axis].atom();
      if (!size || size->id < kFirstOther) continue;
      sizes.resize(std::max<size_t>(sizes.size(), size->id + 1));
      sizes[size->id] = tensor.shape()[axis];
    }
  }
  session->wait();
  for (size_t i = 0; i < others.size(); ++i) {
    const Extents shape = evaluate(step.others[i].second.shape, sizes);
    if (shape != others[i].shape())
      reject("the input '{}' must have the shape {}, found {}", step.others[i].first,
             bracketed(shape), bracketed(others[i].shape()));
  }
}

void Job::settle_capacity(const StepInterface& step, const Settings& settings) {
  model_limit = find_model_limit(step.checks, sizes);
  // A model that switches between rotary tables has the long factors too.
  const int64_t short_rope = step.table_condition.is_constant()
                                 ? configuration.short_rope_positions.value_or(model_limit)
                                 : model_limit;
  capacity = settings.capacity.value_or(
      std::min({model_limit, short_rope, configuration.positions.value_or(model_limit)}));
  if (capacity > model_limit)
    reject("the capacity can be at most {} tokens, found {}", model_limit, capacity);
  const std::string long_rope = fmt::format(
      "beyond {} tokens the model needs LongRoPE's long factors, which an export usually lacks",
      short_rope);
  if (capacity > short_rope) warnings.push_back(long_rope);
  for (const LogitsProcessor::Row& row : rows) {
    if (std::ssize(row.prompt) > capacity)
      reject("the prompt has {} tokens, and the capacity is {}{}", row.prompt.size(), capacity,
             configuration.short_rope_positions == capacity ? ": " + long_rope : "");
  }
}

int64_t Job::max_new_tokens_for(const Extents& prompt, const Settings& settings) const {
  if (configuration.max_new_tokens) return *configuration.max_new_tokens;
  if (!configuration.max_length) return settings.capacity ? INT64_MAX : Settings::kUsualNewTokens;
  int64_t length = *configuration.max_length;
  // Whisper's max_length leaves out the tokens that it starts with.
  if (configuration.whisper.is_configured())
    length = std::min(length + std::ssize(prompt), configuration.positions.value_or(INT64_MAX));
  if (length <= std::ssize(prompt))
    reject("the prompt has {} tokens, and max_length is {}; give a number of new tokens",
           prompt.size(), length);
  return length - std::ssize(prompt);
}

int64_t Job::final_length(int64_t row) const {
  const auto prompt = std::ssize(rows[row].prompt);
  return prompt + std::min(rows[row].max_new_tokens, capacity + 1 - prompt);
}

SampledRow Job::edit(std::span<float> scores, int64_t row, const Extents& history) const {
  const Choice choice = processor.choice_after(rows[row], history, false);
  edit_logits(scores, choice.row, choice.edits);
  if (const Extents& stops = configuration.stop_tokens; configuration.whisper.returns_timestamps)
    configuration.whisper.apply_timestamp_rules(
        scores, std::span(history).subspan(rows[row].prompt.size()), stops.empty() ? 0 : stops[0]);
  return choice.row;
}

Token Job::token_for(int64_t row, int64_t id, int64_t length, const Logits& logits) const {
  const int64_t generated = length + 1 - std::ssize(rows[row].prompt);
  Token token{row, id,
              contains(configuration.stop_tokens, id) ? Ending::StopToken
              : generated == rows[row].max_new_tokens ? Ending::Length
              : length == capacity                    ? Ending::Capacity
                                                      : Ending::None};
  if (keeps_logits) token.logits = logits;
  if (!logprobs) return token;
  const float total = log_sum_exp(*logits);
  token.logprob = (*logits)[id] - total;
  for (const int32_t other :
       *logprobs > 0 ? likeliest_tokens(*logits, *logprobs) : std::vector<int32_t>())
    token.likeliest.emplace_back(other, (*logits)[other] - total);
  return token;
}

}  // namespace kiln::generate
