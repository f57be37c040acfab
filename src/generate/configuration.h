#pragma once

#include <map>

#include "generate/whisper.h"
#include "model/model.h"

namespace kiln::generate {

/// What is added to the logit of a sequence's last token, where the text ends with its others.
struct SequenceBias {
  Extents tokens;
  float bias;
};

/// When a beam search ends, once it has as many finished texts as beams.
enum class EarlyStopping : uint8_t {
  Unlikely,  ///< When the best beam would not beat them if it ended now. It is `false` in JSON.
  AtOnce,    ///< `true`
  Never,     ///< Only when no beam can beat them.
};

/// A setting that changes the text in transformers, and that is not supported here.
struct Unfollowed {
  std::string value;
  bool is_for_sampling;
};

/// The files that a model's settings come from. A path is empty where there is none.
struct ConfigurationFiles {
  Path model;       ///< config.json
  Path genai;       ///< genai_config.json
  Path generation;  ///< generation_config.json
};

/// How a model generates. The fields mean what those of transformers' GenerationConfig do.
struct Configuration {
  Configuration() = default;
  explicit Configuration(const ConfigurationFiles& files);

  /// Takes a caller's settings, by transformers' names. A value is JSON, or else a bare string.
  void override_with(const std::map<std::string, std::string>& settings);

  Extents stop_tokens;
  std::optional<int64_t> bos_token, decoder_start_token, forced_bos_token;
  Extents forced_eos_tokens, suppressed, suppressed_at_first;
  /// A length counts the prompt too. A number of new tokens takes precedence over it.
  std::optional<int64_t> min_length, min_new_tokens, max_length, max_new_tokens;
  std::optional<double> repetition_penalty;
  std::optional<int64_t> no_repeat_ngram_size, encoder_no_repeat_ngram_size;
  std::vector<Extents> bad_words;
  std::vector<SequenceBias> sequence_biases;
  /// Whether tokens are drawn. No file decides that.
  bool samples = false;
  std::optional<double> temperature, top_p, min_p;
  std::optional<int64_t> top_k;  ///< Zero keeps all the tokens.
  std::optional<int64_t> num_beams;
  std::optional<double> length_penalty;
  EarlyStopping early_stopping = EarlyStopping::Unlikely;
  std::optional<int64_t> prompt_lookup_tokens;  ///< The longest draft. Zero switches it off.
  std::vector<std::string> stop_strings;
  Extents only_tokens;  ///< If there are any, all others are banned. No file has them.
  Whisper whisper;
  std::map<std::string, Unfollowed> unfollowed;

  std::optional<int64_t> positions;
  /// Beyond this many, LongRoPE changes its factors. An export has those it was traced with.
  std::optional<int64_t> short_rope_positions;
  std::string decoder_file;  ///< Only genai_config.json names it.
};

}  // namespace kiln::generate
