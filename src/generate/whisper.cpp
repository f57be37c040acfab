#include "generate/whisper.h"

#include <cctype>
#include <ranges>

#include "generate/token.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

/// The English names by which transformers knows Whisper's languages, and their codes.
constexpr std::string_view kLanguageCodes =
    "afrikaans=af,albanian=sq,amharic=am,arabic=ar,armenian=hy,assamese=as,azerbaijani=az,"
    "bashkir=ba,basque=eu,belarusian=be,bengali=bn,bosnian=bs,breton=br,bulgarian=bg,burmese=my,"
    "cantonese=yue,castilian=es,catalan=ca,chinese=zh,croatian=hr,czech=cs,danish=da,dutch=nl,"
    "english=en,estonian=et,faroese=fo,finnish=fi,flemish=nl,french=fr,galician=gl,georgian=ka,"
    "german=de,greek=el,gujarati=gu,haitian=ht,haitian creole=ht,hausa=ha,hawaiian=haw,hebrew=he,"
    "hindi=hi,hungarian=hu,icelandic=is,indonesian=id,italian=it,japanese=ja,javanese=jw,"
    "kannada=kn,kazakh=kk,khmer=km,korean=ko,lao=lo,latin=la,latvian=lv,letzeburgesch=lb,"
    "lingala=ln,lithuanian=lt,luxembourgish=lb,macedonian=mk,malagasy=mg,malay=ms,malayalam=ml,"
    "maltese=mt,mandarin=zh,maori=mi,marathi=mr,moldavian=ro,moldovan=ro,mongolian=mn,myanmar=my,"
    "nepali=ne,norwegian=no,nynorsk=nn,occitan=oc,panjabi=pa,pashto=ps,persian=fa,polish=pl,"
    "portuguese=pt,punjabi=pa,pushto=ps,romanian=ro,russian=ru,sanskrit=sa,serbian=sr,shona=sn,"
    "sindhi=sd,sinhala=si,sinhalese=si,slovak=sk,slovenian=sl,somali=so,spanish=es,sundanese=su,"
    "swahili=sw,swedish=sv,tagalog=tl,tajik=tg,tamil=ta,tatar=tt,telugu=te,thai=th,tibetan=bo,"
    "turkish=tr,turkmen=tk,ukrainian=uk,urdu=ur,uzbek=uz,valencian=ca,vietnamese=vi,welsh=cy,"
    "yiddish=yi,yoruba=yo";

/// `language` is a name, a code or a token's text: "German", "de" or "<|de|>".
int64_t token_of_language(const Whisper& whisper, std::string language) {
  for (char& c : language) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  std::string code = language;
  for (const std::string& entry : split(kLanguageCodes, ',')) {
    if (entry.starts_with(language + "=")) code = entry.substr(language.size() + 1);
  }
  for (const std::string& key : {code, fmt::format("<|{}|>", code)}) {
    if (whisper.language_tokens.contains(key)) return whisper.language_tokens.at(key);
  }
  reject("the language must be one in the model's lang_to_id, such as 'de' or 'german', found '{}'",
         language);
}

}  // namespace

Extents Whisper::tokens_after_start(int64_t row, int64_t rows) const {
  if (!is_configured()) return {forced.begin(), std::ranges::find(forced, kDetected)};
  if (language.size() > 1 && std::ssize(language) != rows)
    reject("'language' must name one language, or one for each of the {} rows, found {}", rows,
           language.size());

  Extents tokens = language.empty() && !task ? forced : Extents{};
  if (!language.empty()) tokens = {token_of_language(*this, language[row % language.size()])};
  if (tokens.empty()) tokens = {kDetected};
  const bool detects = tokens[0] == kDetected && !language_tokens.empty();
  std::erase(tokens, kDetected);
  if (detects) tokens.insert(tokens.begin(), kDetected);

  if (task || (!language.empty() && !task_tokens.empty())) {
    const std::string name = task.value_or("transcribe");
    if (!task_tokens.contains(name)) {
      reject("the task must be one of the model's task_to_id, {}, found '{}'",
             bracketed(mapped(task_tokens, [](const auto& entry) { return entry.first; })), name);
    }
    tokens.push_back(task_tokens.at(name));
  }
  if (!tokens.empty() && tokens.back() == no_timestamps_token) tokens.pop_back();
  if (no_timestamps_token && !returns_timestamps) tokens.push_back(*no_timestamps_token);
  return tokens;
}

void Whisper::apply_timestamp_rules(std::span<float> scores, std::span<const int64_t> generated,
                                    int64_t stop_token) const {
  const int64_t end = std::ssize(scores), first = std::clamp<int64_t>(first_timestamp(), 1, end);
  const auto ban = [&](int64_t from, int64_t to) {
    for (int64_t token = std::max<int64_t>(from, 0); token < std::min(to, end); ++token)
      scores[token] = -HUGE_VALF;
  };
  const auto is_timestamp = [&](int64_t token) { return token >= first; };
  ban(first - 1, first);
  if (generated.empty()) {
    ban(0, first);
    ban(first + std::min(latest_first_timestamp.value_or(end), end) + 1, end);
  } else {
    const bool follows_one = is_timestamp(generated.back());
    const bool follows_an_end =
        follows_one && generated.size() > 1 && !is_timestamp(generated.end()[-2]);
    if (follows_one) follows_an_end ? ban(0, stop_token) : ban(first, end);
    // A segment may start where the one before has ended, but may not end where it starts.
    const auto backwards = std::views::reverse(generated);
    const auto latest = std::ranges::find_if(backwards, is_timestamp);
    if (latest != backwards.end()) ban(first, *latest + (follows_an_end ? 0 : 1));
  }
  if (log_sum_exp(scores.subspan(first)) > std::ranges::max(scores.first(first))) ban(0, first);
}

}  // namespace kiln::generate
