#include "cli/generate.h"

#include "cli/json.h"
#include "cli/loading.h"
#include "cli/tokenizer.h"
#include "generate/generation.h"
#include "model/tensor_proto.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"

namespace kiln::cli {
namespace {

using kiln::generate::Ending, kiln::generate::Exported, kiln::generate::Generation,
    kiln::generate::Generator, kiln::generate::Settings, kiln::generate::Token;

Extents parse_tokens(std::string_view flag, std::string list) {
  std::ranges::replace_if(
      list, [](unsigned char c) { return std::isspace(c) || c == '[' || c == ']'; }, ',');
  Extents tokens;
  for (const std::string& word : split(list, ',')) {
    const std::optional<int64_t> token = parse_integer(word);
    if (!token && !word.empty()) reject("{} takes whole numbers, found '{}'", flag, word);
    if (token) tokens.push_back(*token);
  }
  return tokens;
}

bool wants_text(const Arguments& arguments, const Exported& files) {
  return arguments.tokens.empty() && tokenizer().detokenizer && !files.tokenizer.empty();
}

Settings settings_of(const Arguments& arguments) {
  Settings settings{arguments.max_new_tokens,
                    arguments.capacity,
                    arguments.temperature,
                    arguments.top_p,
                    arguments.top_k,
                    arguments.repetition_penalty,
                    arguments.request.options().seed};
  if (arguments.stop_tokens)
    settings.stop_tokens = parse_tokens("--stop-tokens", *arguments.stop_tokens);
  for (const std::string& word : arguments.settings) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) reject("--set takes NAME=VALUE, found '{}'", word);
    settings.overrides[word.substr(0, equals)] = word.substr(equals + 1);
  }
  if (!arguments.stop_strings.empty())
    settings.overrides["stop_strings"] = dump(Json(arguments.stop_strings), -1);
  settings.logprobs = arguments.logprobs;
  settings.keeps_logits = !arguments.outputs.empty();
  settings.check();
  return settings;
}

std::vector<Extents> prompts_of(const Arguments& arguments, const Exported& files) {
  if (arguments.prompts.empty())
    return mapped(arguments.tokens,
                  [](const std::string& list) { return parse_tokens("--tokens", list); });
  if (contains(arguments.prompts, "")) reject("a prompt is empty; it must have at least 1 token");
  if (!tokenizer().encode)
    reject(
        "text needs the graphkiln command of the Python package: pip install 'graphkiln[text]', or "
        "give --tokens");
  if (files.tokenizer.empty())
    reject("{}: there is no tokenizer.json beside it; give --tokens", files.decoder.string());
  return {};
}

/// What has been generated. One row goes to standard output as it comes, and several at the end.
class Transcript {
 public:
  Transcript(const Arguments& arguments, const Exported& files, Generation& generation)
      : generation_(generation), streams_(!arguments.json && generation.prompts().size() == 1) {
    for (const Extents& prompt : generation.prompts()) {
      rows_.push_back(
          {wants_text(arguments, files)
               ? tokenizer().detokenizer(files.tokenizer, prompt, generation.stop_strings())
               : nullptr});
    }
  }

  void add(const Token& token) {
    Continuation& row = rows_[token.row];
    if (row.ending != Ending::None) return;
    const auto [piece, has_stopped] =
        row.detokenize
            ? row.detokenize(token.id, token.has_text(), token.ending != Ending::None)
            : std::pair(fmt::format("{}{}", row.tokens.empty() ? "" : " ", token.id), false);
    if (has_stopped) generation_.drop_row(token.row);
    row.tokens.push_back(token);
    row.pieces.push_back(piece);
    row.ending = has_stopped ? Ending::StopToken : token.ending;
    if (!streams_) return;
    fmt::print("{}", piece);
    if (std::fflush(stdout) != 0) fail("cannot write to standard output");
  }

  int64_t steps() const {
    return std::ranges::max(
        mapped(rows_, [](const Continuation& row) { return std::ssize(row.tokens); }));
  }
  bool is_cut_short() const {
    return std::ranges::count(rows_, Ending::Capacity, &Continuation::ending) > 0;
  }

  void print_rest() const {
    for (const Continuation& row : rows_) fmt::print("{}\n", streams_ ? "" : text_of(row));
    std::fflush(stdout);
  }

  Json as_json() const {
    const auto of_tokens = [&](const auto& member) {
      return mapped(rows_, [&](const Continuation& row) { return mapped(row.tokens, member); });
    };
    Json json = {
        {"tokens", of_tokens(std::mem_fn(&Token::id))},
        {"endings", mapped(rows_, [](const Continuation& row) { return name_of(row.ending); })}};
    if (rows_[0].detokenize) json["text"] = mapped(rows_, text_of);
    if (rows_[0].tokens[0].logprob) {
      json["logprobs"] = of_tokens([](const Token& token) { return token.logprob.value(); });
      json["top_logprobs"] = of_tokens(std::mem_fn(&Token::likeliest));
    }
    if (rows_[0].tokens[0].segment) json["segments"] = mapped(rows_, segments_of);
    return json;
  }

