#include "generate/exported.h"

#include <functional>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln::generate {
namespace {

using FileNames = std::vector<std::string>;

const FileNames kDecoderNames = {"decoder_model_merged.onnx", "decoder_with_past_model.onnx",
                                 "model.onnx"};

/// The first of them that exists, or an empty path.
Path first_in(const std::vector<Path>& folders, const FileNames& names) {
  for (const Path& folder : folders) {
    for (const std::string& name : names) {
      if (std::filesystem::exists(folder / name)) return folder / name;
    }
  }
  return {};
}

/// The file of another part of the same variant, as encoder_model_fp16.onnx is for
/// decoder_model_merged_fp16.onnx.
Path sibling_of(const Path& decoder, const FileNames& stems, const std::string& part) {
  const std::string name = decoder.filename();
  for (const std::string& stem : stems) {
    if (name.starts_with(stem))
      return first_in({decoder.parent_path()}, {part + name.substr(stem.size()), part + ".onnx"});
  }
  return {};
}

/// Where the files of settings may lie, for a decoder in this folder.
std::vector<Path> folders_around(const Path& folder) {
  // "." and ".." have no name of their own to compare.
  const Path whole =
      (std::filesystem::absolute(folder / ".") / "").lexically_normal().parent_path();
  if (whole.filename() != "onnx") return {folder};
  return {folder, whole.parent_path()};
}

}  // namespace

Exported::Exported(const Path& path) {
  const bool is_folder = std::filesystem::is_directory(path);
  decoder = is_folder ? first_in({path, path / "onnx"}, kDecoderNames) : path;
  const std::vector<Path> folders = folders_around(decoder.empty() ? path : decoder.parent_path());
  tokenizer = first_in(folders, {"tokenizer.json"});
  configuration = Configuration({.model = first_in(folders, {"config.json"}),
                                 .genai = first_in(folders, {"genai_config.json"}),
                                 .generation = first_in(folders, {"generation_config.json"})});
  // Only a name is taken from genai_config.json, so that it cannot lead out of the folder.
  const Path named = Path(configuration.decoder_file).filename();
  if (is_folder && !named.empty() && std::filesystem::is_regular_file(path / named))
    decoder = path / named;
  if (decoder.empty())
    reject("{}: the folder holds none of {}; give the path of the decoder's file. It holds {}",
           path.string(), bracketed(kDecoderNames), files_in(path));
  const FileNames stems = {"decoder_model_merged", "decoder_with_past_model"};
  encoder = sibling_of(decoder, stems, "encoder_model");
  first_decoder = sibling_of(decoder, stems, "decoder_model");
  embeddings = sibling_of(decoder, joined(stems, {"model"}), "embed_tokens");
}

std::string files_in(const Path& folder) {
  constexpr size_t kMostListed = 30;
  FileNames names;
  for (const Path& inner : {Path(), Path("onnx")}) {
    std::error_code ignored;  // A folder that cannot be read adds nothing.
    for (const auto& entry : std::filesystem::directory_iterator(folder / inner, ignored)) {
      if (entry.is_regular_file(ignored)) names.push_back(inner / entry.path().filename());
    }
  }
  const auto is_model = [](const std::string& name) { return name.ends_with(".onnx"); };
  if (std::ranges::any_of(names, is_model)) std::erase_if(names, std::not_fn(is_model));
  if (names.empty()) return "no file";
  std::ranges::sort(names);
  if (names.size() > kMostListed) names = joined(sublist(names, 0, kMostListed), {"..."});
  return bracketed(names);
}

}  // namespace kiln::generate
