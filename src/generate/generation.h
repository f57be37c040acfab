#pragma once

#include "generate/generator.h"
#include "generate/transcription.h"

namespace kiln::generate {

/// The continuation of some prompts, which the generator's engine works on from now on. One thread
/// at a time reads it, and it may be dropped at any point.
class Generation {
 public:
  /// `inputs` are the encoder's, or else what the decoder takes beside its tokens and KV cache.
  Generation(std::shared_ptr<const Generator> generator, std::vector<Extents> prompts,
             NamedTensors inputs, Settings settings);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation() { cancel(); }

  /// The tokens that have come since the last call. If it `waits`, there is none only at the end.
  std::vector<Token> next(bool waits = true);
  bool has_ended() const;
  /// It is readable when next() has something to do.
  int descriptor() const { return outbox_->descriptor(); }

  /// Any thread may call this.
  void cancel() const { outbox_->close(); }
  /// No more of its tokens come.
  void drop_row(int64_t row);

  /// The tokens with which the decoder starts, in each row.
  const std::vector<Extents>& prompts() const { return prompts_; }
  /// Those of the prompts as they were given, or else as they were made. Some may have been reused.
  int64_t prompt_tokens() const { return prompt_tokens_; }
  int64_t reused_tokens() const { return outbox_->reused_tokens; }
  int64_t capacity() const { return job_->capacity; }
  const std::vector<std::string>& stop_strings() const { return configuration_.stop_strings; }
  /// Of what may make the text differ from that of transformers. The caller must show them.
  const std::vector<std::string>& warnings() const { return job_->warnings; }

 private:
  /// What the decoder takes of the encoder's results, and their number of rows.
  std::pair<NamedTensors, int64_t> encode(const std::vector<Extents>& prompts,
                                          NamedTensors inputs) const;
  void start_as_configured(const NamedTensors& others, int64_t rows);
  Extents detect_languages(const NamedTensors& others) const;
  std::shared_ptr<Job> submit(Job::Inputs inputs, const Configuration& configuration,
                              const Settings& settings, const std::shared_ptr<Outbox>& to) const;
  std::vector<Token> transcribe(const std::vector<Token>& tokens);

  std::shared_ptr<const Generator> generator_;
  Settings settings_;
  Configuration configuration_;
  std::vector<Extents> prompts_;
  int64_t prompt_tokens_ = 0;
  std::optional<Transcription> transcription_;
  const std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  std::shared_ptr<Job> job_;
  std::vector<bool> is_open_;  ///< For each row.
};

}  // namespace kiln::generate
