#include "coordinator/api/file_parts.h"

#include <openssl/evp.h>

#include <nlohmann/json.hpp>

#include "common/clock.h"
#include "common/utf8.h"
#include "documents/document.h"

namespace sfi {
namespace {

struct GivenFile : NamedFile {
  std::string media_type;
};

std::string_view type_of(const Json& value) {
  const auto type = value.find("type");
  return type != value.end() && type->is_string() ? type->get_ref<const std::string&>()
                                                  : std::string_view();
}

// Anthropic's documents of plain text or of blocks are text already.
bool is_file_part(const Json& part) {
  if (type_of(part) != "document") return type_of(part) == "file" || type_of(part) == "input_file";
  const std::string_view source = part.contains("source") ? type_of(part.at("source")) : "";
  return source == "base64" || source == "file" || source == "url";
}

std::string from_base64(std::string_view text, const JsonField& field) {
  const std::unique_ptr<EVP_ENCODE_CTX, void (*)(EVP_ENCODE_CTX*)> state(EVP_ENCODE_CTX_new(),
                                                                         EVP_ENCODE_CTX_free);
  if (std::ssize(text) / 4 * 3 > kMaxTextBytes)
    field.reject(fmt::format("is over the limit of {}: split it", format_bytes(kMaxTextBytes)));
  std::string bytes(text.size() / 4 * 3 + 3, '\0');
  auto* out = reinterpret_cast<unsigned char*>(bytes.data());
  int size = 0, rest = 0;
  EVP_DecodeInit(state.get());
  // OpenSSL takes a hyphen for the end of the data, and would drop the rest in silence.
  if (text.find('-') != std::string_view::npos ||
      EVP_DecodeUpdate(state.get(), out, &size, reinterpret_cast<const unsigned char*>(text.data()),
                       static_cast<int>(text.size())) < 0 ||
      EVP_DecodeFinal(state.get(), out + size, &rest) < 0)
    field.reject("is not valid base64: send the file's bytes in standard base64");
  bytes.resize(size + rest);
  return bytes;
}

// OpenAI's clients send a data URL, such as data:application/pdf;base64,JVBER...
GivenFile read_file_data(const JsonField& data) {
  constexpr std::string_view kScheme = "data:", kMark = ";base64,";
  const std::string_view text = data.string();
  const size_t mark = text.starts_with(kScheme) ? text.find(kMark) : std::string_view::npos;
  if (mark == std::string_view::npos) return {{"", from_base64(text, data)}};
  return {{"", from_base64(text.substr(mark + kMark.size()), data)},
          std::string(text.substr(kScheme.size(), mark - kScheme.size()))};
}

GivenFile read_given(const JsonField& fields, const FileReading& reading) {
  if (const auto id = fields.find("file_id")) {
    if (!reading.find_upload) id->reject("needs a server's uploads: send the file's bytes instead");
    return {reading.find_upload(id->string())};
  }
  for (const char* key : {"file_url", "url"}) {
    if (const auto url = fields.find(key))
      url->reject("is not supported, since the server fetches nothing: send the file's bytes");
  }
  if (type_of(fields.raw()) != "base64") return read_file_data(fields.at("file_data"));
  return {{"", from_base64(fields.at("data").string(), fields.at("data"))},
          fields.string_or("media_type", "")};
}

// A line break joins it to the next part, which makes the prompt that `sfi submit --file` does.
std::string text_of_file(const JsonField& part, const FileReading& reading) {
  const std::string& type = part.at("type").string();
  const JsonField fields = type == "input_file" ? part : part.at(type == "file" ? type : "source");
  const GivenFile file = read_given(fields, reading);
  // A title heads the text, but only the file's own name tells its format.
  const std::string own_name = fields.string_or("filename", file.name);
  const std::string name = part.string_or("title", own_name.empty() ? "document" : own_name);
  if (std::max(name.size(), own_name.size()) > kMostFileNameBytes)
    part.reject(fmt::format("has a name of over {} bytes: shorten it", kMostFileNameBytes));
  try {
    const Document document = read_document(
        file.bytes, own_name.empty() ? name : own_name,
        {.media_type = file.media_type, .max_seconds = reading.max_seconds, .stop = reading.stop});
    const std::optional<JsonField> context = part.find("context");
    std::string text;
    append_document(text, name, (context ? context->string() + "\n" : "") + document.text);
    text.pop_back();
    return text;
  } catch (const InputError& error) {
    throw InputError(error.what(), part.path());
  }
}

}  // namespace

FileParts::FileParts(Json& body) {
  for (const char* key : {"messages", "input"}) {
    if (body.contains(key)) search(body[key], key);
  }
}

// A tool's result has parts of its own.
void FileParts::search(Json& list, const std::string& path) {
  for (size_t i = 0; list.is_array() && i < list.size(); ++i) {
    Json& item = list[i];
    if (is_file_part(item)) parts_.emplace_back(&item, fmt::format("{}[{}]", path, i));
    for (const char* key : {"content", "output"}) {
      if (item.contains(key) && item[key].is_array() && !is_file_part(item))
        search(item[key], fmt::format("{}[{}].{}", path, i, key));
    }
  }
}

void FileParts::replace_with_text(const FileReading& reading) {
  const Clock::time_point start = Clock::now();
  FileReading rest = reading;
  int64_t num_bytes = 0;
  for (const auto& [part, path] : parts_) {
    const JsonField field(*part, "", path);
    rest.max_seconds = reading.max_seconds - static_cast<int64_t>(seconds_since(start));
    if (rest.max_seconds < 1) {
      field.reject(
          "comes after the time limit for a request's files (--max-convert-seconds): send fewer");
    }
    std::string text = text_of_file(field, rest);
    num_bytes += std::ssize(text);
    if (num_bytes > kMaxTextBytes) {
      field.reject(fmt::format("and the files before it pass the limit of {} of text: send fewer",
                               format_bytes(kMaxTextBytes)));
    }
    *part = {{"type", type_of(*part) == "input_file" ? "input_text" : "text"},
             {"text", std::move(text)}};
  }
}

void read_files_of_line(Json& line, const FileReading& reading) {
  if (line.contains("body")) FileParts(line["body"]).replace_with_text(reading);
}

}  // namespace sfi
