#include "generate/configuration.h"

#include "generate/json_fields.h"
#include "support/text.h"

namespace kiln::generate {

void convert(const Json& json, SequenceBias& to) {
  if (!json.is_array() || json.size() != 2)
    reject("must hold pairs of a list of tokens and a number, found {:.80}", json.dump());
  double bias = 0;
  convert(json[0], to.tokens);
  convert(json[1], bias);
  // The sampler reads plus infinity as the mark of a forced token.
  to.bias = static_cast<float>(std::min(bias, 1e30));
}

void convert(const Json& json, EarlyStopping& to) {
  if (!json.is_null() && !json.is_boolean() && json != "never")
    reject("must be true, false or \"never\", found {:.80}", json.dump());
  to = json == "never" ? EarlyStopping::Never
       : json == true  ? EarlyStopping::AtOnce
                       : EarlyStopping::Unlikely;
}

namespace {

/// The max_length that transformers 4 wrote into a config.json whose author had chosen none.
constexpr int64_t kUnchosenMaxLength = 20;

/// The settings that are not supported, each with the value at which it changes nothing.
const Json kOtherDecoding = {{"num_beam_groups", 1},
                             {"num_return_sequences", 1},
                             {"penalty_alpha", 0},
                             {"dola_layers", nullptr},
                             {"guidance_scale", 1},
                             {"force_words_ids", nullptr},
                             {"constraints", nullptr},
                             {"encoder_repetition_penalty", 1},
                             {"exponential_decay_length_penalty", nullptr},
                             {"token_healing", false},
                             {"watermarking_config", nullptr},
                             {"max_time", nullptr},
                             {"condition_on_prev_tokens", false},
                             {"return_token_timestamps", false},
                             {"no_speech_threshold", nullptr},
                             {"logprob_threshold", nullptr},
                             {"compression_ratio_threshold", nullptr}};
const Json kOtherSampling = {
    {"top_h", nullptr}, {"typical_p", 1}, {"epsilon_cutoff", 0}, {"eta_cutoff", 0}};

void read_unfollowed(JsonFields& fields, Configuration& to) {
  for (const Json* table : {&kOtherDecoding, &kOtherSampling}) {
    for (const auto& [key, neutral] : table->items()) {
      const Json* value = fields.find(key);
      if (!value) continue;
      to.unfollowed.erase(key);
      if (!value->is_null() && *value != neutral)
        to.unfollowed[key] = {value->dump(), table == &kOtherSampling};
    }
  }
}

/// They are pairs of a position and a token. A null token is the language, yet to be detected.
void read_forced_decoder_ids(JsonFields& fields, Configuration& to) {
  const std::string key = "forced_decoder_ids";
  std::vector<std::vector<std::optional<int64_t>>> pairs;
  if (!fields.read(key, pairs)) return;
  to.unfollowed.erase(key);
  to.whisper.forced.clear();
  to.whisper.language.clear();
  to.whisper.task.reset();
  for (const auto& pair : pairs) {
    if (pair.size() != 2 || pair[0] != std::ssize(to.whisper.forced) + 1) {
      to.unfollowed[key] = {fields.find(key)->dump(), false};
      to.whisper.forced.clear();
      return;
    }
    to.whisper.forced.push_back(pair[1].value_or(Whisper::kDetected));
  }
}

/// Those that generation_config.json may leave to config.json.
void read_special_tokens(JsonFields& fields, Configuration& to) {
  fields.read("eos_token_id", to.stop_tokens);
  fields.read("decoder_start_token_id", to.decoder_start_token);
  fields.read("forced_bos_token_id", to.forced_bos_token);
  fields.read("suppress_tokens", to.suppressed);
  fields.read("begin_suppress_tokens", to.suppressed_at_first);
  Extents bos_tokens;
  if (fields.read("bos_token_id", bos_tokens))
    to.bos_token = bos_tokens.empty() ? std::nullopt : std::optional(bos_tokens[0]);
  read_forced_decoder_ids(fields, to);
}

void read_decoding(JsonFields& fields, Configuration& to) {
  // A length must not lose to a number of new tokens from a source that it overrides.
  if (fields.read("min_length", to.min_length)) to.min_new_tokens.reset();
  if (fields.read("max_length", to.max_length)) to.max_new_tokens.reset();
  fields.read("min_new_tokens", to.min_new_tokens);
  fields.read("max_new_tokens", to.max_new_tokens);
  fields.read("forced_eos_token_id", to.forced_eos_tokens);
  fields.read("repetition_penalty", to.repetition_penalty);
  fields.read("no_repeat_ngram_size", to.no_repeat_ngram_size);
  fields.read("encoder_no_repeat_ngram_size", to.encoder_no_repeat_ngram_size);
  fields.read("bad_words_ids", to.bad_words);
  fields.read("sequence_bias", to.sequence_biases);
  fields.read("temperature", to.temperature);
  fields.read("top_k", to.top_k);
  fields.read("top_p", to.top_p);
  fields.read("min_p", to.min_p);
  fields.read("num_beams", to.num_beams);
  fields.read("length_penalty", to.length_penalty);
  fields.read("early_stopping", to.early_stopping);
  fields.read("prompt_lookup_num_tokens", to.prompt_lookup_tokens);
  fields.read("stop_strings", to.stop_strings);
  fields.read("return_timestamps", to.whisper.returns_timestamps);
  fields.read("max_initial_timestamp_index", to.whisper.latest_first_timestamp);
  fields.read("lang_to_id", to.whisper.language_tokens);
  fields.read("task_to_id", to.whisper.task_tokens);
  fields.read("no_timestamps_token_id", to.whisper.no_timestamps_token);
  fields.read("language", to.whisper.language);
  fields.read("task", to.whisper.task);
  read_unfollowed(fields, to);
}

/// The members of an object. In a file, a null leaves a setting as it is.
JsonFields members_of(const Json& object) {
  Json members = Json::object();
  if (!object.is_object()) return JsonFields(members);
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null()) members[key] = value;
  }
  return JsonFields(members);
}

