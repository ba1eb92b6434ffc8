#include "documents/converter.h"

#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "common/child_process.h"
#include "common/clock.h"
#include "common/files.h"
#include "common/json.h"
#include "common/utf8.h"
#include "documents/formats.h"

namespace sfi {
namespace {

constexpr int64_t kMostConverterBytes = 2 * kGiB;
constexpr int kRefused = 2;  // the child's exit code, with the message as its output

Document read_ordered(const JsonField& order) {
  const std::string& name = order.at("name").string();
  const std::string bytes = read_descriptor(STDIN_FILENO, name, kMaxTextBytes);
  const auto format = static_cast<Format>(order.at("format").integer(0, 2));
  if (format == Format::pdf) return read_pdf(bytes, name);
  if (format == Format::docx) return read_docx(bytes, name);
  Encoding encoding{.option = order.at("encoding_option").string()};
  if (const auto given = order.find("encoding")) encoding.name = given->string();
  return read_html(bytes, name, encoding);
}

// The reply is a line of JSON, and then the text.
void write_reply(const JsonField& order, const FileDescriptor& reply) {
  const std::string& name = order.at("name").string();
  try {
    const Document document = read_ordered(order);
    if (std::ssize(document.text) > kMaxTextBytes)
      refuse("{} has more than the limit of {} of text: split it", name,
             format_bytes(kMaxTextBytes));
    const std::string text = repair_utf8(document.text);
    reply.write_all(dump_json({document.format, document.encoding, document.warnings}) + "\n");
    reply.write_all(text);
  } catch (const std::bad_alloc&) {
    refuse("{} needs more than the limit of {} of memory to convert: split it", name,
           format_bytes(kMostConverterBytes));
  }
}

Document parse_reply(std::string reply) {
  const size_t end = reply.find('\n');
  const Json head = parse_json(std::string_view(reply).substr(0, end), "the converter's reply");
  reply.erase(0, end + 1);
  return {std::move(reply), head.at(0), head.at(1), head.at(2).get<std::vector<std::string>>()};
}

}  // namespace

int run_converter(std::string_view order) {
  const Json parsed = parse_json(order, "the order");
  const JsonField fields(parsed, "the order");
  const int64_t seconds = fields.at("seconds").integer(1, INT32_MAX);
  confine_this_process({seconds + 1, kMostConverterBytes, 2 * kMaxExpandedBytes});
  ::alarm(static_cast<unsigned>(seconds));
  const FileDescriptor reply(STDOUT_FILENO, "the reply");
  try {
    write_reply(fields, reply);
    return 0;
  } catch (const InputError& error) {
    reply.write_all(error.what());
    return kRefused;
  }
}

Document convert_in_child(Format format, std::string_view bytes, const std::string& name,
                          const DocumentOptions& options) {
  const std::optional<std::string>& encoding = options.encoding.name;
  const Json order = {{"format", static_cast<int>(format)},
                      {"name", name},
                      {"encoding", encoding ? Json(excerpt(*encoding)) : Json()},
                      {"encoding_option", options.encoding.option},
                      {"seconds", options.max_seconds}};
  const Clock::time_point start = Clock::now();
  ChildResult child = run_child({kThisProgram, std::string(kConverterArgument), dump_json(order)},
                                {bytes, 2 * kMaxExpandedBytes, options.stop});
  if (child.succeeded()) return parse_reply(std::move(child.output));
  if (child.exit_code == kRefused) throw InputError(child.output);
  if (options.stop.stop_requested()) throw PeerError("the server is shutting down: try again");
  if (child.signal == 0) {
    throw PeerError(fmt::format("the converter for {} could not run ({}): try again", name,
                                excerpt(child.errors)));
  }
  if (seconds_since(start) >= static_cast<double>(options.max_seconds)) {
    refuse(
        "{} was not converted within the time limit (--max-convert-seconds): it may be damaged. "
        "Save it again, split it, or raise the limit",
        name);
  }
  refuse("{} is damaged, too large or nested too deeply to convert: save it again, or split it",
         name);
}

}  // namespace sfi
