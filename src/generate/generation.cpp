#include "generate/generation.h"

#include "support/algorithm.h"

namespace kiln::generate {

Generation::Generation(std::shared_ptr<const Generator> generator, std::vector<Extents> prompts,
                       NamedTensors inputs, Settings settings)
    : generator_(std::move(generator)), settings_(std::move(settings)), prompts_(prompts) {
  settings_.check();
  configuration_ = settings_.over(generator_->files());
  const std::optional<Encoder>& encoder = generator_->encoder_;
  const bool encodes_prompts = encoder && encoder->reads_prompts();
  if (!prompts.empty() || !encoder || encodes_prompts)
    check_prompts(prompts, generator_->step_.vocabulary);
  Whisper& whisper = configuration_.whisper;
  whisper.returns_timestamps |= Transcription::is_long(whisper, inputs);
  if (whisper.returns_timestamps) {
    if (!encoder || encodes_prompts) reject("timestamps need Whisper's encoder beside the decoder");
    inputs = transcription_.emplace(whisper, std::move(inputs)).window();
  }
  if (encoder) {
    auto [others, rows] = encode(prompts, std::move(inputs));
    inputs = std::move(others);
    if (encodes_prompts || prompts.empty()) start_as_configured(inputs, rows);
    if (prompts_.size() == 1) prompts_.resize(rows, Extents(prompts_[0]));
  }
  for (const Extents& prompt : encodes_prompts ? prompts : prompts_)
    prompt_tokens_ += std::ssize(prompt);
  if (encoder && !encodes_prompts) prompts.clear();
  is_open_.assign(prompts_.size(), true);
  job_ =
      submit({prompts_, std::move(prompts), std::move(inputs)}, configuration_, settings_, outbox_);
}

std::pair<NamedTensors, int64_t> Generation::encode(const std::vector<Extents>& prompts,
                                                    NamedTensors inputs) const {
  NamedTensors results = generator_->encoder_->run(prompts, std::move(inputs));
  const int64_t rows = results.at("encoder_hidden_states").shape()[0];
  std::erase_if(results, [&](const auto& result) {
    return std::ranges::count(generator_->step_.others, result.first,
                              &std::pair<std::string, Type>::first) == 0;
  });
  return {std::move(results), rows};
}

std::shared_ptr<Job> Generation::submit(Job::Inputs inputs, const Configuration& configuration,
                                        const Settings& settings,
                                        const std::shared_ptr<Outbox>& to) const {
  return within(generator_->files().decoder.string(), [&] {
    auto job = std::make_shared<Job>(generator_->step_, *generator_->backend_, std::move(inputs),
                                     configuration, settings, to);
    generator_->engine_->submit(job);
    return job;
  });
}

void Generation::start_as_configured(const NamedTensors& others, int64_t rows) {
  const auto first = configuration_.decoder_start_token ? configuration_.decoder_start_token
                                                        : configuration_.bos_token;
  if (!first) reject("no config.json beside the model names the decoder_start_token_id");
  prompts_.assign(rows, {*first});
  std::vector<Extents> tails;
  Extents detected;
  for (int64_t row = 0; row < rows; ++row) {
    Extents& tail = tails.emplace_back(configuration_.whisper.tokens_after_start(row, rows));
    if (!contains(tail, Whisper::kDetected)) continue;
    if (detected.empty()) detected = detect_languages(others);
    tail[0] = detected[row];
  }
  for (int64_t row = 0; row < rows; ++row) prompts_[row] = joined(prompts_[row], tails[row]);
}

// Whisper names the language itself: it is the likeliest of those tokens after the first.
Extents Generation::detect_languages(const NamedTensors& others) const {
  Configuration detecting;
  detecting.max_new_tokens = 1;
  detecting.only_tokens = mapped(configuration_.whisper.language_tokens,
                                 [](const auto& entry) { return entry.second; });
  const auto outbox = std::make_shared<Outbox>();
  submit({prompts_, {}, others}, detecting, {}, outbox);
  Extents languages(prompts_.size(), Whisper::kDetected);
  while (contains(languages, Whisper::kDetected)) {
    for (const Token& token : outbox->take(true)) languages[token.row] = token.id;
  }
  return languages;
}

std::vector<Token> Generation::transcribe(const std::vector<Token>& tokens) {
  const std::optional<std::vector<Token>> segments = transcription_->add(tokens);
  const Extents& rows = transcription_->open_rows();
  if (segments && !rows.empty()) {
    const auto prompts = mapped(rows, [&](int64_t row) { return prompts_[row]; });
    if (settings_.seed) ++*settings_.seed;  // Each window draws other numbers.
    try {
      job_ = submit({prompts, {}, encode({}, transcription_->window()).first}, configuration_,
                    settings_, outbox_);
    } catch (...) {
      cancel();  // No further token would ever come.
      throw;
    }
  }
  return segments.value_or(std::vector<Token>());
}

bool Generation::has_ended() const { return outbox_->is_closed() || !contains(is_open_, true); }

std::vector<Token> Generation::next(bool waits) {
  std::vector<Token> tokens;
  while (tokens.empty() && !has_ended()) {
    tokens = within(generator_->files().decoder.string(), [&] { return outbox_->take(waits); });
    if (outbox_->is_closed()) return {};
    if (transcription_) tokens = transcribe(tokens);
    std::erase_if(tokens, [&](const Token& token) { return !is_open_[token.row]; });
    if (!waits) break;
  }
  for (const Token& token : tokens) is_open_[token.row] = token.ending == Ending::None;
  return tokens;
}

void Generation::drop_row(int64_t row) {
  is_open_.at(row) = false;
  if (transcription_) return transcription_->drop(row);
  job_->is_dropped[row] = true;
}

}  // namespace kiln::generate
