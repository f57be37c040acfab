#pragma once

#include <optional>
#include <protozero/pbf_reader.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace kiln::onnx {

/// Walks the fields of a protobuf message. protozero only asserts that a field has the wire type
/// that its reader expects; files cannot be trusted that far, so this checks.
class ProtoFields {
 public:
  explicit ProtoFields(std::string_view message) : reader_(message.data(), message.size()) {}

  /// Moves to the next field, skipping the current one if it was not read.
  bool next() {
    if (unread_) reader_.skip();
    unread_ = reader_.next();
    return unread_;
  }
  /// Valid only until the field is read.
  uint32_t number() const { return reader_.tag(); }

  int64_t integer() { return take(Wire::varint).get_int64(); }
  float real() { return take(Wire::fixed32).get_float(); }
  std::string_view bytes() {
    const protozero::data_view view = take(Wire::length_delimited).get_view();
    return {view.data(), view.size()};
  }

  /// Repeated numbers come packed or one to a field.
  void append_to(std::vector<int64_t>& values) {
    if (!packed()) return values.push_back(integer());
    for (const int64_t value : take(Wire::length_delimited).get_packed_int64())
      values.push_back(value);
  }
  void append_to(std::vector<float>& values) {
    if (!packed()) return values.push_back(real());
    for (const float value : take(Wire::length_delimited).get_packed_float())
      values.push_back(value);
  }
  void append_to(std::vector<double>& values) {
    if (!packed()) return values.push_back(take(Wire::fixed64).get_double());
    for (const double value : take(Wire::length_delimited).get_packed_double())
      values.push_back(value);
  }

 private:
  using Wire = protozero::pbf_wire_type;

  bool packed() const { return reader_.wire_type() == Wire::length_delimited; }

  protozero::pbf_reader& take(Wire expected) {
    if (reader_.wire_type() != expected) throw protozero::unknown_pbf_wire_type_exception();
    unread_ = false;
    return reader_;
  }

  protozero::pbf_reader reader_;
  bool unread_ = false;
};

/// The bytes of the last field with this number.
inline std::optional<std::string_view> field(std::string_view message, uint32_t number) {
  std::optional<std::string_view> found;
  for (ProtoFields fields(message); fields.next();) {
    if (fields.number() == number) found = fields.bytes();
  }
  return found;
}

/// The same as text, which is empty if there is no such field.
inline std::string text_field(std::string_view message, uint32_t number) {
  return std::string(field(message, number).value_or(""));
}

/// Calls `parse`, and turns protozero's exceptions into an account of why the bytes are no `what`.
template <class Parse>
auto parse_message(std::string_view what, const Parse& parse) {
  try {
    return parse();
  } catch (const protozero::end_of_buffer_exception&) {
    reject(
        "the file ends in the middle of a field: it was cut short, or is not {}; download or "
        "export it again",
        what);
  } catch (const protozero::exception&) {
    reject("the file is not {}: its bytes do not parse as one", what);
  }
}

}  // namespace kiln::onnx
