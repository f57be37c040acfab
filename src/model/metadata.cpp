#include "model/metadata.h"

#include "model/onnx_fields.h"
#include "model/wire.h"

namespace kiln::onnx {
namespace {

Metadata read_metadata(std::string_view proto) {
  Metadata metadata;
  for (ProtoFields fields(proto); fields.next();) {
    switch (fields.number()) {
      case ModelProto::kProducerName: metadata.producer_name = fields.bytes(); break;
      case ModelProto::kProducerVersion: metadata.producer_version = fields.bytes(); break;
      case ModelProto::kDomain: metadata.domain = fields.bytes(); break;
      case ModelProto::kModelVersion: metadata.model_version = fields.integer(); break;
      case ModelProto::kDocString: metadata.description = fields.bytes(); break;
      case ModelProto::kGraph: {
        const std::string_view graph = fields.bytes();
        metadata.graph_name = text_field(graph, GraphProto::kName);
        metadata.graph_description = text_field(graph, GraphProto::kDocString);
        break;
      }
      case ModelProto::kMetadataProps: {
        const std::string_view entry = fields.bytes();
        metadata.properties[text_field(entry, StringStringEntryProto::kKey)] =
            text_field(entry, StringStringEntryProto::kValue);
        break;
      }
      default: break;
    }
  }
  return metadata;
}

}  // namespace

Metadata metadata_of(const Model& model) {
  return while_unchanged({model.proto}, [&] {
    return within(model.source, [&] {
      return parse_message("an ONNX model", [&] { return read_metadata(model.proto.view); });
    });
  });
}

}  // namespace kiln::onnx