  /// [steps, rows, vocabulary], with zeros where a row has ended.
  Tensor logits() const {
    const auto vocabulary = std::ssize(*rows_[0].tokens[0].logits);
    const Tensor all(DType::F32, {steps(), std::ssize(rows_), vocabulary});
    auto* to = reinterpret_cast<float*>(all.writable_bytes());
    std::fill_n(to, all.count(), 0.F);
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (size_t step = 0; step < rows_[row].tokens.size(); ++step)
        std::ranges::copy(*rows_[row].tokens[step].logits,
                          to + (step * rows_.size() + row) * vocabulary);
    }
    return all;
  }

 private:
  struct Continuation {
    Tokenizer::Detokenizer detokenize;
    std::vector<Token> tokens;
    std::vector<std::string> pieces;  ///< What each token adds to the output.
    Ending ending = Ending::None;
  };

  static std::string text_of(const Continuation& row) { return join(row.pieces, ""); }

  static Json segments_of(const Continuation& row) {
    Json segments = Json::array();
    for (size_t i = 0; i < row.tokens.size() && row.tokens[i].segment;) {
      const auto times = row.tokens[i].segment.value();
      Extents ids;
      std::string text;
      for (; i < row.tokens.size() && row.tokens[i].segment == times; ++i) {
        ids.push_back(row.tokens[i].id);
        text += row.pieces[i];
      }
      segments.push_back({{"start", times.first}, {"end", times.second}, {"tokens", ids}});
      if (row.detokenize) segments.back()["text"] = text;
    }
    return segments;
  }

  Generation& generation_;
  bool streams_;
  std::vector<Continuation> rows_;
};

}  // namespace

Tokenizer& tokenizer() {
  static Tokenizer provided;
  return provided;
}

std::shared_ptr<Generator> load_generator(const Arguments& arguments, const Exported& files) {
  const ProgressMeter meter(arguments);
  const Request request = request_of(arguments);
  const Source decoder = read_source(files.decoder, request.options());
  return std::make_shared<Generator>(files, quantised_source(arguments, decoder), request);
}

ExitStatus generate(const Arguments& arguments) {
  Settings settings = settings_of(arguments);
  const Exported files(arguments.model);
  settings.finds_stop_strings = wants_text(arguments, files);
  FileGuard::protect(file_id(files.tokenizer), FileGuard::kInput);
  settings.over(files);  // A bad setting is refused before the model is compiled.
  std::vector<Extents> prompts = prompts_of(arguments, files);
  NamedTensors inputs;
  for (const auto& [name, path] : named_files(arguments))
    inputs[name] = std::get<Tensor>(read_input(path, {name, onnx::ValueInfo::Tensor}));
  if (prompts.empty() && arguments.prompts.empty() && files.encoder.empty())
    reject("give --prompt or --tokens");

  const Stopwatch stopwatch;
  const std::shared_ptr<Generator> generator = load_generator(arguments, files);
  const double compiled = stopwatch.milliseconds();
  for (const std::string& text : arguments.prompts) {
    prompts.push_back(arguments.is_chat ? tokenizer().encode_chat(files.tokenizer, text)
                                        : tokenizer().encode(files.tokenizer, text,
                                                             generator->adds_special_tokens()));
  }

  Generation generation(generator, prompts, inputs, settings);
  for (const std::string& warning : generation.warnings()) log_text(LogLevel::Warning, warning);
  Transcript transcript(arguments, files, generation);
  std::optional<double> first;
  for (std::vector<Token> tokens; !(tokens = generation.next()).empty();) {
    if (!first) first = stopwatch.milliseconds();
    for (const Token& token : tokens) transcript.add(token);
  }
  const double later = stopwatch.milliseconds() - first.value();

  if (arguments.json) {
    Json json = transcript.as_json();
    json.update({{"target", name_of(generator->target())},
                 {"compile_s", compiled / 1e3},
                 {"first_token_ms", first.value() - compiled},
                 {"ms_per_token", transcript.steps() > 1
                                      ? Json(later / static_cast<double>(transcript.steps() - 1))
                                      : Json()},
                 {"kernels_compiled", generator->kernels_compiled()},
                 {"peak_bytes", generator->peak_bytes()}});
    fmt::print("{}\n", dump(json, -1));
  } else {
    transcript.print_rest();
  }
  if (transcript.is_cut_short())
    log(LogLevel::Warning, "the text ends because it has reached the capacity, {} tokens",
        generation.capacity());
  if (settings.keeps_logits) {
    create_folder(arguments.outputs);
    onnx::write_datum(Path(arguments.outputs) / "output_0.pb", {"logits"}, transcript.logits());
  }
  return kSuccess;
}

}  // namespace kiln::cli
