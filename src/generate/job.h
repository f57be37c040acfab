#pragma once

#include "generate/logits_processor.h"
#include "generate/outbox.h"
#include "generate/settings.h"
#include "generate/step.h"
#include "targets/backend.h"

namespace kiln::generate {

/// Some prompts with their settings, checked and ready for the engine.
class Job {
 public:
  struct Inputs {
    std::vector<Extents> prompts;  ///< The tokens with which the decoder starts, in each row.
    std::vector<Extents> sources;  ///< What the encoder was given, or else the prompts.
    NamedTensors others;           ///< What the decoder takes beside its tokens and KV cache.
  };

  /// `settled` is what `settings` make of the folder's configuration.
  Job(const StepInterface& step, Backend& backend, Inputs inputs, Configuration settled,
      const Settings& settings, std::shared_ptr<Outbox> to);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() = default;

  /// The most tokens that a row comes to have, the prompt among them. The last is never read.
  int64_t final_length(int64_t row) const;
  int64_t beams() const { return configuration.num_beams.value_or(1); }
  /// Whether the host chooses its tokens from the logits, and not the step's sampler.
  bool chooses_on_host() const { return beams() > 1 || configuration.whisper.returns_timestamps; }
  bool needs_logits() const { return chooses_on_host() || logprobs || keeps_logits; }

  using Logits = std::shared_ptr<const std::vector<float>>;
  /// Edits logits on the host, for the token after `history`. Returns how that is to be drawn.
  SampledRow edit(std::span<float> scores, int64_t row, const Extents& history) const;
  /// The token `id`, after `length` others. `logits` is null unless the job needs them.
  Token token_for(int64_t row, int64_t id, int64_t length, const Logits& logits) const;

  const Configuration configuration;
  const LogitsProcessor processor;
  const std::optional<int64_t> logprobs;
  const bool keeps_logits;
  const std::shared_ptr<Outbox> outbox;
  std::vector<LogitsProcessor::Row> rows;
  std::vector<Tensor> others;  ///< On the device.
  Extents sizes;               ///< Those of the other inputs, among the step's.
  int64_t model_limit = 0;     ///< The most tokens that the model's own graph can read.
  int64_t capacity = 0;
  bool has_own_length = false;  ///< Whether the caller has said how long the text may be.
  std::vector<std::string> warnings;

  /// For each row, whether the caller has lost interest in it.
  std::vector<std::atomic<bool>> is_dropped;
  /// Whether it has shared a step that failed. Only the engine's thread uses it.
  bool is_suspect = false;

 private:
  void admit_others(const StepInterface& step, Backend& backend, NamedTensors given);
  void settle_capacity(const StepInterface& step, const Settings& settings);
  int64_t max_new_tokens_for(const Extents& prompt, const Settings& settings) const;
};

void check_prompts(const std::vector<Extents>& prompts, int64_t vocabulary);

}  // namespace kiln::generate
