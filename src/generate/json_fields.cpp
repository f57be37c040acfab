#include "generate/json_fields.h"

#include <cmath>

namespace kiln::generate {
namespace {

constexpr std::array<std::string_view, 3> kNonFinite = {"Infinity", "-Infinity", "NaN"};

}  // namespace

std::string quote_non_finite(std::string_view text) {
  std::string result;
  bool is_in_string = false;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kNonFinite, [&](std::string_view x) { return text.starts_with(x); });
    if (!is_in_string && word != kNonFinite.end()) {
      result += fmt::format("\"{}\"", *word);
      text.remove_prefix(word->size());
      continue;
    }
    if (text[0] == '"') is_in_string = !is_in_string;
    const std::string_view character = text.substr(0, text[0] == '\\' ? 2 : 1);
    result += character;
    text.remove_prefix(character.size());
  }
  return result;
}

void convert(const Json& json, bool& to) {
  if (!json.is_boolean() && !json.is_null())
    reject("must be true or false, found {:.80}", json.dump());
  to = json == true;
}

void convert(const Json& json, int64_t& to) {
  const double number = json.is_number() ? json.get<double>() : NAN;
  if (!(std::abs(number) < 0x1p62) || number != std::floor(number))
    reject("must hold whole numbers, found {:.80}", json.dump());
  to = json.get<int64_t>();
}

void convert(const Json& json, double& to) {
  if (json.is_string() && contains(kNonFinite, json.get<std::string>())) {
    to = std::stod(json.get<std::string>());
    return;
  }
  if (!json.is_number()) reject("must hold a number, found {:.80}", json.dump());
  to = json.get<double>();
}

void convert(const Json& json, std::string& to) {
  to = json.is_string() ? json.get<std::string>() : json.dump();
}

void convert(const Json& json, std::map<std::string, int64_t>& to) {
  to.clear();
  if (!json.is_object() && !json.is_null()) reject("must be an object, found {:.80}", json.dump());
  for (const auto& [key, value] : json.items()) convert(value, to[key]);
}

}  // namespace kiln::generate
