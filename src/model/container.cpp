#include "model/container.h"

#include <bit>
#include <cstring>

#include "support/error.h"
#include "support/hash.h"
#include "support/progress.h"

namespace kiln {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x89KILN\r\n\x1a";
constexpr uint64_t kVersion = 1;
constexpr size_t kHashBytes = 32, kHeaderBytes = 32 + kHashBytes, kAlignment = 64;

void append_number(std::string& text, uint64_t number) {
  text.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

/// Takes fields from the front of some bytes.
struct Cursor {
  std::string_view rest;

  std::string_view bytes(uint64_t count) {
    if (count > rest.size()) reject("the file was cut short");
    const std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  }

  uint64_t number() {
    uint64_t value = 0;
    std::memcpy(&value, bytes(sizeof(value)).data(), sizeof(value));
    return value;
  }
};

std::string padding_after(size_t end) { return std::string(-end % kAlignment, '\0'); }

}  // namespace

bool is_container(std::string_view file) {
  return !file.empty() && kMagic.starts_with(file.substr(0, kMagic.size()));
}

Sections read_container(const Bytes& file) {
  if (!is_container(file.view)) reject("the file is not a saved program: it does not begin as one");
  Cursor cursor{file.view};
  cursor.bytes(kMagic.size());
  if (const uint64_t version = cursor.number(); version != kVersion) {
    reject(
        "the file has format version {}, and this release reads {}: it is from a newer Graphkiln, "
        "or damaged",
        version, kVersion);
  }
  if (const uint64_t size = cursor.number(); size != file.view.size()) {
    reject("the file was {}: expected {} bytes, found {}",
           size > file.view.size() ? "cut short" : "altered", size, file.view.size());
  }
  const uint64_t table_bytes = cursor.number();
  const std::string_view table_hash = cursor.bytes(kHashBytes);
  Cursor table{cursor.bytes(std::min<uint64_t>(table_bytes, cursor.rest.size()))};
  if (content_hash(table.rest) != table_hash)
    reject("the file was altered: its table of sections fails its checksum");

  Sections sections;
  while (!table.rest.empty()) {
    const std::string name(table.bytes(table.number()));
    const std::string padding = padding_after(file.view.size() - cursor.rest.size());
    const bool is_padded = cursor.bytes(padding.size()) == padding;
    const std::string_view data = cursor.bytes(table.number());
    report_progress("Checking the file");
    if (!is_padded || content_hash(data) != table.bytes(kHashBytes))
      reject("the file was altered: its section '{}' fails its checksum", name);
    sections[name] = {data, file.owner};
  }
  return sections;
}

void write_container(const Path& path, const Sections& sections) {
  std::string table;
  for (const auto& [name, data] : sections) {
    append_number(table, name.size());
    table += name;
    append_number(table, data.view.size());
    table += content_hash(data.view);
  }
  const std::string zeros(kAlignment, '\0');
  std::vector<std::string_view> pieces = {"", table};
  size_t size = kHeaderBytes + table.size();
  for (const auto& [name, data] : sections) {
    pieces.emplace_back(zeros.data(), padding_after(size).size());
    size += pieces.back().size() + data.view.size();
    pieces.push_back(data.view);
  }
  std::string header(kMagic);
  for (const uint64_t number : {kVersion, size, table.size()}) append_number(header, number);
  header += content_hash(table);
  pieces[0] = header;
  write_file_durably(path, pieces);
}

}  // namespace kiln