JsonFields section_of(JsonFields& fields, const std::string& key) {
  const Json* section = fields.find(key);
  return members_of(section ? *section : Json());
}

void read_positions(JsonFields& fields, const char* key, std::optional<int64_t>& to) {
  Extents positions;
  fields.read(key, positions);
  if (positions.size() == 1 && positions[0] > 0) to = positions[0];
}

void read_long_rope(JsonFields& fields, Configuration& to) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    JsonFields rope = section_of(fields, key);
    if (!rope.find("long_factor")) continue;
    for (JsonFields* owner : {&rope, &fields})
      read_positions(*owner, "original_max_position_embeddings", to.short_rope_positions);
  }
}

/// A model of several parts keeps its decoder's settings in a section.
void read_model_file(JsonFields& whole, bool has_decoding, Configuration& to) {
  for (JsonFields fields : {section_of(whole, "text_config"), section_of(whole, "generator"),
                            section_of(whole, "decoder"), whole}) {
    read_special_tokens(fields, to);
    if (has_decoding) read_decoding(fields, to);
    for (const char* key : {"n_positions", "max_position_embeddings", "max_target_positions"})
      read_positions(fields, key, to.positions);
    read_positions(fields, "max_source_positions", to.whisper.encoder_positions);
    read_long_rope(fields, to);
  }
  if (to.max_length == kUnchosenMaxLength) to.max_length.reset();
}

void read_genai_file(JsonFields& whole, Configuration& to) {
  JsonFields model = section_of(whole, "model"), search = section_of(whole, "search");
  read_special_tokens(model, to);
  read_positions(model, "context_length", to.positions);
  section_of(model, "decoder").read("filename", to.decoder_file);
  read_decoding(search, to);
  // GenAI's builder writes both sets of factors.
  to.short_rope_positions.reset();
}

void read_json_file(const Path& path, const std::function<void(JsonFields&)>& read) {
  if (path.empty()) return;
  within(path.string(), [&] {
    try {
      const Json json = Json::parse(quote_non_finite(read_file(path).view));
      if (!json.is_object()) reject("it must hold one JSON object");
      JsonFields fields = members_of(json);
      read(fields);
    } catch (const Json::exception& error) {
      reject("it cannot be read as JSON in UTF-8: {}", error.what());
    }
  });
}

}  // namespace

Configuration::Configuration(const ConfigurationFiles& files) {
  read_json_file(files.model, [&](JsonFields& fields) {
    read_model_file(fields, files.generation.empty(), *this);
  });
  read_json_file(files.genai, [&](JsonFields& fields) { read_genai_file(fields, *this); });
  read_json_file(files.generation, [&](JsonFields& fields) {
    read_special_tokens(fields, *this);
    read_decoding(fields, *this);
  });
}

void Configuration::override_with(const std::map<std::string, std::string>& settings) {
  Json object = Json::object();
  for (const auto& [key, text] : settings) {
    const std::string quoted = quote_non_finite(text);
    const std::string json = Json::accept(quoted) ? quoted : fmt::format("\"{}\"", text);
    if (!Json::accept(json)) reject("the setting '{}' must be JSON, found {:.80}", key, text);
    object[key] = Json::parse(json);
  }
  JsonFields fields(object);
  read_special_tokens(fields, *this);
  read_decoding(fields, *this);
  for (const char* key : {"temperature", "top_k", "top_p", "min_p"})
    samples |= object.contains(key) && !object[key].is_null();
  fields.read("do_sample", samples);
  for (const auto& [key, text] : settings) {
    if (!fields.was_asked_for(key)) reject("there is no setting '{}'", key);
    if (unfollowed.contains(key)) reject("'{}' is not supported with the value {:.80}", key, text);
    const bool is_for_whisper = key == "language" || key == "task" || key == "return_timestamps";
    if (is_for_whisper && !object[key].is_null() && object[key] != false &&
        !whisper.is_configured())
      reject("'{}' needs Whisper's generation_config.json beside the model", key);
  }
}

}  // namespace kiln::generate
