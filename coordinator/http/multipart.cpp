#include "coordinator/http/multipart.h"

#include <boost/algorithm/string/predicate.hpp>
#include <boost/beast/http/rfc7230.hpp>
#include <cstring>

#include "common/error.h"

namespace sfi {
namespace {

constexpr size_t kMostParts = 16, kMostHeadBytes = 4096;

[[noreturn]] void refuse_form() {
  refuse("the body must be multipart/form-data, of at most {} parts, as `curl -F` sends it",
         kMostParts);
}

std::string header_parameter(std::string_view header, std::string_view name) {
  header.remove_prefix(std::min(header.find(';'), header.size()));
  for (const auto& [key, value] : boost::beast::http::param_list({header.data(), header.size()})) {
    if (boost::iequals(key, name)) return {value.data(), value.size()};
  }
  return "";
}

// Cuts `rest` after the next `mark`, and returns what came before it. memmem takes linear time.
std::string_view take_until(std::string_view& rest, std::string_view mark) {
  const void* found = ::memmem(rest.data(), rest.size(), mark.data(), mark.size());
  if (found == nullptr) refuse_form();
  const std::string_view taken = rest.substr(0, static_cast<const char*>(found) - rest.data());
  rest.remove_prefix(taken.size() + mark.size());
  return taken;
}

}  // namespace

std::map<std::string, FormPart> read_form(const HttpRequest& request) {
  const std::string boundary = header_parameter(request.header("content-type"), "boundary");
  if (boundary.empty()) refuse_form();
  std::string_view rest = request.body;
  take_until(rest, "--" + boundary);
  std::map<std::string, FormPart> parts;
  for (size_t count = 0; !rest.starts_with("--"); ++count) {
    std::string_view head = take_until(rest, "\r\n\r\n");
    if (count == kMostParts || head.size() > kMostHeadBytes) refuse_form();
    while (!boost::istarts_with(head, "content-disposition:")) take_until(head, "\r\n");
    head = head.substr(0, head.find('\r'));
    parts[header_parameter(head, "name")] = {header_parameter(head, "filename"),
                                             take_until(rest, "\r\n--" + boundary)};
  }
  return parts;
}

}  // namespace sfi
