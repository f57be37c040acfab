#include "model/external_data.h"

#include <algorithm>
#include <map>

#include "model/onnx_fields.h"
#include "model/wire.h"
#include "support/error.h"
#include "support/limits.h"
#include "support/mapped_file.h"

namespace kiln::onnx {
namespace {

namespace fs = std::filesystem;

/// With no link, "." or ".." left in the part that exists.
Path resolved(const Path& path) {
  std::error_code error;
  Path result = fs::weakly_canonical(fs::absolute(path), error);
  if (error) reject("{}: {}", path.string(), error.message());
  return result;
}

bool lies_in_any(const Path& file, const std::vector<Path>& folders) {
  return std::ranges::any_of(folders, [&](const Path& folder) {
    return std::ranges::mismatch(folder, file).in1 == folder.end();
  });
}

/// Hugging Face's cache has its files in CACHE/models--OWNER--NAME/snapshots. Each is a link into
/// the blobs of its repository, or through those into the blobs that all repositories share.
std::vector<Path> own_folders(const Path& model) {
  const Path folder = resolved(fs::absolute(model).parent_path());
  std::vector<Path> folders = {folder, resolved(model).parent_path()};
  for (Path above = folder; above.has_relative_path(); above = above.parent_path()) {
    const Path repository = above.parent_path();
    if (above.filename() != "snapshots" || !repository.filename().string().starts_with("models--"))
      continue;
    folders.push_back(repository / "blobs");
    const Path shared = repository.parent_path() / "blobs";
    if (file_id(shared / ".huggingface-shared-blobs")) folders.push_back(shared);
  }
  return folders;
}

enum class MessageKind : uint8_t { Model, Function, Graph, Node, Attribute, Sparse, Tensor, Entry };

void collect_locations(std::string_view message, MessageKind kind, int graphs,
                       std::set<std::string>& locations) {
  using Kind = MessageKind;
  // The fields that lead to a tensor's external data.
  static const std::map<std::pair<Kind, uint32_t>, Kind> children = {
      {{Kind::Model, ModelProto::kGraph}, Kind::Graph},
      {{Kind::Model, ModelProto::kFunctions}, Kind::Function},
      {{Kind::Function, FunctionProto::kNode}, Kind::Node},
      {{Kind::Function, FunctionProto::kAttributeProto}, Kind::Attribute},
      {{Kind::Graph, GraphProto::kNode}, Kind::Node},
      {{Kind::Graph, GraphProto::kInitializer}, Kind::Tensor},
      {{Kind::Graph, GraphProto::kSparseInitializer}, Kind::Sparse},
      {{Kind::Node, NodeProto::kAttribute}, Kind::Attribute},
      {{Kind::Attribute, AttributeProto::kTensor}, Kind::Tensor},
      {{Kind::Attribute, AttributeProto::kSparseTensor}, Kind::Sparse},
      {{Kind::Attribute, AttributeProto::kGraph}, Kind::Graph},
      {{Kind::Sparse, SparseTensorProto::kValues}, Kind::Tensor},
      {{Kind::Sparse, SparseTensorProto::kIndices}, Kind::Tensor},
      {{Kind::Tensor, TensorProto::kExternalData}, Kind::Entry}};
  if (kind == Kind::Entry && text_field(message, StringStringEntryProto::kKey) == "location")
    locations.insert(text_field(message, StringStringEntryProto::kValue));
  if (kind == Kind::Graph && graphs++ > limits::kNesting) return;
  for (ProtoFields fields(message); fields.next();) {
    const auto child = children.find({kind, fields.number()});
    if (child != children.end())
      collect_locations(fields.bytes(), child->second, graphs, locations);
  }
}

}  // namespace

WeightSource files_beside(const Path& model, const std::vector<Path>& further_folders) {
  std::vector<Path> further;
  for (const Path& folder : further_folders) {
    std::error_code ignored;
    if (!fs::is_directory(folder, ignored))
      reject("{}: there is no such folder of external data", folder.string());
    further.push_back(fs::canonical(folder));
  }
  return [model, further](const std::string& location) {
    const Path spelled = location, path = model.parent_path() / spelled, file = resolved(path);
    const bool is_spelled_within = spelled.is_relative() && *spelled.begin() != "..";
    if (!(is_spelled_within && lies_in_any(file, own_folders(model))) &&
        !lies_in_any(file, further)) {
      reject(
          "'{}' is outside the model's folder: it leads to {}. If you trust the model with that "
          "file, name its folder with --external-data-folder or external_data_folders",
          location, file.string());
    }
    if (!file_id(file))
      reject("{}: No such file or directory; it must be copied or downloaded with the model",
             path.string());
    return within(path.string(), [&] { return map_file(file, FileGuard::kWeights); });
  };
}

std::set<std::string> external_data_locations(std::string_view proto) {
  std::set<std::string> locations;
  try {
    collect_locations(proto, MessageKind::Model, 0, locations);
  } catch (const protozero::exception&) {
    return locations;  // The reader explains what is wrong with the file.
  }
  return locations;
}

}  // namespace kiln::onnx
