#pragma once

#include "generate/generator.h"

namespace kiln::generate {

struct Settings {
  static constexpr int64_t kUsualNewTokens = 256;

  /// For each prompt. By default all that a given capacity holds, or else kUsualNewTokens.
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> capacity;  ///< The most tokens of a row that the model reads.
  /// Tokens are drawn if any of these three is given, unless the temperature is zero.
  std::optional<double> temperature, top_p;
  std::optional<int64_t> top_k;
  double repetition_penalty = 1;
  uint64_t seed = 0;
  std::optional<Extents> stop_tokens;  ///< By default those of the configuration.
  bool keeps_logits = false;

  void check() const;
};

enum class Ending : uint8_t { None, StopToken, Length, Capacity };

/// "stop", "length" or "capacity"
std::string_view name_of(Ending ending);

struct Token {
  int64_t row, id;
  Ending ending;  ///< Why it is the last of its row, if it is.
};

/// The continuation of some prompts. It serves one thread at a time, and may be dropped at any
/// point.
class Generation {
 public:
  /// `inputs` are the encoder's, or else what the decoder takes beside its text and its past.
  Generation(std::shared_ptr<const Generator> generator, std::vector<Extents> prompts,
             NamedTensors inputs, Settings settings);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  /// A token for each row that has not ended.
  std::vector<Token> next();

  /// What the decoder's text starts with, in each row.
  const std::vector<Extents>& prompts() const { return prompts_; }
  int64_t capacity() const { return capacity_; }
  /// [steps, rows, vocabulary] so far, if the settings keep them.
  Tensor logits() const;

 private:
  void admit_others(NamedTensors others);
  void complete_first_tokens();
  void start(const Settings& settings);
  void settle_lengths(const Settings& settings);
  void prepare_tensors(const Settings& settings);
  std::vector<Tensor> empty_caches() const;
  /// The most tokens that the model's own graph can read.
  int64_t find_limit() const;
  Extents sizes_for(int64_t past, int64_t fresh) const;
  Tensor on_device(const Tensor& tensor) const;
  Tensor bias_against(const Extents& tokens) const;
  void read_prompts();
  void take_step(int64_t fresh);
  Tensor text_up_to(int64_t slot);

  std::shared_ptr<const Generator> generator_;
  const Step& step_;
  Settings settings_;
  std::vector<Extents> prompts_;
  Extents sizes_;
  std::vector<Tensor> others_, inputs_, outputs_;
  Tensor later_bias_;
  int64_t prompt_length_ = 0, capacity_ = 0;
  int64_t read_ = 0, last_ = 0;  ///< How many tokens of a row the model has read, and will.
  int64_t slot_ = 0;             ///< Of the next token to be handed out.
  Ending ending_ = Ending::Length;
  std::vector<bool> has_ended_;
  std::string logits_;
  /// One queue takes the steps, and the other fetches their tokens without waiting for later ones.
  std::unique_ptr<Session> stepper_, reader_;
};

}  // namespace kiln::generate
