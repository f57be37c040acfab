#pragma once

#include <functional>

#include "model/tensor.h"
#include "support/files.h"

namespace kiln::cli {

/// Between text and tokens, by the tokenizer.json at a path. The Python package provides it.
struct Tokenizer {
  /// Takes one more token, whether that has text, and whether it is the last. Gives the text that
  /// can now be shown, and whether it has met a stop string.
  using Detokenizer = std::function<std::pair<std::string, bool>(int64_t, bool, bool)>;

  std::function<Extents(const Path&, const std::string& text, bool adds_special_tokens)> encode;
  /// For a user's message, through the chat template beside the tokenizer.
  std::function<Extents(const Path&, const std::string& text)> encode_chat;
  /// For the tokens after a prompt. It is empty if the library for them is not installed.
  std::function<Detokenizer(const Path&, const Extents& prompt,
                            const std::vector<std::string>& stop_strings)>
      detokenizer;
};

/// The functions are empty in a driver that has none.
Tokenizer& tokenizer();

}  // namespace kiln::cli
